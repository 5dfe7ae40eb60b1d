"""What the hooks for PyTorch and CuPy share."""

import ctypes

from . import _native

LIBRARY = ctypes.CDLL(_native.__file__)


def address(name: str, library: ctypes.CDLL = LIBRARY) -> int:
    """Return the address of a C function."""
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def check_backend(pool: _native.Pool, client: str) -> None:
    """Raise unless `pool` has memory that `client` can use."""
    if not isinstance(pool, _native.Pool):
        raise TypeError(f"expected a usmpool.Pool, not {type(pool).__name__}")
    if pool.backend not in ("cuda", "hip"):
        raise ValueError(f"{client} needs a cuda or hip pool, not {pool.backend}")
