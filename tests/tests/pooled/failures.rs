//! A full device and a lost one.

use usmpool::providers::ErrorKind;
use usmpool::{DeviceBuffer, Error, UsmBlock, UsmPool};

use crate::*;

fn kind_and_code(error: &Error) -> (ErrorKind, Option<i64>) {
    let cause = error.provider_error().unwrap_or_else(|| panic!("not the driver's: {error}"));
    (cause.kind(), cause.code())
}

#[test]
fn a_full_device_is_exhaustion_with_the_drivers_code_once_no_pool_has_idle_memory() {
    for (vendor, code) in Vendor::ALL.into_iter().zip([2, 2, 0x7000_0003, 4]) {
        on(vendor.driver().capacity(32 * MIB), |_| {
            for config in configs() {
                let context = open(vendor, config.clone());
                let (pool, sibling) =
                    (context.default_pool(), UsmPool::new(&context, config).unwrap());
                let take = |pool, size| UsmBlock::new(pool, DEVICE, size, 0);
                drop([pool, &sibling].map(|it| [100, 4 * MIB].map(|size| take(it, size).unwrap())));

                let held = [0; 4].map(|_| take(pool, 8 * MIB).unwrap());
                for size in [100, 8 * MIB] {
                    let error = take(pool, size).unwrap_err();
                    assert!(error.is_out_of_memory(), "{error}");
                    assert_eq!(kind_and_code(&error), (ErrorKind::OutOfMemory, Some(code)));
                }
                drop(held);
                let too_long = take(pool, 64 * MIB).unwrap_err();
                assert!(too_long.is_out_of_memory(), "{too_long}");
                take(&sibling, 8 * MIB).unwrap();
            }
        });
    }
}

#[test]
fn a_lost_device_is_its_own_error_and_spares_the_others() {
    for (vendor, code) in Vendor::ALL.into_iter().zip([700, 700, 0x7000_0001, 6]) {
        vendor.driver().devices(2).lazy().run(|control| {
            let pairs = configs().map(|config| {
                let pool = open(vendor, config).default_pool().clone();
                [0, 1].map(|it| DeviceBuffer::from_slice(&pool, it, &sample(100, 0)).unwrap())
            });
            control.lose_device(1);
            for [spared, mut lost] in pairs {
                let errors = [
                    DeviceBuffer::<u8>::zeroed(lost.pool(), 1, 64 * MIB).unwrap_err(),
                    lost.to_vec().unwrap_err(),
                    lost.fill(.., 1).unwrap_err(),
                    lost.resize(200).unwrap_err(),
                ];
                for error in errors {
                    assert_eq!(kind_and_code(&error), (ErrorKind::DeviceLost, Some(code)));
                }
                assert_eq!(spared.to_vec().unwrap(), sample(100, 0));
                let address = spared.ptr().address();
                drop((spared, lost));
                assert_eq!(control.block_at(address), None);
            }
        });
    }
}

#[test]
fn memory_that_can_be_neither_prepared_nor_given_back_is_counted_and_tried_again() {
    const PREPARING: &str = "cuMemSetAccess|hipMemSetAccess|zeContextMakeMemoryResident";
    const UNDOING: &str = "cuMemUnmap|hipMemUnmap|zeVirtualMemUnmap|zeMemFree*";
    let granules = [Vendor::Cuda, Vendor::Hip, Vendor::LevelZero].map(|vendor| (vendor, "vmm=on"));
    for (vendor, config) in granules.into_iter().chain([(Vendor::LevelZero, "vmm=off")]) {
        vendor.driver().run(|control| {
            let context = open(vendor, config.parse().unwrap());
            let pool = context.default_pool();
            control.fail_always(&format!("{PREPARING}|{UNDOING}"), 999);
            pool.alloc(DEVICE, 8 * MIB, 0).unwrap_err();
            assert!(pool.trim(0).is_err() && pool.stats().reserved() > 0);
            assert_eq!(pool.stats().reserved(), control.bytes("device"));
            control.stop_failing();
            drop(UsmBlock::new(pool, DEVICE, 8 * MIB, 0).unwrap());
            pool.trim(0).unwrap();
            assert_eq!([pool.stats().reserved(), control.bytes("device")], [0; 2]);
        });
    }
}
