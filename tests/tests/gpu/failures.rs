//! Exhaustion, lost devices, and a failure of each call in turn.

use std::sync::mpsc;

use usmpool_providers::Result;

use crate::*;

#[test]
fn a_full_device_is_exhaustion_with_the_drivers_code() {
    for vendor in BOTH {
        on(vendor.driver().capacity(4 * MIB), |gpu| unsafe {
            let provider = gpu.provider(MemoryKind::Device);
            let block = provider.alloc(3 * MIB, 0).unwrap();
            let granule = provider.virtual_memory().unwrap().create(2 * MIB);
            for error in [provider.alloc(2 * MIB, 0).unwrap_err(), granule.unwrap_err()] {
                assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(2)));
                assert!(error.message().ends_with(": out of memory"), "{error}");
            }
            if vendor == Vendor::Hip {
                assert_eq!(gpu.native.status("hipGetLastError", &[]), 0);
            }
            provider.free(block).unwrap();
            provider.alloc(4 * MIB, 0).unwrap();
        });
    }
}

#[test]
fn codes_are_sorted_into_kinds_and_unknown_ones_are_kept() {
    on(Vendor::Cuda.driver(), |gpu| {
        let sticky = [226, 700, 702, 714, 715, 716, 717, 718, 719, 721, 810, 911];
        let others = [
            (801, ErrorKind::Unsupported),
            (1, ErrorKind::InvalidArgument),
            (12345, ErrorKind::Driver),
        ];
        for (code, kind) in sticky.map(|it| (it, ErrorKind::DeviceLost)).into_iter().chain(others) {
            gpu.fail_next("cuMemAlloc_v2", code);
            let error = gpu.provider(MemoryKind::Device).alloc(1, 0).unwrap_err();
            assert_eq!((error.kind(), error.code()), (kind, Some(code)));
        }
    });
}

#[test]
fn a_lost_device_ends_waits_and_callbacks_with_an_error() {
    on_both(|gpu| {
        let (provider, stream) = (gpu.provider(MemoryKind::Device), gpu.stream());
        let (sender, receiver) = mpsc::channel();
        gpu.stall_all();
        let event = stream.record().unwrap();
        stream.on_completion(Box::new(move |it| sender.send(it).unwrap())).unwrap();
        let waiter = std::thread::spawn(move || event.synchronize());
        while gpu.calls_of("cuEventSynchronize/hipEventSynchronize") == 0 {}
        gpu.lose_device(0);

        let later = provider.alloc(1, 0).map(drop);
        for result in [waiter.join().unwrap(), receiver.recv().unwrap(), later] {
            let error = result.unwrap_err();
            assert_eq!((error.kind(), error.code()), (ErrorKind::DeviceLost, Some(700)));
        }
        gpu.backend.provider(MemoryKind::Device, 1, AllocFlags::NONE).unwrap().alloc(1, 0).unwrap();
    });
}

/// Calls that fail with this code, and are then made again.
const CODE: i64 = 999;

fn retried<T>(mut call: impl FnMut() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert_eq!(error.code(), Some(CODE), "{error}");
        call().unwrap()
    })
}

/// Returns the last thing that holds the context.
fn use_everything(name: &str) -> Arc<dyn DriverStream> {
    let backend = retried(|| open_backend(name));
    let stream = retried(|| backend.streams().unwrap().create_stream(1, StreamOrder::InOrder));
    for kind in MemoryKind::ALL {
        let provider = retried(|| backend.provider(kind, 1, AllocFlags::NONE));
        let (block, mut bytes) = (retried(|| provider.alloc(12, 4096)), [0; 12]);
        let transfer = provider.transfer().unwrap();
        unsafe {
            retried(|| transfer.fill(block.address, 12, b"abc"));
            retried(|| stream.fill(block.address, 3, b"x"));
            retried(|| stream.on_completion(Box::new(drop)));
            let event = retried(|| stream.record());
            retried(|| event.synchronize());
            retried(|| transfer.read(&mut bytes, block.address));
            assert_eq!(&bytes, b"xxxabcabcabc");
            retried(|| provider.free(block));
            let Some(mapper) = provider.virtual_memory() else { continue };
            let range = retried(|| mapper.reserve(2 * MIB));
            let mut granule = retried(|| mapper.create(2 * MIB));
            retried(|| mapper.map(&mut granule, range));
            retried(|| mapper.unmap(&mut granule, range));
            retried(|| mapper.release(&granule));
            retried(|| mapper.unreserve(range, 2 * MIB));
        }
    }
    stream
}

#[test]
fn after_any_one_failure_the_call_can_be_repeated_and_nothing_leaks() {
    // All but the calls that only undo something, whose failure nobody can act on.
    let calls = "cuInit|cuDeviceGet*|cuDeviceTotal*|cuDevicePrimaryCtxRetain|cuCtxPush*|cuMem*|\
        cuStreamCreate|cuStreamSync*|cuStreamIs*|cuStreamAdd*|cuEventCr*|cuEventRec*|cuEventSy*/\
        hipInit|hipGetDevice*|hipDevice*|hipMalloc*|hipHost*|hipFree|hipMem*|hipStreamCreate*|\
        hipStreamSync*|hipStreamIs*|hipStreamAdd*|hipEventCreate*|hipEventRec*|hipEventSync*";
    for vendor in BOTH {
        vendor.driver().devices(2).lazy().run(|driver| {
            let native = Native::new(vendor);
            for nth in 1.. {
                driver.fail_nth(native.name(calls), nth, CODE);
                let stream = use_everything(vendor.name());
                let was_past_the_end = driver.stop_failing();
                drop(stream);
                assert_eq!(driver.outstanding_bytes() + driver.bytes("reserved"), 0, "call {nth}");
                assert_eq!(["contexts", "streams", "events"].map(|it| driver.tally(it)), [0; 3]);
                assert_eq!(native.current(), 0);
                if was_past_the_end {
                    return assert!(nth > 50);
                }
            }
        });
    }
}

#[test]
fn a_blocking_copy_has_ended_when_it_returns_however_often_its_wait_fails() {
    on_both(|gpu| unsafe {
        let provider = gpu.provider(MemoryKind::Device);
        let block = provider.alloc(8, 0).unwrap().address;
        gpu.fail_always(gpu.native.name("cuStreamSynchronize/hipStreamSynchronize"), CODE);
        let error = provider.transfer().unwrap().copy(block, block + 4, 4).unwrap_err();
        assert_eq!((error.code(), gpu.pending()), (Some(CODE), 0));
    });
}
