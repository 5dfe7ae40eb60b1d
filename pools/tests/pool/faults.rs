//! A failure at each provider call in turn.

use std::sync::Arc;

use usmpool_pools::{IdleLimit, Limit, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::ErrorKind;
use usmpool_providers::sim::Sim;

use crate::support::*;

const KINDS: [ErrorKind; 3] =
    [ErrorKind::OutOfMemory, ErrorKind::Driver, ErrorKind::InvalidArgument];

/// Runs random calls with the provider's failing from number `first` for `run` calls. Returns
/// whether it got that far.
fn run_with_failures(
    options: PoolOptions,
    seed: u64,
    kind: ErrorKind,
    first: u64,
    run: u64,
) -> bool {
    let limit = Limit::new(48 * MIB);
    let subject = Subject::on_sim(sim(), options.limit(limit.clone()));
    subject.spy.fail(kind, move |number| (first..first.saturating_add(run)).contains(&number));
    let mut model = Model::new(&subject, seed);
    for error in model.churn(60, 6 * MIB) {
        let cause = match error {
            PoolError::OutOfMemory(failure) => failure.cause,
            PoolError::Provider(cause) => Some(cause),
            error => panic!("{error:?}"),
        };
        assert!(cause.is_none_or(|cause| (cause.kind(), cause.code()) == (kind, Some(77))));
    }
    model.assert_stats_agree();
    if let Err(error) = subject.pool.trim(0) {
        assert_eq!(error.code(), Some(77));
    }
    let was_reached = subject.spy.seen().calls.total() >= first;

    subject.spy.remove_hook();
    model.free_all();
    model.alloc(1000, 0).and_then(|_| model.alloc(5 * MIB, 0)).unwrap();
    model.free_all();
    subject.assert_trims_to_nothing();
    assert!(subject.spy.seen().peak_bytes <= limit.bytes());
    assert_eq!(limit.reserved(), 0);
    subject.finish();
    was_reached
}

fn fail_each_call(params: PoolParams, idle_limit: usize) {
    for seed in 0..scaled(1) {
        for (kind, run) in
            KINDS.into_iter().flat_map(|kind| [1, 3, u64::MAX].map(|run| (kind, run)))
        {
            let reached = (1..).take_while(|&first| {
                println!("seed {seed}: {run} times {kind} from call {first}");
                let idle = IdleLimit::new(idle_limit);
                let options = PoolOptions::new(params).idle_limit(idle.clone());
                let was_reached = run_with_failures(options, seed, kind, first, run);
                assert_eq!(idle.charged(), 0);
                was_reached
            });
            assert!(reached.count() > 1);
        }
    }
}

#[test]
fn with_virtual_memory() {
    fail_each_call(TUNED, usize::MAX);
}

#[test]
fn with_virtual_memory_and_an_idle_limit() {
    fail_each_call(TUNED, 3 * MIB);
}

#[test]
fn with_segments() {
    fail_each_call(SEGMENTS, usize::MAX);
}

#[test]
fn with_size_classes() {
    fail_each_call(UMF, 3 * MIB);
}

#[test]
fn passing_through() {
    fail_each_call(PoolParams::PASS_THROUGH, usize::MAX);
}

#[test]
fn one_failure_while_a_pool_is_created_or_dropped_leaks_nothing() {
    for (params, kind) in [TUNED, SEGMENTS].into_iter().flat_map(|it| KINDS.map(|kind| (it, kind)))
    {
        for failing in 1.. {
            let sim = Sim::new();
            let spy = Arc::new(Spy::new(device(&sim)));
            spy.fail(kind, move |number| number == failing);
            if let Ok(pool) = Pool::new(spy.clone(), with(params, |it| it.initial = 6 * MIB)) {
                let served =
                    [1000, MIB, 9 * MIB].into_iter().filter_map(|it| pool.alloc(it, 0).ok());
                assert!(served.count() >= 2);
            }
            assert_clean(&sim);
            if spy.seen().calls.total() < failing {
                break;
            }
        }
    }
}

#[test]
fn a_block_that_the_provider_will_not_take_stays_live() {
    let subject = Subject::on_sim(sim(), PoolParams::PASS_THROUGH);
    let mut model = Model::new(&subject, 0);
    let block = model.alloc(MIB, 4096).unwrap();
    subject.spy.fail(ErrorKind::Driver, |number| number == 1);
    assert!(matches!(model.free(block.base), Err(PoolError::Provider(_))));
    model.assert_stats_agree();
    model.free(block.base).unwrap();
    subject.assert_trims_to_nothing();
}

#[test]
fn a_lost_device_is_reported_as_such_and_frees_its_limit() {
    for params in EVERY_DESIGN {
        let limit = Limit::new(GIB);
        let (sim, pool) = pool_on(sim(), PoolOptions::new(params).limit(limit.clone()));
        alloc_many(&pool, 2, MIB);
        sim.lose_device(0).unwrap();
        let outcome = pool.alloc(64 * MIB, 0);
        assert!(
            matches!(outcome, Err(PoolError::Provider(it)) if it.kind() == ErrorKind::DeviceLost)
        );
        drop(pool);
        assert_eq!(limit.reserved(), 0);
    }
}
