//! What every pool does, whatever its settings and its provider.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_pools::{IdleLimit, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::sim::SimOptions;

use crate::support::*;

/// Around the edges of classes, slabs and granules.
const SIZES: [usize; 17] = [
    1,
    8,
    63,
    511,
    512,
    513,
    3000,
    4096,
    16 * KIB,
    16 * KIB + 1,
    32 * KIB,
    32 * KIB + 1,
    64 * KIB,
    100_000,
    MIB,
    2 * MIB + 1,
    4 * MIB + 1,
];

fn honours_every_alignment(subject: &Subject) {
    let mut model = Model::new(subject, 0);
    for align in (0..=22).map(|shift| 1 << shift).chain([0]) {
        for size in [1, 700, 700, 5000, 40 * KIB, MIB + 1] {
            model.alloc(size, align).unwrap();
        }
    }
    model.free_all();
}

fn finds_a_block_by_any_address_in_it(subject: &Subject) {
    let (pool, mut model) = (&subject.pool, Model::new(subject, 0));
    let blocks = SIZES.map(|size| model.alloc(size, 0).unwrap());
    for block in blocks {
        let end = block.base + block.size;
        let inside = || (block.base..end).step_by(block.size / 61 + 1).chain([end - 1]);
        for address in inside() {
            assert_eq!(pool.block_at(address), Some(block));
            assert_eq!(subject.scope.pool_at(address), Some(pool.id()));
        }
        assert_ne!(pool.block_at(block.base - 1), Some(block));
        assert_ne!(pool.block_at(end), Some(block));
        model.free(block.base).unwrap();
        inside().for_each(|address| assert_eq!(pool.block_at(address), None));
    }
    assert_eq!([0, 1, usize::MAX].map(|address| pool.block_at(address)), [None; 3]);
}

/// Returns the error of a call that must leave the pool and its provider as they were.
#[track_caller]
fn refused<T: std::fmt::Debug>(
    subject: &Subject,
    call: impl FnOnce(&Pool) -> Result<T, PoolError>,
) -> PoolError {
    let before = (subject.pool.stats(), subject.spy.seen());
    let error = call(&subject.pool).unwrap_err();
    assert_eq!((subject.pool.stats(), subject.spy.seen()), before, "after {error}");
    error
}

fn refuses_bad_requests(subject: &Subject) {
    burst(&subject.pool, 2, 8);
    let error = |size, align| refused(subject, |pool| pool.alloc(size, align));
    for align in [0, 1, 8, MIB] {
        assert_eq!(error(0, align), PoolError::ZeroSize);
        for size in [usize::MAX, usize::MAX - 7, usize::MAX - MIB, 1 << 63] {
            assert_eq!(error(size, align), PoolError::SizeOverflow);
        }
    }
    assert_eq!(error(8, 1 << 63), PoolError::SizeOverflow);
    for align in [3, 48, 4097, usize::MAX] {
        for size in [8, MIB] {
            assert_eq!(error(size, align), PoolError::InvalidAlignment(align));
        }
    }
}

fn survives_requests_beyond_any_machine(subject: &Subject) {
    let mut model = Model::new(subject, 0);
    for size in [1 << 50, (1 << 60) + 1, (1 << 62) - 1] {
        // Rounded up, the last size is more than a pool below accepts.
        let is_invalid =
            size > subject.memory.info().max_allocation || (subject.is_stacked && size > 1 << 61);
        model.alloc(1000, 0).unwrap();
        let error = subject.pool.alloc(size, 0).unwrap_err();
        match is_invalid {
            true => assert!(matches!(error, PoolError::Provider(_)), "{error}"),
            false => assert!(matches!(error, PoolError::OutOfMemory(_)), "{error}"),
        }
        model.assert_stats_agree();
    }
    model.free_all();
}

fn refuses_bad_frees(subject: &Subject) {
    let (_, other) = pool_on(sim(), TUNED);
    let error = |address| refused(subject, |pool| try_free(pool, address));
    let mut model = Model::new(subject, 0);
    for size in SIZES {
        let [neighbour, block] = [(); 2].map(|()| model.alloc(size, 0).unwrap());
        let base = block.base;
        for address in [base + 1, base + block.size / 2, base + block.size - 1] {
            assert_eq!(error(address), PoolError::InteriorPointer { address, base });
        }
        assert_eq!(try_free(&other, base), Err(PoolError::WrongPool(base)));
        let theirs = other.alloc(size, 0).unwrap();
        assert_eq!(error(theirs), PoolError::WrongPool(theirs));
        free(&other, theirs);

        model.free(base).unwrap();
        // Memory that has gone back to the provider is nobody's, or another pool's by now.
        let is_held = subject.scope.pool_at(base) == Some(subject.pool.id());
        match error(base) {
            PoolError::DoubleFree(address) if is_held => assert_eq!(address, base),
            PoolError::ForeignPointer(_) | PoolError::WrongPool(_) if !is_held => {}
            error => panic!("a double free of {size} bytes gave {error:?}"),
        }
        model.free(neighbour.base).unwrap();
    }
    for address in [0, 1, (&raw const model).addr(), 1 << 63, usize::MAX] {
        assert_eq!(error(address), PoolError::ForeignPointer(address));
    }
}

fn frees_through_its_scope(subject: &Subject) {
    // SAFETY: the blocks are unused, and no pool of the scope is being dropped.
    let free = |address| unsafe { subject.scope.free(address) };
    for size in SIZES {
        let blocks = alloc_many(&subject.pool, 3, size);
        for (freed, &base) in blocks.iter().enumerate() {
            let address = base + 1;
            assert_eq!(free(address), Err(PoolError::InteriorPointer { address, base }));
            free(base).unwrap();
            assert_eq!(subject.pool.stats().live_blocks, 2 - freed);
            refused(subject, |_| free(base));
        }
    }
}

fn trims_idle_memory_only(subject: &Subject) {
    let (pool, mut model) = (&subject.pool, Model::new(subject, 0));
    for size in SIZES {
        model.alloc(size, 0).unwrap();
    }
    let passing: Vec<_> = SIZES.into_iter().flat_map(|size| alloc_many(pool, 5, size)).collect();
    free_all(pool, passing);
    for keep in [usize::MAX, 8 * MIB, MIB, 64 * KIB, 0] {
        pool.trim(keep).unwrap();
        let stats = pool.stats();
        assert!(stats.idle <= keep && stats.cached == 0, "{stats:?} after keeping {keep}");
        assert_eq!(stats.used, model.used);
        subject.assert_books_agree();
    }
    model.free_all();
}

fn counts_exactly_on_one_thread(subject: &Subject) {
    let (pool, mut model) = (&subject.pool, Model::new(subject, 0));
    model.assert_stats_agree();
    // Statistics are not read between these, so the peak passes unobserved.
    for count in [3, 50, 60] {
        (0..count).for_each(|_| _ = model.alloc(700, 0).unwrap());
        model.free_all();
    }
    model.assert_stats_agree();

    let size = (0..7).map(|_| model.alloc(700, 0).unwrap().size).last().unwrap();
    let stats = pool.stats();
    match stats.classes[..] {
        [] => assert_eq!(stats.cached, 0),
        [class] => {
            assert_eq!((class.size, class.allocations, class.live), (size, 120, 7));
            assert_eq!(class.cached * size, stats.cached);
            assert!(class.empty_slabs < class.slabs);
        }
        _ => panic!("one size used {:?}", stats.classes),
    }
    for size in SIZES {
        model.alloc(size, 0).unwrap();
        model.assert_stats_agree();
    }
    assert!(pool.stats().peak_reserved >= subject.spy.seen().bytes);
    model.free_all();
    model.assert_stats_agree();
}

fn matches_the_interval_model(subject: &Subject) {
    let mut model = Model::new(subject, 1);
    for round in 0..scaled(1) * 3 {
        let max_size = [4 * KIB, 200 * KIB, 4 * MIB][round as usize % 3];
        assert_eq!(model.churn(1000, max_size), []);
        model.assert_stats_agree();
        if round % 3 == 2 {
            model.free_all();
        }
    }
}

fn gives_back_live_blocks_when_dropped(subject: Subject) {
    let blocks: Vec<_> =
        SIZES.into_iter().flat_map(|it| alloc_many(&subject.pool, 3, it)).collect();
    free_all(&subject.pool, blocks.iter().copied().step_by(3));
    let scope = subject.scope;
    subject.finish();
    assert!(blocks.into_iter().all(|address| scope.pool_at(address).is_none()));
}

macro_rules! suite {
    ($($name:ident: $subject:expr;)*) => {$(
        mod $name {
            use super::*;
            suite!(@checks $subject, honours_every_alignment finds_a_block_by_any_address_in_it
                refuses_bad_requests survives_requests_beyond_any_machine refuses_bad_frees
                frees_through_its_scope trims_idle_memory_only counts_exactly_on_one_thread
                matches_the_interval_model);

            #[test]
            fn gives_back_live_blocks_when_dropped() {
                super::gives_back_live_blocks_when_dropped($subject);
            }
        }
    )*};
    (@checks $subject:expr, $($check:ident)*) => {$(
        #[test]
        fn $check() {
            let subject = $subject;
            super::$check(&subject);
            subject.assert_trims_to_nothing();
            subject.finish();
        }
    )*};
}

fn classes(max_poolable: usize, capacity: usize, slab: usize, min_bucket: usize) -> PoolParams {
    with(PoolParams::size_classes(max_poolable, capacity, slab), |it| {
        it.min_bucket_size = min_bucket
    })
}

fn tuned(slab: usize, min_bucket: usize) -> PoolParams {
    with(TUNED, |it| (it.slab_min_size, it.min_bucket_size) = (slab, min_bucket))
}

fn idle_limited(params: PoolParams, bytes: usize) -> PoolOptions {
    PoolOptions::new(params).idle_limit(IdleLimit::new(bytes))
}

/// Addresses with the top bits set, apart from those of every other simulation.
fn high_addresses() -> SimOptions {
    static NEXT: AtomicUsize = AtomicUsize::new(0xff00 << 48);
    sim().device_base(NEXT.fetch_add(1 << 48, Relaxed))
}

fn bare(options: PoolParams) -> Subject {
    Subject::on_wrapped_sim(sim(), |inner| Spy::new(inner).bare(), options)
}

fn ignoring_alignment(options: PoolParams) -> Subject {
    Subject::on_wrapped_sim(sim(), |inner| Spy::new(inner).bare().ignoring_alignment(), options)
}

const PASS_THROUGH: PoolParams = PoolParams::PASS_THROUGH;

suite! {
    pass_through: Subject::on_sim(sim(), PASS_THROUGH);
    pass_through_on_system: Subject::on_system(PASS_THROUGH);
    pass_through_aligned_to_8: Subject::on_sim(sim().alignment(8), PASS_THROUGH);
    pass_through_at_high_addresses: Subject::on_sim(high_addresses(), PASS_THROUGH);
    pass_through_with_alignment_ignored: ignoring_alignment(PASS_THROUGH);
    segments_with_a_small_max_allocation: Subject::on_sim(sim().max_allocation(9 * MIB), SEGMENTS);

    umf: Subject::on_sim(sim(), UMF);
    umf_on_system: Subject::on_system(classes(2 * MIB, 4, 64 * KIB, 256));
    umf_aligned_to_8: Subject::on_sim(sim().alignment(8), UMF);
    umf_aligned_to_2_mib: Subject::on_sim(sim().alignment(2 * MIB), UMF);
    umf_at_high_addresses: Subject::on_sim(high_addresses(), UMF);
    umf_with_alignment_ignored: ignoring_alignment(UMF);
    umf_with_an_idle_limit: Subject::on_sim(sim(), idle_limited(UMF, MIB));
    slabs_of_2_mib: Subject::on_sim(sim(), classes(4 * MIB, 4, 2 * MIB, 512));
    slabs_of_4_kib: Subject::on_sim(sim(), classes(MIB, 2, 4 * KIB, 64));
    slabs_of_one_byte: Subject::on_sim(sim(), classes(MIB, 4, 1, 512));
    odd_slabs: Subject::on_sim(sim().alignment(8).cache_line(8), classes(99_999, 3, 10_007, 1));
    capacity_0: Subject::on_sim(sim(), classes(4 * MIB, 0, 64 * KIB, 512));
    huge_classes: Subject::on_sim(sim(), classes(usize::MAX, usize::MAX, 64 * KIB, 8));

    tuned_defaults: Subject::on_sim(sim(), TUNED);
    tuned_on_system: Subject::on_system(TUNED);
    tuned_aligned_to_8: Subject::on_sim(sim().alignment(8), TUNED);
    tuned_aligned_to_2_mib: Subject::on_sim(sim().alignment(2 * MIB), TUNED);
    tuned_at_high_addresses: Subject::on_sim(high_addresses(), TUNED);
    tuned_with_a_small_max_allocation: Subject::on_sim(sim().max_allocation(3 * MIB), TUNED);
    tuned_with_an_idle_limit: Subject::on_sim(sim(), idle_limited(TUNED, 5 * MIB));
    tuned_with_nothing_idle: Subject::on_sim(sim(), idle_limited(TUNED, 0));
    tuned_with_odd_slabs: Subject::on_sim(sim().cache_line(8), tuned(10_007, 8));
    tuned_with_no_slabs: Subject::on_sim(sim(), tuned(0, 512));
    tuned_with_wide_slabs: Subject::on_sim(sim(), tuned(5 * MIB, 8 * KIB));
    tuned_up_to_1_mib: Subject::on_sim(sim(), with(TUNED, |it| it.max_poolable_size = MIB));
    tuned_on_a_bare_provider: bare(TUNED);
    tuned_with_alignment_ignored: ignoring_alignment(TUNED);

    segments: Subject::on_sim(sim(), SEGMENTS);
    segments_on_system: Subject::on_system(SEGMENTS);
    segments_aligned_to_8: Subject::on_sim(sim().alignment(8), SEGMENTS);
    segments_aligned_to_2_mib: Subject::on_sim(sim().alignment(2 * MIB), SEGMENTS);
    segments_at_high_addresses: Subject::on_sim(high_addresses(), SEGMENTS);
    segments_with_an_idle_limit: Subject::on_sim(sim(), idle_limited(SEGMENTS, 5 * MIB));

    fixed_range: Subject::over_range(0, GIB);
    odd_fixed_range: Subject::over_range(13, GIB + 77);
    umf_on_tuned: Subject::stacked(UMF, TUNED);
    umf_on_umf: Subject::stacked(UMF, UMF);
    tuned_on_tuned: Subject::stacked(TUNED, TUNED);
    tuned_on_wide_slabs: Subject::stacked(TUNED, classes(64 * MIB, 4, 16 * MIB, 512));
    pass_through_on_tuned: Subject::stacked(PASS_THROUGH, TUNED);
}
