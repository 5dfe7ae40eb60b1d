//! Pending blocks under trims, exhaustion, dropped streams and failures.

use std::thread;

use crate::*;

#[test]
fn the_statistics_follow_a_block_from_live_to_pending_and_back() {
    on_each(POOLED, |rig, size| {
        let figures = || {
            let stats = rig.pool.stats().of(DEVICE);
            (stats.live_blocks, stats.used, stats.pending)
        };
        let stream = rig.stalled_stream();
        rig.use_once(&stream, size);
        assert_eq!(figures(), (0, 0, size));
        let ptr = rig.alloc_on(&stream, size);
        assert_eq!(figures(), (1, size, 0));
        unsafe { rig.pool.free_after(&stream.record().unwrap(), ptr) }.unwrap();
        assert_eq!(figures(), (0, 0, size));
        rig.sim.finish_all();
        rig.pool.trim(usize::MAX).unwrap();
        assert_eq!(figures(), (0, 0, 0));
    });
}

#[test]
fn the_peak_counts_live_blocks_however_earlier_ones_were_freed() {
    on_each(POOLED, |rig, size| {
        let stream = rig.stream();
        for count in 1..5 {
            let blocks: Vec<_> = (0..count).map(|_| rig.alloc_on(&stream, size)).collect();
            for (number, ptr) in blocks.into_iter().enumerate() {
                match number % 2 {
                    0 => rig.free_on(&stream, ptr),
                    _ => unsafe { rig.pool.free_after(&stream.record().unwrap(), ptr) }.unwrap(),
                }
            }
            assert_eq!(rig.pool.stats().of(DEVICE).peak_used, count * size);
        }
    });
}

#[test]
fn nothing_goes_back_until_the_event_ends() {
    on_each(ALL, |rig, size| {
        let stream = rig.stalled_stream();
        let ptr = rig.alloc_on(&stream, size);
        rig.use_once(&stream, size);
        kernel(&stream, ptr, size, 1);
        unsafe { rig.pool.free_after(&stream.record().unwrap(), ptr) }.unwrap();
        let (_, calls) = rig.calls_of(|| {
            rig.pool.trim(0).unwrap();
            drop(stream);
            rig.pool.trim(0).unwrap();
        });
        assert_eq!([Call::Free, Call::Unmap, Call::Release].map(|it| calls[it]), [0; 3]);
        rig.sim.finish_all();
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn the_granules_of_a_pending_block_are_not_moved() {
    on_sim("", |rig| {
        let stream = rig.stalled_stream();
        let ptr = rig.alloc_on(&stream, 8 * MIB);
        let _neighbour = rig.alloc_on(&stream, 2 * MIB);
        kernel(&stream, ptr, 8 * MIB, 1);
        rig.free_on(&stream, ptr);
        let (_, calls) = rig.calls_of(|| rig.pool.alloc(DEVICE, 20 * MIB, 0).unwrap());
        assert_eq!((calls[Call::Unmap], rig.pool.stats().reserved()), (0, 30 * MIB));
    });
}

#[test]
fn a_dead_streams_handle_is_not_used_and_means_nothing_to_its_heir() {
    on_each(BORROWED, |rig, size| {
        let dead = rig.stalled_stream();
        let (ptr, old_handle) = (rig.use_once(&dead, size), handle(&dead));
        drop(dead);
        assert_eq!(rig.sim.outstanding().streams, 0);
        let heir = rig.stream();
        assert_eq!(handle(&heir), old_handle);
        let (again, calls) = rig.calls_of(|| rig.alloc_on(&heir, size));
        assert_eq!((again, calls[Call::Record], calls[Call::Wait]), (ptr, 0, 1));
    });
}

#[test]
fn streams_that_come_and_go_leave_nothing_behind() {
    on_each(ALL, |rig, size| {
        for _ in 0..500 {
            rig.use_once(&rig.stream(), size);
            rig.sim.finish_all();
        }
        assert!(rig.sim.outstanding().events <= 8 && rig.pool.stats().reserved() <= 2 * size);
    });
}

#[test]
fn exhaustion_waits_for_the_stream_that_finishes_and_not_for_the_stalled_one() {
    for config in ["limit=16M", "vmm=off;limit=16M", "0;limit=16M"] {
        on_sim(config, |rig| {
            let sibling = UsmPool::new(&rig.pool.context(), Config::default()).unwrap();
            let (stalled, late) = (rig.stalled_stream(), rig.stalled_stream());
            let blocks = [&stalled, &late].map(|stream| (stream, rig.alloc_on(stream, 8 * MIB)));
            for (stream, ptr) in blocks {
                kernel(stream, ptr, 8 * MIB, 1);
                rig.free_on(stream, ptr);
            }
            thread::scope(|scope| {
                let waiter = scope.spawn(|| rig.pool.alloc(DEVICE, 8 * MIB, 0));
                wait_until(|| rig.sim.calls()[Call::Poll] > 100 || waiter.is_finished());
                assert!(!waiter.is_finished());
                rig.sim.resume(handle(&late)).unwrap();
                waiter.join().unwrap().unwrap();
            });
            assert_ne!(rig.sim.pending(handle(&stalled)), Ok(0));
            rig.sim.resume(handle(&stalled)).unwrap();
            assert!(rig.pool.alloc(DEVICE, 9 * MIB, 0).unwrap_err().is_out_of_memory());
            rig.pool.alloc(DEVICE, 8 * MIB, 0).unwrap();
            drop(sibling);
        });
    }
}

#[test]
fn a_lost_device_ends_the_wait_with_an_error() {
    let rig = Rig::new("limit=8M");
    let stream = rig.stalled_stream();
    rig.use_once(&stream, 8 * MIB);
    let event = stream.record().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.pool.alloc(DEVICE, MIB, 0));
        wait_until(|| rig.sim.calls()[Call::SynchronizeEvent] > 0);
        rig.sim.lose_device(0).unwrap();
        assert_eq!(kind_of(waiter.join().unwrap()), Some(ErrorKind::DeviceLost));
    });
    let outcomes = [event.synchronize(), stream.synchronize(), rig.pool.trim(0)];
    assert_eq!(outcomes.map(kind_of), [Some(ErrorKind::DeviceLost); 3]);
    drop((stream, rig.pool));
    assert_eq!(rig.sim.violations(), [""; 0]);
}

#[test]
fn a_stream_that_cannot_be_polled_keeps_its_blocks_and_the_pool_goes_on() {
    on_each(ALL, |rig, size| {
        let ptr = rig.use_once(&rig.stream(), size);
        rig.sim.inject(Fault::next(ErrorKind::Driver).of(Call::Poll).until_cleared());
        let (other, calls) = rig.calls_of(|| rig.alloc_on(&rig.stream(), size));
        assert!(other != ptr && calls[Call::Wait] == 0);
        assert_eq!(kind_of(rig.pool.trim(0)), Some(ErrorKind::Driver));
        rig.sim.clear_faults();
    });
}

#[test]
fn dropping_the_pool_waits_for_pending_and_recorded_work() {
    for (config, size) in ALL {
        let rig = Rig::new(config);
        let (first, second) = (rig.stream(), rig.stream());
        let live = rig.alloc_on(&second, size);
        unsafe { second.fill(live, size, &[1]) }.unwrap();
        rig.use_once(&first, size);
        drop((first, second, rig.pool));
        assert_all_returned(&rig.sim);
    }
}

#[test]
fn an_allocation_polls_little_however_much_is_pending() {
    on_sim("0", |rig| {
        let stream = rig.stalled_stream();
        for _ in 0..1000 {
            let (ptr, calls) = rig.calls_of(|| rig.pool.alloc(DEVICE, 100, 0).unwrap());
            assert!(calls[Call::Poll] <= 33 && calls[Call::Record] <= 1, "{calls:?}");
            unsafe { rig.pool.free_after(&stream.record().unwrap(), ptr) }.unwrap();
            rig.use_once(&stream, 100);
        }
    });
}

#[test]
fn passing_failures_while_a_stream_is_dropped_lose_no_block() {
    on_each(ALL, |rig, size| {
        let stream = rig.stream();
        rig.use_once(&stream, size);
        for call in [Call::Record, Call::SynchronizeStream] {
            rig.sim.inject(Fault::next(ErrorKind::Driver).of(call));
        }
        drop(stream);
        rig.sim.finish_all();
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn a_failure_at_any_call_of_a_recovery_loses_no_block() {
    for nth in 1..40 {
        on_sim("vmm=off;limit=8M", |rig| {
            let streams = [rig.stream(), rig.stream()];
            let blocks = streams.each_ref().map(|stream| rig.alloc_on(stream, 4 * MIB));
            for (stream, ptr) in streams.iter().zip(blocks) {
                (0..6).for_each(|_| kernel(stream, ptr, 1, 1));
                rig.free_on(stream, ptr);
            }
            rig.sim.inject(Fault::nth(nth, ErrorKind::Driver));
            let outcome = rig.pool.alloc(DEVICE, 4 * MIB, 0);
            rig.sim.clear_faults();
            assert_eq!(rig.pool.stats().of(DEVICE).live_blocks, usize::from(outcome.is_ok()));
        });
    }
}

#[test]
fn a_pool_that_cannot_wait_for_its_work_leaves_the_memory_to_it() {
    for (config, size) in ALL {
        let rig = Rig::new(config);
        rig.use_once(&rig.stalled_stream(), size);
        rig.sim.inject(Fault::next(ErrorKind::Driver).of(Call::SynchronizeEvent).until_cleared());
        drop(rig.pool);
        rig.sim.finish_all();
        assert!(rig.sim.violations().is_empty() && rig.sim.outstanding().bytes >= size);
    }
}
