//! Streams, events and callbacks.

use std::sync::mpsc;

use usmpool_providers::{DriverStream, NoDriverCalls, StreamOrder, Streams};

use super::*;

const ORDERS: [StreamOrder; 2] = [StreamOrder::InOrder, StreamOrder::OutOfOrder];

fn in_order(backend: &LevelZero) -> Arc<dyn DriverStream> {
    backend.create_stream(0, StreamOrder::InOrder).unwrap()
}

fn read<const N: usize>(provider: &dyn MemoryProvider, address: usize) -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: the tests read live memory, whose work has finished.
    unsafe { provider.transfer().unwrap().read(&mut bytes, address) }.unwrap();
    bytes
}

#[test]
fn an_in_order_stream_keeps_its_order() {
    on_both_versions(|ze| {
        let backend = open();
        let (device, stream) = (provider(&backend, MemoryKind::Device), in_order(&backend));
        let address = device.alloc(64, 0).unwrap().address;
        // SAFETY: the ranges are live, and the stream orders their uses.
        unsafe {
            stream.fill(address, 12, &[1, 2]).unwrap();
            stream.fill(address + 1, 3, &[7, 8, 9]).unwrap();
            stream.copy(address + 6, address, 6).unwrap();
        }
        assert!(ze.pending() >= 3);
        stream.synchronize().unwrap();
        assert_eq!(read(&*device, address), [1, 7, 8, 9, 1, 2, 1, 7, 8, 9, 1, 2]);
    });
}

#[test]
fn a_wait_holds_later_work_back_without_blocking_the_host() {
    for order in ORDERS {
        on_both_versions(|ze| {
            let backend = open();
            let device = provider(&backend, MemoryKind::Device);
            let address = device.alloc(64, 0).unwrap().address;
            let [producer, consumer] = [0; 2].map(|_| backend.create_stream(0, order).unwrap());
            ze.stall(producer.native_handle());
            // SAFETY: the ranges are live, and the event orders their uses.
            unsafe {
                producer.fill(address, 4, &[5]).unwrap();
                consumer.wait(&producer.record().unwrap()).unwrap();
                consumer.copy(address + 4, address, 4).unwrap();
            }
            let copied = consumer.record().unwrap();
            ze.drain();
            assert_eq!(copied.is_complete(), Ok(false));
            ze.resume_all();
            copied.synchronize().unwrap();
            assert_eq!(read(&*device, address), [5; 8]);
        });
    }
}

#[test]
fn events_are_recycled() {
    current().run(|ze| {
        let stream = in_order(&open());
        let held = Vec::from_iter((0..300).map(|_| stream.record().unwrap()));
        assert_eq!((ze.tally("events"), ze.tally("event-pools")), (300, 2));
        drop(held);
        ze.drain();
        (0..1000).for_each(|_| stream.synchronize().unwrap());
        assert_eq!(ze.calls("zeEventCreate"), 300);
    });
}

#[test]
fn an_event_is_not_recycled_while_a_stream_still_waits_for_it() {
    current().run(|ze| {
        let backend = open();
        let (busy, stalled) = (in_order(&backend), in_order(&backend));
        ze.stall(stalled.native_handle());
        let awaited = busy.record().unwrap();
        stalled.wait(&awaited).unwrap();
        let handle = awaited.native_handle();
        drop(awaited);
        for _ in 0..20 {
            let event = busy.record().unwrap();
            assert_ne!(event.native_handle(), handle);
            event.synchronize().unwrap();
        }
        ze.resume_all();
        stalled.synchronize().unwrap();
    });
}

#[test]
fn work_and_events_outlive_their_stream_and_back_end() {
    on_both_versions(|ze| {
        let stream = in_order(&open());
        ze.stall_all();
        let event = stream.record().unwrap();
        drop(stream);
        assert_eq!((event.is_complete(), ze.tally("lists")), (Ok(false), 1));
        drop(event);
        assert_eq!(ze.tally("contexts"), 1);
        ze.resume_all();
        settle(ze);
        assert_nothing_left(ze);
    });
}

#[test]
fn callbacks_run_in_order_after_the_work_and_make_no_driver_call() {
    on_both_versions(|ze| {
        let stream = in_order(&open());
        let (sender, calls) = mpsc::channel();
        ze.stall_all();
        for number in 0..3 {
            let (ze, sender) = (*ze, sender.clone());
            let held = (Arc::clone(&stream), stream.record().unwrap());
            let callback = move |outcome| {
                let before = ze.calls("ze*");
                drop(held);
                let is_quiet = NoDriverCalls::is_active() && ze.calls("ze*") == before;
                sender.send((number, outcome, is_quiet)).unwrap();
            };
            stream.on_completion(Box::new(callback)).unwrap();
        }
        drop((stream, sender));
        assert!(calls.try_recv().is_err());
        ze.resume_all();
        assert_eq!(Vec::from_iter(calls), [0, 1, 2].map(|number| (number, Ok(()), true)));
        settle(ze);
        assert_nothing_left(ze);
    });
}

#[test]
fn a_lost_device_is_an_error_and_not_a_hang() {
    for silent in [0, 1] {
        current().set("silent-loss", silent).run(|ze| {
            let backend = open();
            let (device, stream) = (provider(&backend, MemoryKind::Device), in_order(&backend));
            let allocation = device.alloc(64, 0).unwrap();
            ze.stall_all();
            let (event, (sender, calls)) = (stream.record().unwrap(), mpsc::channel());
            stream.on_completion(Box::new(move |outcome| sender.send(outcome).unwrap())).unwrap();
            ze.lose_device(0);
            let lost = (ErrorKind::DeviceLost, Some(DEVICE_LOST));
            assert_eq!(kind_and_code(event.synchronize()), lost);
            assert_eq!(kind_and_code(calls.recv().unwrap()), lost);
            assert_eq!(kind_and_code(device.alloc(64, 0)), lost);
            // SAFETY: it is live and unused.
            unsafe { device.free(allocation) }.unwrap();
            ze.drain();
            drop((event, stream, device, backend));
            assert_nothing_left(ze);
        });
    }
}

#[test]
fn adopted_handles_work_and_stay_their_owners() {
    current().devices(2).run(|ze| {
        let owner = open();
        let stream = in_order(&owner);
        ze.stall(stream.native_handle());
        let event = stream.record().unwrap();
        let (context, device) = (owner.native_context().unwrap(), owner.native_device(0).unwrap());
        let options = LevelZeroOptions::default().resident_on([0, 1]);
        // SAFETY: the owners outlive all that is made from their handles.
        unsafe {
            let guest =
                LevelZero::adopt(options, owner.native_driver(), context, &[device, device]);
            let guest = guest.unwrap();
            assert_eq!(guest.devices()[0].native_id, guest.devices()[1].native_id);
            provider(&guest, MemoryKind::Device).alloc(1, 0).unwrap();
            assert_eq!([ze.tally("resident-0"), ze.tally("resident-1")], [1, 0]);

            let adopted_event = guest.adopt_event(0, event.native_handle()).unwrap();
            let adopted = guest.adopt_stream(0, stream.native_handle(), stream.order()).unwrap();
            assert_eq!(adopted_event.is_complete(), Ok(false));
            ze.resume_all();
            adopted.synchronize().unwrap();
            assert_eq!(adopted_event.is_complete(), Ok(true));
            assert_eq!(kind_and_code(guest.adopt_event(0, 0)), (ErrorKind::InvalidArgument, None));
        }
        assert_eq!(
            (ze.calls("zeContextCreate"), ze.tally("contexts"), ze.tally("lists")),
            (1, 1, 1)
        );
        stream.synchronize().unwrap();
    });
}
