//! The OpenCL back end on PoCL, a real driver for the CPU.

use std::sync::{Arc, Barrier, mpsc};

use usmpool_clients::installed;
use usmpool_clients::opencl::{Argument, Kernel, UserEvent, context_references};
use usmpool_providers::opencl::{OpenCl, OpenClOptions};
use usmpool_providers::{
    AllocFlags, Allocation, Backend, DriverEvent, DriverStream, ErrorKind, MemoryKind,
    MemoryProvider, NoDriverCalls, Placement, StreamOrder, Streams, open_backend,
};
use usmpool_test_support::{alone, in_forked_child, with_cancellation_pending};
use usmpool_tests::{Sandbox, assert_conformance, kind_and_code, use_every_capability};

const ORDERS: [StreamOrder; 2] = [StreamOrder::InOrder, StreamOrder::OutOfOrder];

fn open() -> OpenCl {
    installed("conda/etc/OpenCL/vendors/pocl.icd");
    OpenCl::open().unwrap()
}

/// An allocation that starts as zeros.
struct Block(Arc<dyn MemoryProvider>, Allocation);

impl Block {
    fn new(backend: &OpenCl, kind: MemoryKind, len: usize) -> Self {
        let provider = backend.provider(kind, 0, AllocFlags::NONE).unwrap();
        let allocation = provider.alloc(len, 0).unwrap();
        // SAFETY: the allocation is fresh.
        unsafe { provider.transfer().unwrap().fill(allocation.address, len, &[0]) }.unwrap();
        Self(provider, Allocation { len, ..allocation })
    }

    fn address(&self) -> usize {
        self.1.address
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0xee; self.1.len];
        // SAFETY: the tests read only while the work that writes is finished or held back.
        unsafe { self.0.transfer().unwrap().read(&mut bytes, self.address()) }.unwrap();
        bytes
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the tests wait for their work, and OpenCL frees by the handle alone.
        unsafe { self.0.free(self.1) }.unwrap();
    }
}

fn adopt(backend: &OpenCl, gate: &UserEvent) -> Arc<dyn DriverEvent> {
    // SAFETY: each test keeps its gate longer than the wrapper.
    unsafe { backend.adopt_event(0, gate.native_handle()) }.unwrap()
}

fn stalled_stream(backend: &OpenCl, order: StreamOrder) -> (UserEvent, Arc<dyn DriverStream>) {
    let (gate, stream) = (UserEvent::new(backend), backend.create_stream(0, order).unwrap());
    assert_eq!(stream.order(), order);
    stream.wait(&adopt(backend, &gate)).unwrap();
    (gate, stream)
}

#[test]
fn it_passes_the_conformance_suite() {
    let skipped = ["purge", "split_merge", "virtual_memory"];
    assert_conformance(&*open_backend("opencl").unwrap(), 0, &skipped);
}

#[test]
fn it_describes_its_device_and_providers() {
    let backend = open();
    let device = &backend.devices()[0];
    assert!(!device.name.is_empty() && !device.is_accelerator, "{device:?}");
    assert!(backend.driver_version().unwrap().starts_with(|it: char| it.is_ascii_digit()));
    let total = backend.memory_usage(0).unwrap().total.unwrap();
    let provider = backend.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
    let info = provider.info();
    assert_eq!((&*info.name, info.total_memory), ("opencl-device", Some(total)));

    let error = provider.alloc(info.max_allocation + 1, 0).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(-61)));
}

#[test]
fn a_missing_library_or_platform_is_an_error_that_names_it() {
    // SAFETY: there is no such file.
    let options = unsafe { OpenClOptions::default().library("libOpenCL.so.99") };
    let absent = OpenCl::open_with(options).unwrap_err();
    assert!(absent.message().contains("libOpenCL.so.99"), "{absent}");
    let beyond = OpenCl::open_with(OpenClOptions::default().platform(7)).unwrap_err();
    assert!(beyond.message().contains("number 7"), "{beyond}");
    assert_eq!([absent.kind(), beyond.kind()], [ErrorKind::Unavailable; 2]);
}

#[test]
fn the_loader_without_a_driver_gives_a_clean_error() {
    Sandbox::new([]).run(|| {
        let no_vendors = tempfile::tempdir().unwrap();
        // SAFETY: no other thread of this child process uses the environment.
        unsafe { std::env::set_var("OCL_ICD_VENDORS", no_vendors.path()) };
        let error = OpenCl::open().unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::Unavailable, Some(-1001)), "{error}");
    });
}

#[test]
fn threads_that_open_it_at_once_all_find_the_device() {
    Sandbox::new([]).run(|| {
        let start = Barrier::new(8);
        let open_together = || (start.wait(), open());
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(open_together)));
    });
}

#[test]
fn every_alignment_is_honoured_with_every_flag() {
    let backend = OpenCl::open_with(OpenClOptions::default().blocking_free(true)).unwrap();
    let flags = AllocFlags::NONE.write_combined().read_only();
    let all_flags = [Placement::Host, Placement::Device].map(|side| flags.initial_placement(side));
    for (kind, flags) in MemoryKind::ALL.into_iter().flat_map(|kind| all_flags.map(|it| (kind, it)))
    {
        let provider = backend.provider(kind, 0, flags).unwrap();
        for align in (0..=22).map(|shift| 1 << shift) {
            let block = Block(Arc::clone(&provider), provider.alloc(1000, align).unwrap());
            assert_eq!(block.address() % align, 0, "{kind} at {align}");
            // SAFETY: the allocation is fresh. The driver checks that the range is inside its own.
            unsafe { provider.transfer().unwrap().fill(block.address(), block.1.len, &[9]) }
                .unwrap();
            assert_eq!(block.contents(), [9; 1024]);
        }
    }
}

#[test]
fn a_kernel_writes_to_interior_blocks_and_nowhere_else() {
    const SOURCE: &str = "kernel void count(global uint *out, uint first) {
        out[get_global_id(0)] = first + get_global_id(0);
    }";
    let backend = open();
    let mut kernel = Kernel::build(&backend, SOURCE, "count");
    let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
    for kind in MemoryKind::ALL {
        let (slab, mut expected) = (Block::new(&backend, kind, 4096), [0_u32; 1024]);
        for (word, first) in [(128, 1000), (384, 2000), (960, 3000)] {
            let arguments = [Argument::Pointer(slab.address() + 4 * word), Argument::Uint(first)];
            // SAFETY: 64 words from there lie inside the slab, which outlives the wait below.
            unsafe { kernel.launch(stream.native_handle(), 64, &arguments) };
            expected[word..word + 64].copy_from_slice(&Vec::from_iter(first..first + 64));
        }
        stream.synchronize().unwrap();
        assert_eq!(slab.contents(), expected.map(u32::to_ne_bytes).concat(), "{kind}");
    }
}

#[test]
fn work_behind_a_user_event_waits_for_it_across_streams() {
    let backend = open();
    for order in ORDERS {
        let [first, second] = [0; 2].map(|_| Block::new(&backend, MemoryKind::Device, 3000));
        let (gate, producer) = stalled_stream(&backend, order);
        let consumer = backend.create_stream(0, order).unwrap();
        // SAFETY: the blocks outlive the wait below, and the event orders the copy after the fill.
        let filled = unsafe {
            producer.fill(first.address(), 3000, &[1, 2, 3]).unwrap();
            let filled = producer.record().unwrap();
            consumer.wait(&filled).unwrap();
            consumer.copy(second.address(), first.address(), 3000).unwrap();
            filled
        };
        let copied = consumer.record().unwrap();
        drop((producer, consumer));
        assert_eq!(second.contents(), [0; 3000]);
        assert_eq!((filled.is_complete(), copied.is_complete()), (Ok(false), Ok(false)));

        gate.complete();
        while !copied.is_complete().unwrap() {
            std::thread::yield_now();
        }
        assert_eq!(second.contents(), [1, 2, 3].repeat(1000));
    }
}

#[test]
fn a_callback_runs_after_the_work_and_may_drop_its_stream() {
    let backend = open();
    for order in ORDERS {
        let (gate, stream) = stalled_stream(&backend, order);
        let (sender, calls) = mpsc::channel();
        let held = (Arc::clone(&stream), stream.record().unwrap());
        let callback = move |outcome| {
            drop(held);
            sender.send((outcome, NoDriverCalls::is_active())).unwrap();
        };
        stream.on_completion(Box::new(callback)).unwrap();
        drop(stream);
        assert!(calls.try_recv().is_err());
        gate.complete();
        assert_eq!(calls.recv().unwrap(), (Ok(()), true));
    }
}

#[test]
fn failed_work_is_an_error_and_not_a_hang() {
    let backend = open();
    let (gate, stream) = stalled_stream(&backend, StreamOrder::InOrder);
    let behind = stream.record().unwrap();
    let (sender, calls) = mpsc::channel();
    stream.on_completion(Box::new(move |outcome| sender.send(outcome).unwrap())).unwrap();
    gate.fail(-5);
    assert!(behind.synchronize().is_err());
    assert!(behind.is_complete().is_err());
    assert!(calls.recv().unwrap().is_err());
}

#[test]
fn an_adopted_context_and_queue_stay_their_owners() {
    let owner = open();
    let stream = owner.create_stream(0, StreamOrder::InOrder).unwrap();
    let (context, device) = (owner.native_context().unwrap(), owner.native_device(0).unwrap());
    // SAFETY: `owner` and `stream` outlive all that is made from their handles.
    unsafe {
        let references = context_references(context);
        let guest = OpenCl::adopt(OpenClOptions::default(), context, &[device, device]).unwrap();
        assert_eq!(guest.native_context(), Ok(context));
        assert_eq!(guest.devices()[0].native_id, guest.devices()[1].native_id);
        drop(guest.adopt_stream(0, stream.native_handle(), StreamOrder::InOrder).unwrap());
        drop(guest);
        assert_eq!(context_references(context), references);

        let guest = OpenCl::adopt(OpenClOptions::default(), context, &[device]).unwrap();
        let block = Block::new(&guest, MemoryKind::Device, 256);
        stream.fill(block.address(), 256, &[5]).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(block.contents(), [5; 256]);
    }
}

#[test]
fn a_forked_child_is_refused() {
    Sandbox::new([]).run(|| {
        let backend = open();
        let block = Block::new(&backend, MemoryKind::Device, 256);
        let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
        in_forked_child(|| {
            let forked = (ErrorKind::Forked, None);
            assert_eq!(kind_and_code(block.0.alloc(1, 0)), forked);
            assert_eq!(kind_and_code(stream.record()), forked);
            assert_eq!(kind_and_code(OpenCl::open()), forked);
        });
        assert_eq!(block.contents(), [0; 256]);
    });
}

#[test]
fn no_call_is_a_cancellation_point() {
    alone(|| with_cancellation_pending(|| use_every_capability(&open())));
}
