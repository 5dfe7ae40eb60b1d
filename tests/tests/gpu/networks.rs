//! CUDA memory that network libraries can register.

use usmpool_providers::{Granule, Piece};

use crate::*;

/// Maps two granules that were both created first, and writes across them.
fn map_two(provider: &dyn MemoryProvider) -> (usize, [Granule; 2]) {
    let mapper = provider.virtual_memory().unwrap();
    let unit = mapper.granularity();
    let range = mapper.reserve(2 * unit).unwrap();
    let mut granules = [0; 2].map(|_| mapper.create(unit).unwrap());
    for (index, granule) in granules.iter_mut().enumerate() {
        unsafe { mapper.map(granule, range + index * unit) }.unwrap();
    }
    unsafe { provider.transfer().unwrap().write(range + unit - 1, b"ab") }.unwrap();
    assert_eq!(contents(provider, range + unit - 1, 2), b"ab");
    (range, granules)
}

#[test]
fn granules_have_all_that_the_device_allows() {
    for (setting, value, expected) in [
        ("fabric-channel", 1, "granules:9:1"),
        ("fabric-channel", 0, "granules:1:1"),
        ("rdma", 0, "granules:1:0"),
        ("descriptors", 0, "granules:0:1"),
    ] {
        on(Vendor::Cuda.driver().set(setting, value), |gpu| {
            map_two(&*gpu.provider(MemoryKind::Device));
            assert_eq!(gpu.tally(expected), 2);
            assert!(gpu.calls("cuMemCreate") <= 3);
        });
    }
    on(Vendor::Cuda.driver().set("recommended-granularity", 4 * MIB), |gpu| {
        assert_eq!(map_two(&*gpu.provider(MemoryKind::Device)).1[0].len, 4 * MIB);
    });
}

#[test]
fn granules_do_without_rdma_where_it_cannot_be_mapped() {
    on(Vendor::Cuda.driver().set("wsl", 1), |gpu| {
        let provider = gpu.provider(MemoryKind::Device);
        for _ in 0..2 {
            map_two(&*provider);
        }
        assert_eq!(["granules:1:1", "granules:1:0"].map(|it| gpu.tally(it)), [2, 4]);
        assert_eq!(gpu.bytes("device"), 8 * MIB);
    });
}

#[test]
fn a_dma_buf_goes_over_pcie_where_the_driver_knows_that() {
    for (major, expected) in [(12, "dma-bufs:0"), (13, "dma-bufs:1")] {
        on(Vendor::Cuda.version(major), |gpu| {
            let flags = AllocFlags::NONE.exportable();
            let provider = gpu.backend.provider(MemoryKind::Device, 0, flags).unwrap();
            let (address, [Granule { len, handle }, _]) = map_two(&*provider);
            unsafe { provider.dma_bufs().unwrap().export(Piece::Granule { address, len, handle }) }
                .unwrap();
            assert_eq!(gpu.tally(expected), 1);
        });
    }
}
