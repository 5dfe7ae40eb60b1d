use usmpool_providers::sim::POISON;

use super::*;

#[test]
fn a_capture_forbids_frees_and_host_waits() {
    let (sim, device) = device();
    let (memory, stream) = (device.virtual_memory().unwrap(), stream(&sim));
    let (block, range) = (device.alloc(1, 0).unwrap(), memory.reserve(GRANULE).unwrap());
    let [mut mapped, spare] = [(); 2].map(|()| memory.create(GRANULE).unwrap());
    unsafe { memory.map(&mut mapped, range) }.unwrap();
    let before = stream.record().unwrap();

    sim.begin_capture(stream.native_handle()).unwrap();
    assert_eq!(kind_of(sim.begin_capture(stream.native_handle())), ErrorKind::InvalidArgument);
    assert_eq!(stream.is_capturing(), Ok(true));
    let inside = stream.record().unwrap();
    unsafe {
        assert_violation(&sim, device.free(block), "free: called during a graph capture");
        assert_violation(&sim, memory.unmap(&mut mapped, range), "unmap: called during");
        assert_violation(&sim, memory.release(&spare), "release: called during");
    }
    assert_violation(&sim, stream.synchronize(), "capturing");
    assert_violation(&sim, stream.wait(&before), "boundary of a capture");
    assert_violation(&sim, inside.synchronize(), "recorded in a capture");
    assert_eq!(before.is_complete(), Ok(true));

    sim.end_capture(stream.native_handle()).unwrap();
    assert_eq!(kind_of(sim.end_capture(stream.native_handle())), ErrorKind::InvalidArgument);
    assert_violation(&sim, inside.is_complete(), "recorded in a capture");
    assert_violation(&sim, stream.wait(&inside), "boundary of a capture");
    unsafe { device.free(block) }.and(stream.synchronize()).unwrap();
}

#[test]
fn a_graph_replays_the_addresses_of_all_streams_that_joined() {
    let (sim, device) = device();
    let (origin, joiner, block) = (stream(&sim), stream(&sim), device.alloc(2, 0).unwrap());
    let (handle, at) = (origin.native_handle(), block.address);
    sim.begin_capture(handle).unwrap();
    unsafe { origin.fill(at, 1, &[5]) }.unwrap();
    joiner.wait(&origin.record().unwrap()).unwrap();
    assert_eq!(joiner.is_capturing(), Ok(true));
    unsafe { joiner.copy(at + 1, at, 1) }.unwrap();
    let graph = sim.end_capture(handle).unwrap();
    assert_eq!(joiner.is_capturing(), Ok(false));
    sim.finish_all();
    assert_eq!(read(&*device, at, 2), [POISON; 2]);

    unsafe { sim.launch(&graph, handle) }.and(origin.synchronize()).unwrap();
    assert_eq!(read(&*device, at, 2), [5, 5]);
    unsafe { device.free(block) }.unwrap();
    assert_violation(&sim, unsafe { sim.launch(&graph, handle) }, "not live");
}

#[test]
fn dropping_a_stream_ends_its_capture() {
    let (sim, device) = device();
    let stream = stream(&sim);
    sim.begin_capture(stream.native_handle()).unwrap();
    drop(stream);
    unsafe { device.free(device.alloc(1, 0).unwrap()) }.unwrap();
}
