//! An import closes with its last user.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use usmpool::{GraphScope, StreamOrder};
use usmpool_test_support::{fork, in_forked_child};

use super::*;

const SIZE: usize = 5 * MIB;

/// Runs `importer` in a second process, on the handle of one block that stays exported.
fn importing(target: Target, config: &str, importer: impl FnOnce(&Context, &IpcHandle)) {
    let exporter = |link: &mut Link| {
        let pool = target.pool(config);
        let block = filled(&pool, SIZE, 1);
        let export = pool.export_ipc(block.ptr()).unwrap();
        send(link, export.handle());
        link.meet();
    };
    target.pair(exporter, |link| {
        importer(&target.context(), &receive(link));
        link.meet();
    });
}

/// Whether anything of another process's is mapped, or open in the driver.
fn has_open(target: Target) -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:")
        || target.0.is_some_and(|vendor| vendor.control().tally("opened") > 0)
}

#[test]
fn the_memory_closes_with_its_last_import_and_opens_again() {
    everywhere(|target, config| {
        importing(target, config, |context, handle| {
            for _ in 0..2 {
                let [first, last] = [0; 2].map(|_| context.open_ipc(handle, 0).unwrap());
                drop(first);
                assert_holds(&last, SIZE, 1);
                assert!(has_open(target));
                drop(last);
                assert!(!has_open(target));
            }
        });
    });
}

#[test]
fn threads_that_open_and_drop_at_once_never_lose_their_memory() {
    everywhere(|target, config| {
        importing(target, config, |context, handle| {
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        (0..50).for_each(|_| {
                            assert_holds(&context.open_ipc(handle, 0).unwrap(), 512, 1)
                        })
                    });
                }
            });
            assert!(!has_open(target));
        });
    });
}

#[test]
fn a_child_that_is_forked_while_others_open_and_close_can_open() {
    on_system(|target| {
        importing(target, "vmm=on", |context, handle| {
            let is_done = AtomicBool::new(false);
            let open = || assert_holds(&context.open_ipc(handle, 0).unwrap(), 512, 1);
            let works = |_| fork(open).wait_for(Duration::from_secs(20)).success();
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        while !is_done.load(Relaxed) {
                            open();
                        }
                    });
                }
                let outcome = catch_unwind(AssertUnwindSafe(|| (0..100).all(works)));
                is_done.store(true, Relaxed);
                assert!(outcome.unwrap());
            });
        });
    });
}

#[test]
fn an_import_that_is_dropped_in_a_callback_closes_outside_it() {
    everywhere(|target, config| {
        importing(target, config, |context, handle| {
            let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
            let import = context.open_ipc(handle, 0).unwrap();
            stream.on_completion(move |_| drop(import)).unwrap();
            stream.synchronize().unwrap();
            let start = Instant::now();
            while has_open(target) {
                assert!(start.elapsed() < Link::PATIENCE);
                std::thread::sleep(Duration::from_millis(1));
            }
            // Waits for the other thread to finish.
            assert_eq!(context.trim_imports(), 0);
        });
    });
}

#[test]
fn an_import_that_is_dropped_in_a_capture_closes_after_it() {
    on_driver(Vendor::Cuda.driver(), |target| {
        importing(target, "vmm=on", |context, handle| {
            let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
            let import = context.open_ipc(handle, 0).unwrap();
            let (scope, calls) = (GraphScope::begin([&stream]).unwrap(), target.calls());
            drop(import);
            assert_eq!(target.calls(), calls);
            drop(scope);
            assert!(!has_open(target));
        });
    });
}

#[test]
fn what_the_driver_refuses_to_close_is_counted_and_tried_again() {
    let cases = [
        (Vendor::Cuda, "vmm=off", "cuIpcClose*", 1),
        (Vendor::Cuda, "vmm=on", "cuMemUnmap", 3),
        (Vendor::Cuda, "vmm=on", "cuMemRelease", 3),
        (Vendor::Cuda, "vmm=on", "cuMemAddressFree", 0),
        (Vendor::Hip, "vmm=off", "hipIpcClose*", 1),
        (Vendor::Hip, "vmm=on", "hipMemUnmap", 3),
        (Vendor::LevelZero, "vmm=on", "zeMemCloseIpcHandle", 1),
    ];
    for (vendor, config, function, left) in cases {
        on_driver(vendor.driver(), |target| {
            importing(target, config, |context, handle| {
                let control = vendor.control();
                let retries: [&dyn Fn(); 2] = [&|| assert_eq!(context.trim_imports(), 0), &|| {
                    assert_holds(&context.open_ipc(handle, 0).unwrap(), SIZE, 1)
                }];
                for retry in retries {
                    let import = context.open_ipc(handle, 0).unwrap();
                    control.fail_always(function, 999);
                    drop(import);
                    assert_eq!(context.trim_imports(), left, "{function}");
                    assert!(has_open(target));
                    control.stop_failing();
                    retry();
                    assert!(!has_open(target));
                    assert_eq!(control.bytes("reserved"), 0);
                }
            });
        });
    }
}

#[test]
fn a_forked_child_that_drops_an_import_calls_no_driver_and_spares_its_parent() {
    everywhere(|target, config| {
        importing(target, config, |context, handle| {
            let mut import = Some(context.open_ipc(handle, 0).unwrap());
            in_forked_child(|| {
                drop(import.take());
                // Only `system` can unmap in a child. A driver's memory is still the parent's.
                assert_eq!(context.trim_imports() == 0, target == Target::SYSTEM);
            });
            assert_holds(&import.unwrap(), SIZE, 1);
        });
    });
}
