//! Random settings and random calls, against the interval model.

use fastrand::Rng;
use usmpool_pools::{IdleLimit, Limit, PoolError, PoolOptions};

use crate::support::*;

#[test]
fn any_settings_match_the_model() {
    for seed in 0..scaled(60) {
        let rng = &mut Rng::with_seed(seed);
        let shape = sim().alignment(1 << rng.u32(3..=16)).cache_line(1 << rng.u32(3..=9));
        let params = with(TUNED, |params| {
            params.max_poolable_size =
                rng.choice([usize::MAX, rng.clone().usize(..8 * MIB)]).unwrap();
            params.capacity = rng.usize(..6);
            params.slab_min_size = random_size(rng, 4 * MIB);
            params.min_bucket_size = 1 << rng.u32(..=13);
            (params.large_blocks, params.vmm) = (rng.bool(), rng.bool());
            params.decay = (rng.u8(..4) == 0).then(|| std::time::Duration::from_micros(200));
        });
        let idle_limit = if rng.bool() { usize::MAX } else { rng.usize(..16 * MIB) };
        println!("seed {seed}: {shape:?}, {params:?}, idle limit {idle_limit}");
        let idle = IdleLimit::new(idle_limit);
        let subject = Subject::on_sim(shape, PoolOptions::new(params).idle_limit(idle.clone()));

        let mut model = Model::new(&subject, seed);
        for max_size in [2 * KIB, 8 * MIB, 100 * KIB] {
            assert_eq!(model.churn(400, max_size), []);
            model.assert_stats_agree();
        }
        model.free_all();
        assert!(subject.spy.seen().bytes <= idle_limit, "{:?}", subject.pool.stats());
        subject.assert_trims_to_nothing();
        assert_eq!(idle.charged(), 0);
        subject.finish();
    }
}

#[test]
#[should_panic(expected = "shares memory with")]
fn the_model_catches_two_live_blocks_on_one_granule() {
    let subject = Subject::on_wrapped_sim(sim(), |it| Spy::new(it).sharing_granules(), TUNED);
    let mut model = Model::new(&subject, 0);
    (0..2).for_each(|_| _ = model.alloc(GRANULE, 0).unwrap());
}

#[test]
fn the_limit_is_never_passed() {
    let mut refusals = 0;
    for seed in 0..scaled(12) {
        for params in EVERY_DESIGN {
            let rng = &mut Rng::with_seed(seed);
            let limit = Limit::new(rng.usize(MIB..64 * MIB));
            println!("seed {seed}: {params:?}, limit {}", limit.bytes());
            let options = PoolOptions::new(params).limit(limit.clone());
            let subject = Subject::on_sim(sim().alignment(1 << rng.u32(3..=16)), options);
            let mut model = Model::new(&subject, seed);
            for error in model.churn(600, 8 * MIB) {
                assert_eq!(exhaustion(Err(error)).limit, Some(limit.bytes()));
                refusals += 1;
            }
            model.assert_stats_agree();
            assert!(subject.spy.seen().peak_bytes <= limit.bytes());
            assert_eq!(limit.reserved(), subject.spy.seen().bytes);
            model.free_all();
            subject.assert_trims_to_nothing();
            subject.finish();
        }
    }
    assert!(refusals > 0);
}

#[test]
fn contents_survive_granule_moves() {
    for seed in 0..scaled(4) {
        for subject in [Subject::on_sim(sim(), TUNED), Subject::on_system(TUNED)] {
            let mut model = Model::new(&subject, seed);
            assert_eq!(model.churn(300, 24 * MIB), []);
            let calls = subject.spy.seen().calls;
            assert!(calls.map > calls.create, "no granule moved with seed {seed}");
            model.free_all();
            subject.assert_trims_to_nothing();
            subject.finish();
        }
    }
}

/// Past a GiB, granules are of several widths.
#[test]
fn a_pool_of_many_gibibytes_matches_the_model() {
    for seed in 0..scaled(2) {
        let subject = Subject::on_sim(sim().capacity(6 * GIB), TUNED);
        let mut model = Model::new(&subject, seed);
        model.churn(400, GIB).into_iter().for_each(|error| _ = exhaustion(Err(error)));
        assert!(model.peak_used > 4 * GIB);
        model.assert_stats_agree();
        model.free_all();
        subject.assert_trims_to_nothing();
        subject.finish();
    }
}

/// The granules that `blocks` overlap. All are 2 MiB wide in a pool this small.
fn pinned_bytes(blocks: &[(usize, usize)]) -> usize {
    let under = |&(base, size): &(usize, usize)| base / GRANULE..(base + size).div_ceil(GRANULE);
    blocks.iter().flat_map(under).collect::<std::collections::BTreeSet<_>>().len() * GRANULE
}

#[test]
fn no_request_fails_while_enough_granules_are_wholly_free() {
    const ROOM: usize = 128 * MIB;
    let mut refusals = 0;
    for seed in 0..scaled(20) {
        let (sim, pool) = match seed % 2 {
            0 => pool_on(sim().capacity(ROOM), TUNED),
            _ => pool_on(sim(), PoolOptions::new(TUNED).limit(Limit::new(ROOM))),
        };
        let (rng, mut blocks) = (&mut Rng::with_seed(seed), Vec::new());
        for _ in 0..400 {
            let size = rng.usize(32 * KIB..24 * MIB).next_multiple_of(512);
            match pool.alloc(size, 0) {
                Ok(address) => blocks.push((address, size)),
                Err(error) => {
                    assert!(matches!(error, PoolError::OutOfMemory(_)), "{error}");
                    let wholly_free = ROOM.saturating_sub(pinned_bytes(&blocks));
                    assert!(size > wholly_free, "seed {seed}: {wholly_free} were free: {error}");
                    refusals += 1;
                    for _ in 0..rng.usize(1..=3).min(blocks.len()) {
                        free(&pool, blocks.swap_remove(rng.usize(..blocks.len())).0);
                    }
                }
            }
        }
        drop(pool);
        assert_clean(&sim);
    }
    assert!(refusals > 0);
}
