"""The few calls of usmpool's C API that the measurements here need."""

import ctypes as C
from typing import Any

Handle = C.c_void_p
Size = C.c_size_t
DEVICE = 2
FIELDS = (
    "size used peak_used reserved peak_reserved idle cached pending live metadata "
    "driver_allocations driver_calls"
)


class Failure(Exception):
    """A call returned an error."""


class Descriptor(C.Structure):
    _fields_ = [("size", Size), ("config", C.c_char_p), ("rest", Size * 7)]


class Stats(C.Structure):
    _fields_ = [(name, Size) for name in FIELDS.split()]


class Pool:
    """A pool in a context of its own."""

    def __init__(self, library: str, config: str = "1", backend: str = "sim") -> None:
        self.library = C.CDLL(library)
        self.library.usmpool_last_error_message.restype = C.c_char_p
        self.context = self.make("context_create", backend.encode(), None)
        descriptor = Descriptor(C.sizeof(Descriptor), config.encode())
        self.handle = self.make("pool_create", self.context, C.byref(descriptor))

    def call(self, name: str, *arguments: Any) -> None:
        if getattr(self.library, f"usmpool_{name}")(*arguments):
            raise Failure(self.library.usmpool_last_error_message().decode())

    def make(self, name: str, *arguments: Any) -> Handle:
        result = Handle()
        self.call(name, *arguments, C.byref(result))
        return result

    def stream(self) -> Handle:
        return self.make("stream_create", self.context, Size(0), 0)

    def alloc(self, size: int, stream: Handle | None = None, align: int = 0) -> Handle:
        if stream is None:
            return self.make("alloc_device", self.handle, Size(0), Size(size), Size(align), 0)
        return self.make("stream_alloc", stream, self.handle, DEVICE, Size(size), Size(align), 0)

    def free(self, block: Handle, stream: Handle | None = None) -> None:
        self.call(*(("free", self.handle) if stream is None else ("stream_free", stream)), block)

    def touch(self, block: Handle, stream: Handle) -> None:
        self.call("stream_fill", stream, block, Size(1), b"x", Size(1))

    def stats(self, kind: int = 0) -> Stats:
        stats = Stats(C.sizeof(Stats))
        self.call("pool_get_stats", self.handle, kind, Size(0xFFFF_FFFF), C.byref(stats))
        return stats

    def close(self) -> None:
        self.call("pool_release", self.handle)
        self.call("context_release", self.context)
