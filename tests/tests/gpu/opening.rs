//! Finding the driver, and what each version or a missing piece of it leaves.

use usmpool_providers::conformance::{Outcome, check_backend};
use usmpool_providers::cuda::Cuda;
use usmpool_providers::hip::Hip;
use usmpool_tests::Sandbox;

use crate::*;

/// Runs the conformance suite, which may fail nothing, and returns what it skipped.
fn skipped(gpu: &Gpu, device: usize) -> Vec<&'static str> {
    let mut checks = check_backend(&*gpu.backend, device);
    checks.iter().for_each(|check| assert_ne!(check.outcome, Outcome::Failed, "{check}"));
    assert_eq!(gpu.outstanding_bytes() + gpu.bytes("reserved"), 0);
    checks.retain(|it| {
        it.outcome == Outcome::Skipped && !["purge", "split_merge", "aliasing"].contains(&it.name)
    });
    checks.iter().map(|check| check.name).collect()
}

#[test]
fn every_version_conforms_and_leaves_nothing_behind() {
    let [cuda, hip] = BOTH;
    for (vendor, major) in [(cuda, 12), (cuda, 13), (hip, 5), (hip, 6), (hip, 7)] {
        on(vendor.version(major).devices(2), |gpu| {
            let expected: &[&str] = if major == 5 { &["virtual_memory"] } else { &[] };
            assert_eq!(skipped(&gpu, 1), expected);
            drop(gpu.backend);
            assert_eq!(["contexts", "streams", "events"].map(|it| gpu.control.tally(it)), [0; 3]);
        });
    }
}

#[test]
fn opening_and_making_providers_create_no_context() {
    on(Vendor::Cuda.driver().devices(2).capacity(64 * MIB), |gpu| {
        let devices = gpu.backend.devices().iter().map(|it| (it.name.as_str(), it.native_id));
        assert!(devices.eq([("Simulated CUDA device 0", 0), ("Simulated CUDA device 1", 1)]));
        let [_, device, _] = MemoryKind::ALL.map(|kind| gpu.provider(kind));
        assert_eq!(device.info().total_memory, Some(64 * MIB));
        assert_eq!(gpu.tally("contexts"), 0);

        device.alloc(MIB, 0).unwrap();
        assert_eq!(gpu.tally("contexts"), 1);
        let usage = gpu.backend.memory_usage(0).unwrap();
        assert_eq!((usage.total, usage.free), (Some(64 * MIB), Some(63 * MIB)));
    });
}

fn assert_unavailable(vendor: Vendor, naming: &str) -> Option<i64> {
    let error = open_backend(vendor.name()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains(naming), "{error}");
    error.code()
}

#[test]
fn what_is_missing_is_named() {
    Sandbox::new([]).run(|| {
        assert_unavailable(Vendor::Cuda, "libcuda.so.1");
        assert_unavailable(Vendor::Hip, "libamdhip64.so.7");
        assert_unavailable(Vendor::Hip, "libamdhip64.so.5");
    });
    for (vendor, symbol) in [(Vendor::Cuda, "cuMemAlloc_v2"), (Vendor::Hip, "hipSetDevice")] {
        vendor.driver().without(&[symbol]).run(|_| _ = assert_unavailable(vendor, symbol));
        vendor.driver().devices(0).run(|driver| {
            assert_eq!(assert_unavailable(vendor, "no usable"), Some(100));
            driver.set("devices", 1);
            assert_eq!(open_backend(vendor.name()).unwrap().devices().len(), 1);
        });
    }
}

#[test]
fn the_driver_is_preferred_to_a_stub() {
    // Hiding a symbol makes a separate copy, and without that one it cannot be used.
    let stub = Vendor::Cuda.driver().soname("libcuda.so").without(&["cuMemAlloc_v2"]);
    Sandbox::new([stub, Vendor::Cuda.driver()]).run(|| drop(Cuda::open().unwrap()));
    Vendor::Cuda.driver().soname("libcuda.so").run(|cuda| {
        cuda.fail_always("cuInit", 34);
        assert_eq!(assert_unavailable(Vendor::Cuda, "stub"), Some(34));
    });
}

#[test]
fn a_hip_runtime_that_is_loaded_is_preferred_to_a_newer_one() {
    Sandbox::new([Vendor::Hip.version(7), Vendor::Hip.version(5)]).run(|| {
        let old = Vendor::Hip.control();
        Hip::open().unwrap();
        assert_eq!(old.calls("hipInit"), 1);
    });
}

#[test]
fn opening_one_back_end_leaves_the_other_alone() {
    for [opened, other] in [BOTH, [Vendor::Hip, Vendor::Cuda]] {
        Sandbox::new(BOTH.map(Vendor::driver)).run(|| {
            assert_eq!(open_backend(opened.name()).unwrap().name(), opened.name());
            assert_eq!(other.control().calls("*"), 0);
        });
    }
}

#[test]
fn a_missing_symbol_or_feature_removes_only_its_capability() {
    let [cuda, hip] = BOTH.map(Vendor::driver);
    let cosmetic = ["cuDeviceGetName", "cuGetErrorString", "cuMemGetInfo_v2", "cuMemsetD32Async"];
    let cases: [(Driver, &[&str]); 9] = [
        (cuda.clone().without(&cosmetic), &[]),
        (cuda.clone().without(&["cuStreamAddCallback", "cuMemAdvise", "cuMemPrefetchAsync"]), &[]),
        (cuda.clone().without(&["cuMemSetAccess"]), &["virtual_memory"]),
        (cuda.clone().without(&["cuEventQuery", "cuMemHostAlloc"]), &["host", "streams"]),
        (cuda.clone().set("concurrent-managed", 0), &["hints"]),
        (cuda.set("virtual-memory", 0), &["virtual_memory"]),
        (hip.clone().without(&["hipThreadExchangeStreamCaptureMode", "hipStreamIsCapturing"]), &[]),
        (hip.clone().without(&["hipMemAdvise"]), &["hints"]),
        // HIP would hand out pinned host memory in its place.
        (hip.set("managed", 0), &["shared", "hints"]),
    ];
    for (driver, expected) in cases {
        on(driver, |gpu| assert_eq!(skipped(&gpu, 0), expected));
    }
}

#[test]
fn devices_can_be_chosen() {
    on(Vendor::Hip.driver().devices(3), |gpu| {
        let hip = Hip::with_devices(&[2, 0]).unwrap();
        assert_eq!(hip.native_device(0), Ok(2));
        let block = hip.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap().alloc(1, 0);
        assert_eq!(gpu.block_at(block.unwrap().address).unwrap().device, 2);
        for bad in [&[][..], &[3], &[usize::MAX]] {
            assert_eq!(kind_of(Hip::with_devices(bad)), Some(ErrorKind::InvalidArgument));
        }
    });
}
