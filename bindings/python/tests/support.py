"""What the tests share."""

import ctypes
import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

MIB = 1 << 20
SONAMES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}


def run_script(source: str) -> str:
    """Run it in a new interpreter, which has to end cleanly, and return what it printed."""
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stderr) == (0, ""), child.stderr
    return child.stdout


def capsule_pointer(capsule: object, name: bytes) -> int:
    prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


class Cuda:
    """The simulated driver, used as a framework uses the real one."""

    def __init__(self, device: int = 0) -> None:
        self._library = ctypes.CDLL(SONAMES["cuda"])
        self._host_functions: list[object] = []
        self.call("cuInit", 0)
        self.use_device(device)

    def call(self, function: str, *arguments: Any) -> None:
        wide = [c_size_t(it) if isinstance(it, int) else it for it in arguments]
        assert getattr(self._library, function)(*wide) == 0, function

    def command(self, line: str) -> str:
        answers = []
        reply = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)(
            lambda _, text, size: answers.append(ctypes.string_at(text, size).decode())
        )
        self._library.simdrv_command(line.encode(), reply, None)
        return answers[0]

    def use_device(self, device: int) -> None:
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def new_stream(self) -> int:
        """Return a stream that does not synchronise with the default one."""
        stream = c_size_t()
        self.call("cuStreamCreate", byref(stream), 1)
        return stream.value

    def fill(self, stream: int, ptr: int, value: int) -> None:
        """Queue a write of the word at `ptr`."""
        self.call("cuMemsetD32Async", ptr, value, 1, stream)

    def copy(self, stream: int, destination: int, source: int) -> None:
        self.call("cuMemcpyDtoDAsync_v2", destination, source, 4, stream)

    def read(self, stream: int, ptr: int) -> int:
        """Return the word at `ptr`, after the stream's work."""
        word = c_uint()
        self.call("cuMemcpyDtoHAsync_v2", byref(word), ptr, 4, stream)
        self.call("cuStreamSynchronize", stream)
        return word.value

    def host_function(self, stream: int, function: Callable[[], None]) -> None:
        """Queue a function that needs the GIL. The driver's thread runs it."""
        self._host_functions.append(CFUNCTYPE(None, c_void_p)(lambda _: function()))
        self.call("cuLaunchHostFunc", stream, self._host_functions[-1], 0)

    @contextmanager
    def capture(self, stream: int) -> Iterator[c_size_t]:
        """Capture the stream's work, and give a handle that then names the executable graph."""
        graph, executable = c_size_t(), c_size_t()
        self.call("cuStreamBeginCapture_v2", stream, 0)
        yield executable
        self.call("cuStreamEndCapture", stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, 0)
        self.call("cuGraphDestroy", graph)
