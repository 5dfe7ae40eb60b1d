//! The safe API.

use usmpool::{DeviceBuffer, Error, HostBuffer, StreamBuffer};

use crate::*;

/// Takes data through every operation, with a change of stream on the way.
pub(crate) fn assert_buffers_work(context: &Context) {
    let pool = context.default_pool();
    for order in [StreamOrder::InOrder, StreamOrder::OutOfOrder] {
        let [first, second] = [0; 2].map(|_| context.create_stream(0, order).unwrap());
        for len in [0, 1, 1000, 100_000] {
            let items: Vec<u32> = (0..len as u32).collect();
            let mut source = StreamBuffer::filled(pool, &first, len, 0x0102_0304_u32).unwrap();
            let before = source.download(HostBuffer::zeroed(pool, len).unwrap()).unwrap();
            let staging = source.upload(HostBuffer::from_slice(pool, &items).unwrap()).unwrap();
            let mut copy = StreamBuffer::zeroed(pool, &first, len).unwrap();
            copy.copy_from(&source).unwrap();
            source.write(&vec![9; len]).unwrap();
            copy.move_to(&second).unwrap();
            assert_eq!(copy.to_vec().unwrap(), items);
            assert_eq!(*before.wait().unwrap(), vec![0x0102_0304; len]);
            assert_eq!(*staging.wait().unwrap(), items);
            assert_eq!(source.into_buffer().unwrap().to_vec().unwrap(), vec![9; len]);
        }
    }
    assert_eq!(pool.stats().used(), 0);
}

#[test]
fn operations_run_in_the_order_given() {
    on_each(ALL, |rig, _| assert_buffers_work(&rig.pool.context()));
}

#[test]
fn on_system_work_completes_at_once() {
    let context = Context::open("system").unwrap();
    assert_buffers_work(&context);
    assert_work_completes_at_once(&context);
}

pub(crate) fn assert_work_completes_at_once(context: &Context) {
    let (pool, stream) = (context.default_pool(), context.create_stream(0, StreamOrder::InOrder));
    let (stream, mut byte) = (stream.unwrap(), [0]);
    let ptr = pool.alloc_on(&stream, DEVICE, 100, 0).unwrap();
    unsafe {
        stream.fill(ptr, 100, &[3]).unwrap();
        stream.read(&raw mut byte[..], ptr.offset(99)).unwrap();
        stream.record_use(ptr).unwrap();
        pool.free_after(&stream.record().unwrap(), ptr).unwrap();
    }
    assert_eq!((byte, pool.stats().pending(), stream.native_handle()), ([3], 0, None));
    assert_eq!(stream.record().unwrap().is_complete(), Ok(true));
    let adopted = unsafe { context.adopt_stream(0, 1, StreamOrder::InOrder) };
    assert_eq!(kind_of(adopted), Some(ErrorKind::Unsupported));
}

#[test]
fn staging_memory_is_not_reused_while_its_copy_is_queued() {
    on_each(ALL, |rig, size| {
        let (pool, stream) = (&rig.pool, rig.stalled_stream());
        let mut device = StreamBuffer::from_slice(pool, &stream, &vec![1_u8; size]).unwrap();
        let first = device.download(HostBuffer::zeroed(pool, size).unwrap()).unwrap();
        drop(device.upload(HostBuffer::filled(pool, size, 2).unwrap()));
        drop(device.download(HostBuffer::zeroed(pool, size).unwrap()));
        let second = device.download(HostBuffer::zeroed(pool, size).unwrap()).unwrap();
        drop(device);
        pool.trim(0).unwrap();
        let host = [0; 3].map(|_| HostBuffer::filled(pool, size, 3_u8).unwrap());
        let plain = DeviceBuffer::filled(pool, 0, size, 3_u8).unwrap();
        assert_eq!(second.is_complete(), Ok(false));

        rig.sim.finish_all();
        assert_eq!([first, second].map(|it| it.wait().unwrap()[size - 1]), [1, 2]);
        assert_eq!((host.map(|it| it[0]), plain.to_vec().unwrap()[0]), ([3; 3], 3));
    });
}

#[test]
fn a_forgotten_operation_leaks_its_buffer_and_its_pool() {
    let rig = Rig::new("");
    let stream = rig.stalled_stream();
    let device = StreamBuffer::filled(&rig.pool, &stream, 100, 1_u8).unwrap();
    let host = HostBuffer::zeroed(&rig.pool, 100).unwrap();
    let address = host.untracked_ptr();
    std::mem::forget(device.download(host));
    assert_ne!(HostBuffer::<u8>::zeroed(&rig.pool, 100).unwrap().ptr(), address);
    drop((device, stream, rig.pool));
    rig.sim.finish_all();
    assert_eq!(unsafe { *address.as_ptr::<u8>() }, 1);
    assert_eq!(rig.sim.violations(), [""; 0]);
}

#[test]
fn a_refused_copy_returns_the_buffer_unless_the_driver_may_have_it() {
    on_sim("", |rig| {
        let (pool, stream, foreign) = (&rig.pool, rig.stream(), Rig::new(""));
        let mut device = StreamBuffer::<u8>::zeroed(pool, &stream, 3).unwrap();
        for (pool, len) in [(pool, 4), (&foreign.pool, 3)] {
            let refusal = device.upload(HostBuffer::filled(pool, len, 5).unwrap()).unwrap_err();
            assert_eq!(**refusal.buffer.unwrap(), vec![5; len]);
        }
        let elsewhere = StreamBuffer::zeroed(pool, &rig.stream(), 3).unwrap();
        assert!(matches!(device.copy_from(&elsewhere), Err(Error::InvalidArgument(_))));
        assert!(matches!(device.move_to(&foreign.stream()), Err(Error::InvalidArgument(_))));

        rig.sim.inject(Fault::next(ErrorKind::Driver).of(Call::QueueCopy));
        let failure = device.download(HostBuffer::zeroed(pool, 3).unwrap()).unwrap_err();
        assert!(failure.buffer.is_none() && pool.stats().of(Memory::host()).pending > 0);
    });
}

#[test]
fn a_buffer_is_tied_only_to_streams_of_its_own_device() {
    let sim = Sim::with_options(SimOptions::default().devices(2)).unwrap();
    let context = Context::with_devices(Arc::new(sim), &[0, 1, 0], Config::default());
    let (context, order) = (context.unwrap(), StreamOrder::InOrder);
    let [own, other, alias] = [0, 1, 2].map(|it| context.create_stream(it, order).unwrap());
    let plain = || DeviceBuffer::filled(context.default_pool(), 0, 3, 7_u8).unwrap();
    assert!(matches!(StreamBuffer::from_buffer(plain(), &other), Err(Error::InvalidArgument(_))));
    let mut tied = StreamBuffer::from_buffer(plain(), &own).unwrap();
    assert!(matches!(tied.move_to(&other), Err(Error::InvalidArgument(_))));
    tied.move_to(&alias).unwrap();
    assert_eq!(tied.to_vec().unwrap(), [7; 3]);
}

#[test]
fn a_failure_at_any_call_loses_nothing() {
    let task = |rig: &Rig| -> usmpool::Result<Vec<u32>> {
        let create = |order| rig.pool.context().create_stream(0, order);
        let mut device = StreamBuffer::from_slice(&rig.pool, &create(StreamOrder::InOrder)?, &[1])?;
        device.move_to(&create(StreamOrder::OutOfOrder)?)?;
        device.download(HostBuffer::zeroed(&rig.pool, 1)?)?.wait()?.to_vec()
    };
    for (config, _) in ALL {
        let mut has_failed = true;
        for nth in 1.. {
            on_sim(config, |rig| {
                rig.sim.inject(Fault::nth(nth, ErrorKind::Driver));
                let outcome = task(rig);
                assert!(outcome == Ok(vec![1]) || kind_of(outcome) == Some(ErrorKind::Driver));
                has_failed = rig.sim.injected_failures() > 0;
                rig.sim.clear_faults();
                assert_eq!(task(rig), Ok(vec![1]));
            });
            if !has_failed {
                break;
            }
        }
    }
}

#[test]
fn a_lost_device_reaches_waiters_and_callbacks() {
    let rig = Rig::new("");
    let device = StreamBuffer::<u8>::zeroed(&rig.pool, &rig.stalled_stream(), 10).unwrap();
    let [waited, called] =
        [0; 2].map(|_| device.download(HostBuffer::zeroed(&rig.pool, 10).unwrap()));
    let (sender, outcome) = std::sync::mpsc::channel();
    called.unwrap().then(move |host| sender.send(kind_of(host)).unwrap()).unwrap();
    rig.sim.lose_device(0).unwrap();
    assert_eq!(outcome.try_recv(), Ok(Some(ErrorKind::DeviceLost)));
    assert_eq!(kind_of(waited.unwrap().wait()), Some(ErrorKind::DeviceLost));
}
