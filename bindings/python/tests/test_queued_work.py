"""No block is reused or read under work that is still queued, and no hook waits with the GIL."""

import ctypes
import threading
import time
from collections.abc import Callable
from ctypes import c_size_t
from typing import Any

import numpy as np
import pytest
from stand_ins.fake_cupy import Stream
from support import MIB, Cuda, capsule_pointer
from test_frameworks import cupy_on, torch_on

import usmpool

# A deadlock then ends as a violation, in two seconds.
pytestmark = pytest.mark.simulated("cuda", "set devices 3", "set patience-ms 2000")


def by_dlpack(buffer: usmpool.Buffer, stream: int) -> int:
    capsule = buffer.__dlpack__(stream=stream)
    return c_size_t.from_address(capsule_pointer(capsule, b"dltensor")).value


LOANS: list[Callable[[usmpool.Buffer, int], int]] = [
    by_dlpack,
    lambda buffer, _: buffer.__cuda_array_interface__["data"][0],
    lambda buffer, _: buffer.ptr,
]


def test_arrays_are_uploaded_with_their_own_contents() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    stream, device = driver.new_stream(), pool.alloc(4, "uint32")

    def under_the_allocator(value: int) -> np.ndarray:
        with usmpool.numpy_allocator(pool):
            return np.full(1, value, "uint32")

    def as_a_view(value: int) -> np.ndarray:
        array = np.asarray(pool.alloc(1, "uint32", kind="host"))
        array[0] = value
        return array

    for make in under_the_allocator, as_a_view:
        for value in range(4):
            driver.copy(stream, device.ptr + 4 * value, (array := make(value)).ctypes.data)
            del array
        assert np.frombuffer(device.read(), "uint32").tolist() == [0, 1, 2, 3]
        device.write(bytes(16))


def test_a_resized_array_has_what_was_downloaded_into_it() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    with usmpool.numpy_allocator(pool):
        array = np.zeros(1, "uint32")
    driver.fill(driver.new_stream(), array.ctypes.data, 7)
    array.resize(MIB, refcheck=False)
    assert array[:2].tolist() == [7, 0]


def test_a_lent_buffer_is_not_reused_under_a_stream_that_is_gone() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    for lend in LOANS:
        side, buffer = driver.new_stream(), pool.alloc(4)
        driver.fill(side, lend(buffer, side), 1)
        driver.call("cuStreamDestroy_v2", side)
        del buffer
        successor = pool.alloc(4, zero=True)
        driver.command("drain")
        assert successor.read() == bytes(4)
    del successor
    pool.trim()
    assert pool.stats().reserved == 0


def test_pinned_memory_waits_for_every_device_in_use_and_no_other() -> None:
    pool, driver = usmpool.Pool("cuda", "host:limit=2M"), Cuda()
    buffer, result = pool.alloc(2 * MIB, kind="host"), pool.alloc(4, device=1)
    buffer.write(b"mine")
    driver.use_device(1)
    driver.copy(0, result.ptr, buffer.ptr)
    del buffer
    pool.alloc(2 * MIB, kind="host").write(b"next")
    assert result.read() == b"mine"
    assert driver.command("tally contexts") == "2"


def test_reads_and_writes_wait_for_a_borrowers_work() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    side = driver.new_stream()
    for lend in LOANS:
        for kind in "device", "shared", "host":
            buffer = pool.alloc(1, "uint32", kind=kind, zero=True)
            ptr = lend(buffer, side)
            driver.fill(side, ptr, 1)
            assert buffer.read() == b"\1\0\0\0"
            driver.fill(side, ptr, 2)
            assert np.from_dlpack(buffer, device="cpu")[0] == 2
            driver.fill(side, ptr, 3)
            buffer.write(b"\4")
            driver.command("drain")
            assert buffer.read() == b"\4\0\0\0"
    for value, view in enumerate([np.asarray, np.from_dlpack]):
        driver.fill(side, ptr, value)
        assert view(buffer)[0] == value


def test_a_buffer_that_was_never_lent_calls_no_driver() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    repr(pool.alloc(MIB))
    calls = driver.command("calls cu*")
    for _ in range(100):
        repr(pool.alloc(MIB))
    assert (driver.command("calls cu*"), pool.stats().pending) == (calls, 0)


def test_a_loop_that_lends_synchronises_seldom_and_stays_small() -> None:
    driver, rounds = Cuda(), 10_000
    for lend in LOANS:
        pool, before = usmpool.Pool("cuda"), int(driver.command("calls cuCtxSynchronize"))
        for _ in range(rounds):
            lend(pool.alloc(MIB), 1)
        waits = int(driver.command("calls cuCtxSynchronize")) - before
        print(f"{waits} synchronisations, {pool.stats().peak_reserved // MIB} MiB")
        assert 0 < waits <= rounds // 16
        assert pool.stats().peak_reserved <= 128 * MIB
        del pool


def test_cupys_blocks_stay_out_of_reuse_while_a_graph_lives() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    cupy, stream = cupy_on(pool), Stream(driver)
    from_elsewhere = cupy.alloc(MIB)
    default, cupy.stream = cupy.stream, stream
    cupy.alloc(MIB)
    from_before = cupy.alloc(MIB)
    with driver.capture(stream.ptr) as first:
        driver.fill(stream.ptr, cupy.alloc(MIB).ptr, 1)
    with driver.capture(stream.ptr) as second:
        driver.fill(stream.ptr, from_before.ptr, 1)
        del from_before
    with driver.capture(stream.ptr) as third:
        driver.fill(stream.ptr, from_elsewhere.ptr, 1)
        del from_elsewhere

    arrays = []
    for cupy.stream in [stream] * 4 + [default] * 4:
        arrays.append(cupy.alloc(MIB))
        driver.fill(cupy.stream.ptr, arrays[-1].ptr, 2)
        driver.command("drain")
    for graph in first, second, third:
        driver.call("cuGraphLaunch", graph, stream.ptr)
        driver.call("cuGraphExecDestroy", graph)
    assert [driver.read(stream.ptr, array.ptr) for array in arrays] == [2] * 8
    del arrays
    driver.command("drain")
    for _ in range(3):
        pool.trim()
        driver.command("drain")
    assert pool.stats().reserved == 0


def test_a_scope_keeps_the_blocks_of_all_its_graphs() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    scope, graphs = usmpool.GraphScope(pool), []
    with pytest.raises(RuntimeError, match="not CuPy's allocator"), scope.capture():
        pass
    cupy = cupy_on(pool)
    cupy.stream = stream = Stream(driver)
    for _ in range(2):
        with scope.capture(), driver.capture(stream.ptr) as graph:
            driver.fill(stream.ptr, cupy.alloc(8 * MIB).ptr, 1)
        graphs.append(graph)

    array = cupy.alloc(8 * MIB)
    driver.fill(stream.ptr, array.ptr, 2)
    for graph in graphs:
        driver.call("cuGraphLaunch", graph, stream.ptr)
    assert driver.read(stream.ptr, array.ptr) == 2
    del array, scope
    for _ in range(3):
        pool.trim()
        driver.command("drain")
    assert pool.stats().reserved == 0


def test_a_thread_that_never_allocates_also_asks_about_a_capture() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    cupy = cupy_on(pool)
    cupy.stream = Stream(driver)
    arrays = [cupy.alloc(MIB)]
    with driver.capture(cupy.stream.ptr):
        driver.fill(cupy.stream.ptr, ptr := arrays[0].ptr, 1)
        thread = threading.Thread(target=arrays.clear)
        thread.start()
        thread.join()
    assert cupy.alloc(MIB).ptr != ptr


@pytest.mark.parametrize("hook", ["cupy", "torch", "numpy", "empty_cache", "last owner"])
def test_no_hook_waits_with_the_gil(hook: str) -> None:
    pool, driver = usmpool.Pool("cuda", "limit=8M"), Cuda()
    cupy, torch, stream = cupy_on(pool), torch_on(pool), driver.new_stream()

    def with_numpy() -> None:
        with usmpool.numpy_allocator(pool):
            np.empty(8 * MIB, "uint8")

    last_owner = [usmpool.Pool("cuda").alloc(4)]
    last_owner[0].__dlpack__()
    wait: Any = {
        "cupy": lambda: cupy.alloc(8 * MIB),
        "torch": lambda: torch.alloc(8 * MIB),
        "numpy": with_numpy,
        "empty_cache": torch.empty_cache,
        "last owner": last_owner.clear,
    }[hook]
    with_numpy()
    pool.alloc(8 * MIB).__dlpack__()
    finished = []
    # The sleep lets go of the GIL, which the function then has to get back.
    driver.host_function(
        0 if hook == "empty_cache" else stream, lambda: finished.append(time.sleep(0.2))
    )
    wait()
    assert finished == [None]


def test_a_host_function_may_drop_any_owner() -> None:
    pool, driver = usmpool.Pool("cuda"), Cuda()
    cupy, torch = cupy_on(pool), torch_on(pool)
    cupy.stream = stream = Stream(driver)
    with usmpool.numpy_allocator(pool):
        owners: list[object] = [np.ones(10), cupy.alloc(MIB), pool.alloc(MIB).__dlpack__()]
    owners.append(pool.alloc(MIB, kind="shared"))
    tensor = torch.alloc(MIB, stream.ptr)

    def drop_all() -> None:
        owners.clear()
        torch.free(tensor, MIB, stream.ptr)

    driver.host_function(stream.ptr, drop_all)
    driver.call("cuStreamSynchronize", stream.ptr)
    assert (pool.stats().live_blocks, driver.command("violations")) == (0, "")


@pytest.mark.simulated("cuda", "set concurrent-managed 0")
def test_shared_memory_that_is_pinned_says_so() -> None:
    buffer = usmpool.Pool("cuda").alloc(4, kind="shared", zero=True)
    assert buffer.__dlpack_device__() == (3, 0)
    assert ctypes.string_at(buffer.ptr, 4) == bytes(4)
