//! Hosts that deny the pools something: memory for bookkeeping, or `membarrier`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;

use usmpool_pools::{
    Pool, PoolError, PoolOptions, PoolParams, Scope, Stream, StreamGroup, UseExtent,
    pointer_map_bytes,
};
use usmpool_providers::sim::Sim;
use usmpool_providers::{
    Allocation, Backend, ErrorKind, MemoryKind, MemoryProvider, ProviderError, ProviderInfo,
    StreamOrder,
};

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
        if len > self.0.max_allocation {
            return Err(ProviderError::new(ErrorKind::InvalidArgument, "too large"));
        }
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
            let pool =
                Pool::new(endless((round + 1) << 48, |_| ()), EVERY_DESIGN[round % 4]).unwrap();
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

#[test]
fn frees_that_need_more_records_than_a_full_heap_holds_still_succeed() {
    alone(|| {
        for is_lent in [false, true] {
            let sim = Sim::new();
            let group = StreamGroup::new(&(Arc::new(sim.clone()) as Arc<dyn Backend>));
            let pool =
                Pool::new(device(&sim), PoolOptions::new(TUNED).streams(group.clone())).unwrap();
            let driver = sim.streams().unwrap().create_stream(0, StreamOrder::InOrder).unwrap();
            let event = Stream::new(driver, &group, 0).record().unwrap();
            let blocks = alloc_many(&pool, 30_000, 512);
            blocks.iter().filter(|_| is_lent).for_each(|&block| pool.lend(block));
            BUDGET.set(Some(0));
            // SAFETY: nothing uses the blocks.
            let freed = blocks
                .iter()
                .try_for_each(|&it| unsafe { Scope::default().free_after(&event, it) });
            BUDGET.set(None);
            assert_eq!((freed, pool.stats().used), (Ok(()), 0));
            drop(pool);
            assert_clean(&sim);
        }
    });
}

#[test]
fn frees_succeed_when_something_else_has_filled_the_heap() {
    alone(|| {
        let (backend, mut rng) =
            (Arc::new(Sim::new()) as Arc<dyn Backend>, fastrand::Rng::with_seed(0));
        let group = StreamGroup::new(&backend);
        for params in EVERY_DESIGN {
            let options = PoolOptions::new(params).streams(group.clone());
            let pool = Pool::new(endless(1 << 44, |_| ()), options).unwrap();
            let driver = backend.streams().unwrap().create_stream(0, StreamOrder::InOrder).unwrap();
            let stream = Stream::new(driver, &group, 0);
            let blocks: Vec<_> =
                (0..3000).map(|_| pool.alloc(random_size(&mut rng, MIB), 0).unwrap()).collect();
            BUDGET.set(Some(0));
            let refused = [pool.alloc(GIB, 0), pool.alloc_on(&stream, GIB, 0)];
            let freed = blocks.iter().enumerate().try_for_each(|(index, &block)| {
                assert!(index % 3 < 2 || pool.record_use(block, &stream, UseExtent::UntilFreed));
                // SAFETY: nothing uses the block.
                let on_stream = || unsafe { Scope::default().free_on(&stream, block) };
                if index % 3 == 0 { try_free(&pool, block) } else { on_stream() }
            });
            let trimmed = stream.synchronize().and_then(|()| pool.trim(0));
            BUDGET.set(None);
            assert!(refused.iter().all(|it| matches!(it, Err(PoolError::OutOfMemory(_)))));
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

fn endless(base: usize, change: impl FnOnce(&mut ProviderInfo)) -> Arc<Endless> {
    let mut info = ProviderInfo::new("endless", MemoryKind::Device, 4096);
    change(&mut info);
    Arc::new(Endless(info, base.into()))
}

#[test]
fn a_largest_allocation_need_not_be_whole_pages() {
    for params in POOLING {
        let pool =
            Pool::new(endless(1 << 40, |it| it.max_allocation = 10_000_000), params).unwrap();
        assert_eq!(alloc_many(&pool, 1000, MIB).len(), 1000);
    }
}

#[test]
fn the_map_does_not_grow_with_addresses_that_are_never_reused() {
    alone(|| {
        for (params, size) in
            [(PoolParams::PASS_THROUGH, MIB), (PoolParams::size_classes(MIB, 0, 8 * MIB), MIB)]
        {
            let pool = Pool::new(endless(1 << 44, |_| ()), params).unwrap();
            let bytes_after = |pairs| {
                (0..pairs).for_each(|_| (burst(&pool, 1, size), pool.trim(0).unwrap()).0);
                pointer_map_bytes()
            };
            let first = bytes_after(100);
            assert_eq!(bytes_after(20_000), first);
        }
    });
}

#[test]
fn the_map_counts_the_state_words_of_slabs() {
    alone(|| {
        let pool = Pool::new(endless(1 << 44, |_| ()), UMF).unwrap();
        let blocks = alloc_many(&pool, 64 * KIB, 4 * KIB);
        let full = pointer_map_bytes();
        free_all(&pool, blocks);
        pool.trim(0).unwrap();
        assert!((2 * MIB..3 * MIB).contains(&(full - pointer_map_bytes())));
    });
}

#[test]
fn pools_with_the_same_addresses_keep_their_blocks_apart() {
    let pools = [(); 3].map(|()| Pool::new(endless(7 << 44, |_| ()), UMF).unwrap());
    let blocks = pools.each_ref().map(|pool| alloc_many(pool, 300, 512));
    assert!(blocks.iter().all(|it| *it == blocks[0]));
    for (pool, blocks) in pools.iter().zip(blocks) {
        free_all(pool, blocks.iter().copied());
        assert!(blocks.iter().all(|&it| try_free(pool, it).is_err()));
        assert_eq!(pool.stats().live_blocks, 0);
    }
}

#[test]
fn pools_go_on_when_the_magazine_numbers_have_run_out() {
    alone(|| {
        let params = with(UMF, |it| it.min_bucket_size = 256);
        let sizes = || (0..7).flat_map(|it| [512 << it, 768 << it]).filter(|&it| it <= 32 * KIB);
        let provider = endless(1 << 44, |_| ());
        let pools: Vec<_> =
            (0..5200).map(|_| Pool::new(provider.clone(), params).unwrap()).collect();
        for pool in &pools {
            sizes().for_each(|size| burst(pool, 2, size));
        }
        let (first, last) = (&pools[0], pools.last().unwrap());
        assert_eq!((first.stats().cached > 0, last.stats().cached), (true, 0));
        let block = last.alloc(512, 0).unwrap();
        assert_eq!(
            [(); 2].map(|()| try_free(last, block)),
            [Ok(()), Err(PoolError::DoubleFree(block))]
        );
    });
}
