"""Serving CuPy's arrays."""

import gc
import threading
import weakref
from collections import OrderedDict
from typing import Any

from ._hooks import address, check_backend
from ._native import CupyStream, Pool

# Each remembered stream is kept alive, so a program that makes many must not keep them all.
_REMEMBERED_STREAMS = 64


def install_cupy_allocator(pool: Pool) -> None:
    """Make `pool` CuPy's device allocator. Arrays that exist already keep their memory.

    Exhaustion is then CuPy's `OutOfMemoryError`, which is a `MemoryError`.
    """
    check_backend(pool, "CuPy")
    import cupy

    cupy.cuda.set_allocator(_Allocator(pool, cupy.cuda).malloc)


class _Allocator(threading.local):
    """One thread's `CFunctionAllocator` for each stream."""

    def __init__(self, pool: Pool, cuda: Any) -> None:
        self._pool = pool
        self._cuda = cuda
        self._streams: OrderedDict[tuple[int, int], tuple[CupyStream, Any]] = OrderedDict()

    def malloc(self, size: int) -> Any:
        try:
            return self._try_malloc(size)
        except MemoryError:
            # Arrays in reference cycles may hold what is missing.
            gc.collect()
        try:
            return self._try_malloc(size)
        except MemoryError as error:
            used = self._pool.stats("device", self._cuda.runtime.getDevice()).used
            raise self._cuda.memory.OutOfMemoryError(size, used) from error

    def _try_malloc(self, size: int) -> Any:
        stream, allocator = self._for_current_stream()
        pointer = allocator.malloc(size)
        if size and not pointer.ptr:
            stream.check()
        return pointer

    def _for_current_stream(self) -> tuple[CupyStream, Any]:
        device, current = self._cuda.runtime.getDevice(), self._cuda.get_current_stream()
        key = (device, current.ptr)
        entry = self._streams.pop(key, None) or self._adopt(device, current)
        self._streams[key] = entry
        if len(self._streams) > _REMEMBERED_STREAMS:
            # In one step, since a collection may free an array at any point and come here again.
            self._streams.popitem(last=False)
        return entry

    def _adopt(self, device: int, current: Any) -> tuple[CupyStream, Any]:
        # The collector cannot see a cycle that goes through the extension.
        this = weakref.ref(self)

        def find_current() -> CupyStream | None:
            allocator = this()
            return allocator._for_current_stream()[0] if allocator else None

        stream = CupyStream(self._pool, device, current, find_current)
        functions = address("usmpool_cupy_alloc"), address("usmpool_cupy_free")
        return stream, self._cuda.memory.CFunctionAllocator(stream.param, *functions, stream)
