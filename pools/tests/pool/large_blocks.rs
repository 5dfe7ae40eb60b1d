//! Coalescing, granules, segments and fixed ranges.

use usmpool_pools::{Limit, Pool, PoolError, PoolOptions};
use usmpool_providers::sim::{Call, Sim};
use usmpool_providers::{AllocFlags, Backend, ErrorKind, MemoryKind, ProviderError};

use usmpool_pools::RunState;

use crate::support::*;

#[test]
fn the_initial_reservation_serves_blocks_with_no_further_call() {
    for params in [TUNED, SEGMENTS] {
        let (sim, pool) = pool_on(sim(), with(params, |it| it.initial = 64 * MIB));
        assert_eq!((sim.outstanding().bytes, pool.stats().idle), (64 * MIB, 64 * MIB));
        let before = sim.calls();
        burst(&pool, 64, MIB);
        burst(&pool, 1, 64 * MIB);
        assert_eq!(sim.calls(), before);
    }
}

#[test]
fn an_initial_reservation_that_does_not_fit_is_exhaustion() {
    for params in [TUNED, SEGMENTS].map(|params| with(params, |it| it.initial = 64 * MIB)) {
        let sim = Sim::with_options(sim().capacity(32 * MIB)).unwrap();
        for options in [params.into(), PoolOptions::new(params).limit(Limit::new(16 * MIB))] {
            assert!(matches!(Pool::new(device(&sim), options), Err(PoolError::OutOfMemory(_))));
            assert_clean(&sim);
        }
    }
}

#[test]
fn neighbours_coalesce_in_any_order() {
    for params in [TUNED, SEGMENTS] {
        let (sim, pool) = pool_on(sim(), with(params, |it| it.initial = 16 * MIB));
        let before = sim.calls();
        for seed in 0..20 {
            let mut blocks = alloc_many(&pool, 50, 300 * KIB);
            fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
            free_all(&pool, blocks);
            burst(&pool, 1, 16 * MIB);
        }
        assert_eq!(sim.calls(), before);
    }
}

#[test]
fn free_granules_are_stitched_or_moved_before_new_ones_are_created() {
    for (alias, unmapped) in [(true, 0), (false, 8)] {
        let (sim, pool) = pool_on(sim(), with(TUNED, |it| it.alias = alias));
        free_all(&pool, alloc_many(&pool, 16, GRANULE).into_iter().step_by(2));
        let before = sim.calls();
        pool.alloc(8 * GRANULE, 0).unwrap();
        let calls = sim.calls().since(&before);
        assert_eq!(
            [Call::Create, Call::Unmap, Call::Map].map(|call| calls[call]),
            [0, unmapped, 8]
        );
        assert_eq!(sim.outstanding().peak_bytes, 16 * GRANULE);
    }
}

#[test]
fn rounding_costs_at_most_one_granule() {
    let size = 129 * MIB + MIB / 2;
    for kind in [MemoryKind::Host, MemoryKind::Device] {
        let sim = Sim::new();
        let pool = Pool::new(sim.provider(kind, 0, AllocFlags::NONE).unwrap(), TUNED).unwrap();
        pool.alloc(size, 0).unwrap();
        assert!(sim.outstanding().bytes <= size + GRANULE);
    }
}

#[test]
fn segments_stand_in_for_virtual_memory() {
    let refusing = Subject::on_sim(sim(), TUNED);
    refusing.spy.before_each_call(|call| match call {
        Call::Reserve => Err(ProviderError::new(ErrorKind::Unsupported, "no reservations")),
        _ => Ok(()),
    });
    let lacking = Subject::on_sim(sim().virtual_memory(false), TUNED);
    for subject in [Subject::on_sim(sim(), SEGMENTS), lacking, refusing] {
        assert_eq!(Model::new(&subject, 0).churn(200, 4 * MIB), []);
        let calls = subject.spy.seen().calls;
        assert!((1..50).contains(&calls.alloc) && calls.create == 0, "{calls:?}");
        subject.finish();
    }
}

#[test]
fn granules_make_blocks_above_the_largest_allocation() {
    let (sim, pool) = pool_on(sim().max_allocation(3 * MIB), TUNED);
    burst(&pool, 3, GIB);
    assert_eq!(sim.outstanding().granules, 3 * GIB / GRANULE);
}

#[test]
fn segments_stay_within_the_largest_allocation() {
    for max in [100 * KIB, 5 * MIB] {
        let params = with(SEGMENTS, |it| it.initial = 12 * MIB);
        let (_, pool) = pool_on(sim().max_allocation(max), params);
        for size in [512, max / 3, max] {
            alloc_many(&pool, 30, size);
        }
        let outcome = pool.alloc(max + 1, 0);
        assert!(
            matches!(outcome, Err(PoolError::Provider(it)) if it.kind() == ErrorKind::InvalidArgument)
        );
    }
}

#[test]
fn a_fixed_range_serves_all_of_itself_and_no_more() {
    let subject = Subject::over_range(0, 10 * MIB);
    let pool = &subject.pool;
    let start = pool.alloc(10 * MIB, 0).unwrap();
    exhaustion(pool.alloc(1, 0));
    free(pool, start);
    for size in [512, MIB, 4 * KIB] {
        let blocks = alloc_many(pool, 10 * MIB / size, size);
        assert!(blocks.iter().all(|it| (start..=start + 10 * MIB - size).contains(it)));
        exhaustion(pool.alloc(size, 0));
        free_all(pool, blocks);
        burst(pool, 1, 10 * MIB);
    }
    exhaustion(pool.alloc(10 * MIB + 1, 0));
    subject.finish();
}

#[test]
fn a_range_that_is_empty_or_wraps_is_refused() {
    let info = device(&Sim::new()).info().clone();
    for (address, len) in [(MIB, 0), (MIB + 1, 300), (usize::MAX - MIB, GIB), (usize::MAX, 0)] {
        // SAFETY: the range is never used.
        let outcome = unsafe { Pool::over_range(address, len, info.clone(), TUNED) };
        assert!(matches!(outcome, Err(PoolError::InvalidSettings(_))));
    }
}

#[test]
fn many_live_blocks_make_a_pair_cost_no_call_and_no_metadata() {
    for params in POOLING {
        for (live, size) in [(100, 512), (100_000, 512), (100, 20 * KIB), (100_000, 20 * KIB)] {
            let (sim, pool) = pool_on(sim(), params);
            alloc_many(&pool, live, size);
            (0..10).for_each(|_| burst(&pool, 1, size));
            let (calls, metadata) = (sim.calls(), pool.stats().metadata);
            (0..1000).for_each(|_| burst(&pool, 1, size));
            assert_eq!((sim.calls(), pool.stats().metadata), (calls, metadata));
            assert!(metadata <= (sim.outstanding().bytes / 50).max(256 * KIB), "{metadata}");
        }
    }
}

#[test]
fn a_huge_alignment_that_there_is_room_for_is_served_at_little_cost() {
    let (_, pool) = pool_on(sim().capacity(GIB).device_base((1 << 60) + GRANULE), TUNED);
    assert!(pool.alloc(MIB, GIB / 2).unwrap().is_multiple_of(GIB / 2));
    assert!(pool.stats().metadata <= MIB);
}

#[test]
fn a_huge_alignment_that_there_is_no_room_for_is_refused_at_little_cost() {
    for align in [64 * GIB, 1 << 44, 1 << 55] {
        let (_, pool) = pool_on(sim().capacity(GIB).device_base((1 << 60) + GRANULE), TUNED);
        assert_eq!(exhaustion(pool.alloc(MIB, align)).reserved, 0);
        assert!(pool.stats().metadata <= MIB);
    }
}

#[test]
fn slabs_are_cut_to_fit_their_class() {
    for size in (512..=16 * KIB).step_by(512) {
        let (_sim, pool) = pool_on(sim(), TUNED);
        alloc_many(&pool, 8 * MIB / size, size);
        let stats = pool.stats();
        let runs = pool.held_ranges().into_iter().flat_map(|range| range.runs);
        let padding: usize =
            runs.filter(|run| run.state == RunState::Padding).map(|run| run.bytes()).sum();
        assert!(padding <= stats.used / 50, "{padding} bytes of padding for blocks of {size}");
    }
}
