//! Giving memory back from other threads, and at the end of the process.

use std::sync::{Mutex, OnceLock};
use std::thread;

use usmpool::{UsmBlock, UsmPool};
use usmpool_tests::Native;

use crate::*;

/// A small and a large block of each kind.
fn blocks(vendor: Vendor, pool: &UsmPool, device: usize) -> Vec<UsmBlock> {
    let take = |kind, size| UsmBlock::new(pool, Memory::of_kind(kind, device), size, 0).unwrap();
    kinds(vendor).iter().flat_map(|&kind| [take(kind, 100), take(kind, 5 * MIB)]).collect()
}

#[test]
fn memory_goes_back_to_its_own_context_whichever_is_current() {
    for vendor in Vendor::ALL {
        on(vendor.driver().devices(2), |control| {
            let has_current = matches!(vendor, Vendor::Cuda | Vendor::Hip);
            let native = has_current.then(|| Native::new(vendor));
            for (config, current) in configs().iter().flat_map(|it| [(it, None), (it, Some(0))]) {
                let pool = open(vendor, config.clone()).default_pool().clone();
                let (freed, leaked) = (blocks(vendor, &pool, 1), blocks(vendor, &pool, 1));
                leaked.into_iter().for_each(|block| _ = block.into_ptr());
                let give_back = move || {
                    native.zip(current).inspect(|(native, device)| native.select_device(*device));
                    let before = native.map(|it| it.current());
                    drop(freed);
                    pool.trim(0).unwrap();
                    assert_eq!(pool.release().unwrap().len(), kinds(vendor).len());
                    assert_eq!(native.map(|it| it.current()), before);
                };
                thread::spawn(give_back).join().unwrap();
                assert_nothing_outstanding(control);
            }
        });
    }
}

static POOLS: Mutex<Vec<(Context, Vec<UsmBlock>)>> = Mutex::new(Vec::new());

/// Leaves [`POOLS`] with live, cached and idle memory, and the driver shut down.
fn prepare_exit(vendor: Vendor, control: &Control) {
    for config in configs() {
        let context = open(vendor, config);
        let take = || blocks(vendor, context.default_pool(), 0);
        let live = take();
        thread::scope(|scope| scope.spawn(|| drop(take())).join().unwrap());
        drop(take());
        POOLS.lock().unwrap().push((context, live));
    }
    control.shut_down();
}

#[test]
fn an_exit_with_static_pools_makes_no_driver_call() {
    static CALLS: OnceLock<(Control, usize)> = OnceLock::new();
    extern "C" fn after_all_other_handlers() {
        let (control, calls) = CALLS.get().unwrap();
        assert_eq!(control.calls("*"), *calls);
    }
    for vendor in Vendor::ALL {
        vendor.run(|control| {
            assert_eq!(unsafe { libc::atexit(after_all_other_handlers) }, 0);
            prepare_exit(vendor, control);
            assert!(control.calls("*") > 0 && control.outstanding_bytes() > 0);
            CALLS.set((*control, control.calls("*"))).unwrap();
        });
    }
}

#[test]
fn an_exit_handler_can_destroy_pools_after_the_driver_has_shut_down() {
    extern "C" fn destroy_pools() {
        for (context, live) in POOLS.lock().unwrap().drain(..) {
            let pool = context.default_pool().clone();
            assert!(pool.alloc(DEVICE, 64 * MIB, 0).is_err());
            drop((context, live));
            assert_eq!(pool.release(), Some(vec![]));
        }
    }
    for vendor in Vendor::ALL {
        vendor.run(|control| {
            prepare_exit(vendor, control);
            assert_eq!(unsafe { libc::atexit(destroy_pools) }, 0);
        });
    }
}

#[test]
fn blocks_stay_pending_behind_a_hip_stream_that_has_gone() {
    on(Vendor::Hip.driver(), |control| unsafe {
        let (context, native) =
            (open(Vendor::Hip, Config::default()), usmpool_tests::Native::new(Vendor::Hip));
        let (pool, order) = (context.default_pool(), usmpool::StreamOrder::InOrder);
        let theirs = native.get("hipStreamCreateWithFlags", &[1]);
        for stream in [context.create_stream(0, order), context.adopt_stream(0, theirs, order)] {
            let stream = stream.unwrap();
            let block = pool.alloc_on(&stream, DEVICE, MIB, 0).unwrap();
            stream.fill(block, MIB, &[1]).and_then(|()| stream.free(block)).unwrap();
        }
        native.call("hipStreamDestroy", &[theirs]);
        assert!(pool.stats().pending() > 0);
        control.drain();
        pool.trim(0).unwrap();
        assert_eq!((pool.stats().reserved(), control.tally("streams")), (0, 0));
    });
}
