//! Giving back a burst. A sleep only ever makes sure that enough time has passed.

use std::thread::sleep;
use std::time::Duration;

use usmpool_pools::PoolParams;

use crate::support::*;

const PERIOD: Duration = Duration::from_millis(2);

fn decaying(params: PoolParams, threshold: usize) -> PoolParams {
    with(params, |it| (it.decay, it.release_threshold) = (Some(PERIOD), Some(threshold)))
}

/// Runs `work` in each of three periods: enough for a cache, a slab and a granule to go in turn.
fn in_later_periods(work: impl Fn()) {
    for _ in 0..3 {
        sleep(PERIOD);
        work();
    }
}

#[test]
fn a_burst_goes_back_and_live_blocks_stay() {
    for params in POOLING {
        let subject = Subject::on_sim(sim(), decaying(params, 0));
        let mut model = Model::new(&subject, 0);
        model.alloc(GRANULE, 0).unwrap();
        [512, 20 * KIB, 3 * MIB].into_iter().for_each(|size| burst(&subject.pool, 30, size));
        in_later_periods(|| subject.pool.decay());
        assert_eq!(subject.spy.seen().bytes, GRANULE);
        model.free_all();
    }
}

#[test]
fn the_threshold_stays() {
    for params in [TUNED, ALL_CLASSES] {
        let (sim, pool) = pool_on(sim(), decaying(params, 4 * MIB));
        burst(&pool, 20, GRANULE);
        in_later_periods(|| pool.decay());
        assert_eq!(sim.outstanding().bytes, 4 * MIB);
    }
}

#[test]
fn the_initial_reservation_stays() {
    for params in [TUNED, SEGMENTS] {
        let (sim, pool) = pool_on(sim(), with(decaying(params, 0), |it| it.initial = 8 * MIB));
        burst(&pool, 20, GRANULE);
        in_later_periods(|| pool.decay());
        assert_eq!(sim.outstanding().bytes, 8 * MIB);
    }
}

#[test]
fn small_cached_traffic_is_enough_to_drive_it() {
    for params in POOLING {
        let (sim, pool) = pool_on(sim(), decaying(params, 0));
        pool.alloc(512, 0).unwrap();
        burst(&pool, 4, 8 * MIB);
        in_later_periods(|| (0..5000).for_each(|_| burst(&pool, 1, 512)));
        assert!(sim.outstanding().bytes <= GRANULE);
    }
}

#[test]
fn nothing_goes_before_its_time_or_with_decay_off() {
    for params in POOLING {
        for decay in [None, Some(Duration::from_secs(86_400)), Some(Duration::MAX)] {
            let (sim, pool) = pool_on(sim(), with(params, |it| it.decay = decay));
            burst(&pool, 4, GRANULE);
            let before = sim.calls();
            in_later_periods(|| pool.decay());
            assert_eq!(sim.calls(), before);
        }
    }
}
