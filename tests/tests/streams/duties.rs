//! What plain calls see to, streams see to as well, and at a cost that does not grow.

use std::time::Duration;

use usmpool::{Error, PoolDescriptor, PoolError};
use usmpool_test_support::{alone, in_forked_child};

use crate::*;

#[test]
fn a_stream_refuses_in_a_forked_child() {
    fn is_forked<T>(outcome: usmpool::Result<T>) -> bool {
        matches!(outcome, Err(Error::Provider(it) | Error::Pool(PoolError::Provider(it))) if it.kind() == ErrorKind::Forked)
    }
    alone(|| {
        for size in [512, MIB] {
            let rig = Rig::new("");
            let stream = rig.pool.context().create_stream(0, StreamOrder::InOrder).unwrap();
            let [live, freed] = [0; 2].map(|_| rig.alloc_on(&stream, size));
            rig.free_on(&stream, freed);
            in_forked_child(|| {
                assert!(is_forked(rig.pool.alloc_on(&stream, DEVICE, size, 0)));
                assert!(is_forked(unsafe { stream.free(live) }));
            });
        }
    });
}

#[test]
fn memory_that_is_freed_on_a_stream_decays_and_obeys_the_cap() {
    for config in ["decay=1ms", "1;64M"] {
        for size in [512, MIB] {
            on_sim(config, |rig| {
                let stream = rig.stream();
                let pair = |size| rig.free_on(&stream, rig.alloc_on(&stream, size));
                pair(size);
                [0; 8]
                    .map(|_| rig.alloc_on(&stream, 1024 * MIB))
                    .into_iter()
                    .for_each(|it| rig.free_on(&stream, it));
                for _ in 0..100 {
                    pair(size);
                    stream.synchronize().unwrap();
                    std::thread::sleep(Duration::from_millis(1));
                }
                assert!(rig.sim.outstanding().bytes <= 100 * MIB, "{config} {size}");
            });
        }
    }
}

#[test]
fn a_request_above_the_limit_waits_for_no_stream() {
    on_sim("limit=1G", |rig| {
        let stalled = rig.stalled_stream();
        rig.use_once(&stalled, MIB);
        assert!(rig.pool.alloc(DEVICE, 1 << 40, 0).unwrap_err().is_out_of_memory());
    });
}

#[test]
fn aligned_blocks_cost_streams_no_more_bookkeeping_than_others() {
    let [plain, aligned] = [0, 4096].map(|align| {
        let rig = Rig::new("");
        let streams = [0; 32].map(|_| rig.stream());
        let blocks =
            streams.each_ref().map(|it| rig.pool.alloc_on(it, DEVICE, 4096, align).unwrap());
        let metadata = || rig.pool.stats().of(DEVICE).metadata;
        let before = metadata();
        streams.iter().zip(blocks).for_each(|(stream, block)| rig.free_on(stream, block));
        metadata() - before
    });
    assert!(aligned == plain && (32 * 100..32 * 1000).contains(&aligned), "{plain} {aligned}");
}

#[test]
fn stalled_streams_cost_in_proportion_to_their_number() {
    let [few, many] = [500, 2000].map(|count| {
        let rig = Rig::new("");
        let blocks = |_| {
            let stream = rig.stalled_stream();
            let block = rig.pool.alloc(DEVICE, 64 << 10, 0).unwrap();
            kernel(&stream, block, 1, 1);
            rig.free_on(&stream, block);
        };
        let calls = rig.calls_of(|| (0..count).for_each(blocks)).1.total();
        rig.sim.finish_all();
        calls
    });
    assert!(many < 5 * few, "{few} calls, and {many} for four times as many");
}

#[test]
fn a_block_forgets_the_streams_that_have_ended() {
    on_sim("", |rig| {
        let block = rig.pool.alloc(DEVICE, 512, 0).unwrap();
        let visit = |_| {
            let stream = rig.stream();
            stream.record_use(block).and_then(|()| stream.synchronize()).unwrap();
        };
        let calls = rig.calls_of(|| (0..2000).for_each(visit)).1.total();
        assert!(rig.sim.outstanding().events < 16 && calls < 2000 * 8, "{calls} calls");
    });
}

#[test]
fn a_stream_forgets_the_events_of_dropped_pools() {
    on_sim("", |rig| {
        let stream = rig.stream();
        for _ in 0..100 {
            let pool = UsmPool::new(&rig.pool.context(), PoolDescriptor::default()).unwrap();
            unsafe { stream.free(pool.alloc_on(&stream, DEVICE, 512, 0).unwrap()) }.unwrap();
        }
        assert_eq!(rig.sim.outstanding().events, 0);
    });
}

#[test]
fn one_thread_finds_what_another_has_freed_on_a_stream() {
    on_sim("limit=2M", |rig| {
        let stream = rig.stream();
        let fill = || {
            Vec::from_iter(std::iter::from_fn(|| {
                rig.pool.alloc_on(&stream, DEVICE, 16 << 10, 0).ok()
            }))
        };
        let round = || fill().into_iter().map(|block| rig.free_on(&stream, block)).count();
        let theirs = std::thread::scope(|scope| scope.spawn(round).join().unwrap());
        assert_eq!((theirs, rig.pool.stats().pending(), round()), (128, 2 * MIB, 128));
    });
}
