//! Blocks that are larger than the device's `maxMemAllocSize`.

use usmpool::{Context, Memory};
use usmpool_providers::StreamOrder;

use super::*;

const VARIABLE: &str = "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS";
const MAX: usize = 8 * MIB;

/// Runs `body` on a device of 64 MiB, with the variable set to `value`.
fn run(driver: Driver, value: &str, body: impl FnOnce(&Control)) {
    driver.set("max-alloc", MAX).capacity(64 * MIB).run(|ze| {
        // SAFETY: the process's only other thread waits for this test.
        unsafe { std::env::set_var(VARIABLE, value) };
        body(ze);
    });
}

fn open_relaxed(relaxed: bool) -> LevelZero {
    LevelZero::open_with(LevelZeroOptions::default().relaxed_limits(relaxed)).unwrap()
}

#[test]
fn it_binds_unless_the_user_lifts_it() {
    for (value, backend) in [("", open as fn() -> _), ("0", open), ("1", || open_relaxed(false))] {
        run(current(), value, |_| {
            for kind in MemoryKind::ALL {
                let provider = provider(&backend(), kind);
                assert_eq!(provider.info().max_allocation, MAX);
                provider.alloc(MAX, 0).unwrap();
                let error = provider.alloc(MAX + 1, 0).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidArgument);
                assert!(error.message().contains(VARIABLE), "{error}");
            }
        });
    }
}

#[test]
fn the_option_or_the_variable_lifts_it_with_either_extension() {
    for driver in [current(), old()] {
        for (value, backend) in [("1", open as fn() -> _), ("0", || open_relaxed(true))] {
            run(driver.clone(), value, |_| {
                let backend = backend();
                assert_eq!(provider(&backend, MemoryKind::Device).info().max_allocation, 64 * MIB);
                for kind in MemoryKind::ALL {
                    provider(&backend, kind).alloc(2 * MAX, 0).unwrap();
                }
            });
        }
    }
}

#[test]
fn the_driver_keeps_it_without_the_extension() {
    run(current().set("extensions", 0), "1", |_| {
        let device = provider(&open(), MemoryKind::Device);
        assert_eq!(device.info().max_allocation, MAX);
        let too_large = kind_and_code(device.alloc(MAX + 1, 0));
        assert_eq!(too_large, (ErrorKind::OutOfMemory, Some(UNSUPPORTED_SIZE)));
    });
}

#[test]
fn a_variable_that_is_no_number_is_named() {
    run(current(), "yes", |_| {
        let error = LevelZero::open().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(VARIABLE));
    });
}

#[test]
fn a_pool_makes_no_larger_block_out_of_granules_unless_it_is_lifted() {
    for (value, is_lifted) in [("", false), ("1", true)] {
        run(current(), value, |ze| {
            let context = Context::open("level-zero").unwrap();
            let (pool, device) = (context.default_pool(), Memory::device(0));
            let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
            // The second round finds enough idle granules side by side.
            for _ in 0..2 {
                let plain = pool.alloc(device, MAX + 1, 0);
                let ordered = pool.alloc_on(&stream, device, MAX + 1, 0);
                for outcome in [plain, ordered] {
                    // SAFETY: nothing uses it.
                    let outcome = outcome.map(|ptr| unsafe { pool.free(ptr) }.unwrap());
                    let refusal = outcome.err().map(|it| it.provider_error().unwrap().kind());
                    assert_eq!(refusal, (!is_lifted).then_some(ErrorKind::InvalidArgument));
                }
                for ptr in [(); 3].map(|()| pool.alloc(device, MAX, 0).unwrap()) {
                    // SAFETY: nothing uses it.
                    unsafe { pool.free(ptr) }.unwrap();
                }
            }
            assert!(ze.calls("zePhysicalMemCreate") > 0);
            assert!(pool.alloc(device, 65 * MIB, 0).unwrap_err().is_out_of_memory());
        });
    }
}
