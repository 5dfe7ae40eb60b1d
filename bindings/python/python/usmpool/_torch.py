"""Serving PyTorch's CUDA tensors."""

import ctypes
import os
import threading

from . import _native
from ._hooks import address, check_backend

# std::__throw_runtime_error(const char *)
_THROW = "_ZSt21__throw_runtime_errorPKc"
# The hook that runs before a graph capture, from its newest name to its oldest.
_CAPTURE_SETTERS = (
    "set_begin_allocate_to_pool",
    "set_begin_allocate_stream_to_pool",
    "set_capture_begin_fn",
)

_lock = threading.Lock()
_installed: _native.Pool | None = None


def install_torch_allocator(pool: _native.Pool) -> None:
    """Make `pool` PyTorch's CUDA allocator for the life of the process.

    Call it before PyTorch first uses the GPU. Exhaustion is then a `RuntimeError` whose text
    starts with "CUDA out of memory."
    """
    global _installed
    check_backend(pool, "PyTorch")
    import torch

    with _lock:
        if _installed is pool:
            return
        if _installed is not None:
            raise RuntimeError("PyTorch already allocates from another pool")
        allocator = torch.cuda.memory.CUDAPluggableAllocator(
            _native.__file__, "usmpool_torch_alloc", "usmpool_torch_free"
        )
        hooks = allocator.allocator()
        hooks.set_record_stream_fn(address("usmpool_torch_record_stream"))
        hooks.set_reset_fn(address("usmpool_torch_empty_cache"))
        for setter in _CAPTURE_SETTERS:
            if hasattr(hooks, setter):
                getattr(hooks, setter)(address("usmpool_torch_refuse_capture"))
        throw = _find_throw()
        # Binding cannot be undone, so it follows the step that PyTorch may refuse.
        torch.cuda.memory.change_current_allocator(allocator)
        _native.bind_torch(pool, throw)
        _installed = pool


def _find_throw() -> int:
    """Return the function of PyTorch's own C++ runtime that throws a message."""
    try:
        return address(_THROW, ctypes.CDLL("libc10.so", mode=os.RTLD_NOLOAD))
    except (OSError, AttributeError) as error:
        # PyTorch would take a failed allocation for a null pointer, and launch kernels on it.
        raise RuntimeError("usmpool needs a PyTorch that is built with libstdc++") from error
