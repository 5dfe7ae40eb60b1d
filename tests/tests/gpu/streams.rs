//! Streams, events and callbacks.

use std::sync::mpsc;

use usmpool_providers::cuda::Cuda;
use usmpool_providers::hip::Hip;
use usmpool_tests::Sandbox;

use crate::*;

#[test]
fn a_wait_orders_streams_even_after_its_event_is_reused() {
    on_both(|gpu| unsafe {
        let (provider, first, second) =
            (gpu.provider(MemoryKind::Device), gpu.stream(), gpu.stream());
        let block = provider.alloc(4, 0).unwrap().address;
        gpu.stall(first.native_handle());
        first.fill(block, 4, &[1]).unwrap();
        second.wait(&first.record().unwrap()).unwrap();
        second.fill(block, 2, &[2]).unwrap();
        let done = second.record().unwrap();
        assert_eq!(gpu.tally("events"), 1);

        drop((first, second));
        gpu.drain();
        assert_eq!(done.is_complete(), Ok(false));
        gpu.resume_all();
        while !done.is_complete().unwrap() {}
        assert_eq!(contents(&*provider, block, 4), [2, 2, 1, 1]);
    });
}

#[test]
fn the_host_waits_for_an_event_of_another_back_end() {
    Sandbox::new(BOTH.map(|vendor| vendor.driver().lazy())).run(|| {
        let [cuda, hip] = BOTH.map(|vendor| {
            let backend = open_backend(vendor.name()).unwrap();
            backend.streams().unwrap().create_stream(0, StreamOrder::InOrder).unwrap()
        });
        cuda.wait(&hip.record().unwrap()).unwrap();
        assert_eq!(Vendor::Hip.control().pending(), 0);
        assert_eq!(kind_of(Cuda::alloc_async(&*hip, 1)), Some(ErrorKind::InvalidArgument));
    });
}

#[test]
fn adopted_streams_and_events_are_not_destroyed() {
    on_both(|gpu| unsafe {
        let (native, streams) = (gpu.native, gpu.backend.streams().unwrap());
        native.select_device(0);
        let stream = native.get("cuStreamCreate/hipStreamCreateWithFlags", &[0]);
        let event = native.get("cuEventCreate/hipEventCreateWithFlags", &[0]);
        native.call("cuEventRecord/hipEventRecord", &[event, stream]);
        let adopted = streams.adopt_event(0, event).unwrap();
        streams.adopt_stream(0, stream, StreamOrder::InOrder).unwrap().wait(&adopted).unwrap();
        assert_eq!(adopted.is_complete(), Ok(false));
        let per_thread = streams.adopt_stream(0, 2, StreamOrder::InOrder);
        assert_eq!(kind_of(per_thread), Some(ErrorKind::InvalidArgument));
        drop((adopted, gpu.backend));
        assert_eq!((gpu.control.tally("streams"), gpu.control.tally("events")), (1, 1));
    });
}

#[test]
fn what_a_callback_frees_or_drops_goes_back_later() {
    on_both(|gpu| {
        let (provider, stream) = (gpu.provider(MemoryKind::Host), gpu.stream());
        let (block, event) = (provider.alloc(100, 0).unwrap(), stream.record().unwrap());
        let (doomed, (sender, receiver)) = (gpu.stream(), mpsc::channel());
        let callback = move |outcome| {
            let results = (outcome, unsafe { provider.free(block) }, provider.alloc(1, 0).is_err());
            drop((provider, doomed, event));
            sender.send(results).unwrap();
            panic!("this may not reach the driver");
        };
        stream.on_completion(Box::new(callback)).unwrap();
        assert_eq!(receiver.recv().unwrap(), (Ok(()), Ok(()), true));
        assert_eq!((gpu.outstanding_bytes(), gpu.tally("streams")), (block.len, 2));
        stream.synchronize().unwrap();
        assert_eq!((gpu.outstanding_bytes(), gpu.tally("streams")), (0, 1));
    });
}

#[test]
fn a_callback_outlives_its_stream_and_back_end() {
    on_both(|gpu| {
        let (sender, receiver) = mpsc::channel();
        gpu.stall_all();
        gpu.stream().on_completion(Box::new(move |it| sender.send(it).unwrap())).unwrap();
        drop(gpu.backend);
        assert_eq!(gpu.control.calls("cuDevicePrimaryCtxRelease_v2"), 0);
        gpu.control.resume_all();
        assert_eq!(receiver.recv(), Ok(Ok(())));
    });
}

#[test]
fn the_drivers_own_pool_can_be_used() {
    on_both(|gpu| unsafe {
        let (alloc, free): (fn(_, _) -> _, unsafe fn(_, _) -> _) = match gpu.vendor {
            Vendor::Cuda => (Cuda::alloc_async, Cuda::free_async),
            _ => (Hip::alloc_async, Hip::free_async),
        };
        let stream = gpu.stream();
        let block = alloc(&*stream, 512).unwrap();
        assert_eq!(gpu.bytes("device"), 512);
        stream.fill(block, 512, &[1]).unwrap();
        free(&*stream, block).unwrap();
        assert_eq!((gpu.calls_of("cuMemFreeAsync/hipFreeAsync"), gpu.bytes("device")), (1, 0));
        gpu.set("pools", 0);
        assert_eq!(kind_of(alloc(&*stream, 512)), Some(ErrorKind::Unsupported));
    });
}

#[test]
fn an_event_outlives_its_stream_whoever_owned_that() {
    on_both(|gpu| unsafe {
        let provider = gpu.provider(MemoryKind::Device);
        let block = provider.alloc(2, 0).unwrap().address;
        gpu.native.select_device(0);
        let theirs = gpu.native.get("cuStreamCreate/hipStreamCreateWithFlags", &[1]);
        let adopted = gpu.backend.streams().unwrap().adopt_stream(0, theirs, StreamOrder::InOrder);
        let events = [(gpu.stream(), 0), (adopted.unwrap(), 1)].map(|(stream, at)| {
            stream.fill(block + at, 1, &[7]).and_then(|()| stream.record()).unwrap()
        });
        gpu.native.call("cuStreamDestroy_v2/hipStreamDestroy", &[theirs]);
        for event in events {
            assert_eq!(event.is_complete(), Ok(false));
            event.synchronize().unwrap();
        }
        assert_eq!(gpu.tally("streams"), 0);
        assert_eq!(contents(&*provider, block, 2), [7, 7]);
    });
}

#[test]
fn a_copy_between_two_host_blocks_waits_for_its_stream() {
    on_both(|gpu| unsafe {
        let (host, stream) = (gpu.provider(MemoryKind::Host), gpu.stream());
        let block = host.alloc(2, 0).unwrap().address;
        stream.fill(block, 1, &[7]).and_then(|()| stream.copy(block + 1, block, 1)).unwrap();
        assert_eq!((gpu.pending(), *((block + 1) as *const u8)), (0, 7));
    });
}
