//! Blocking calls and frees follow the queued copies and fills of their blocks.

use std::ptr::slice_from_raw_parts_mut;

use usmpool::Defaults;

use crate::*;

#[test]
fn the_host_side_of_a_queued_copy_is_a_use_of_its_block_in_any_pool() {
    on_sim("", |rig| {
        let (stream, system) = (rig.stream(), Context::open("system").unwrap());
        let device = rig.alloc_on(&stream, 4);
        for pool in [&rig.pool, system.default_pool()] {
            let filled = |value| {
                let ptr = pool.alloc(Memory::host(), 4, 0).unwrap();
                unsafe { pool.context().fill(ptr, 4, &[value]) }.unwrap();
                (ptr, slice_from_raw_parts_mut(ptr.as_ptr::<u8>(), 4))
            };
            let (source, bytes) = filled(1);
            unsafe { stream.write(device, bytes).and_then(|()| pool.free(source)) }.unwrap();
            let (destination, bytes) = filled(2);
            unsafe { stream.read(bytes, device).and_then(|()| pool.free(destination)) }.unwrap();
            let (_, next) = filled(3);
            stream.synchronize().unwrap();
            assert_eq!((rig.contents(device), unsafe { &*next }), (1, &[3; 4][..]));
        }
    });
}

#[test]
fn realloc_and_blocking_copies_wait_for_the_work_before_them() {
    on_each(ALL, |rig, size| {
        let (stream, context) = (rig.stream(), rig.pool.context());
        let filled = || {
            let ptr = rig.pool.alloc(DEVICE, size, 0).unwrap();
            unsafe { stream.fill(ptr, size, &[7]) }.unwrap();
            ptr
        };
        let moved = unsafe { rig.pool.realloc(filled(), 3 * size, 0) }.unwrap();
        let (written, copy) = (filled(), rig.pool.alloc(DEVICE, size, 0).unwrap());
        unsafe { context.write(written, &[8]) }.unwrap();
        unsafe { context.copy(copy, filled().offset(size - 1), 1) }.unwrap();
        let read = rig.contents(filled());
        let launched = rig.pool.alloc(DEVICE, size, 0).unwrap();
        stream.record_use(launched).unwrap();
        kernel(&stream, launched, size, 9);
        assert_eq!((read, rig.contents(launched)), (7, 9));
        assert_eq!([moved, written, copy].map(|ptr| rig.contents(ptr)), [7, 8, 7]);
    });
}

#[test]
fn a_stalled_stream_reuses_its_own_unpooled_block() {
    let ur = Config::new(Defaults::Ur).to_string();
    for (config, memory) in [(&*ur, DEVICE), ("1;device:1M", DEVICE), ("", Memory::shared(0))] {
        for order in [StreamOrder::InOrder, StreamOrder::OutOfOrder] {
            on_sim(config, |rig| {
                let stream = rig.pool.context().create_stream(0, order).unwrap();
                rig.sim.stall(handle(&stream)).unwrap();
                for round in 0..100 {
                    let ptr = rig.pool.alloc_on(&stream, memory, 64 * MIB - round, 0).unwrap();
                    unsafe { stream.fill(ptr, 64, &[1]) }.unwrap();
                    assert_eq!(rig.pool.stats().used(), 64 * MIB);
                    rig.free_on(&stream, ptr);
                }
                assert_eq!(rig.pool.stats().reserved(), 64 * MIB, "{config:?}, {order:?}");
                rig.sim.finish_all();
                rig.assert_trim_leaves_nothing();
            });
        }
    }
}

#[test]
fn with_pooling_off_each_block_is_the_drivers() {
    on_sim("0", |rig| {
        let stream = rig.stalled_stream();
        assert_ne!(rig.use_once(&stream, MIB), rig.use_once(&stream, MIB));
    });
}
