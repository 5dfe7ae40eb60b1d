//! Pools in a forked child.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use usmpool_pools::{Limit, Pool, PoolError, PoolOptions};
use usmpool_providers::ErrorKind;

use crate::support::*;

fn is_forked<T>(outcome: Result<T, PoolError>) -> bool {
    matches!(outcome, Err(PoolError::Provider(it)) if it.kind() == ErrorKind::Forked)
}

#[test]
fn system_memory_stays_private() {
    alone(|| {
        for params in EVERY_DESIGN {
            let subject = Subject::on_system(params);
            let mut model = Model::new(&subject, 0);
            assert_eq!(model.churn(200, 8 * MIB), []);
            assert!(model.len() > 0);
            assert!(succeeds_in_child(|| {
                // Frees the parent's blocks, writes over their memory, and moves their granules.
                model.free_all();
                assert_eq!(model.churn(200, 16 * MIB), []);
                model.free_all();
                subject.assert_trims_to_nothing();
            }));
            model.free_all();
            subject.assert_trims_to_nothing();
        }
    });
}

#[test]
fn a_device_pool_refuses_everything_in_the_child() {
    alone(|| {
        for params in EVERY_DESIGN {
            let (_, pool) = pool_on(sim(), params);
            let blocks =
                [512, MIB].map(|size| (burst(&pool, 4, size), pool.alloc(size, 0).unwrap()).1);
            assert!(succeeds_in_child(|| {
                assert!([512, MIB, GIB].iter().all(|&size| is_forked(pool.alloc(size, 0))));
                assert!(blocks.iter().all(|&block| is_forked(try_free(&pool, block))));
                assert!(is_forked(pool.trim(0).map_err(Into::into)));
            }));
            free_all(&pool, blocks);
        }
    });
}

#[test]
fn the_child_has_working_pools_whatever_other_threads_were_doing() {
    alone(|| {
        let pools = EVERY_DESIGN.map(|params| Pool::new(system(), params).unwrap());
        let is_done = AtomicBool::new(false);
        let work = |seed, rounds: &dyn Fn(u64) -> bool| {
            let mut rng = fastrand::Rng::with_seed(seed);
            for round in (0..).take_while(|&round| rounds(round)) {
                let pool = &pools[round as usize % pools.len()];
                match rng.u8(..16) {
                    0 => pool.trim(0).unwrap(),
                    1 => burst(&Pool::new(system(), TUNED).unwrap(), 2, 1000),
                    2 => thread::scope(|scope| _ = scope.spawn(|| burst(pool, 1, 512))),
                    3..6 => burst(pool, 3, random_size(&mut rng, 4 * MIB)),
                    _ => (0..20).for_each(|_| burst(&pools[0], 10, 512)),
                }
            }
        };
        thread::scope(|scope| {
            for seed in 0..3 {
                let (work, is_done) = (&work, &is_done);
                scope.spawn(move || work(seed, &|_| !is_done.load(SeqCst)));
            }
            let check = || {
                for pool in &pools {
                    let mut blocks = [512, MIB].map(|size| alloc_many(pool, 40, size)).concat();
                    blocks.sort_unstable();
                    assert!(blocks.windows(2).all(|pair| pair[0] + 512 <= pair[1]));
                    assert!(pool.stats().live_blocks >= blocks.len());
                    free_all(pool, blocks);
                    pool.trim(0).unwrap();
                }
                burst(&Pool::new(system(), TUNED).unwrap(), 2, 1000);
            };
            let all_worked = (0..scaled(60)).all(|_| succeeds_in_child(check));
            is_done.store(true, SeqCst);
            assert!(all_worked);
        });
        for pool in &pools {
            pool.trim(0).unwrap();
            assert_eq!(pool.stats().reserved, 0);
        }
    });
}

#[test]
fn a_handler_may_wait_for_the_thread_that_forks() {
    alone(|| {
        let turn = Arc::new(Barrier::new(2));
        let theirs = turn.clone();
        let handler = move |_: &_| (theirs.wait(), theirs.wait(), false).2;
        let options = PoolOptions::new(TUNED).limit(Limit::new(8 * MIB));
        let pool = Pool::new(system(), options.on_out_of_memory(Arc::new(handler))).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| exhaustion(pool.alloc(GIB, 0)));
            turn.wait();
            let worked = succeeds_in_child(|| burst(&pool, 2, MIB));
            turn.wait();
            assert!(worked);
        });
    });
}

#[test]
fn a_fork_may_meet_the_first_call_of_the_process() {
    alone(|| {
        for round in 0..scaled(100) {
            assert!(succeeds_in_child(|| {
                let (use_pool, start) =
                    (|| burst(&Pool::new(system(), TUNED).unwrap(), 2, 1000), Barrier::new(2));
                thread::scope(|scope| {
                    scope.spawn(|| (start.wait(), use_pool()));
                    start.wait();
                    (0..round * 100).for_each(|_| std::hint::spin_loop());
                    assert!(succeeds_in_child(use_pool));
                });
            }));
        }
    });
}

#[test]
fn a_provider_that_outlasts_the_forks_wait_closes_only_its_own_pool() {
    alone(|| {
        let (stuck, other) = (Subject::on_system(TUNED), Pool::new(system(), TUNED).unwrap());
        let turn = Arc::new(Barrier::new(2));
        let theirs = turn.clone();
        stuck.spy.before_each_call(move |_| (theirs.wait(), theirs.wait(), Ok(())).2);
        thread::scope(|scope| {
            scope.spawn(|| burst(&stuck.pool, 1, MIB));
            turn.wait();
            let worked = succeeds_in_child(|| {
                assert!(is_forked(stuck.pool.alloc(MIB, 0)));
                burst(&other, 2, MIB);
            });
            stuck.spy.remove_hook();
            turn.wait();
            assert!(worked);
        });
    });
}

/// OpenBLAS and others join their workers before a fork.
#[test]
fn an_earlier_fork_handler_may_join_a_thread_that_has_used_a_pool() {
    static WORKER: Mutex<Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>> = Mutex::new(None);
    extern "C" fn join_worker() {
        let (stop, worker) = WORKER.lock().unwrap().take().unwrap();
        drop(stop);
        worker.join().unwrap();
    }
    Alone::new().timeout(Duration::from_secs(15)).run(|| {
        // SAFETY: the handler is a plain function.
        unsafe { libc::pthread_atfork(Some(join_worker), None, None) };
        let ((stop, is_stopped), (ready, is_ready)) = (mpsc::channel(), mpsc::channel());
        let worker = thread::spawn(move || {
            pool_on(sim(), TUNED).1.alloc(512, 0).unwrap();
            ready.send(()).unwrap();
            let _ = is_stopped.recv();
        });
        *WORKER.lock().unwrap() = Some((stop, worker));
        is_ready.recv().unwrap();
        assert!(succeeds_in_child(|| ()));
    });
}
