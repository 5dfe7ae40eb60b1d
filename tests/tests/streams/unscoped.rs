//! Graph captures that nobody has told the pool of.

use usmpool::providers::open_backend;
use usmpool::{Defaults, DeviceBuffer, PoolDescriptor, StreamBuffer, UsmBlock};
use usmpool_tests::Native;

use crate::*;

#[test]
fn a_block_of_the_capture_stays_out_of_reuse_while_the_graph_lives() {
    on_each(ALL, |rig, size| {
        let stream = rig.stream();
        rig.use_once(&stream, size);
        stream.synchronize().unwrap();
        rig.sim.begin_capture(handle(&stream)).unwrap();
        rig.use_once(&stream, size);
        let graph = rig.sim.end_capture(handle(&stream)).unwrap();

        rig.pool.trim(0).unwrap();
        let next = rig.alloc_on(&stream, size);
        kernel(&stream, next, size, 2);
        unsafe { rig.sim.launch(&graph, handle(&stream)) }.unwrap();
        drop(graph);
        rig.pool.trim(0).unwrap();
        assert!(rig.pool.stats().pending() >= size, "the launch is still queued");
        stream.synchronize().unwrap();
        assert_eq!(rig.contents(next), 2);
        rig.free_on(&stream, next);
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn so_does_a_safe_owner_that_is_made_or_dropped_in_it() {
    on_each(POOLED, |rig, size| {
        let stream = rig.stream();
        let plain = || DeviceBuffer::<u8>::zeroed(&rig.pool, 0, size).unwrap();
        let (tied, lent) = (StreamBuffer::<u8>::zeroed(&rig.pool, &stream, size).unwrap(), plain());
        let addresses = [tied.ptr(), lent.ptr()];
        let capture = |work: Box<dyn FnOnce() + '_>| {
            rig.sim.begin_capture(handle(&stream)).unwrap();
            work();
            rig.sim.end_capture(handle(&stream)).unwrap()
        };
        let pending = || {
            stream.synchronize().unwrap();
            rig.pool.trim(0).unwrap();
            rig.pool.stats().pending()
        };
        let first = capture(Box::new(|| (kernel(&stream, addresses[0], size, 1), drop(tied)).1));
        assert_eq!(pending(), size);
        drop(first);
        let second = capture(Box::new(|| (kernel(&stream, addresses[1], size, 1), drop(lent)).1));
        assert_eq!(pending(), size);
        drop(second);
        let mut made = None;
        let third = capture(Box::new(|| kernel(&stream, made.insert(plain()).ptr(), size, 1)));
        drop(made);
        assert_eq!(pending(), size);
        drop(third);
        assert_eq!(pending(), 0);
    });
}

#[test]
fn captures_in_a_row_each_have_their_own_graph() {
    on_sim("", |rig| {
        let stream = rig.stream();
        let [first, second] = [4 * MIB, 8 * MIB].map(|size| {
            rig.sim.begin_capture(handle(&stream)).unwrap();
            rig.use_once(&stream, size);
            rig.sim.end_capture(handle(&stream)).unwrap()
        });
        drop(first);
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().pending(), 8 * MIB);
        drop(second);
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn a_stream_that_joins_the_capture_is_asked_too() {
    on_sim("", |rig| {
        let (origin, joined) = (rig.stream(), rig.stream());
        drop(StreamBuffer::<u8>::zeroed(&rig.pool, &joined, 1000).unwrap());
        joined.synchronize().unwrap();
        rig.sim.begin_capture(handle(&origin)).unwrap();
        joined.wait(&origin.record().unwrap()).unwrap();
        rig.free_on(&joined, rig.alloc_on(&joined, 1000));
        let _graph = rig.sim.end_capture(handle(&origin)).unwrap();
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().pending(), 1024);
    });
}

#[test]
fn a_program_that_allocates_only_in_captures_stays_flat() {
    for size in [MIB, 8 * MIB] {
        on_sim(&Config::new(Defaults::Ur).to_string(), |rig| {
            let stream = rig.stream();
            for _ in 0..200 {
                rig.sim.begin_capture(handle(&stream)).unwrap();
                for block in [0; 8].map(|_| rig.alloc_on(&stream, size)) {
                    kernel(&stream, block, size, 1);
                    stream.notice_capture().unwrap();
                    rig.free_on(&stream, block);
                }
                rig.sim.end_capture(handle(&stream)).unwrap();
            }
            assert!(rig.sim.outstanding().peak_bytes <= 24 * size);
        });
    }
}

#[test]
fn only_an_exposed_stream_is_asked_and_never_by_a_free() {
    on_each(POOLED, |rig, size| {
        let stream = rig.stream();
        let questions = || {
            let (ptr, calls) = rig.calls_of(|| rig.alloc_on(&stream, size));
            assert_eq!(rig.calls_of(|| rig.free_on(&stream, ptr)).1.total(), 0);
            calls[Call::IsCapturing]
        };
        assert_eq!([questions(), questions()], [0, 0]);
        handle(&stream);
        assert_eq!(questions(), 1);
        let buffer = StreamBuffer::<u8>::zeroed(&rig.pool, &stream, size).unwrap();
        let _section = usmpool::NoDriverCalls::enter();
        assert_eq!(rig.calls_of(|| drop(buffer)).1.total(), 0);
        drop(_section);
        unsafe { stream.promise_graph_scopes() };
        assert_eq!(questions(), 0);
    });
}

#[test]
fn a_vendors_graph_keeps_its_blocks_until_it_ends_or_else_for_good() {
    let without_user_objects = Vendor::Cuda.driver().without(&["cuUserObjectCreate"]);
    let rocm_6_0 = Vendor::Hip.driver().set("version", 6);
    let cases = [
        (Vendor::Cuda.driver(), 0),
        (Vendor::Hip.driver(), 0),
        (without_user_objects, MIB),
        (rocm_6_0, MIB),
    ];
    for (driver, kept) in cases {
        let vendor = driver.vendor();
        driver.lazy().run(|control| {
            let context = Context::new(open_backend(vendor.name()).unwrap()).unwrap();
            let (pool, native) = (context.default_pool(), Native::new(vendor));
            let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
            let filled = |value: u8| StreamBuffer::filled(pool, &stream, MIB, value).unwrap();
            drop(filled(0));
            native.select_device(0);
            native.begin_capture(handle(&stream));
            drop(filled(1));
            let graph = native.end_capture(handle(&stream)).expect("the capture is valid");

            let others = [2; 3].map(filled);
            unsafe { native.launch_graph(graph, handle(&stream)) };
            native.destroy_graph(graph);
            assert_eq!(others.map(|it| it.to_vec().unwrap()[0]), [2; 3]);
            stream.synchronize().unwrap();
            pool.trim(0).unwrap();
            assert_eq!(pool.stats().pending(), kept);
            drop((stream, context));
            assert_eq!(control.outstanding_bytes(), 0);
        });
    }
}

#[test]
fn a_block_of_an_ended_capture_waits_for_the_work_after_it() {
    on_each(POOLED, |rig, size| {
        let stream = rig.stream();
        rig.sim.begin_capture(handle(&stream)).unwrap();
        let block = rig.alloc_on(&stream, size);
        drop(rig.sim.end_capture(handle(&stream)).unwrap());
        kernel(&stream, block, size, 1);
        rig.free_on(&stream, block);
        let next = DeviceBuffer::filled(&rig.pool, 0, size, 2_u8).unwrap();
        rig.sim.finish_all();
        assert_eq!(next.to_vec().unwrap()[0], 2);
    });
}

#[test]
fn a_buffer_that_is_lent_again_in_a_capture_stays_with_the_graph() {
    for is_warmed_up in [false, true] {
        on_sim("", |rig| {
            let (stream, buffer) =
                (rig.stream(), DeviceBuffer::<u8>::zeroed(&rig.pool, 0, MIB).unwrap());
            if is_warmed_up {
                kernel(&stream, buffer.ptr(), MIB, 1);
            }
            rig.sim.begin_capture(handle(&stream)).unwrap();
            kernel(&stream, buffer.ptr(), MIB, 1);
            let _graph = rig.sim.end_capture(handle(&stream)).unwrap();
            drop(buffer);
            stream.synchronize().unwrap();
            rig.pool.trim(0).unwrap();
            assert_eq!(rig.pool.stats().pending(), MIB, "warmed up: {is_warmed_up}");
        });
    }
}

#[test]
fn an_adopted_default_stream_keeps_no_block_after_the_graph() {
    for is_adopted in [false, true] {
        Vendor::Cuda.driver().lazy().run(|_| {
            let context = Context::open("cuda").unwrap();
            let (pool, native) = (context.default_pool(), usmpool_tests::Native::new(Vendor::Cuda));
            let adopt = |it| unsafe { context.adopt_stream(0, it, StreamOrder::InOrder) }.unwrap();
            let buffer = DeviceBuffer::<u8>::zeroed(pool, 0, MIB).unwrap();
            buffer.ptr();
            native.select_device(0);
            let blocking = unsafe { native.get("cuStreamCreate/hipStreamCreateWithFlags", &[0]) };
            let (_default, stream) = (is_adopted.then(|| adopt(0)), adopt(blocking));
            native.begin_capture(blocking);
            drop(buffer);
            native.destroy_graph(native.end_capture(blocking).unwrap());
            stream.synchronize().unwrap();
            pool.trim(0).unwrap();
            assert_eq!(pool.stats().pending(), 0, "adopted: {is_adopted}");
        });
    }
}

#[test]
fn a_pool_that_is_dropped_in_a_foreign_capture_gives_its_memory_back() {
    Vendor::Cuda.driver().lazy().run(|control| {
        let context = Context::open("cuda").unwrap();
        let native = usmpool_tests::Native::new(Vendor::Cuda);
        let pool = UsmPool::new(&context, PoolDescriptor::default()).unwrap();
        UsmBlock::new(&pool, DEVICE, 8 * MIB, 0).unwrap().ptr();
        native.select_device(0);
        let blocking = unsafe { native.get("cuStreamCreate/hipStreamCreateWithFlags", &[0]) };
        native.begin_capture(blocking);
        drop(pool);
        native.destroy_graph(native.end_capture(blocking).unwrap());
        context.default_pool().trim(0).unwrap();
        drop(context);
        assert_eq!(control.outstanding_bytes(), 0);
    });
}
