//! Safe owners whose address has gone to work that the pool cannot see.

use usmpool::providers::{DriverStream, Streams, open_backend};
use usmpool::{
    DeviceBuffer, GraphScope, HostBuffer, PoolDescriptor, SharedBuffer, StreamBuffer, UsmBlock,
};
use usmpool_tests::Native;

use crate::*;

/// A stream that the context has never heard of.
fn unknown_stream(rig: &Rig) -> Arc<dyn DriverStream> {
    rig.sim.create_stream(0, StreamOrder::InOrder).unwrap()
}

fn queue_fill(stream: &dyn DriverStream, ptr: UsmPtr, size: usize, value: u8) {
    unsafe { stream.fill(ptr.address(), size, &[value]) }.unwrap();
}

#[test]
fn a_dropped_buffer_is_not_reused_under_its_kernel() {
    on_each(ALL, |rig, size| {
        let buffer = DeviceBuffer::<u8>::zeroed(&rig.pool, 0, size).unwrap();
        queue_fill(&*unknown_stream(rig), buffer.ptr(), size, 1);
        drop(buffer);
        let next = DeviceBuffer::filled(&rig.pool, 0, size, 2_u8).unwrap();
        assert!(rig.pool.stats().pending() >= size);
        rig.sim.finish_all();
        assert_eq!(next.to_vec().unwrap(), vec![2; size]);
        drop(next);
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn every_blocking_operation_waits_for_the_kernel() {
    type Operation = fn(&mut DeviceBuffer<u8>);
    let cases: [(Operation, &[u8]); 6] = [
        (|_| (), &[1, 1]),
        (|it| it.write(0, &[2]).unwrap(), &[2, 1]),
        (|it| it.fill(1.., 3).unwrap(), &[1, 3]),
        (|it| it.resize(3).unwrap(), &[1, 1, 0]),
        (|it| it.copy_from(0, &HostBuffer::filled(it.pool(), 1, 4).unwrap(), ..).unwrap(), &[4, 1]),
        (|it| unsafe { it.pool().context().fill(it.ptr(), 1, &[5]) }.unwrap(), &[5, 1]),
    ];
    on_sim("", |rig| {
        for (operation, expected) in cases {
            let mut buffer = DeviceBuffer::<u8>::zeroed(&rig.pool, 0, 2).unwrap();
            let ptr = buffer.ptr();
            // The loan outlasts a wait.
            buffer.to_vec().unwrap();
            queue_fill(&*unknown_stream(rig), ptr, 2, 1);
            operation(&mut buffer);
            assert_eq!(buffer.to_vec().unwrap(), expected);
        }
    });
}

#[test]
fn a_slice_waits_once_for_each_loan() {
    on_sim("", |rig| {
        let mut buffer = SharedBuffer::<u8>::zeroed(&rig.pool, 0, 100).unwrap();
        for value in 1..4 {
            queue_fill(&*unknown_stream(rig), buffer.ptr(), 100, value);
            let (sum, calls) =
                rig.calls_of(|| (0..100).map(|at| u32::from(buffer[at])).sum::<u32>());
            assert_eq!((sum, calls[Call::SynchronizeDevice]), (100 * u32::from(value), 1));
        }
        queue_fill(&*unknown_stream(rig), buffer.ptr(), 100, 7);
        buffer[0] = 8;
        rig.sim.finish_all();
        assert_eq!(buffer[..2], [8, 7]);
    });
}

#[test]
fn an_upload_follows_a_kernel_on_any_stream() {
    on_sim("", |rig| {
        let (unknown, stream) =
            (rig.sim.create_stream(0, StreamOrder::InOrder).unwrap(), rig.stream());
        let host = HostBuffer::<u8>::zeroed(&rig.pool, 4).unwrap();
        unsafe { unknown.fill(host.ptr().address(), 4, &[1]) }.unwrap();
        let mut device = StreamBuffer::zeroed(&rig.pool, &stream, 4).unwrap();
        let _upload = device.upload(host).unwrap();
        assert_eq!(device.to_vec().unwrap(), [1; 4]);
    });
}

#[test]
fn an_upload_follows_a_kernel_while_a_third_stream_is_captured() {
    on_sim("", |rig| {
        let (first, second, captured) = (rig.stream(), rig.stream(), rig.stream());
        let host = HostBuffer::<u8>::zeroed(&rig.pool, 4).unwrap();
        kernel(&first, host.ptr(), 4, 1);
        let mut device = StreamBuffer::zeroed(&rig.pool, &second, 4).unwrap();
        let scope = GraphScope::begin([&captured]).unwrap();
        let _upload = device.upload(host).unwrap();
        drop(scope);
        assert_eq!(device.to_vec().unwrap(), [1; 4]);
    });
}

#[test]
fn a_slice_follows_a_kernel_while_another_stream_is_captured() {
    on_sim("", |rig| {
        let (stream, captured) = (rig.stream(), rig.stream());
        let host = HostBuffer::<u8>::zeroed(&rig.pool, 4).unwrap();
        kernel(&stream, host.ptr(), 4, 1);
        let _scope = GraphScope::begin([&captured]).unwrap();
        assert_eq!(*host, [1; 4]);
    });
}

#[test]
fn a_read_follows_a_launch_or_fails_while_another_stream_is_captured() {
    on_sim("", |rig| {
        let (stream, captured) = (rig.stream(), rig.stream());
        let buffer = DeviceBuffer::<u8>::zeroed(&rig.pool, 0, 4).unwrap();
        let mut scope = GraphScope::begin([&stream]).unwrap();
        rig.sim.begin_capture(handle(&stream)).unwrap();
        unsafe { stream.fill(buffer.untracked_ptr(), 4, &[1]) }.unwrap();
        let graph = rig.sim.end_capture(handle(&stream)).unwrap();
        scope.end_capture();
        unsafe { rig.sim.launch(&graph, handle(&stream)) }.unwrap();
        let _other = GraphScope::begin([&captured]).unwrap();
        assert_ne!(buffer.to_vec().ok(), Some(vec![0; 4]));
    });
}

#[test]
fn a_read_of_another_contexts_host_block_follows_a_launch() {
    on_sim("", |rig| {
        let (stream, other) = (rig.stream(), Context::open("system").unwrap());
        let device = DeviceBuffer::filled(&rig.pool, 0, 4, 7_u8).unwrap();
        let mut host = HostBuffer::<u8>::zeroed(other.default_pool(), 4).unwrap();
        let mut scope = GraphScope::begin([&stream]).unwrap();
        rig.sim.begin_capture(handle(&stream)).unwrap();
        unsafe { stream.read(&raw mut *host, device.untracked_ptr()) }.unwrap();
        let graph = rig.sim.end_capture(handle(&stream)).unwrap();
        scope.end_capture();
        unsafe { rig.sim.launch(&graph, handle(&stream)) }.unwrap();
        let seen = host.to_vec().unwrap();
        rig.sim.finish_all();
        assert_eq!(seen, [7; 4]);
    });
}

#[test]
fn a_pool_that_is_dropped_between_two_captures_gives_its_memory_back() {
    let sim = Sim::new();
    let [own, first, second] = [0; 3].map(|_| Context::new(Arc::new(sim.clone())).unwrap());
    let streams = [&first, &second].map(|it| it.create_stream(0, StreamOrder::InOrder).unwrap());
    for order in [[0, 1], [1, 0]] {
        let pool = UsmPool::new(&own, PoolDescriptor::default()).unwrap();
        UsmBlock::new(&pool, DEVICE, 8 * MIB, 0).unwrap().ptr();
        let mut scopes = streams.each_ref().map(|it| GraphScope::begin([it]).unwrap());
        drop(pool);
        order.into_iter().for_each(|at| scopes[at].end_capture());
    }
    drop((streams, own, first, second));
    assert_eq!(sim.outstanding().bytes, 0);
}

#[test]
fn an_owner_that_never_lent_calls_no_driver_and_is_reused_at_once() {
    on_each(POOLED, |rig, size| {
        let exposed = rig.stream();
        handle(&exposed);
        let take = || UsmBlock::new(&rig.pool, DEVICE, size, 0).unwrap().untracked_ptr();
        let first = take();
        let (same, calls) = rig.calls_of(|| (0..100).all(|_| take() == first));
        assert_eq!((same, calls.total()), (true, 0));
    });
}

#[test]
fn many_loans_share_one_synchronisation_and_little_memory() {
    for config in ["", "vmm=off", "1;4M,4,64K;large_blocks=off", "0"] {
        on_sim(config, |rig| {
            let lend = |_| _ = UsmBlock::new(&rig.pool, DEVICE, MIB, 0).unwrap().ptr();
            let waits = rig.calls_of(|| (0..2000).for_each(lend)).1[Call::SynchronizeDevice];
            assert!((1..=2000 / 16).contains(&waits), "{waits} with {config:?}");
            assert!(rig.sim.outstanding().peak_bytes <= 64 * MIB, "{config:?}");
        });
    }
}

#[test]
fn exhaustion_waits_for_the_devices_and_a_trim_does_not_wait_for_a_busy_stream() {
    on_sim("limit=8M", |rig| {
        let (stream, block) =
            (rig.stalled_stream(), UsmBlock::new(&rig.pool, DEVICE, 8 * MIB, 0).unwrap());
        kernel(&stream, block.ptr(), 8 * MIB, 1);
        drop(block);
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().pending(), 8 * MIB);
        rig.sim.resume(handle(&stream)).unwrap();
        rig.pool.alloc(DEVICE, 8 * MIB, 0).unwrap();
        assert_eq!(rig.sim.pending(handle(&stream)), Ok(0));
    });
}

#[test]
fn a_failed_wait_keeps_the_block_and_is_a_reads_error() {
    on_sim("", |rig| {
        let [read, dropped] =
            [0; 2].map(|_| DeviceBuffer::<u8>::zeroed(&rig.pool, 0, MIB).unwrap());
        [&read, &dropped].iter().for_each(|it| queue_fill(&*unknown_stream(rig), it.ptr(), MIB, 1));
        drop(dropped);
        rig.sim.inject(Fault::next(ErrorKind::Driver).of(Call::SynchronizeDevice).until_cleared());
        assert_eq!(
            [kind_of(read.to_vec()), kind_of(rig.pool.trim(0))],
            [Some(ErrorKind::Driver); 2]
        );
        assert_eq!(rig.pool.stats().pending(), MIB);
        rig.sim.clear_faults();
        drop(read);
        rig.assert_trim_leaves_nothing();
    });
}

#[test]
fn a_dropped_pool_waits_for_its_lent_blocks() {
    for (config, size) in ALL {
        let rig = Rig::new(config);
        let buffer = DeviceBuffer::<u8>::zeroed(&rig.pool, 0, size).unwrap();
        queue_fill(&*unknown_stream(&rig), buffer.ptr(), size, 1);
        drop((rig.pool, buffer));
        assert_all_returned(&rig.sim);
    }
}

#[test]
fn no_device_is_waited_for_during_a_capture_in_any_context() {
    on_sim("", |rig| {
        let other = Context::new(Arc::new(rig.sim.clone())).unwrap();
        let stream = other.create_stream(0, StreamOrder::InOrder).unwrap();
        let [kept, dropped] =
            [0; 2].map(|_| DeviceBuffer::<u8>::zeroed(&rig.pool, 0, 64 * MIB).unwrap());
        let _ = (kept.ptr(), dropped.ptr());
        drop(dropped);
        for is_scoped in [false, true] {
            let _scope = is_scoped.then(|| GraphScope::begin([&stream]).unwrap());
            rig.sim.begin_capture(handle(&stream)).unwrap();
            rig.pool.alloc(DEVICE, 64 * MIB, 0).unwrap();
            assert_eq!(kind_of(kept.read(0, &mut [0])), Some(ErrorKind::Unsupported));
            rig.sim.end_capture(handle(&stream)).unwrap();
        }
        assert_eq!(rig.sim.calls()[Call::SynchronizeDevice], 0);
    });
}

#[test]
fn pinned_memory_waits_for_each_device_in_use_and_touches_no_other() {
    for vendor in [Vendor::Cuda, Vendor::Hip] {
        vendor.driver().devices(3).lazy().run(|control| {
            let backend = open_backend(vendor.name()).unwrap();
            let context = Context::with_devices(backend, &[0], Config::default()).unwrap();
            let (pool, native) = (context.default_pool(), Native::new(vendor));
            let buffer = HostBuffer::<u8>::zeroed(pool, 64).unwrap();
            native.select_device(1);
            let fill = [buffer.ptr().address(), 1, 64, 0];
            unsafe { native.call("cuMemsetD8Async/hipMemsetD8Async", &fill) };
            drop(buffer);
            pool.trim(0).unwrap();
            assert_eq!((control.pending(), pool.stats().reserved()), (0, 0));
            assert_eq!(control.calls(native.name("cuCtxSynchronize/hipDeviceSynchronize")), 2);
        });
    }
}

#[test]
fn without_a_wait_for_devices_a_dropped_stream_still_counts() {
    Vendor::LevelZero.driver().lazy().run(|control| {
        let context = Context::open("level-zero").unwrap();
        let buffer = DeviceBuffer::<u8>::zeroed(context.default_pool(), 0, 64).unwrap();
        for value in 1..40 {
            kernel(
                &context.create_stream(0, StreamOrder::InOrder).unwrap(),
                buffer.ptr(),
                64,
                value,
            );
            assert_eq!(buffer.to_vec().unwrap(), [value; 64]);
        }
        assert_eq!(control.violations(), [""; 0]);
    });
}

#[test]
fn shared_memory_is_pinned_where_a_kernel_would_keep_the_cpu_from_managed_memory() {
    for (is_concurrent, kind) in [(1, "shared"), (0, "host")] {
        Vendor::Cuda.driver().set("concurrent-managed", is_concurrent).run(|control| {
            let buffer =
                SharedBuffer::filled(Context::open("cuda").unwrap().default_pool(), 0, 9, 1_u8)
                    .unwrap();
            assert_eq!(control.block_at(buffer.ptr().address()).unwrap().kind, kind);
            assert_eq!(*buffer, [1; 9]);
            drop(buffer);
            assert_eq!(control.outstanding_bytes(), 0);
        });
    }
}
