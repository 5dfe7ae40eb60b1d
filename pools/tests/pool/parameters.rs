//! What each parameter means, judged by what the provider has handed out.

use usmpool_pools::{IdleLimit, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::sim::{Call, Sim};

use crate::support::*;

const SLAB: usize = 64 * KIB;

fn block_size(pool: &Pool, size: usize) -> usize {
    pool.block_at(pool.alloc(size, 0).unwrap()).unwrap().size
}

#[test]
fn umf_classes_are_powers_of_two_and_their_midpoints() {
    let (_, pool) = pool_on(sim(), UMF);
    let asked = [1, 512, 513, 1025, 1537, 2049, 3073, MIB + 1, 3 * MIB + 1];
    let given = [512, 512, 1024, 1536, 2048, 3072, 4096, 1536 * KIB, 4 * MIB];
    assert_eq!(asked.map(|size| block_size(&pool, size)), given);
}

#[test]
fn tuned_blocks_waste_at_most_an_eighth_or_the_smallest_class() {
    let (_, pool) = pool_on(sim(), TUNED);
    for size in (1..100 * KIB).step_by(257) {
        assert!(block_size(&pool, size) - size <= (size / 8).max(511), "{size}");
    }
}

#[test]
fn every_class_is_a_multiple_of_the_smallest() {
    for params in POOLING {
        let (_, pool) = pool_on(sim(), with(params, |it| it.min_bucket_size = 2048));
        assert!((1..100 * KIB).step_by(999).all(|it| block_size(&pool, it).is_multiple_of(2048)));
    }
}

#[test]
fn small_blocks_never_share_a_cache_line() {
    for params in EVERY_DESIGN {
        let shape = sim().alignment(8).cache_line(256);
        let (_, pool) = pool_on(shape, with(params, |it| it.min_bucket_size = 8));
        let mut lines: Vec<_> = alloc_many(&pool, 600, 8).into_iter().map(|it| it / 256).collect();
        lines.sort_unstable();
        lines.dedup();
        assert_eq!(lines.len(), 600);
    }
}

#[test]
fn a_slab_is_the_larger_of_slab_min_size_and_the_class() {
    for (size, slab) in [(512, SLAB), (40 * KIB, SLAB), (SLAB + 1, 96 * KIB)] {
        let (sim, pool) = pool_on(sim(), UMF);
        pool.alloc(size, 0).unwrap();
        assert_eq!(sim.outstanding().bytes, slab);
    }
    let (sim, pool) = pool_on(sim(), UMF);
    alloc_many(&pool, 3 * SLAB / 512, 512);
    assert_eq!(sim.calls()[Call::Alloc], 3);
}

#[test]
fn requests_above_max_poolable_size_go_straight_to_the_provider() {
    for params in POOLING {
        let (sim, pool) = pool_on(sim(), with(params, |it| it.max_poolable_size = MIB));
        let address = pool.alloc(MIB + 1, 0).unwrap();
        assert_eq!(sim.outstanding().bytes, MIB + 256);
        free(&pool, address);
        assert_eq!(sim.outstanding().bytes, 0);
        burst(&pool, 1, MIB);
        assert!(sim.outstanding().bytes >= MIB);
    }
}

#[test]
fn max_poolable_size_0_gives_each_block_an_allocation_of_its_own() {
    for params in POOLING {
        let (sim, pool) = pool_on(sim(), with(params, |it| it.max_poolable_size = 0));
        let blocks = alloc_many(&pool, 2, 64);
        assert_eq!(sim.outstanding().allocations, 2);
        free_all(&pool, blocks);
        assert_clean(&sim);
    }
}

#[test]
fn capacity_counts_the_empty_slabs_of_each_class_above_half_a_slab() {
    for capacity in [0, 1, 4, 50] {
        let (sim, pool) = pool_on(sim(), with(UMF, |it| it.capacity = capacity));
        let sizes = [SLAB / 2 + 1, SLAB, MIB];
        sizes.into_iter().for_each(|size| burst(&pool, 10, size));
        assert_eq!(sim.outstanding().allocations, sizes.len() * capacity.min(10));
        let before = sim.calls();
        sizes.into_iter().for_each(|size| burst(&pool, capacity.min(10), size));
        assert_eq!(sim.calls(), before);
    }
}

#[test]
fn smaller_classes_keep_one_slab_in_whatever_order_they_are_freed() {
    for seed in 0..scaled(60) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (sim, pool) = pool_on(sim(), with(UMF, |it| it.capacity = rng.usize(..5)));
        let size = rng.choice([512, 3 * KIB, 8 * KIB, 24 * KIB, SLAB / 2]).unwrap();
        for _ in 0..3 {
            let mut blocks = alloc_many(&pool, rng.usize(1..12 * SLAB / size), size);
            rng.shuffle(&mut blocks);
            free_all(&pool, blocks);
            assert_eq!(sim.outstanding().bytes, SLAB, "seed {seed}: {:?}", pool.stats());
        }
    }
}

#[test]
fn max_pool_size_is_shared_and_never_limits_live_memory() {
    let (sim, idle) = (Sim::new(), IdleLimit::new(3 * MIB));
    let new = || Pool::new(device(&sim), PoolOptions::new(UMF).idle_limit(idle.clone())).unwrap();
    let (first, second) = (new(), new());
    burst(&first, 2, MIB);
    burst(&second, 100, MIB);
    assert_eq!([first.stats().idle, second.stats().idle], [2 * MIB, MIB]);
    assert_eq!((sim.outstanding().bytes, idle.charged()), (3 * MIB, 3 * MIB));

    drop(first);
    burst(&second, 100, MIB);
    assert_eq!((sim.outstanding().bytes, second.stats().idle), (3 * MIB, 3 * MIB));
}

fn assert_max_pool_size_holds(alignment: usize) {
    for seed in 0..scaled(30) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let sim = Sim::with_options(sim().alignment(alignment)).unwrap();
        let max = random_size(rng, 16 * MIB);
        let idle = IdleLimit::new(max);
        let pools = POOLING.map(|params| {
            Pool::new(device(&sim), PoolOptions::new(params).idle_limit(idle.clone())).unwrap()
        });
        for max_size in [4 * KIB, 40 * KIB, 4 * MIB] {
            let mut blocks: Vec<_> = (pools.iter().cycle().take(600))
                .map(|pool| (pool, pool.alloc(random_size(rng, max_size), 0).unwrap()))
                .collect();
            rng.shuffle(&mut blocks);
            blocks.into_iter().for_each(|(pool, address)| free(pool, address));
            let held = sim.outstanding().bytes;
            assert!(held <= max, "seed {seed}: {held} bytes are idle, and {max} may be");
        }
        drop(pools);
        assert_eq!(idle.charged(), 0);
    }
}

#[test]
fn max_pool_size_covers_what_caches_pin() {
    assert_max_pool_size_holds(256);
}

#[test]
fn trim_keeps_what_it_is_asked_to() {
    for params in [TUNED, ALL_CLASSES] {
        let (sim, pool) = pool_on(sim(), params);
        burst(&pool, 4, GRANULE);
        for (keep, kept) in [(usize::MAX, 8), (8 * MIB, 8), (5 * MIB, 4), (0, 0)] {
            pool.trim(keep).unwrap();
            assert_eq!(sim.outstanding().bytes, kept * MIB);
        }
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let sim = Sim::new();
    let with_initial = |params| PoolOptions::new(with(params, |it| it.initial = 4 * MIB));
    for options in [
        with(UMF, |it| it.min_bucket_size = 0).into(),
        with(UMF, |it| it.min_bucket_size = 48).into(),
        with(TUNED, |it| it.min_bucket_size = 1 << 63).into(),
        with(TUNED, |it| it.initial = usize::MAX).into(),
        with_initial(UMF),
        with_initial(PoolParams::PASS_THROUGH),
        with_initial(TUNED).idle_limit(IdleLimit::new(MIB)),
    ] {
        assert!(matches!(Pool::new(device(&sim), options), Err(PoolError::InvalidSettings(_))));
    }
    assert_eq!(sim.calls().total(), 0);
}

#[test]
fn a_slab_beyond_any_machine_is_an_error() {
    for params in POOLING {
        for slab in [1 << 50, usize::MAX] {
            let (sim, pool) = pool_on(sim(), with(params, |it| it.slab_min_size = slab));
            assert!(pool.alloc(1, 0).is_err());
            drop(pool);
            assert_clean(&sim);
        }
    }
}

#[test]
fn max_pool_size_covers_pages_wider_than_a_slab() {
    assert_max_pool_size_holds(2 * MIB);
}

#[test]
fn no_class_or_slab_is_larger_than_the_provider_allows() {
    for params in [ALL_CLASSES, with(ALL_CLASSES, |it| it.slab_min_size = 8 * MIB)] {
        let (_, pool) = pool_on(sim().max_allocation(5 * MIB), params);
        for size in [1, MIB, 4 * MIB + 1, 5 * MIB] {
            burst(&pool, 2, size);
        }
    }
}

#[test]
fn a_cap_that_is_not_reached_costs_no_provider_calls() {
    let calls_under = |cap, work: &dyn Fn(&Pool)| {
        let (_sim, pool) = pool_on(sim(), PoolOptions::new(TUNED).idle_limit(IdleLimit::new(cap)));
        work(&pool);
        pool.stats().calls.total()
    };
    let rounds = |count| move |pool: &Pool| (0..count).for_each(|_| burst(pool, 1000, 4 * KIB));
    for cap in [512 * MIB, 64 * GIB] {
        assert_eq!(calls_under(cap, &rounds(50)), calls_under(usize::MAX, &rounds(50)));
    }
    // Under a tight cap each slab is the provider's, but it is not asked twice.
    assert_eq!(calls_under(32 * MIB, &rounds(50)), calls_under(32 * MIB, &rounds(2)));
    let keep =
        |pool: &Pool| (0..120_000).for_each(|it| _ = pool.alloc(9000 + it % 5000, 0).unwrap());
    assert_eq!(calls_under(GIB, &keep), calls_under(usize::MAX, &keep));
}
