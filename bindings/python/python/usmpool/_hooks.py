"""What the allocation hooks share."""

import ctypes
import threading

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


def is_python_thread() -> bool:
    """Return whether `threading` started this thread. It did not start one of a driver."""
    ident = threading.get_ident()
    # A thread that only called `current_thread` is listed too, as a dummy.
    return any(
        thread.ident == ident and type(thread).__name__ != "_DummyThread"
        for thread in threading.enumerate()
    )
