//! Pools that are called from inside a provider, or where no driver call is allowed.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use usmpool_pools::{IdleLimit, Limit, PoolOptions};
use usmpool_providers::NoDriverCalls;

use crate::support::*;

/// Turns a deadlock into a failure.
fn assert_ends(work: impl FnOnce() + Send + 'static) {
    let (ended, has_ended) = mpsc::channel();
    thread::spawn(move || {
        work();
        ended.send(())
    });
    has_ended.recv_timeout(Duration::from_secs(60)).unwrap();
}

#[test]
fn a_provider_may_call_back_into_its_pool() {
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    for params in EVERY_DESIGN {
        assert_ends(move || {
            let subject = Arc::new(Subject::on_sim(sim(), params));
            let (this, kept) = (Arc::downgrade(&subject), Arc::new(Mutex::new(Vec::new())));
            let (theirs, calls) = (kept.clone(), AtomicUsize::new(0));
            subject.spy.before_each_call(move |_| {
                if !IS_INSIDE.replace(true) {
                    let pool = &this.upgrade().unwrap().pool;
                    let size = [512, 100 * KIB, 3 * MIB][calls.fetch_add(1, SeqCst) % 3];
                    // A bounded number, since giving their memory back leads here again.
                    if calls.load(SeqCst) < 500 {
                        let fresh = alloc_many(pool, 2, size);
                        let old = std::mem::replace(&mut *theirs.lock().unwrap(), fresh);
                        free_all(pool, old);
                    }
                    pool.trim(pool.stats().idle / 2).unwrap();
                    IS_INSIDE.set(false);
                }
                Ok(())
            });
            let mut model = Model::new(&subject, 0);
            assert_eq!(model.churn(400, 8 * MIB), []);
            model.free_all();
            subject.spy.remove_hook();
            free_all(&subject.pool, kept.lock().unwrap().drain(..));
            subject.assert_trims_to_nothing();
            Arc::into_inner(subject).unwrap().finish();
        });
    }
}

#[test]
fn a_thread_inside_the_provider_holds_up_no_request_that_fits() {
    for params in POOLING {
        assert_ends(move || {
            let subject = Subject::on_sim(sim(), params);
            let pool = &subject.pool;
            let blocks = [512, MIB].map(|size| (pool.alloc(size, 0).unwrap(), size));
            let turn = Arc::new(Barrier::new(2));
            let (inside, calls) = (turn.clone(), AtomicUsize::new(0));
            subject.spy.before_each_call(move |_| {
                if calls.fetch_add(1, SeqCst) == 0 {
                    inside.wait();
                    inside.wait();
                }
                Ok(())
            });
            thread::scope(|scope| {
                scope.spawn(|| pool.alloc(64 * MIB, 0).unwrap());
                turn.wait();
                for (address, size) in blocks {
                    free(pool, address);
                    burst(pool, 1, size);
                }
                assert_eq!(pool.stats().used, 0);
                turn.wait();
            });
        });
    }
}

#[test]
fn what_a_stream_callback_frees_goes_back_later() {
    for params in EVERY_DESIGN {
        let idle = IdleLimit::new(0);
        let (sim, pool) = pool_on(sim(), PoolOptions::new(params).idle_limit(idle));
        let blocks = [512, MIB, 9 * MIB].map(|size| pool.alloc(size, 0).unwrap());
        let before = sim.calls();
        {
            let _callback = NoDriverCalls::enter();
            free_all(&pool, blocks);
            pool.trim(0).unwrap();
            assert!(pool.alloc(GIB, 0).is_err());
        }
        assert_eq!((sim.calls(), pool.stats().used), (before, 0));
        pool.trim(0).unwrap();
        assert_clean(&sim);
    }
}

#[test]
fn stacked_pools_of_one_group_run_out_together_without_deadlock() {
    use usmpool_pools::{Pool, PoolGroup};
    use usmpool_providers::sim::{Call, Sim};
    assert_ends(|| {
        let (sim, group) = (Sim::with_options(sim().capacity(MIB)).unwrap(), PoolGroup::new());
        let options = || PoolOptions::new(SEGMENTS).group(group.clone());
        let lower = Arc::new(Pool::new(device(&sim), options()).unwrap());
        let both_inside = Arc::new(Barrier::new(2));
        let uppers = [(); 2].map(|()| {
            let spy = Arc::new(Spy::new(stacked_on(lower.clone())));
            let (both_inside, calls) = (both_inside.clone(), AtomicUsize::new(0));
            spy.before_each_call(move |call| {
                if call == Call::Alloc && calls.fetch_add(1, SeqCst) == 0 {
                    both_inside.wait();
                }
                Ok(())
            });
            Pool::new(spy, options()).unwrap()
        });
        thread::scope(|scope| {
            uppers.iter().for_each(|pool| _ = scope.spawn(|| exhaustion(pool.alloc(8 * MIB, 0))));
        });
    });
}

#[test]
fn a_provider_that_panics_has_failed_that_one_call() {
    for params in EVERY_DESIGN {
        let limit = Limit::new(GIB);
        let subject = Subject::on_sim(sim(), PoolOptions::new(params).limit(limit.clone()));
        let calls = AtomicUsize::new(0);
        subject.spy.before_each_call(move |_| match calls.fetch_add(1, SeqCst) % 7 {
            3 => resume_unwind(Box::new(())),
            _ => Ok(()),
        });
        let mut model = Model::new(&subject, 0);
        let errors = model.churn(300, 8 * MIB);
        assert!(!errors.is_empty() && errors.iter().all(|it| it.to_string().contains("panicked")));
        subject.spy.remove_hook();
        model.free_all();
        subject.assert_trims_to_nothing();
        assert_eq!(limit.reserved(), 0);
    }
}

#[test]
fn a_handler_that_panics_leaves_the_pool_usable() {
    for params in EVERY_DESIGN {
        let options =
            PoolOptions::new(params).on_out_of_memory(Arc::new(|_| resume_unwind(Box::new(()))));
        let subject = Subject::on_sim(sim().capacity(GIB), options);
        assert!(catch_unwind(AssertUnwindSafe(|| subject.pool.alloc(2 * GIB, 0))).is_err());
        let mut model = Model::new(&subject, 0);
        assert_eq!(model.churn(200, 4 * MIB), []);
        model.free_all();
        subject.assert_trims_to_nothing();
    }
}

#[test]
fn providers_on_two_threads_may_trim_both_pools() {
    for params in POOLING {
        let subjects = Arc::new([(); 2].map(|()| Subject::on_sim(sim(), params)));
        let both_inside = Arc::new(Barrier::new(2));
        for subject in subjects.iter() {
            let (subjects, both_inside, calls) =
                (Arc::downgrade(&subjects), both_inside.clone(), AtomicUsize::new(0));
            subject.spy.before_each_call(move |_| {
                if calls.fetch_add(1, SeqCst) == 0 {
                    both_inside.wait();
                    subjects.upgrade().unwrap().iter().for_each(|it| it.pool.trim(0).unwrap());
                }
                Ok(())
            });
        }
        thread::scope(|scope| {
            subjects.iter().for_each(|it| _ = scope.spawn(|| burst(&it.pool, 2, 8 * MIB)))
        });
        subjects.iter().for_each(Subject::assert_trims_to_nothing);
    }
}
