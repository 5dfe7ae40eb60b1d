use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use usmpool_providers::sim::{POISON, SimOptions};
use usmpool_providers::{Allocation, Granule, PurgeMode};

use super::*;

#[test]
fn bad_options_are_errors() {
    let base = SimOptions::default();
    for options in [
        base.devices(0),
        base.alignment(0),
        base.alignment(48),
        base.alignment(1 << 63),
        base.cache_line(3),
        base.max_allocation(255),
        base.device_base(0x1000),
    ] {
        assert_eq!(kind_of(Sim::with_options(options)), ErrorKind::InvalidArgument, "{options:?}");
    }
}

#[test]
fn addresses_are_packed_with_no_spare_alignment_and_fresh_memory_is_not_zero() {
    let sim = Sim::new();
    for kind in MemoryKind::ALL {
        let provider = provider(&sim, kind);
        let blocks = [4096, 1, 300, GRANULE].map(|size| provider.alloc(size, 0).unwrap());
        assert!(blocks.iter().all(|block| block.address % 512 == 256), "{blocks:x?}");
        assert_eq!(blocks[1].address, blocks[0].address + 4096);
        assert_eq!(read(&*provider, blocks[0].address, 64), [POISON; 64]);
        assert_eq!(kind_of(provider.alloc(1, 512)), ErrorKind::InvalidArgument);
    }
}

#[test]
fn the_last_addresses_are_usable_and_then_run_out() {
    let base = 0xFFFF_FFFF_FFFF_0000;
    let sim = Sim::with_options(SimOptions::default().device_base(base)).unwrap();
    let device = provider(&sim, MemoryKind::Device);
    let block = device.alloc(0xFE00, 0).unwrap();
    assert_eq!(block.address, base + 256);
    assert_eq!(read(&*device, block.address + block.len - 1, 1), [POISON]);
    assert_eq!(kind_of(device.alloc(1, 0)), ErrorKind::OutOfMemory);
    let past_the_end = unsafe { device.transfer().unwrap().fill(block.address, usize::MAX, &[0]) };
    assert_violation(&sim, past_the_end, "not live");
}

#[test]
fn device_and_shared_memory_share_a_capacity_and_the_host_has_its_own() {
    let options = SimOptions::default().devices(2).capacity(3 * GRANULE).host_capacity(4096);
    let sim = Sim::with_options(options.max_allocation(2 * GRANULE)).unwrap();
    let [host, device, shared] = MemoryKind::ALL.map(|kind| provider(&sim, kind));
    let memory = device.virtual_memory().unwrap();
    assert_eq!(kind_of(device.alloc(3 * GRANULE, 0)), ErrorKind::InvalidArgument);
    assert_eq!(kind_of(memory.create(3 * GRANULE)), ErrorKind::InvalidArgument);
    let block = shared.alloc(GRANULE, 0).unwrap();
    memory.create(2 * GRANULE).and(host.alloc(4096, 0)).unwrap();
    for result in [device.alloc(1, 0), shared.alloc(1, 0), host.alloc(1, 0)] {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(2)));
    }
    unsafe { shared.free(block) }.unwrap();
    let free = [0, 1].map(|device| sim.memory_usage(device).unwrap().free);
    assert_eq!(free, [Some(GRANULE), Some(3 * GRANULE)]);
    let held = sim.outstanding();
    assert_eq!((held.bytes, held.peak_bytes), (2 * GRANULE + 4096, 3 * GRANULE + 4096));
}

#[test]
fn every_bad_free_is_refused_and_recorded() {
    let (sim, device) = device();
    let stale = device.alloc(512, 0).unwrap();
    let free = |block| unsafe { device.free(block) };
    free(stale).unwrap();
    assert_violation(&sim, free(stale), "is not allocated");
    let block = device.alloc(512, 0).unwrap();
    assert_eq!(block.address, stale.address);
    assert_violation(&sim, free(stale), "stale");
    assert_violation(&sim, free(Allocation { len: 256, ..block }), "another length");
    assert_violation(&sim, free(Allocation { address: block.address + 1, ..block }), "inside");
    let foreign = unsafe { provider(&sim, MemoryKind::Shared).free(block) };
    assert_violation(&sim, foreign, "another provider");
    free(block).unwrap();
    assert_eq!((sim.violations().len(), sim.outstanding().bytes), (5, 0));
}

#[test]
fn transfers_stay_inside_one_allocation_of_their_provider() {
    let (sim, device) = device();
    let (host, transfer) = (provider(&sim, MemoryKind::Host), device.transfer().unwrap());
    let [at, next] = [(); 2].map(|()| device.alloc(512, 0).unwrap().address);
    let [left, right] = [(); 2].map(|()| host.alloc(1, 0).unwrap().address);
    assert_eq!(next, at + 512);
    unsafe {
        assert_violation(&sim, transfer.write(next - 1, &[0; 2]), "not live");
        assert_violation(&sim, transfer.read(&mut [0], left), "another provider");
        assert_violation(&sim, transfer.copy(left, right, 1), "neither");
        assert_violation(&sim, transfer.copy(at, at + 1, 2), "overlap");
    }
}

#[test]
fn virtual_memory_is_strict() {
    const TERABYTES: usize = 4 << 40;
    let (sim, device) = device();
    let (memory, transfer) = (device.virtual_memory().unwrap(), device.transfer().unwrap());
    let range = memory.reserve(TERABYTES).unwrap();
    let [mut small, mut large] = [1, 3].map(|count| memory.create(count * GRANULE).unwrap());
    assert_eq!(kind_of(memory.create(4096)), ErrorKind::InvalidArgument);
    assert_eq!(kind_of(memory.reserve(usize::MAX - GRANULE + 1)), ErrorKind::OutOfMemory);
    unsafe {
        assert_violation(&sim, memory.map(&mut small, range + 4096), "not whole units");
        assert_violation(&sim, memory.map(&mut large, range + TERABYTES - GRANULE), "not reserved");
        assert_violation(&sim, memory.unmap(&mut small, range), "is not mapped");
        memory.map(&mut large, range).unwrap();
        assert_violation(&sim, memory.map(&mut small, range + GRANULE), "a granule is mapped");
        assert_violation(&sim, memory.map(&mut large, range + 8 * GRANULE), "is mapped at");
        let mut part = Granule { len: GRANULE, handle: large.handle };
        assert_violation(&sim, memory.unmap(&mut part, range), "not a live one");
        assert_violation(&sim, memory.release(&large), "is mapped at");
        assert_violation(&sim, memory.unreserve(range, TERABYTES), "a granule is mapped");
        assert_violation(&sim, memory.unreserve(range, GRANULE), "not a reservation");

        memory.map(&mut small, range + 4 * GRANULE).unwrap();
        assert_violation(&sim, transfer.fill(range, 5 * GRANULE, &[1]), "not live");
        memory.unmap(&mut small, range + 4 * GRANULE).unwrap();
        memory.map(&mut small, range + 3 * GRANULE).unwrap();
        transfer.fill(range, 4 * GRANULE, &[1]).unwrap();
        memory.unmap(&mut small, range + 3 * GRANULE).unwrap();
        memory.map(&mut small, range + 3 * GRANULE).unwrap();
        assert_eq!(read(&*device, range + 3 * GRANULE - 1, 2), [1, POISON]);
    }
}

#[test]
fn a_whole_device_can_be_filled_and_tagged() {
    let (_sim, device) = device();
    let (block, transfer) = (device.alloc(80 << 30, 0).unwrap(), device.transfer().unwrap());
    let tags = (0..1_usize << 18).map(|page| (block.address + page * 4096, page.to_le_bytes()));
    unsafe {
        transfer.fill(block.address, block.len, &[1, 2, 3, 4, 5]).unwrap();
        tags.clone().for_each(|(at, tag)| transfer.write(at, &tag).unwrap());
    }
    assert!(tags.into_iter().all(|(at, tag)| read(&*device, at, 8) == tag));
    assert_eq!(read(&*device, block.address + block.len - 6, 6), [5, 1, 2, 3, 4, 5]);
    unsafe { device.free(block) }.unwrap();
    assert_eq!(read(&*device, device.alloc(8, 0).unwrap().address, 8), [POISON; 8]);
}

#[test]
fn there_can_be_more_allocations_than_a_process_has_mappings() {
    let sim = Sim::new();
    let providers = [MemoryKind::Device, MemoryKind::Host].map(|kind| provider(&sim, kind));
    let turns = || providers.iter().cycle().take(200_000);
    let blocks: Vec<_> = turns().map(|provider| provider.alloc(1, 0).unwrap()).collect();
    assert_eq!(sim.outstanding().allocations, 200_000);
    turns().zip(blocks).for_each(|(provider, block)| unsafe { provider.free(block) }.unwrap());
    assert_eq!(sim.outstanding().bytes, 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn sparse_contents_match_a_plain_array(
        steps in prop::collection::vec(
            (0..4_u8, 0..512_usize, 0..512_usize, 0..200_usize, prop::collection::vec(0..4_u8, 1..20)),
            1..40,
        )
    ) {
        let (_sim, device) = device();
        let (at, transfer) = (device.alloc(1024, 0).unwrap().address, device.transfer().unwrap());
        let mut model = vec![POISON; 1024];
        for (action, to, from, len, bytes) in steps {
            match action {
                0 => {
                    unsafe { transfer.write(at + to, &bytes) }?;
                    model[to..][..bytes.len()].copy_from_slice(&bytes);
                }
                1 => {
                    let run = bytes.repeat(len / bytes.len());
                    unsafe { transfer.fill(at + to, run.len(), &bytes) }?;
                    model[to..][..run.len()].copy_from_slice(&run);
                }
                2 => {
                    let len = len.min(to.abs_diff(from));
                    unsafe { transfer.copy(at + to, at + from, len) }?;
                    model.copy_within(from..from + len, to);
                }
                _ => {
                    unsafe { device.purge().unwrap().purge(at + (to & 256), 256, PurgeMode::Lazy) }?;
                    model[to & 256..][..256].fill(POISON);
                }
            }
            prop_assert_eq!(&read(&*device, at + from, len), &model[from..from + len]);
            prop_assert_eq!(&read(&*device, at, 1024), &model);
        }
    }

    #[test]
    fn live_allocations_never_overlap(
        steps in prop::collection::vec((any::<bool>(), 0..30_u32, 1..2000_usize), 1..60)
    ) {
        let (_sim, device) = device();
        let mut live: Vec<Allocation> = Vec::new();
        for (frees, shift, size) in steps {
            if frees && !live.is_empty() {
                unsafe { device.free(live.swap_remove(size % live.len())) }?;
            }
            let new = device.alloc(size + (1 << shift), 0)?;
            let is_apart = |old: &Allocation| {
                old.address + old.len <= new.address || new.address + new.len <= old.address
            };
            prop_assert!(live.iter().all(is_apart) && new.address % 512 == 256);
            live.push(new);
        }
        live.into_iter().try_for_each(|block| unsafe { device.free(block) })?;
    }
}
