"""Serving CuPy's arrays."""

import gc
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._hooks import address, check_backend
from ._native import CupyGraphs, CupyStream, Pool

# Each remembered stream is kept alive, so a program that makes many must not keep them all.
_REMEMBERED_STREAMS = 64

_installed: "weakref.WeakKeyDictionary[Pool, weakref.ref[_Allocator]]" = weakref.WeakKeyDictionary()


def install_cupy_allocator(pool: Pool) -> None:
    """Make `pool` CuPy's device allocator. Arrays that exist already keep their memory.

    Exhaustion is then CuPy's `OutOfMemoryError`, which is a `MemoryError`.
    """
    check_backend(pool, "CuPy")
    import cupy

    allocator = _Allocator(pool, cupy.cuda)
    cupy.cuda.set_allocator(allocator.malloc)
    _installed[pool] = weakref.ref(allocator)


class GraphScope:
    """Memory that CuPy's graphs share. No two of them may run at the same time.

    What one has written lasts only until another runs.
    Keep the scope until their last launch has been queued.
    """

    def __init__(self, pool: Pool) -> None:
        check_backend(pool, "CuPy")
        self._pool, self._graphs = pool, CupyGraphs(pool)

    @contextmanager
    def capture(self, *joining: Any) -> Iterator[None]:
        """Surround one capture of the current stream, and of the streams `joining` it."""
        installed = _installed.get(self._pool)
        allocator = installed() if installed else None
        if allocator is None:
            raise RuntimeError("the pool is not CuPy's allocator")
        streams = [allocator.for_stream(stream)[0] for stream in (None, *joining)]
        try:
            self._graphs.begin_capture(streams)
            yield
        finally:
            self._graphs.end_capture()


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
        stream, allocator = self.for_stream()
        pointer = allocator.malloc(size)
        if size and not pointer.ptr:
            stream.check()
        return pointer

    def for_stream(self, stream: Any = None) -> tuple[CupyStream, Any]:
        """Return the entry of a stream of the current device, by default of the current one."""
        device = self._cuda.runtime.getDevice()
        current = self._cuda.get_current_stream() if stream is None else stream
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
            return allocator.for_stream()[0] if allocator else None

        stream = CupyStream(self._pool, device, current, find_current)
        functions = address("usmpool_cupy_alloc"), address("usmpool_cupy_free")
        return stream, self._cuda.memory.CFunctionAllocator(stream.param, *functions, stream)
