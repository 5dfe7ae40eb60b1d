use std::collections::BTreeSet;
use std::sync::mpsc;
use std::thread;

use usmpool_providers::sim::{Call, Fault, POISON, SimOptions};
use usmpool_providers::{NoDriverCalls, PurgeMode};

use super::*;

#[test]
fn each_poll_runs_one_operation() {
    let (sim, device) = device();
    let (stream, at) = (stream(&sim), device.alloc(2, 0).unwrap().address);
    unsafe { stream.fill(at, 1, &[1]).and(stream.fill(at + 1, 1, &[2])) }.unwrap();
    let event = stream.record().unwrap();
    unsafe { stream.fill(at, 2, &[3]) }.unwrap();
    assert_eq!(read(&*device, at, 2), [POISON; 2]);
    for (done, bytes) in [(false, [1, POISON]), (false, [1, 2]), (true, [1, 2]), (true, [1, 2])] {
        assert_eq!(event.is_complete(), Ok(done));
        assert_eq!(read(&*device, at, 2), bytes);
    }
    assert_eq!(sim.pending(stream.native_handle()), Ok(1));
}

#[test]
fn a_synchronize_runs_only_what_it_needs() {
    let (sim, device) = device();
    let at = device.alloc(3, 0).unwrap().address;
    let [first, second, third] = [(); 3].map(|()| stream(&sim));
    unsafe {
        first.fill(at, 1, &[1]).unwrap();
        second.wait(&first.record().unwrap()).unwrap();
        second.copy(at + 1, at, 1).unwrap();
        first.fill(at + 2, 1, &[2]).unwrap();
        third.fill(at + 2, 1, &[3]).unwrap();
    }
    assert_eq!(sim.advance(second.native_handle(), 9), Ok(0));
    second.synchronize().unwrap();
    assert_eq!(read(&*device, at, 3), [1, 1, POISON]);
}

#[test]
fn a_stall_holds_up_waiters_until_another_thread_acts() {
    type Release = fn(&Sim, usize);
    let releases: [(Release, _); 4] = [
        (|sim, handle| sim.resume(handle).unwrap(), Ok(())),
        (|sim, handle| assert_eq!(sim.advance(handle, 9), Ok(1)), Ok(())),
        (|sim, _| sim.finish_all(), Ok(())),
        (|sim, _| sim.lose_device(0).unwrap(), Err(ErrorKind::DeviceLost)),
    ];
    for (release, expected) in releases {
        let sim = Sim::new();
        let (stalled, waiting) = (stream(&sim), stream(&sim));
        sim.stall(stalled.native_handle()).unwrap();
        waiting.wait(&stalled.record().unwrap()).unwrap();
        let event = waiting.record().unwrap();
        assert!((0..10).all(|_| event.is_complete() == Ok(false)));
        let waiter = thread::spawn(move || event.synchronize());
        while sim.calls()[Call::SynchronizeEvent] == 0 {
            thread::yield_now();
        }
        assert!(!waiter.is_finished());
        release(&sim, stalled.native_handle());
        assert_eq!(waiter.join().unwrap().map_err(|error| error.kind()), expected);
    }
}

#[test]
fn out_of_order_streams_reorder_by_seed_but_not_across_a_wait() {
    let last_writers = |seed| {
        let sim = Sim::with_options(SimOptions::default().seed(seed)).unwrap();
        let device = provider(&sim, MemoryKind::Device);
        let at = device.alloc(2, 0).unwrap().address;
        let stream = sim.create_stream(0, StreamOrder::OutOfOrder).unwrap();
        (1..=4).for_each(|byte| unsafe { stream.fill(at, 2, &[byte]) }.unwrap());
        stream.wait(&stream.record().unwrap()).unwrap();
        unsafe { stream.fill(at + 1, 1, &[9]) }.unwrap();
        stream.synchronize().unwrap();
        read(&*device, at, 2)
    };
    let seen: BTreeSet<_> = (0..64).map(last_writers).collect();
    assert_eq!(Vec::from_iter(seen), [[1, 9], [2, 9], [3, 9], [4, 9]]);
    assert!((0..16).all(|seed| last_writers(seed) == last_writers(seed)));
}

#[test]
fn a_dropped_stream_carries_on_and_its_handle_is_recycled() {
    let (sim, device) = device();
    let (old, at) = (stream(&sim), device.alloc(1, 0).unwrap().address);
    let handle = old.native_handle();
    let adopted = unsafe { sim.adopt_stream(0, handle, StreamOrder::InOrder) }.unwrap();
    sim.stall(handle).unwrap();
    unsafe { old.fill(at, 1, &[7]) }.unwrap();
    let event = old.record().unwrap();
    drop(old);
    let again = unsafe { sim.adopt_stream(0, handle, StreamOrder::InOrder) };
    assert_violation(&sim, again, "destroyed");

    let new = stream(&sim);
    assert_eq!(new.native_handle(), handle);
    assert_violation(&sim, adopted.record(), "destroyed");
    new.synchronize().unwrap();
    assert_eq!(event.is_complete(), Ok(false));
    sim.resume(handle).unwrap();
    event.synchronize().unwrap();
    assert_eq!(read(&*device, at, 1), [7]);
}

#[test]
fn adoption_checks_the_handle() {
    let sim = Sim::with_options(SimOptions::default().devices(2)).unwrap();
    let stream = sim.create_stream(0, StreamOrder::OutOfOrder).unwrap();
    let (handle, event) = (stream.native_handle(), stream.record().unwrap());
    unsafe {
        assert_violation(&sim, sim.adopt_stream(0, 7, stream.order()), "not a stream");
        assert_violation(&sim, sim.adopt_stream(1, handle, stream.order()), "another device");
        assert_violation(&sim, sim.adopt_stream(0, handle, StreamOrder::InOrder), "out of order");
        let adopted = sim.adopt_event(0, event.native_handle()).unwrap();
        drop(event);
        assert_violation(&sim, adopted.is_complete(), "not a live event");
    }
    assert_eq!(kind_of(sim.stall(7)), ErrorKind::InvalidArgument);
}

#[test]
fn memory_that_queued_work_uses_cannot_go() {
    let (sim, device) = device();
    let (memory, stream) = (device.virtual_memory().unwrap(), stream(&sim));
    let (block, other) = (device.alloc(512, 0).unwrap(), device.alloc(1, 0).unwrap());
    let (range, mut granule) = (memory.reserve(GRANULE).unwrap(), memory.create(GRANULE).unwrap());
    let purge = |at| unsafe { device.purge().unwrap().purge(at, 256, PurgeMode::Lazy) };
    unsafe {
        memory.map(&mut granule, range).unwrap();
        stream.copy(range + 9, block.address + 255, 1).unwrap();
        assert_violation(&sim, device.free(block), "used by work queued");
        assert_violation(&sim, purge(block.address), "used by work queued");
        assert_violation(&sim, memory.unmap(&mut granule, range), "used by work queued");
        purge(block.address + 256).and(device.free(other)).unwrap();
        sim.finish_all();
        device.free(block).and(memory.unmap(&mut granule, range)).unwrap();
        assert_violation(&sim, stream.fill(block.address, 1, &[0]), "not live");
        assert_violation(&sim, stream.copy(range, block.address, 1), "not live");
    }
}

#[test]
fn callbacks_run_late_outside_the_lock_and_may_not_call_the_driver() {
    let (sim, device) = device();
    let (stream, block) = (stream(&sim), device.alloc(1, 0).unwrap());
    let (sender, receiver) = mpsc::channel();
    let owned = (self::stream(&sim), stream.record().unwrap());
    stream.on_completion(Box::new(|_| panic!("ends in the callback"))).unwrap();
    let callback = move |outcome| {
        drop(owned);
        sender.send((outcome, unsafe { device.free(block) })).unwrap();
    };
    stream.on_completion(Box::new(callback)).unwrap();
    assert!(receiver.try_recv().is_err());
    stream.synchronize().unwrap();
    let (outcome, freed) = receiver.try_recv().unwrap();
    assert_eq!(outcome, Ok(()));
    assert_violation(&sim, freed, "NoDriverCalls");
    assert_eq!((sim.violations().len(), sim.outstanding().allocations), (1, 1));

    let _section = NoDriverCalls::enter();
    assert_violation(&sim, stream.record(), "NoDriverCalls");
}

#[test]
fn a_refused_callback_may_own_what_calls_sim_when_dropped() {
    let sim = Sim::new();
    let (stream, owned) = (stream(&sim), stream(&sim));
    sim.inject(Fault::next(ErrorKind::Driver));
    assert_eq!(kind_of(stream.on_completion(Box::new(|_| drop(owned)))), ErrorKind::Driver);
    assert_eq!(sim.outstanding().streams, 1);
}

#[test]
fn a_lost_device_fails_its_work_and_whatever_waits_for_it() {
    let sim = Sim::with_options(SimOptions::default().devices(2)).unwrap();
    let [waiting, lost, apart] =
        [1, 0, 1].map(|device| sim.create_stream(device, StreamOrder::InOrder).unwrap());
    let doomed = lost.record().unwrap();
    waiting.wait(&doomed).unwrap();
    let (sender, receiver) = mpsc::channel();
    for stream in [&lost, &waiting] {
        let sender = sender.clone();
        let report = move |outcome| sender.send(kind_of(outcome)).unwrap();
        stream.on_completion(Box::new(report)).unwrap();
    }
    let behind = waiting.record().unwrap();
    sim.lose_device(0).unwrap();

    assert_eq!(Vec::from_iter(receiver.try_iter()), [ErrorKind::DeviceLost; 2]);
    for event in [&doomed, &behind] {
        assert_eq!(kind_of(event.is_complete()), ErrorKind::DeviceLost);
        assert_eq!(kind_of(event.synchronize()), ErrorKind::DeviceLost);
        assert_eq!(kind_of(apart.wait(event)), ErrorKind::DeviceLost);
    }
    assert_eq!(kind_of(provider(&sim, MemoryKind::Device).alloc(1, 0)), ErrorKind::DeviceLost);
    apart.synchronize().unwrap();
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn the_host_waits_for_an_event_of_another_simulation() {
    let (ours, theirs) = (Sim::new(), Sim::new());
    let foreign = stream(&theirs);
    stream(&ours).wait(&foreign.record().unwrap()).unwrap();
    assert_eq!(theirs.pending(foreign.native_handle()), Ok(0));
}
