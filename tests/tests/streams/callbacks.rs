//! Frees and drops where the driver may not be called. `sim` reports any call there.

use std::sync::mpsc;

use usmpool::{HostBuffer, StreamBuffer};

use crate::*;

#[test]
fn every_kind_of_free_is_queued_and_nothing_is_lost() {
    let no_idle_memory = ("1;0", 4 * MIB);
    on_each([ALL[0], ALL[1], ALL[2], ALL[3], no_idle_memory], |rig, size| {
        let (pool, stream) = (rig.pool.clone(), rig.stream());
        let [plain, ordered, gated, used] = [0; 4].map(|_| rig.alloc_on(&stream, size));
        unsafe { stream.fill(used, size, &[1]) }.unwrap();
        let (own, event, (sender, outcomes)) =
            (stream.clone(), stream.record().unwrap(), mpsc::channel());
        let callback = move |_| unsafe {
            let frees = [pool.free(plain), own.free(ordered), pool.free_after(&event, gated)];
            sender.send((frees, pool.free(used), pool.trim(0))).unwrap();
        };
        stream.on_completion(callback).unwrap();
        assert_eq!(rig.calls_of(|| rig.sim.finish_all()).1.total(), 0);
        assert_eq!(outcomes.try_recv(), Ok(([Ok(()), Ok(()), Ok(())], Ok(()), Ok(()))));
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn a_callback_gets_cached_memory_but_cannot_grow_the_pool() {
    on_sim("", |rig| {
        let (pool, stream) = (rig.pool.clone(), rig.stream());
        unsafe { pool.free(pool.alloc(DEVICE, 100, 0).unwrap()) }.unwrap();
        let (sender, outcomes) = mpsc::channel();
        let callback = move |_| {
            sender.send([100, 64 * MIB].map(|size| kind_of(pool.alloc(DEVICE, size, 0)))).unwrap();
        };
        stream.on_completion(callback).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(outcomes.try_recv(), Ok([None, Some(ErrorKind::Unsupported)]));
    });
}

#[test]
fn the_last_buffer_stream_and_pool_can_go_in_a_callback() {
    for (config, size) in ALL {
        let Rig { sim, pool } = Rig::new(config);
        let stream = pool.context().create_stream(0, StreamOrder::InOrder).unwrap();
        let buffer = StreamBuffer::filled(&pool, &stream, size, 7_u8).unwrap();
        let download = buffer.download(HostBuffer::zeroed(&pool, size).unwrap()).unwrap();
        let (sender, seen) = mpsc::channel();
        let last = (buffer, stream, pool);
        let callback = move |host: usmpool::Result<HostBuffer<u8>>| {
            let byte = host.unwrap()[size - 1];
            drop(last);
            sender.send(byte).unwrap();
        };
        download.then(callback).unwrap();
        sim.finish_all();
        assert_eq!(seen.try_recv(), Ok(7));
        wait_until(|| {
            let left = sim.outstanding();
            left.bytes + left.reservations + left.streams + left.events == 0
        });
        assert_all_returned(&sim);
    }
}

#[test]
fn a_stream_dropped_in_a_callback_still_guards_its_later_work() {
    on_each(ALL, |rig, size| {
        let (trigger, stalled) = (rig.stream(), rig.stalled_stream());
        rig.use_once(&stalled, size);
        trigger.on_completion(move |_| drop(stalled)).unwrap();
        trigger.synchronize().unwrap();
        rig.pool.trim(0).unwrap();
        assert!(rig.pool.stats().pending() >= size);
        rig.sim.finish_all();
        rig.assert_trim_leaves_nothing();
        assert_eq!(rig.sim.outstanding().streams, 1);
    });
}

#[test]
fn a_panic_ends_with_its_callback_and_frees_what_that_owned() {
    for backend in ["sim", "system"] {
        let context = Context::open(backend).unwrap();
        let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
        let buffer = HostBuffer::<u8>::zeroed(context.default_pool(), 100).unwrap();
        stream.on_completion(move |_| panic!("{buffer:?}")).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(context.default_pool().stats().used(), 0);
    }
}
