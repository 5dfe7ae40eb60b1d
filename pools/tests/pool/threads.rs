//! Many threads at once.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use fastrand::Rng;
use usmpool_pools::{IdleLimit, Limit, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::sim::Sim;

use crate::support::*;

fn on_threads(count: u64, work: impl Fn(u64) + Sync) {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|it| scope.spawn(move || work(it))).collect();
        // Unlike the scope's own wait, this covers thread-local destructors.
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Runs `work`, while another thread repeats `disturb`.
fn disturbed_by(disturb: impl Fn() + Sync, work: impl FnOnce() + Send) {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                disturb();
                thread::yield_now();
            }
        });
        let outcome = scope.spawn(work).join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
}

fn inspect_and_trim(pool: &Pool) {
    let stats = pool.stats();
    assert!(stats.used <= stats.reserved && stats.reserved <= stats.peak_reserved);
    pool.trim(stats.idle / 2).unwrap();
}

#[test]
fn one_thread_frees_what_another_allocates() {
    for params in EVERY_DESIGN {
        let subject = Subject::on_sim(sim(), params);
        let (pool, live) = (&subject.pool, &Mutex::new(BTreeMap::new()));
        let (sender, receiver) = mpsc::sync_channel(200);
        thread::scope(|scope| {
            scope.spawn(move || {
                let rng = &mut Rng::with_seed(0);
                for _ in 0..scaled(10_000) {
                    let size = random_size(rng, 128 * KIB);
                    let address = pool.alloc(size, 0).unwrap();
                    let mut live = live.lock().unwrap();
                    assert!(
                        live.range(..address + size)
                            .next_back()
                            .is_none_or(|(_, &end)| end <= address)
                    );
                    live.insert(address, address + size);
                    drop(live);
                    sender.send(address).unwrap();
                }
            });
            for address in receiver {
                live.lock().unwrap().remove(&address);
                free(pool, address);
            }
        });
        assert!(subject.spy.seen().peak_bytes < 32 * MIB, "freed blocks pile up");
        subject.assert_trims_to_nothing();
        subject.finish();
    }
}

#[test]
fn a_chunk_has_one_holder_while_caches_are_being_drained() {
    for params in [TUNED, UMF] {
        let subject = Subject::on_system(params);
        let pool = &subject.pool;
        let work = |thread: u64| {
            let (rng, mut held) = (&mut Rng::with_seed(thread), [None::<(usize, u64)>; 16]);
            for count in 0..scaled(200_000) {
                let (address, tag) =
                    (pool.alloc(rng.usize(8..2000), 0).unwrap(), count << 8 | thread);
                // SAFETY: the block is host memory, and this thread's.
                unsafe {
                    std::ptr::with_exposed_provenance_mut::<u64>(address).write_volatile(tag)
                };
                if let Some((address, tag)) = held[rng.usize(..16)].replace((address, tag)) {
                    // SAFETY: as above.
                    let found = unsafe {
                        std::ptr::with_exposed_provenance::<u64>(address).read_volatile()
                    };
                    assert_eq!(found, tag);
                    free(pool, address);
                }
            }
            free_all(pool, held.into_iter().flatten().map(|(address, _)| address));
        };
        disturbed_by(|| inspect_and_trim(pool), || on_threads(3, work));
        let allocations: u64 = pool.stats().classes.iter().map(|class| class.allocations).sum();
        assert_eq!(allocations, 3 * scaled(200_000));
        subject.assert_trims_to_nothing();
    }
}

#[test]
fn trim_reaches_hundreds_of_idle_threads() {
    const THREADS: usize = 200;
    for params in [TUNED, UMF] {
        let (sim, pool) = pool_on(sim(), params);
        let (turn, mut seen) = (Barrier::new(THREADS + 1), None);
        thread::scope(|scope| {
            scope.spawn(|| {
                on_threads(THREADS as u64, |_| {
                    burst(&pool, 10, 512);
                    turn.wait();
                    turn.wait();
                    burst(&pool, 10, 512);
                });
            });
            turn.wait();
            seen = Some((pool.stats(), pool.trim(0), sim.outstanding().bytes));
            turn.wait();
        });
        let (stats, trimmed, left) = seen.unwrap();
        assert_eq!((stats.used, stats.classes[0].allocations), (0, 10 * THREADS as u64));
        assert!(stats.cached > 0);
        assert_eq!((trimmed, left), (Ok(()), 0));
    }
}

#[test]
fn threads_come_and_go_and_trim_reaches_those_that_exited() {
    let subject = Subject::on_sim(sim(), TUNED);
    let (pool, inherited) = (&subject.pool, Mutex::new(Vec::new()));
    for _ in 0..scaled(60) {
        on_threads(5, |thread| {
            let own = alloc_many(pool, 20, 512 << thread);
            let theirs = std::mem::replace(&mut *inherited.lock().unwrap(), own);
            free_all(pool, theirs);
        });
    }
    assert_eq!(pool.stats().live_blocks, 20);
    assert!(pool.stats().cached > 0);
    free_all(pool, inherited.into_inner().unwrap());
    subject.assert_trims_to_nothing();
}

#[test]
fn growth_trims_and_statistics_race_under_shared_limits() {
    for seed in 0..scaled(2) {
        let (limit, sim) = (Limit::new(96 * MIB), Sim::new());
        let idle = IdleLimit::new(if seed % 2 == 0 { usize::MAX } else { 6 * MIB });
        let subjects = EVERY_DESIGN.map(|params| {
            let params = with(params, |it| it.decay = Some(std::time::Duration::from_millis(1)));
            Subject::sharing(
                &sim,
                PoolOptions::new(params).limit(limit.clone()).idle_limit(idle.clone()),
            )
        });
        let work = |thread: u64| {
            let mut model = Model::new(&subjects[thread as usize % 5 % 4], seed << 8 | thread);
            for max_size in [8 * KIB, 6 * MIB, 300 * KIB] {
                model.churn(700, max_size).into_iter().for_each(|error| _ = exhaustion(Err(error)));
                model.free_all();
            }
        };
        let disturb = || subjects.iter().for_each(|subject| inspect_and_trim(&subject.pool));
        disturbed_by(disturb, || on_threads(10, work));
        assert!(sim.outstanding().peak_bytes <= limit.bytes());
        subjects.iter().for_each(Subject::assert_trims_to_nothing);
        assert_eq!((limit.reserved(), idle.charged()), (0, 0));
        assert_clean(&sim);
    }
}

#[test]
fn pools_that_empty_slabs_together_keep_their_idle_limit() {
    const SLAB: usize = 64 * KIB;
    let (sim, idle) = (Sim::new(), IdleLimit::new(SLAB));
    let new = |()| Pool::new(device(&sim), PoolOptions::new(UMF).idle_limit(idle.clone())).unwrap();
    let (pools, most) = ([(); 2].map(new), AtomicUsize::new(0));
    let turn = Barrier::new(8);
    on_threads(8, |thread| {
        let pool = &pools[thread as usize % 2];
        for round in 0..scaled(200) {
            let blocks = alloc_many(pool, 4, [SLAB, SLAB / 2, 512][round as usize % 3]);
            turn.wait();
            free_all(pool, blocks);
            most.fetch_max(pool.stats().idle, Relaxed);
            turn.wait();
            most.fetch_max(sim.outstanding().bytes, Relaxed);
            turn.wait();
        }
    });
    assert_eq!(most.into_inner(), SLAB);
}

#[test]
fn exactly_one_of_racing_frees_wins() {
    const RACERS: u64 = 3;
    const BLOCKS: usize = 300;
    let direct = PoolParams::PASS_THROUGH;
    for (params, size) in
        [(TUNED, 512), (UMF, 8 * KIB), (UMF, MIB), (TUNED, MIB), (SEGMENTS, MIB), (direct, 512)]
    {
        for _ in 0..scaled(10) {
            let subject = Subject::on_sim(sim(), params);
            let blocks = alloc_many(&subject.pool, BLOCKS, size);
            let wins = [const { AtomicUsize::new(0) }; BLOCKS];
            // All racers aim at the first block that nobody has finished freeing.
            let (next, start) = (AtomicUsize::new(0), Barrier::new(RACERS as usize));
            let race = || {
                start.wait();
                while let at @ ..BLOCKS = next.load(SeqCst) {
                    match try_free(&subject.pool, blocks[at]) {
                        Ok(()) => _ = wins[at].fetch_add(1, SeqCst),
                        Err(PoolError::DoubleFree(_) | PoolError::ForeignPointer(_)) => {}
                        Err(error) => panic!("{error:?}"),
                    }
                    next.fetch_max(at + 1, SeqCst);
                }
            };
            // The thread that has allocated the blocks frees them in a way of its own.
            thread::scope(|scope| {
                (1..RACERS).for_each(|_| _ = scope.spawn(race));
                race();
            });
            assert_eq!(wins.map(AtomicUsize::into_inner), [1; BLOCKS]);
            subject.assert_trims_to_nothing();
            subject.finish();
        }
    }
}

#[test]
fn lookups_hold_while_neighbouring_spans_come_and_go() {
    let subject = Subject::on_sim(sim(), PoolParams::size_classes(4 * KIB, 0, 4 * KIB));
    on_threads(4, |thread| {
        let mut model = Model::new(&subject, thread);
        for _ in 0..scaled(10) {
            assert_eq!(model.churn(300, 100 * KIB), []);
            model.free_all();
        }
    });
    subject.assert_trims_to_nothing();
}

#[test]
fn thread_local_destructors_may_use_a_pool() {
    struct OnExit(Arc<Pool>, Vec<usize>);
    impl Drop for OnExit {
        fn drop(&mut self) {
            free_all(&self.0, self.1.drain(..));
            [512, MIB].into_iter().for_each(|size| burst(&self.0, 300, size));
        }
    }
    thread_local! {
        static EARLY: Mutex<Option<OnExit>> = const { Mutex::new(None) };
        static LATE: Mutex<Option<OnExit>> = const { Mutex::new(None) };
    }
    for params in EVERY_DESIGN {
        let (sim, pool) = pool_on(sim(), params);
        let pool = Arc::new(pool);
        on_threads(4, |thread| {
            // One is registered before the pool's own destructor and one after it.
            EARLY.with(|it| *it.lock().unwrap() = Some(OnExit(pool.clone(), Vec::new())));
            if thread > 0 {
                let blocks = alloc_many(&pool, 20, 512);
                LATE.with(|it| *it.lock().unwrap() = Some(OnExit(pool.clone(), blocks)));
            }
        });
        assert_eq!((Arc::strong_count(&pool), pool.stats().used), (1, 0));
        pool.trim(0).unwrap();
        assert_clean(&sim);
    }
}

#[test]
fn a_thread_may_outlive_the_pools_that_it_cached_for() {
    let sim = Sim::new();
    on_threads(4, |_| {
        for _ in 0..scaled(100) {
            let pool = Pool::new(device(&sim), TUNED).unwrap();
            burst(&pool, 10, 512);
            assert_eq!(pool.stats().classes[0].allocations, 10);
        }
    });
    assert_clean(&sim);
}

#[test]
fn a_pool_is_gone_when_its_drop_returns_although_siblings_trim_it() {
    let (limit, sim) = (Limit::new(8 * MIB), Sim::new());
    let [hungry, leaving] =
        [(); 2].map(|()| Subject::sharing(&sim, PoolOptions::new(UMF).limit(limit.clone())));
    leaving.pool.alloc(512, 0).unwrap();
    burst(&leaving.pool, 1, MIB);
    let (trimming, is_trimming) = mpsc::channel();
    leaving.spy.before_each_call(move |_| {
        _ = trimming.send(());
        thread::sleep(std::time::Duration::from_millis(50));
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| hungry.pool.alloc(8 * MIB, 0).map(|it| free(&hungry.pool, it)));
        is_trimming.recv().unwrap();
        leaving.finish();
    });
}

#[test]
fn the_room_that_a_recovery_makes_is_its_own() {
    for params in POOLING {
        let (sim, limit, turns) =
            (Sim::new(), Limit::new(64 * MIB), [Mutex::new(()), Mutex::new(())]);
        thread::scope(|scope| {
            for seed in 0..8 {
                let pool =
                    Pool::new(device(&sim), PoolOptions::new(params).limit(limit.clone())).unwrap();
                let (turns, mut rng) = (&turns, Rng::with_seed(seed));
                scope.spawn(move || {
                    for _ in 0..scaled(1000) {
                        let _one_of_two = turns[rng.usize(..2)].lock().unwrap();
                        burst(&pool, 1, 16 * MIB);
                    }
                });
            }
        });
    }
}

#[test]
fn growth_leaves_another_threads_cache_alone_unless_much_is_in_it() {
    for (sizes, is_drained) in [(512..=512, false), (512..=16 * KIB, true)] {
        let (_sim, pool) = pool_on(sim(), TUNED);
        let fill_cache = || sizes.step_by(512).for_each(|size| burst(&pool, 300, size));
        burst(&pool, 1, 512);
        thread::scope(|scope| scope.spawn(fill_cache).join().unwrap());
        assert!(pool.stats().cached > 4 * KIB);
        burst(&pool, 1, 64 * MIB);
        assert_eq!(pool.stats().cached == 0, is_drained);
    }
}

#[test]
fn a_slow_driver_call_holds_up_no_other_request() {
    for params in EVERY_DESIGN {
        let subject = Subject::on_sim(sim(), params);
        burst(&subject.pool, 1, MIB);
        let (turn, is_first) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
        let theirs = turn.clone();
        subject.spy.before_each_call(move |_| {
            is_first.swap(false, SeqCst).then(|| (theirs.wait(), theirs.wait()));
            Ok(())
        });
        thread::scope(|scope| {
            scope.spawn(|| burst(&subject.pool, 1, GIB + 1));
            turn.wait();
            burst(&subject.pool, 1, 100 * MIB);
            subject.pool.trim(0).unwrap();
            turn.wait();
        });
        subject.finish();
    }
}

#[test]
fn hundreds_of_threads_each_get_a_cache() {
    let (sim, pool) = pool_on(sim(), TUNED);
    let all_started = Barrier::new(300);
    thread::scope(|scope| {
        (0..300).for_each(|_| _ = scope.spawn(|| (burst(&pool, 1, 512), all_started.wait())));
    });
    assert!(pool.stats().cached >= 300 * 512);
    drop(pool);
    assert_clean(&sim);
}
