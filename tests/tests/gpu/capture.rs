//! Nothing that the back ends do ruins a graph capture.

use std::thread;

use crate::*;

#[test]
fn memory_and_other_streams_work_during_any_threads_capture() {
    on_both(|gpu| unsafe {
        let (captured, other) = (gpu.stream(), gpu.stream());
        gpu.native.select_device(0);
        gpu.native.begin_capture(captured.native_handle());
        let work = || {
            for provider in MemoryKind::ALL.map(|kind| gpu.provider(kind)) {
                let block = provider.alloc(100, 0).unwrap();
                provider.transfer().unwrap().fill(block.address, 100, &[1]).unwrap();
                provider.free(block).unwrap();
            }
            let provider = gpu.provider(MemoryKind::Device);
            let mapper = provider.virtual_memory().unwrap();
            let mut granule = mapper.create(2 * MIB).unwrap();
            mapper.map(&mut granule, mapper.reserve(2 * MIB).unwrap()).unwrap();
            other.record().unwrap().is_complete().unwrap();
            other.synchronize().unwrap();
        };
        work();
        thread::scope(|scope| scope.spawn(work).join().unwrap());
        assert!(gpu.native.end_capture(captured.native_handle()).is_some());
        let exchange = "cuThreadExchangeStreamCaptureMode/hipThreadExchangeStreamCaptureMode";
        assert_eq!(gpu.native.get(exchange, &[]), 0, "the thread's own mode is restored");
    });
}

#[test]
fn a_captured_stream_refuses_what_a_graph_cannot_hold() {
    on_both(|gpu| unsafe {
        let (provider, stream, other) =
            (gpu.provider(MemoryKind::Device), gpu.stream(), gpu.stream());
        let block = provider.alloc(9, 0).unwrap().address;
        other.fill(block, 9, &[0]).unwrap();
        let zeroed = other.record().unwrap();
        gpu.native.select_device(0);
        gpu.native.begin_capture(stream.native_handle());
        assert_eq!((stream.is_capturing(), other.is_capturing()), (Ok(true), Ok(false)));

        stream.wait(&zeroed).unwrap();
        stream.fill(block, 9, &Vec::from(*b"abc")).unwrap();
        let inside = stream.record().unwrap();
        assert!(inside.is_complete().is_err() && inside.synchronize().is_err());
        assert!(stream.synchronize().is_err() && stream.on_completion(Box::new(drop)).is_err());
        let graph = gpu.native.end_capture(stream.native_handle()).unwrap();

        assert_eq!(contents(&*provider, block, 9), [0; 9]);
        gpu.native.launch_graph(graph, stream.native_handle());
        drop(inside);
        stream.record().unwrap().synchronize().unwrap();
        assert_eq!(contents(&*provider, block, 9), b"abcabcabc");
    });
}
