//! Hosts that deny the pools something: memory for bookkeeping, or `membarrier`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;

use usmpool_pools::{Pool, PoolError};
use usmpool_providers::{Allocation, MemoryKind, MemoryProvider, ProviderInfo};

use crate::support::*;

thread_local! {
    /// How much more this thread may take from the heap, if that is limited.
    static BUDGET: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Budgeted;

#[global_allocator]
static HEAP: Budgeted = Budgeted;

// SAFETY: it passes on what it does not refuse.
unsafe impl GlobalAlloc for Budgeted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if BUDGET.get().is_some_and(|left| left < layout.size()) {
            return std::ptr::null_mut();
        }
        BUDGET.set(BUDGET.get().map(|left| left - layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        BUDGET.set(BUDGET.get().map(|left| left + layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// Endless addresses, for which it keeps no records.
struct Endless(ProviderInfo, AtomicUsize);

// SAFETY: the ranges are disjoint, and nothing touches device memory.
unsafe impl MemoryProvider for Endless {
    fn info(&self) -> &ProviderInfo {
        &self.0
    }

    fn alloc(&self, size: usize, _: usize) -> usmpool_providers::Result<Allocation> {
        let len = size.next_multiple_of(4096);
        Ok(Allocation { address: self.1.fetch_add(len, Relaxed), len, handle: 0 })
    }

    unsafe fn free(&self, _: Allocation) -> usmpool_providers::Result<()> {
        Ok(())
    }
}

#[test]
fn a_heap_that_runs_out_gives_an_error_and_loses_nothing() {
    alone(|| {
        let (mut rng, mut blocks) = (fastrand::Rng::with_seed(0), Vec::with_capacity(1 << 20));
        for round in 0..scaled(24) as usize {
            let info = ProviderInfo::new("endless", MemoryKind::Device, 4096);
            let endless = Arc::new(Endless(info, ((round + 1) << 48).into()));
            let pool = Pool::new(endless, EVERY_DESIGN[round % 4]).unwrap();
            let max_size = [2 * KIB, 100 * KIB, 3 * MIB][round % 3];
            BUDGET.set(Some(rng.usize(8 * KIB..400 * KIB)));
            let error = loop {
                match pool.alloc(rng.usize(1..max_size), 0) {
                    Ok(address) => blocks.push(address),
                    Err(error) => break error,
                }
            };
            rng.shuffle(&mut blocks);
            let freed = blocks.drain(..).try_for_each(|block| try_free(&pool, block));
            let trimmed = pool.trim(0);
            BUDGET.set(None);
            assert!(matches!(error, PoolError::OutOfMemory(_)), "{error:?}");
            assert_eq!((freed, trimmed, pool.stats().reserved), (Ok(()), Ok(()), 0));
        }
    });
}

/// Makes `membarrier` fail for this thread and those that it starts, as a sandbox may.
fn forbid_membarrier() {
    let step = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_membarrier as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the calls only read the filter.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
        assert_eq!(libc::syscall(libc::SYS_membarrier, 0, 0, 0), -1);
    }
}

#[test]
fn without_membarrier_everything_still_works() {
    alone(|| {
        forbid_membarrier();
        let subject = Subject::on_system(TUNED);
        let (pool, turn, (send, receive)) = (&subject.pool, &Barrier::new(3), mpsc::channel());
        thread::scope(|scope| {
            for send in [send.clone(), send] {
                scope.spawn(move || {
                    (0..200).for_each(|_| send.send(alloc_many(pool, 50, 512)).unwrap());
                    burst(pool, 10, 512);
                    drop(send);
                    turn.wait();
                    turn.wait();
                });
            }
            for blocks in receive {
                free_all(pool, blocks);
                pool.trim(0).unwrap();
            }
            turn.wait();
            let idle =
                (pool.trim(0), pool.stats().reserved, succeeds_in_child(|| burst(pool, 9, 512)));
            turn.wait();
            assert_eq!(idle, (Ok(()), 0, true));
        });
    });
}

#[test]
fn losing_membarrier_later_costs_only_other_threads_caches() {
    alone(|| {
        let (pool, turn) = (Pool::new(system(), TUNED).unwrap(), Barrier::new(2));
        let (send, receive) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| (send.send(alloc_many(&pool, 100, 512)), turn.wait()));
            let blocks = receive.recv().unwrap();
            forbid_membarrier();
            free_all(&pool, blocks.iter().copied());
            let again = try_free(&pool, blocks[0]);
            let trimmed = pool.trim(0);
            turn.wait();
            assert_eq!((again, trimmed), (Err(PoolError::DoubleFree(blocks[0])), Ok(())));
        });
    });
}
