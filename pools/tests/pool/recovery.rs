//! Each step that a pool takes before it fails, and the error at the end.

use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread;

use usmpool_pools::{Limit, OutOfMemory, Pool, PoolOptions, PoolParams};
use usmpool_providers::ErrorKind;
use usmpool_providers::sim::Sim;

use crate::support::*;

/// Each pooling design with `room` bytes: once on a device that small, once under a limit.
fn cramped(room: usize) -> impl Iterator<Item = (Sim, Pool)> {
    POOLING.into_iter().flat_map(move |params| {
        let limited = PoolOptions::new(params).limit(Limit::new(room));
        [pool_on(sim().capacity(room), params), pool_on(sim(), limited)]
    })
}

#[test]
fn another_threads_cache_is_drained() {
    for (_, pool) in cramped(8 * MIB) {
        let ((filled, is_filled), (done, is_done)) = (mpsc::channel(), mpsc::channel::<()>());
        let pool = &pool;
        thread::scope(move |scope| {
            scope.spawn(move || {
                burst(pool, 20, 512);
                filled.send(()).unwrap();
                is_done.recv().unwrap_err();
            });
            is_filled.recv().unwrap();
            assert!(pool.stats().cached > 0);
            pool.alloc(8 * MIB, 0).unwrap();
            drop(done);
        });
    }
}

#[test]
fn the_empty_slabs_of_other_classes_are_released() {
    for (_, pool) in cramped(4 * MIB) {
        for size in [512, 16 * KIB, 64 * KIB, 1024, MIB, 4 * KIB] {
            burst(&pool, 4 * MIB / size, size);
            burst(&pool, 1, 4 * MIB);
        }
    }
}

#[test]
fn the_last_free_chunk_is_found_in_another_threads_slab() {
    for (_, pool) in cramped(2 * MIB) {
        let mut blocks = alloc_many(&pool, 2 * MIB / 512, 512);
        let last = blocks.swap_remove(1000);
        free(&pool, last);
        assert_eq!(thread::scope(|it| it.spawn(|| pool.alloc(512, 0)).join().unwrap()), Ok(last));
    }
}

#[test]
fn a_freed_block_makes_room_for_a_larger_one() {
    for (sim, pool) in cramped(GIB) {
        burst(&pool, 1, 512 * MIB);
        pool.alloc(768 * MIB, 0).unwrap();
        assert!(sim.outstanding().peak_bytes <= GIB);
    }
}

#[test]
fn the_initial_reservation_makes_room_for_the_whole_limit() {
    for params in [TUNED, SEGMENTS] {
        let options = PoolOptions::new(with(params, |it| it.initial = 256 * MIB));
        let (sim, pool) = pool_on(sim(), options.limit(Limit::new(GIB)));
        pool.alloc(GIB, 0).unwrap();
        assert_eq!(sim.outstanding().peak_bytes, GIB);
    }
}

#[test]
fn every_pool_of_the_device_gives_back_idle_memory_and_no_other_does() {
    for params in POOLING {
        let [sim, elsewhere] = [0; 2].map(|_| Sim::with_options(sim().capacity(32 * MIB)).unwrap());
        let [first, second, stranger] =
            [&sim, &sim, &elsewhere].map(|it| Pool::new(device(it), params).unwrap());
        drop(Pool::new(device(&sim), params));
        [&first, &stranger].into_iter().for_each(|pool| burst(pool, 1, 24 * MIB));
        let limited = PoolOptions::new(params).limit(Limit::new(MIB));
        exhaustion(Pool::new(device(&sim), limited).unwrap().alloc(24 * MIB, 0));
        assert_eq!(first.stats().reserved, 24 * MIB, "that would not have helped");
        second.alloc(24 * MIB, 0).unwrap();
        assert_eq!((first.stats().reserved, stranger.stats().reserved), (0, 24 * MIB));
    }
}

#[test]
fn pools_that_share_a_limit_make_room_for_each_other() {
    let (sim, limit) = (Sim::new(), Limit::new(32 * MIB));
    let pools = POOLING
        .map(|it| Pool::new(device(&sim), PoolOptions::new(it).limit(limit.clone())).unwrap());
    pools.iter().cycle().take(7).for_each(|pool| burst(pool, 1, 24 * MIB));
    pools[1].alloc(24 * MIB, 0).unwrap();
    assert_eq!(exhaustion(pools[0].alloc(24 * MIB, 0)).cause, None);
    assert!(sim.outstanding().peak_bytes <= limit.bytes());
    drop(pools);
    assert_eq!(limit.reserved(), 0);
}

#[test]
fn the_tightest_of_several_limits_binds() {
    let (loose, tight) = (Limit::new(GIB), Limit::new(8 * MIB));
    let options = PoolOptions::new(TUNED).limit(loose.clone()).limit(tight.clone());
    let (_, pool) = pool_on(sim(), options.limit(tight));
    pool.alloc(8 * MIB, 0).unwrap();
    assert_eq!(exhaustion(pool.alloc(1, 0)).limit, Some(8 * MIB));
    assert_eq!(loose.reserved(), 8 * MIB);
}

#[test]
fn the_callback_comes_last_and_may_free_and_retry() {
    for params in POOLING.into_iter().chain([PoolParams::PASS_THROUGH]) {
        let this = Arc::new(OnceLock::<Weak<Pool>>::new());
        let (spare, reports) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
        let handler = {
            let (this, spare, reports) = (this.clone(), spare.clone(), reports.clone());
            move |failure: &OutOfMemory| {
                let pool = this.get().unwrap().upgrade().unwrap();
                assert_eq!(pool.stats().idle, 0);
                reports.lock().unwrap().push((failure.retries, failure.used / MIB));
                spare.lock().unwrap().pop().map(|address| free(&pool, address)).is_some()
            }
        };
        let options = PoolOptions::new(params).on_out_of_memory(Arc::new(handler));
        let pool = Arc::new(pool_on(sim().capacity(48 * MIB), options).1);
        this.set(Arc::downgrade(&pool)).unwrap();

        burst(&pool, 1, 48 * MIB);
        pool.trim(0).unwrap();
        *spare.lock().unwrap() = alloc_many(&pool, 3, 16 * MIB);
        pool.alloc(32 * MIB, 0).unwrap();
        assert_eq!(std::mem::take(&mut *reports.lock().unwrap()), [(0, 48), (1, 32)]);
        assert_eq!(exhaustion(pool.alloc(32 * MIB, 0)).retries, 1);
        assert_eq!(*reports.lock().unwrap(), [(0, 48), (1, 32)]);
    }
}

#[test]
fn the_callback_is_not_asked_about_other_failures() {
    let options = PoolOptions::new(TUNED).on_out_of_memory(Arc::new(|it| panic!("{it}")));
    let subject = Subject::on_sim(sim(), options);
    subject.spy.fail(ErrorKind::Driver, |_| true);
    assert!(subject.pool.alloc(MIB, 0).is_err());
    assert_eq!(subject.spy.seen().calls.total(), 1);
}

#[test]
fn the_error_states_the_request_and_the_pool() {
    let (_, pool) = pool_on(sim(), PoolOptions::new(TUNED).limit(Limit::new(8 * MIB)));
    let blocks = alloc_many(&pool, 8, MIB);
    free_all(&pool, [blocks[1], blocks[2], blocks[5]]);
    let failure = exhaustion(pool.alloc(3 * MIB + 1, 0));
    let OutOfMemory { requested, used, reserved, largest_free_block, limit, .. } = failure;
    assert_eq!(
        [requested, used, reserved, largest_free_block],
        [3 * MIB + 1, 5 * MIB, 8 * MIB, 2 * MIB]
    );
    assert_eq!((limit, &failure.cause, failure.retries), (Some(8 * MIB), &None, 0));
    for number in [requested, used, reserved, largest_free_block] {
        assert!(failure.to_string().contains(&number.to_string()), "{failure}");
    }
    assert_eq!(pool.alloc(largest_free_block, 0), Ok(blocks[1]));
}

#[test]
fn a_full_device_is_exhaustion_with_the_drivers_code() {
    for params in EVERY_DESIGN {
        let (_, pool) = pool_on(sim().capacity(4 * MIB), params);
        pool.alloc(4 * MIB, 0).unwrap();
        for size in [1, MIB, GIB] {
            let failure = exhaustion(pool.alloc(size, 0));
            let cause = failure.cause.unwrap();
            assert_eq!((cause.kind(), cause.code()), (ErrorKind::OutOfMemory, Some(2)));
            assert_eq!((failure.limit, failure.largest_free_block), (None, 0));
        }
    }
}

#[test]
fn a_small_block_does_not_pin_the_segment_of_a_huge_one() {
    for small in [64, 100 * KIB] {
        let subject = Subject::on_sim(sim(), PoolOptions::new(SEGMENTS).limit(Limit::new(GIB)));
        burst(&subject.pool, 1, 512 * MIB);
        let kept = subject.pool.alloc(small, 0).unwrap();
        burst(&subject.pool, 1, 768 * MIB);
        free(&subject.pool, kept);
        subject.assert_trims_to_nothing();
    }
}
