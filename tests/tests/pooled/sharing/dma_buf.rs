//! Ranges of blocks as dma-bufs, checked by what their descriptors hold.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use usmpool::sharing::DmaBufExport;

use super::*;

fn contents(export: &DmaBufExport) -> Vec<u8> {
    let mut bytes = Vec::new();
    for segment in export.segments() {
        let file = File::from(segment.as_fd().try_clone_to_owned().unwrap());
        let start = bytes.len();
        bytes.resize(start + segment.addresses().len(), 0);
        file.read_exact_at(&mut bytes[start..], segment.offset()).unwrap();
    }
    bytes
}

fn check_ranges(target: Target, config: &str, memory: Memory) {
    let (before, pool) = (open_descriptors(), target.pool(config));
    let shapes = [(512, 0), (512, 0), (300_000, 0), (5 * MIB, 0), (1000, 8 * MIB)];
    let blocks = shapes.map(|(size, align)| UsmBlock::new(&pool, memory, size, align).unwrap());
    // All first, since a simulated dma-buf does not show what the CPU writes later.
    for (seed, block) in (0..).zip(&blocks) {
        unsafe { pool.context().write(block.ptr(), &sample(block.size(), seed)) }.unwrap();
    }
    let mut kept = Vec::new();
    for (seed, block) in (0..).zip(blocks) {
        let (size, bytes) = (block.size(), sample(block.size(), seed));
        for range in [0..size, 3..size - 5, size - 1..size] {
            let export = pool.export_dma_buf(block.ptr().offset(range.start), range.len()).unwrap();
            let cannot_join = (target.0, config) == (Some(Vendor::Hip), "vmm=on");
            assert_eq!(export.segments().len() > 1, cannot_join && range.len() > 2 * MIB);
            assert!(contents(&export) == bytes[range.clone()], "{range:?} of {size}");
            kept.push(export);
        }
    }
    assert_close_on_exec(&before);
    // Every block has been freed, and its memory stays.
    pool.trim(0).unwrap();
    assert!(pool.stats().pending() > 5 * MIB);
    drop(kept);
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().reserved(), open_descriptors()), (0, before));
}

#[test]
fn any_range_of_a_block_is_at_its_offset() {
    for vendor in Vendor::ALL {
        on_driver(vendor.driver(), |target| {
            for config in ["vmm=on", "vmm=off", "0"] {
                target.leaving_nothing(|| check_ranges(target, config, DEVICE));
            }
        });
    }
    on_driver(Vendor::Cuda.driver(), |target| check_ranges(target, "vmm=on", Memory::host()));
}

#[test]
fn a_second_block_of_a_slab_takes_no_driver_call_and_no_descriptor() {
    for vendor in Vendor::ALL {
        on_driver(vendor.driver(), |target| {
            let pool = target.pool("vmm=on");
            let first = filled(&pool, 512, 1);
            drop(pool.export_dma_buf(first.ptr(), 512).unwrap());
            let second = filled(&pool, 512, 2);
            let before = (target.calls(), open_descriptors());
            let export = pool.export_dma_buf(second.ptr(), 512).unwrap();
            assert_eq!((target.calls(), open_descriptors()), before);
            assert_eq!(contents(&export), sample(512, 2));
            for len in [0, 513, usize::MAX] {
                assert!(pool.export_dma_buf(first.ptr(), len).is_err());
            }
        });
    }
}

#[test]
fn memory_without_the_capability_says_so() {
    let check = |target: Target, memory| {
        let pool = target.pool("vmm=off");
        let block = UsmBlock::new(&pool, memory, 512, 0).unwrap();
        assert_unsupported(pool.export_dma_buf(block.ptr(), 512));
    };
    check(Target::SYSTEM, DEVICE);
    let [cuda, hip, level_zero, neuron] = Vendor::ALL.map(Vendor::driver);
    for (driver, memory) in [
        (cuda.clone().set("dma-buf", 0), DEVICE),
        (cuda.clone().set("host-dma-buf", 0), Memory::host()),
        (cuda.clone().without(&["cuMemGetHandleForAddressRange"]), DEVICE),
        (cuda, Memory::shared(0)),
        (hip.clone().set("dma-buf", 0), DEVICE),
        (hip.without(&["hsa_amd_portable_export_dmabuf"]), DEVICE),
        (level_zero.set("dma-buf", 0), DEVICE),
        (neuron.clone().without(&["nrt_get_dmabuf_fd"]), DEVICE),
        (neuron.clone().command("fail nrt_get_dmabuf_fd 1 1 2"), DEVICE),
        (neuron.clone().set("alignment", 64), DEVICE),
        (neuron, Memory::host()),
    ] {
        on_driver(driver, |target| check(target, memory));
    }
}
