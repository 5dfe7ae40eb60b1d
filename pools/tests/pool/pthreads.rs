//! Threads that C programs make: cancelled, short of stack, at high priority, or on their way out.

// Each unsafe block calls the C library as its manual says.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{OnceLock, mpsc};
use std::{mem, ptr, thread};

use usmpool_pools::{Limit, Pool, PoolOptions};

use crate::support::*;

unsafe extern "C" {
    safe fn pthread_setcancelstate(new: c_int, old: &mut c_int) -> c_int;
}

const CANCEL_DISABLE: c_int = 1;

#[test]
fn no_call_is_a_cancellation_point() {
    alone(|| {
        let limit = Limit::new(16 * MIB);
        let subjects =
            EVERY_DESIGN.map(|it| Subject::on_system(PoolOptions::new(it).limit(limit.clone())));
        for subject in &subjects {
            subject.spy.before_each_call(|_| (unsafe { libc::usleep(100) }, Ok(())).1);
        }
        let work = || {
            // The next cancellation point would end the thread, and with it the process.
            assert_eq!(unsafe { libc::pthread_cancel(libc::pthread_self()) }, 0);
            let mut served = 0;
            for pool in subjects.iter().map(|it| &it.pool).cycle().take(200) {
                for size in [512, MIB, 9 * MIB] {
                    served += pool.alloc(size, 0).and_then(|it| try_free(pool, it)).iter().count();
                }
                pool.trim(0).unwrap();
                pool.stats();
            }
            pthread_setcancelstate(CANCEL_DISABLE, &mut 0);
            served
        };
        thread::scope(|scope| {
            assert!(
                [scope.spawn(work), scope.spawn(work)].into_iter().all(|it| it.join().unwrap() > 0)
            );
        });
    });
}

#[test]
fn threads_whose_only_call_is_in_a_keys_destructor_leave_nothing() {
    static POOL: OnceLock<Pool> = OnceLock::new();
    extern "C" fn on_exit(block: *mut c_void) {
        free(POOL.get().unwrap(), block.addr());
    }
    alone(|| {
        let (pool, mut key) = (POOL.get_or_init(|| pool_on(sim(), TUNED).1), 0);
        burst(pool, 1, 512);
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) }, 0);
        let metadata_after = |threads| {
            for _ in 0..threads {
                let block = pool.alloc(512, 0).unwrap();
                let arm = move || unsafe {
                    libc::pthread_setspecific(key, ptr::without_provenance(block))
                };
                assert_eq!(thread::spawn(arm).join().unwrap(), 0);
            }
            pool.trim(0).unwrap();
            pool.stats().metadata
        };
        let first = metadata_after(20);
        assert!(metadata_after(2000) <= first + 4 * KIB);
        assert_eq!(pool.stats().live_blocks, 0);
    });
}

#[test]
fn a_first_allocation_fits_in_a_stack_of_16_kib() {
    extern "C" fn work(pool: *mut c_void) -> *mut c_void {
        let pool = unsafe { &*pool.cast::<Pool>() };
        let blocks = [512, 100 * KIB, 8 * MIB].map(|size| pool.alloc(size, 0).unwrap());
        free_all(pool, blocks);
        ptr::without_provenance_mut(blocks.len())
    }
    alone(|| {
        for params in EVERY_DESIGN {
            let pool = Pool::new(system(), params).unwrap();
            unsafe {
                let (mut attributes, mut thread, mut served) = (mem::zeroed(), 0, ptr::null_mut());
                libc::pthread_attr_init(&mut attributes);
                let size = libc::PTHREAD_STACK_MIN.max(16 * KIB);
                assert_eq!(libc::pthread_attr_setstacksize(&mut attributes, size), 0);
                assert_eq!(
                    libc::pthread_create(
                        &mut thread,
                        &attributes,
                        work,
                        ptr::from_ref(&pool).cast_mut().cast()
                    ),
                    0
                );
                libc::pthread_join(thread, &mut served);
                assert_eq!(served.addr(), 3);
            }
        }
    });
}

#[test]
#[ignore = "needs the right to use SCHED_FIFO"]
fn a_real_time_thread_sleeps_while_it_waits_for_another_on_its_core() {
    alone(|| {
        unsafe {
            let mut one_core = mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one_core);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&one_core), &one_core), 0);
            // A thread that runs for half a second with no sleep is killed.
            assert_eq!(
                libc::setrlimit(
                    libc::RLIMIT_RTTIME,
                    &libc::rlimit { rlim_cur: 500_000, rlim_max: 500_000 }
                ),
                0
            );
        }
        let (pool, is_done) = (pool_on(sim(), TUNED).1, AtomicBool::new(false));
        let (send, receive) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                (1..=20).for_each(|units| send.send(pool.alloc(units * 512, 0).unwrap()).unwrap());
                while !is_done.load(SeqCst) {
                    free(&pool, pool.alloc(512, 0).unwrap());
                }
            });
            let blocks: Vec<_> = receive.iter().take(20).collect();
            let is_real_time = unsafe {
                libc::sched_setscheduler(
                    0,
                    libc::SCHED_FIFO,
                    &libc::sched_param { sched_priority: 1 },
                )
            } == 0;
            for block in blocks {
                thread::sleep(std::time::Duration::from_millis(1));
                free(&pool, block);
                thread::sleep(std::time::Duration::from_millis(1));
                pool.stats();
            }
            is_done.store(true, SeqCst);
            assert!(is_real_time);
        });
    });
}

#[test]
fn a_signal_handler_may_exit_from_inside_a_call() {
    extern "C" fn exit(_: c_int) {
        unsafe { libc::exit(0) }
    }
    Alone::new().env("USMPOOL_STATS", "1").run(|| {
        for round in 0..40 {
            assert!(succeeds_in_child(|| {
                let pool = Pool::new(system(), TUNED).unwrap();
                burst(&pool, 300, 512);
                burst(&pool, 2, MIB);
                unsafe {
                    libc::signal(libc::SIGALRM, exit as extern "C" fn(c_int) as usize);
                    let zero = libc::timeval { tv_sec: 0, tv_usec: 0 };
                    let timer = libc::itimerval {
                        it_interval: zero,
                        it_value: libc::timeval { tv_usec: 500 + 37 * round, ..zero },
                    };
                    libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
                }
                loop {
                    [512, MIB]
                        .into_iter()
                        .for_each(|size| free(&pool, pool.alloc(size, 0).unwrap()));
                }
            }));
        }
    });
}
