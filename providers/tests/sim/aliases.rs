use usmpool_providers::Granule;
use usmpool_providers::sim::{Call, Piece, SimOptions};

use super::*;

/// Two granules at the start of a reservation, followed by their aliases in the other order.
fn crossed(device: &dyn MemoryProvider) -> (usize, [Granule; 2]) {
    let memory = device.virtual_memory().unwrap();
    let range = memory.reserve(5 * GRANULE).unwrap();
    let granules = [0, 1].map(|index| unsafe {
        let mut granule = memory.create(GRANULE).unwrap();
        memory.map(&mut granule, range + index * GRANULE).unwrap();
        memory.aliasing().unwrap().map_alias(&granule, range + (3 - index) * GRANULE).unwrap();
        granule
    });
    (range, granules)
}

#[test]
fn every_mapping_shows_the_granules_bytes() {
    let (sim, device) = device();
    let ((range, [first, second]), transfer) = (crossed(&*device), device.transfer().unwrap());
    let seam = range + 3 * GRANULE;
    unsafe { transfer.fill(seam - 2, 6, &[1, 2, 3]) }.unwrap();
    assert_eq!(read(&*device, range + 2 * GRANULE - 2, 2), [1, 2]);
    assert_eq!(read(&*device, range, 4), [3, 1, 2, 3]);
    unsafe { transfer.copy(range + GRANULE - 1, seam - 2, 6) }.unwrap();
    assert_eq!(read(&*device, range + 2 * GRANULE, 5), [2, 3, 1, 2, 3]);

    let home = range + 2 * GRANULE - 2;
    let end = Piece { granule: Some(second.handle), offset: GRANULE - 2, home, len: 2 };
    let start = Piece { granule: Some(first.handle), offset: 0, home: range, len: 4 };
    assert_eq!(sim.pieces(seam - 2, 6), [end, start]);
    assert_eq!(sim.calls()[Call::Map], 4);
    assert_eq!(sim.outstanding().bytes, 2 * GRANULE);
    assert_violation(&sim, unsafe { transfer.copy(seam + 1, range, 2) }, "overlap");
}

#[test]
fn aliases_go_before_their_granule_and_after_their_work() {
    let (sim, device) = device();
    let ((range, [mut first, _]), memory) = (crossed(&*device), device.virtual_memory().unwrap());
    let (aliasing, alias, stream) = (memory.aliasing().unwrap(), range + 3 * GRANULE, stream(&sim));
    unsafe {
        assert_violation(&sim, memory.unmap(&mut first, range), "still has an alias");
        assert_violation(&sim, memory.unmap(&mut first, alias), "is mapped at");
        assert_violation(&sim, memory.release(&first), "is mapped at");
        assert_violation(&sim, aliasing.map_alias(&first, alias), "a granule is mapped");
        assert_violation(&sim, aliasing.unmap_alias(&first, range), "has no alias");
        assert_violation(&sim, aliasing.unmap_alias(&first, alias - GRANULE), "has no alias");
        stream.fill(alias, 1, &[7]).unwrap();
        assert_violation(&sim, aliasing.unmap_alias(&first, alias), "used by work queued");

        stream.synchronize().unwrap();
        aliasing.unmap_alias(&first, alias).unwrap();
        assert_eq!(read(&*device, range, 1), [7]);
        memory.unmap(&mut first, range).unwrap();
        assert_violation(&sim, aliasing.map_alias(&first, alias), "is not mapped");
        memory.release(&first).unwrap();
    }
}

#[test]
fn a_device_can_lack_aliases() {
    let sim = Sim::with_options(SimOptions::default().aliasing(false)).unwrap();
    assert!(provider(&sim, MemoryKind::Device).virtual_memory().unwrap().aliasing().is_none());
}
