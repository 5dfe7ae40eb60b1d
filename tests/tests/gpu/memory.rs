//! Kinds, alignment, transfers, hints and virtual memory.

use usmpool_providers::{Advice, Placement};

use crate::*;

#[test]
fn each_provider_gives_its_own_kind_at_any_alignment() {
    on_both(|gpu| {
        for kind in MemoryKind::ALL {
            let provider = gpu.provider(kind);
            assert_eq!(provider.info().name, format!("{}-{kind}", gpu.vendor.name()));
            for align in [0, 512, 2 * MIB] {
                let block = provider.alloc(1000, align).unwrap();
                let whole = gpu.block_at(block.address).unwrap();
                assert_eq!((whole.kind, block.address % align.max(256)), (kind.to_string(), 0));
                assert!(block.address + block.len <= whole.address + whole.len);
                unsafe { provider.free(block) }.unwrap();
            }
        }
        assert_eq!(gpu.outstanding_bytes(), 0);
    });
}

#[test]
fn blocking_transfers_have_finished_and_pass_a_stalled_default_stream() {
    on_both(|gpu| unsafe {
        let provider = gpu.provider(MemoryKind::Device);
        let [busy, block] = [(); 2].map(|()| provider.alloc(256, 0).unwrap().address);
        let streams = gpu.backend.streams().unwrap();
        let default = streams.adopt_stream(0, 0, StreamOrder::InOrder).unwrap();
        default.fill(busy, 256, &[1]).unwrap();
        gpu.stall(0);

        let transfer = provider.transfer().unwrap();
        transfer.write(block, b"abcd").unwrap();
        assert_eq!(gpu.pending(), 1);
        transfer.fill(block + 4, 6, b"xyz").unwrap();
        assert_eq!(gpu.pending(), 1);
        transfer.copy(block + 10, block, 2).unwrap();
        assert_eq!(gpu.pending(), 1);
        assert_eq!(contents(&*provider, block, 12), b"abcdxyzxyzab");
        assert_eq!(gpu.tally("streams"), 1);
    });
}

#[test]
fn any_pattern_fills_at_any_address_without_blocking() {
    on_both(|gpu| unsafe {
        let (provider, stream) = (gpu.provider(MemoryKind::Device), gpu.stream());
        let block = provider.alloc(1024, 0).unwrap().address;
        for (width, offset) in (1..=9).chain([100]).flat_map(|it| (0..4).map(move |at| (it, at))) {
            let pattern: Vec<u8> = (1..=width).collect();
            let len = pattern.len() * 7;
            gpu.stall(stream.native_handle());
            stream.fill(block, 1024, &[0]).unwrap();
            stream.fill(block + offset, len, &pattern).unwrap();
            gpu.resume_all();
            stream.synchronize().unwrap();
            let expected = [vec![0; offset], pattern.repeat(7), vec![0; 1024 - offset - len]];
            assert_eq!(contents(&*provider, block, 1024), expected.concat());
        }
        let fills = gpu.calls_of("cuMemset*|cuMemcpy*/hipMemset*|hipMemcpy*");
        stream.fill(block, 1024, &[0; 16]).unwrap();
        assert_eq!(gpu.calls_of("cuMemset*|cuMemcpy*/hipMemset*|hipMemcpy*"), fills + 1);
    });
}

#[test]
fn hints_and_flags_reach_the_driver() {
    for driver in BOTH.into_iter().flat_map(Vendor::versions) {
        on(driver.devices(2), |gpu| unsafe {
            let flags = AllocFlags::NONE.read_only().initial_placement(Placement::Device);
            let shared = gpu.backend.provider(MemoryKind::Shared, 1, flags).unwrap();
            let (block, hints) = (shared.alloc(100, 0).unwrap().address, shared.hints().unwrap());
            assert_eq!((gpu.tally("advice:1:1"), gpu.tally("prefetch:1")), (1, 1));
            hints.prefetch(block, 100, Placement::Host).unwrap();
            assert_eq!((gpu.tally("prefetch:-1"), gpu.pending()), (1, 0));
            for (advice, seen) in [
                (Advice::ClearReadMostly, "advice:2:1"),
                (Advice::PreferDevice, "advice:3:1"),
                (Advice::PreferHost, "advice:3:-1"),
                (Advice::ClearPreference, "advice:4:1"),
                (Advice::AccessedByDevice, "advice:5:1"),
                (Advice::ClearAccessedByDevice, "advice:6:1"),
            ] {
                hints.advise(block, 100, advice).unwrap();
                assert_eq!(gpu.tally(seen), 1, "{advice:?}");
            }
            let host = gpu.backend.provider(MemoryKind::Host, 0, AllocFlags::NONE.write_combined());
            host.unwrap().alloc(100, 0).unwrap();
            assert_eq!(gpu.tally("write-combined"), 1);
        });
    }
}

#[test]
fn granules_are_whole_device_pages_and_can_be_moved() {
    for (vendor, given, expected) in
        [(Vendor::Hip, 4096, 2 * MIB), (Vendor::Cuda, 4 * MIB, 4 * MIB)]
    {
        on(vendor.driver().devices(2).set("granularity", given), |gpu| unsafe {
            let provider = gpu.provider(MemoryKind::Device);
            let (mapper, unit) = (provider.virtual_memory().unwrap(), expected);
            let range = mapper.reserve(2 * unit).unwrap();
            assert_eq!((mapper.granularity(), range % unit), (unit, 0));
            let mut granule = mapper.create(unit).unwrap();
            mapper.map(&mut granule, range).unwrap();
            provider.transfer().unwrap().write(range + 5, b"moved").unwrap();
            mapper.unmap(&mut granule, range).unwrap();
            mapper.map(&mut granule, range + unit).unwrap();
            assert_eq!(contents(&*provider, range + unit + 5, 5), b"moved");
        });
    }
}

#[test]
fn granules_of_mixed_widths_get_access_on_rocm_7() {
    on(Vendor::Hip.version(7), |gpu| unsafe {
        let provider = gpu.provider(MemoryKind::Device);
        let mapper = provider.virtual_memory().unwrap();
        let range = mapper.reserve(16 * MIB).unwrap();
        for (offset, len) in [(0, 4 * MIB), (4 * MIB, 6 * MIB)] {
            mapper.map(&mut mapper.create(len).unwrap(), range + offset).unwrap();
        }
        provider.transfer().unwrap().fill(range + 4 * MIB - 1, 2, &[7]).unwrap();
        assert_eq!(contents(&*provider, range + 4 * MIB - 1, 2), [7, 7]);
    });
}

#[test]
fn pinned_memory_is_write_combined_only_where_it_keeps_its_address() {
    for is_apart in [false, true] {
        on(Vendor::Cuda.driver().set("write-combined-apart", is_apart.into()), |gpu| unsafe {
            gpu.native.select_device(0);
            let flags = AllocFlags::NONE.write_combined();
            let host = gpu.backend.provider(MemoryKind::Host, 0, flags).unwrap();
            for _ in 0..3 {
                let address = host.alloc(4096, 0).unwrap().address;
                assert_eq!(gpu.native.get("cuMemHostGetDevicePointer_v2", &[address, 0]), address);
            }
            let expected = (if is_apart { 1 } else { 3 }, 3 * 4096);
            assert_eq!((gpu.tally("write-combined"), gpu.bytes("host")), expected);
        });
    }
}
