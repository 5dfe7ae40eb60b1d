"""The part of CuPy that installs and calls an allocator."""

from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_int, c_size_t, c_void_p
from types import SimpleNamespace

from support import Cuda

PER_THREAD_STREAM = 2


class OutOfMemoryError(MemoryError):
    def __init__(self, size: int, total: int) -> None:
        super().__init__(f"{size} bytes with {total} in use")


class Stream:
    def __init__(self, driver: Cuda) -> None:
        self._driver, self.ptr = driver, driver.new_stream()

    def __del__(self) -> None:
        self._driver.call("cuStreamDestroy_v2", self.ptr)


class Memory:
    """Like CuPy's, it keeps the GIL, does not check for null, and does not hold its allocator."""

    def __init__(self, size: int, param: int, malloc: int, free: int, device: int) -> None:
        self._free = PYFUNCTYPE(None, c_void_p, c_void_p, c_int)(free)
        self._param, self._device = param, device
        call = PYFUNCTYPE(c_size_t, c_void_p, c_size_t, c_int)(malloc)
        self.ptr = call(param, size, device) if size else 0

    def __del__(self) -> None:
        if self.ptr:
            self._free(self._param, self.ptr, self._device)


class Cupy:
    def __init__(self) -> None:
        self.device, self.stream = 0, SimpleNamespace(ptr=0)
        self.cuda = SimpleNamespace(
            set_allocator=self._use,
            get_current_stream=lambda: self.stream,
            runtime=SimpleNamespace(getDevice=lambda: self.device),
            memory=SimpleNamespace(
                CFunctionAllocator=self._allocator, OutOfMemoryError=OutOfMemoryError
            ),
        )

    def _use(self, malloc: Callable[[int], Memory]) -> None:
        self.alloc = malloc

    def _allocator(self, param: int, malloc: int, free: int, owner: object) -> SimpleNamespace:
        return SimpleNamespace(
            owner=owner, malloc=lambda size: Memory(size, param, malloc, free, self.device)
        )
