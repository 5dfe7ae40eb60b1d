//! The CUDA and Level Zero providers, on simulated drivers.

use usmpool_providers::cuda::Cuda;
use usmpool_providers::level_zero::LevelZero;
use usmpool_tests::{Control, Vendor};

use crate::MIB;
use crate::c::*;

const KINDS: [(i32, &str); 3] = [(1, "host"), (2, "device"), (3, "shared")];

pub(crate) fn cuda_provider(context: usize, kind: i32) -> Result<usize, i32> {
    unsafe {
        let params = get(|out| umfCUDAMemoryProviderParamsCreate(out))?;
        ok(umfCUDAMemoryProviderParamsSetContext(params, context));
        ok(umfCUDAMemoryProviderParamsSetDevice(params, 1));
        ok(umfCUDAMemoryProviderParamsSetMemoryType(params, kind));
        get(|out| umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, out))
    }
}

/// Host memory takes no device, and the rest is on device 1.
pub(crate) fn level_zero_provider(
    ze: &LevelZero,
    kind: i32,
    set: impl FnOnce(usize) -> i32,
) -> Result<usize, i32> {
    let device = if kind == 1 { 0 } else { ze.native_device(1).unwrap() };
    unsafe {
        let params = get(|out| umfLevelZeroMemoryProviderParamsCreate(out))?;
        ok(umfLevelZeroMemoryProviderParamsSetContext(params, ze.native_context().unwrap()));
        ok(umfLevelZeroMemoryProviderParamsSetDevice(params, device));
        ok(umfLevelZeroMemoryProviderParamsSetMemoryType(params, kind));
        ok(set(params));
        get(|out| umfMemoryProviderCreate(umfLevelZeroMemoryProviderOps(), params, out))
    }
}

fn check_kinds(driver: &Control, context: usize, device: usize, provider: impl Fn(i32) -> usize) {
    for (kind, name) in KINDS {
        let pool =
            Pool::new(unsafe { umfDisjointPoolOps() }, provider(kind), 0, OWN_PROVIDER).unwrap();
        for (size, align) in [(100, 0), (100, 4096), (3 * MIB, 0), (MIB, 2 * MIB)] {
            let address = pool.aligned(size, align).unwrap();
            let block = driver.block_at(address).unwrap();
            assert!(
                address.is_multiple_of(align.max(64))
                    && address + size <= block.address + block.len
            );
            assert_eq!(block.kind, name);
            assert_eq!(
                [POINTER_TYPE, CONTEXT].map(|id| property(address, id)),
                [Ok(kind as usize), Ok(context)]
            );
            if name != "host" {
                assert_eq!((block.device, property(address, DEVICE)), (1, Ok(device)));
            }
            ok(unsafe { umfFree(address) });
        }
        assert_eq!(pool.calloc(1, 100).err(), (name == "device").then_some(NOT_SUPPORTED));
        pool.destroy();
        assert_eq!(driver.outstanding_bytes(), 0);
    }
}

#[test]
fn cuda_serves_all_kinds_in_the_callers_context() {
    Vendor::Cuda.driver().devices(2).capacity(64 * MIB).run(|driver| {
        let cuda = Cuda::open().unwrap();
        let context = cuda.native_context(1).unwrap();
        check_kinds(driver, context, 1, |kind| cuda_provider(context, kind).unwrap());
        assert_eq!([cuda_provider(0, 2), cuda_provider(context, 0)], [Err(INVALID_ARGUMENT); 2]);
        let pool = Pool::disjoint(cuda_provider(context, 2).unwrap());
        assert_eq!((pool.alloc(65 * MIB), native_error()), (Err(OUT_OF_HOST_MEMORY), 2));
    });
}

#[test]
fn cuda_attaches_managed_memory_as_the_flags_say() {
    Vendor::Cuda.driver().run(|driver| unsafe {
        let cuda = Cuda::open().unwrap();
        let params = get(|out| umfCUDAMemoryProviderParamsCreate(out)).unwrap();
        ok(umfCUDAMemoryProviderParamsSetContext(params, cuda.native_context(0).unwrap()));
        ok(umfCUDAMemoryProviderParamsSetDevice(params, 0));
        ok(umfCUDAMemoryProviderParamsSetMemoryType(params, 3));
        for (flags, attached) in [(0, 0), (1, 0), (2, 1)] {
            ok(umfCUDAMemoryProviderParamsSetAllocFlags(params, flags));
            Pool::proxy(new_provider(umfCUDAMemoryProviderOps(), params)).cycle(MIB);
            assert_eq!(driver.tally("attached-to-host"), attached);
        }
    });
}

#[test]
fn cuda_needs_no_stack_of_contexts_and_leaves_the_callers_current() {
    let old = Vendor::Cuda.driver().devices(2).without(&["cuCtxPushCurrent_v2"]);
    old.run(|driver| {
        let cuda = Cuda::open().unwrap();
        let context = cuda.native_context(1).unwrap();
        check_kinds(driver, context, 1, |kind| cuda_provider(context, kind).unwrap());
        let library = unsafe { libloading::Library::new("libcuda.so.1") }.unwrap();
        let current = unsafe { library.get::<extern "C" fn(*mut usize) -> i32>("cuCtxGetCurrent") };
        assert_eq!(get(|out| current.unwrap()(out)), Ok(0));
    });
}

#[test]
fn level_zero_takes_its_loader_and_its_exchange_policy_from_the_environment() {
    Vendor::LevelZero.driver().devices(2).run(|_| {
        let (ze, node) = (LevelZero::open().unwrap(), "params.use_import_export_for_IPC");
        unsafe {
            std::env::set_var("UMF_CONF", format!("umf.provider.default.LEVEL_ZERO.{node}=1"))
        };
        let provider = level_zero_provider(&ze, 2, |_| 0).unwrap();
        let path = std::ffi::CString::new(format!("umf.provider.by_handle.{{}}.{node}")).unwrap();
        assert_eq!(get(|out| unsafe { umfCtlGet(path.as_ptr(), out.cast(), 4, provider) }), Ok(1));
        unsafe { std::env::set_var("UMF_ZE_LOADER_LIB_NAME", "libabsent.so") };
        assert_eq!(level_zero_provider(&ze, 2, |_| 0), Err(7));
    });
}

#[test]
fn without_a_driver_the_dependency_is_unavailable() {
    crate::with_environment(&[], || assert_eq!(cuda_provider(1, 2), Err(7)));
}

#[test]
fn level_zero_serves_all_kinds_in_the_callers_context() {
    Vendor::LevelZero.driver().devices(2).capacity(64 * MIB).set("max-alloc", 8 * MIB).run(
        |driver| {
            let ze = LevelZero::open().unwrap();
            let (context, device) = (ze.native_context().unwrap(), ze.native_device(1).unwrap());
            let plain = |kind| level_zero_provider(&ze, kind, |_| 0).unwrap();
            check_kinds(driver, context, device, plain);
            let no_device =
                |params| unsafe { umfLevelZeroMemoryProviderParamsSetDevice(params, 0) };
            assert_eq!(level_zero_provider(&ze, 2, no_device), Err(INVALID_ARGUMENT));

            // Another provider's idle memory goes first, and the size is past the device's usual limit.
            let (pool, sibling) = (Pool::disjoint(plain(2)), Pool::disjoint(plain(2)));
            sibling.cycle(2 * MIB);
            pool.cycle(64 * MIB);
            assert_eq!(
                (pool.alloc(65 * MIB), native_error()),
                (Err(PROVIDER_SPECIFIC), 0x7000_0003)
            );

            pool.cycle(100);
            driver.shut_down();
            pool.destroy();
        },
    );
}

#[test]
fn level_zero_follows_the_free_policy_and_the_resident_devices() {
    Vendor::LevelZero.driver().devices(2).run(|driver| {
        let ze = LevelZero::open().unwrap();
        let [peer, own] = [0, 1].map(|device| ze.native_device(device).unwrap());
        let provider = level_zero_provider(&ze, 2, |params| unsafe {
            ok(umfLevelZeroMemoryProviderParamsSetFreePolicy(params, 1));
            umfLevelZeroMemoryProviderParamsSetResidentDevices(params, &own, 1)
        });
        let provider = provider.unwrap();
        let change =
            |add| unsafe { umfLevelZeroMemoryProviderResidentDeviceChange(provider, peer, add) };
        let resident = || ["resident-0", "resident-1"].map(|name| driver.tally(name));
        let pool = Pool::proxy(provider);
        pool.alloc(MIB).unwrap();
        assert_eq!(resident(), [0, 1]);
        assert_eq!(([change(true), change(true)], resident()), ([0, INVALID_ARGUMENT], [1, 1]));
        pool.cycle(MIB);
        ok(change(false));
        pool.cycle(MIB);
        assert_eq!((resident(), driver.tally("free-policy-1")), ([2, 3], 2));

        driver.fail_always("zeContextMakeMemoryResident", 0x7000_0001);
        let before = driver.calls("zeContextMakeMemoryResident");
        assert_eq!((pool.alloc(MIB), native_error()), (Err(PROVIDER_SPECIFIC), 0x7000_0001));
        assert_eq!(driver.calls("zeContextMakeMemoryResident"), before + 1);
        assert_eq!(driver.outstanding_bytes(), MIB);
    });
}

#[test]
fn the_providers_kind_counts_before_the_pools_name() {
    Vendor::LevelZero.driver().devices(2).run(|_| {
        unsafe {
            std::env::set_var("USMPOOL_CONFIG", "1;host:1M;device:2M;shared:3M;read_only_shared:5M")
        };
        let ze = LevelZero::open().unwrap();
        for (kind, name, expected) in
            [(1, c"Device", 1), (2, c"any", 2), (3, c"any", 3), (3, c"SharedReadOnly", 5)]
        {
            let pool = Pool::named(level_zero_provider(&ze, kind, |_| 0).unwrap(), name).unwrap();
            assert_eq!(pool.read("params.max_poolable_size"), Ok(expected * MIB));
        }
    });
}
