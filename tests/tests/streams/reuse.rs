//! Who gets a freed block, and when.

use usmpool::{Error, PoolDescriptor, PoolError};

use crate::*;

#[test]
fn a_warm_pair_on_one_stream_makes_no_driver_call() {
    for config in ["", "vmm=off", "1;4M,4,64K;large_blocks=off"] {
        on_sim(config, |rig| {
            let stream = rig.stalled_stream();
            for (size, align) in [(1, 0), (512, 0), (512, 4096), (100_000, 0), (3 * MIB, MIB)] {
                let pair = || {
                    let ptr = rig.pool.alloc_on(&stream, DEVICE, size, align).unwrap();
                    rig.free_on(&stream, ptr);
                    ptr
                };
                let first = pair();
                let (is_same, calls) = rig.calls_of(|| (0..5000).all(|_| pair() == first));
                assert!(is_same && calls.total() == 0, "{size} with {config:?}: {calls:?}");
            }
        });
    }
}

#[test]
fn a_stream_joins_and_splits_its_own_pending_blocks() {
    on_sim("", |rig| {
        let stream = rig.stalled_stream();
        let parts = [0; 4].map(|_| rig.alloc_on(&stream, 2 * MIB));
        let (_, calls) = rig.calls_of(|| {
            [0, 2, 1, 3].into_iter().for_each(|at| rig.free_on(&stream, parts[at]));
            assert_eq!(rig.use_once(&stream, 8 * MIB), parts[0]);
            [0; 8].map(|_| rig.alloc_on(&stream, MIB))
        });
        assert_eq!(calls.total(), calls[Call::QueueFill]);
    });
}

#[test]
fn a_fitting_block_is_found_among_many_that_do_not_fit() {
    on_sim("", |rig| {
        let stream = rig.stalled_stream();
        let wanted = rig.alloc_on(&stream, 64 * MIB);
        let others: Vec<_> = (0..2000).map(|_| rig.alloc_on(&stream, MIB)).collect();
        rig.free_on(&stream, wanted);
        others.iter().skip(1).step_by(2).for_each(|&ptr| rig.free_on(&stream, ptr));
        let (ptr, calls) = rig.calls_of(|| rig.alloc_on(&stream, 60 * MIB));
        assert_eq!((ptr, calls.total()), (wanted, 0));
    });
}

#[test]
fn another_stream_gets_a_finished_block_with_no_wait() {
    on_each(POOLED, |rig, size| {
        let (first, second) = (rig.stream(), rig.stream());
        let ptr = rig.use_once(&first, size);
        first.synchronize().unwrap();
        let (again, calls) = rig.calls_of(|| rig.alloc_on(&second, size));
        assert_eq!((again, calls[Call::Record], calls[Call::Wait]), (ptr, 0, 0));
    });
}

#[test]
fn another_stream_waits_for_a_block_and_the_pool_does_not_grow() {
    on_each(BORROWED, |rig, size| {
        let (stalled, other) = (rig.stalled_stream(), rig.stream());
        let ptr = rig.use_once(&stalled, size);
        let reserved = rig.pool.stats().reserved();
        let (again, calls) = rig.calls_of(|| rig.alloc_on(&other, size));
        assert_eq!((again, calls[Call::Record], calls[Call::Wait]), (ptr, 1, 1));
        assert_eq!(rig.pool.stats().reserved(), reserved);
        kernel(&other, ptr, size, 2);
        assert_eq!(rig.sim.advance(handle(&other), 10), Ok(0));
        rig.sim.finish_all();
        assert_eq!(rig.contents(ptr), 2);
    });
}

#[test]
fn a_block_can_span_the_pending_blocks_of_several_streams() {
    on_sim("", |rig| {
        let streams = [0; 3].map(|_| rig.stalled_stream());
        let parts = streams.each_ref().map(|stream| rig.alloc_on(stream, 2 * MIB));
        streams.iter().zip(parts).for_each(|(stream, ptr)| rig.free_on(stream, ptr));
        let (whole, calls) = rig.calls_of(|| rig.alloc_on(&streams[1], 6 * MIB));
        assert_eq!((whole, calls[Call::Wait], calls[Call::Create]), (parts[0], 2, 0));
    });
}

#[test]
fn free_memory_comes_before_a_wait() {
    on_each(POOLED, |rig, size| {
        let (stalled, other) = (rig.stalled_stream(), rig.stream());
        let spare = rig.pool.alloc(DEVICE, size, 0).unwrap();
        rig.use_once(&stalled, size);
        unsafe { rig.pool.free(spare) }.unwrap();
        let (ptr, calls) = rig.calls_of(|| rig.alloc_on(&other, size));
        assert_eq!((ptr, calls.total()), (spare, 0));
    });
}

#[test]
fn an_out_of_order_stream_waits_for_its_own_block() {
    on_each(POOLED, |rig, size| {
        let stream = rig.pool.context().create_stream(0, StreamOrder::OutOfOrder).unwrap();
        rig.sim.stall(handle(&stream)).unwrap();
        let ptr = rig.use_once(&stream, size);
        let (again, calls) = rig.calls_of(|| rig.alloc_on(&stream, size));
        assert_eq!((again, calls[Call::Wait]), (ptr, 1));
    });
}

#[test]
fn a_plain_allocation_never_gets_a_pending_block() {
    on_each(ALL, |rig, size| {
        let ptr = rig.use_once(&rig.stalled_stream(), size);
        assert_ne!(rig.pool.alloc(DEVICE, size, 0).unwrap(), ptr);
    });
}

#[test]
fn a_block_in_use_on_a_stalled_stream_is_not_reused_early() {
    on_each(ALL, |rig, size| {
        let (own, stalled) = (rig.stream(), rig.stalled_stream());
        let ptr = rig.alloc_on(&own, size);
        stalled.record_use(ptr.offset(size - 1)).unwrap();
        kernel(&stalled, ptr, size, 1);
        rig.free_on(&own, ptr);

        let next = rig.alloc_on(&own, size);
        kernel(&own, next, size, 2);
        rig.sim.advance(handle(&own), 10).unwrap();
        assert!(next != ptr || rig.sim.pending(handle(&own)) != Ok(0));
        rig.sim.finish_all();
        assert_eq!(rig.contents(next), 2);
    });
}

#[test]
fn a_zeroing_pool_zeroes_before_later_work_on_any_stream() {
    on_sim("", |rig| {
        let context = rig.pool.context();
        let pool = UsmPool::new(&context, PoolDescriptor::new().zero_initialise(true)).unwrap();
        let stream = context.create_stream(0, StreamOrder::OutOfOrder).unwrap();
        for _ in 0..50 {
            let ptr = pool.alloc_on(&stream, DEVICE, 100, 0).unwrap();
            kernel(&stream, ptr, 99, 7);
            stream.synchronize().unwrap();
            assert_eq!([rig.contents(ptr), rig.contents(ptr.offset(99))], [7, 0]);
            kernel(&stream, ptr.offset(99), 1, 7);
            unsafe { stream.free(ptr) }.unwrap();
        }
    });
}

#[test]
fn adopted_streams_and_events_order_reuse_and_stay_their_owners() {
    on_each(POOLED, |rig, size| {
        let (owner, context) = (rig.stalled_stream(), rig.pool.context());
        let adopted = unsafe { context.adopt_stream(0, handle(&owner), StreamOrder::InOrder) };
        rig.use_once(&adopted.unwrap(), size);
        let (ptr, done) = (rig.pool.alloc(DEVICE, size, 0).unwrap(), owner.record().unwrap());
        unsafe {
            let event = context.adopt_event(0, done.native_handle().unwrap()).unwrap();
            rig.pool.free_after(&event, ptr).unwrap();
        }
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().pending(), 2 * size);
        rig.sim.finish_all();
        rig.assert_trim_leaves_nothing();
        owner.synchronize().unwrap();
    });
}

#[test]
fn bad_requests_and_frees_are_refused_and_change_nothing() {
    on_each(ALL, |rig, size| unsafe {
        let (pool, stream) = (&rig.pool, rig.stalled_stream());
        let (event, foreign) = (stream.record().unwrap(), Rig::new("").stream());
        let (live, freed) = (rig.alloc_on(&stream, size), rig.use_once(&stream, size));
        let before = pool.stats();

        let double = Err(Error::Pool(PoolError::DoubleFree(freed.address())));
        let frees =
            |ptr| [pool.free(ptr), pool.free_on(&stream, ptr), pool.free_after(&event, ptr)];
        assert!(frees(freed).iter().all(|outcome| *outcome == double), "{:?}", frees(freed));
        for outcome in frees(live.offset(8)) {
            assert!(matches!(outcome, Err(Error::Pool(PoolError::InteriorPointer { .. }))));
        }
        assert_eq!(stream.record_use(freed), Err(Error::UnknownPointer(freed.address())));
        assert!(stream.fill(freed, 1, &[0]).is_err());
        assert!(matches!(stream.fill(live, 2 * size + 4096, &[0]), Err(Error::OutOfRange { .. })));
        assert!(matches!(pool.free_on(&foreign, live), Err(Error::InvalidArgument(_))));
        assert!(matches!(pool.alloc_on(&foreign, DEVICE, 1, 0), Err(Error::InvalidArgument(_))));
        for (size, align) in [(0, 0), (1, 3), (usize::MAX - 7, 0)] {
            assert!(matches!(pool.alloc_on(&stream, DEVICE, size, align), Err(Error::Pool(_))));
        }
        assert_eq!(pool.stats(), before);
    });
}
