//! The simulated drivers catch the mistakes that the other tests rely on them to catch.

use std::os::unix::process::ExitStatusExt;

use usmpool_tests::Sandbox;

use crate::*;

const ALLOC: &str = "cuMemAlloc_v2/hipMalloc";
const FREE: &str = "cuMemFree_v2/hipFree";

/// Makes a call that has to fail with `status` and be the only violation.
unsafe fn assert_refused(gpu: &Gpu, names: &str, arguments: &[usize], status: i32) {
    gpu.expect_violations();
    assert_eq!(unsafe { gpu.native.status(names, arguments) }, status, "{names}");
    assert_eq!(gpu.violations().len(), 1, "{names}");
}

#[test]
fn the_cpu_cannot_touch_device_memory() {
    let output = Sandbox::new([Vendor::Cuda.driver()]).try_run(|| unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        let native = Native::new(Vendor::Cuda);
        native.select_device(0);
        (native.get(ALLOC, &[1]) as *const u8).read_volatile();
    });
    assert_eq!(output.unwrap().status.signal(), Some(libc::SIGSEGV));
}

#[test]
fn a_free_needs_its_context_its_function_and_the_start() {
    on_both(|gpu| unsafe {
        let block = gpu.provider(MemoryKind::Device).alloc(512, 0).unwrap().address;
        if gpu.vendor == Vendor::Cuda {
            assert_refused(&gpu, FREE, &[block], 201);
        }
        gpu.native.select_device(1);
        assert_refused(&gpu, FREE, &[block], 201);
        gpu.native.select_device(0);
        assert_refused(&gpu, "cuMemFreeHost/hipHostFree", &[block], 1);
        assert_refused(&gpu, FREE, &[block + 256], 1);
    });
}

#[test]
fn a_plain_fill_returns_early_and_only_hip_waits_before_freeing() {
    on_both(|gpu| unsafe {
        gpu.native.select_device(0);
        let block = gpu.native.get(ALLOC, &[8]);
        assert_refused(&gpu, "cuMemsetD32Async/hipMemsetD32Async", &[block + 2, 0, 1, 0], 1);
        assert_refused(&gpu, "cuMemsetD8Async/hipMemsetD8Async", &[block, 0, 9, 0], 1);
        gpu.native.call("cuMemsetD8_v2/hipMemset", &[block, 0, 8]);
        assert_eq!(gpu.pending(), 1);
        gpu.native.call(FREE, &[block]);
        assert_eq!(gpu.violations().len(), usize::from(gpu.vendor == Vendor::Cuda));
    });
}

#[test]
fn the_default_stream_holds_up_blocking_streams() {
    on_both(|gpu| unsafe {
        gpu.native.select_device(0);
        let blocking = gpu.native.get("cuStreamCreate/hipStreamCreateWithFlags", &[0]);
        let event = gpu.native.get("cuEventCreate/hipEventCreateWithFlags", &[0]);
        gpu.native.call("cuEventRecord/hipEventRecord", &[event, 0]);
        gpu.stall(0);
        gpu.native.call("cuEventRecord/hipEventRecord", &[event, blocking]);
        gpu.drain();
        assert_eq!(gpu.pending(), 2);
    });
}

#[test]
fn a_callback_may_make_no_call() {
    on_both(|gpu| {
        let (native, stream) = (gpu.native, gpu.stream());
        gpu.expect_violations();
        stream.on_completion(Box::new(move |_| _ = unsafe { native.status(FREE, &[0]) })).unwrap();
        stream.synchronize().unwrap();
        assert!(gpu.violations()[0].contains("in a host callback"));
    });
}

#[test]
fn allocating_polling_or_waiting_ruins_a_capture() {
    on_both(|gpu| unsafe {
        let stream = gpu.stream();
        let (handle, event, mut address) =
            (stream.native_handle(), stream.record().unwrap(), 0usize);
        gpu.native.select_device(0);
        for (call, arguments, status) in [
            (ALLOC, [(&raw mut address).expose_provenance(), 8], 900),
            ("cuEventQuery/hipEventQuery", [event.native_handle(), 0], 900),
            ("cuStreamSynchronize/hipStreamSynchronize", [handle, 0], 900),
            ("cuStreamWaitEvent/hipStreamWaitEvent", [handle, event.native_handle()], 905),
        ] {
            gpu.native.begin_capture(handle);
            assert_refused(&gpu, call, &arguments, status);
            assert_eq!(gpu.native.end_capture(handle), None);
        }
        gpu.native.begin_capture(handle);
        let captured = stream.record().unwrap();
        gpu.native.end_capture(handle).unwrap();
        assert_refused(&gpu, "cuEventQuery/hipEventQuery", &[captured.native_handle()], 907);
    });
}

#[test]
fn mappings_are_whole_and_need_access() {
    on_both(|gpu| unsafe {
        const MAP: &str = "cuMemMap/hipMemMap";
        let provider = gpu.provider(MemoryKind::Device);
        let (mapper, len) = (provider.virtual_memory().unwrap(), 4 * MIB);
        let (range, handle) = (mapper.reserve(len).unwrap(), mapper.create(len).unwrap().handle);
        gpu.native.select_device(0);
        assert_refused(&gpu, MAP, &[range, len / 2, len / 2, handle, 0], 1);
        gpu.native.call(MAP, &[range, len, 0, handle, 0]);
        assert_refused(&gpu, "cuMemsetD8Async/hipMemsetD8Async", &[range, 0, 1, 0], 1);
        assert_refused(&gpu, "cuMemUnmap/hipMemUnmap", &[range, len / 2], 1);
        assert_refused(&gpu, "cuMemAddressFree/hipMemAddressFree", &[range, len], 1);
    });
}
