//! Threads that share a pool and its streams.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use usmpool::HostBuffer;

use crate::*;

/// Each block gets a tag, which later work copies out. Reuse before that copy would change it.
fn work(rig: &Rig, shared: &Stream, seed: u64, wrong: &Arc<AtomicUsize>) {
    let (mut random, mut own) = (fastrand::Rng::with_seed(seed), rig.stream());
    let mut live = VecDeque::new();
    let retire = |(stream, ptr, size, tag): (Stream, UsmPtr, usize, u8), way| unsafe {
        let (host, wrong) = (HostBuffer::<u8>::zeroed(&rig.pool, 2).unwrap(), wrong.clone());
        for (at, offset) in [0, size - 1].into_iter().enumerate() {
            let (dst, src) = (host.ptr().address() + at, ptr.address() + offset);
            stream.driver().unwrap().copy(dst, src, 1).unwrap();
        }
        match way {
            0 => rig.pool.free_after(&stream.record().unwrap(), ptr).unwrap(),
            1 => stream.record_use(ptr).and_then(|()| rig.pool.free(ptr)).unwrap(),
            _ => rig.free_on(&stream, ptr),
        }
        let check = move |_| _ = wrong.fetch_add((*host != [tag; 2]).into(), Relaxed);
        stream.on_completion(check).unwrap();
    };
    for _ in 0..1500 {
        match random.u32(0..100) {
            0 => own = rig.stream(),
            1 => rig.pool.trim(0).unwrap(),
            2 => assert!(rig.pool.stats().reserved() > 0 || live.is_empty()),
            3..10 => drop(rig.sim.advance(handle(&own), 30)),
            _ => {}
        }
        let stream = if random.bool() { shared } else { &own };
        let (size, tag) = ([64, 5000, 300_000, MIB][random.usize(..4)], random.u8(1..));
        let ptr = rig.alloc_on(stream, size);
        kernel(stream, ptr, size, tag);
        live.push_back((stream.clone(), ptr, size, tag));
        if live.len() > 3 {
            retire(live.pop_front().unwrap(), random.u32(0..5));
        }
    }
    live.into_iter().for_each(|block| retire(block, 2));
}

#[test]
fn no_block_is_overwritten_and_no_allocation_fails_under_a_limit() {
    for config in
        ["", "vmm=off", "device:limit=40M", "1;4M,4,64K;large_blocks=off;device:limit=24M"]
    {
        on_sim(config, |rig| {
            let (shared, wrong) = (rig.stream(), Arc::new(AtomicUsize::new(0)));
            let (shared, wrong) = (&shared, &wrong);
            thread::scope(|scope| {
                (0..4).for_each(|seed| drop(scope.spawn(move || work(rig, shared, seed, wrong))));
            });
            rig.sim.finish_all();
            assert_eq!(wrong.load(Relaxed), 0, "{config}");
            rig.assert_trim_leaves_nothing();
        });
    }
}
