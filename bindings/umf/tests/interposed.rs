//! A program whose `malloc` and `free` go to a pool of the drop-in.

#![cfg(target_env = "gnu")]
// Every call is a foreign one, with arguments that the test itself has made.
#![allow(clippy::undocumented_unsafe_blocks)]

#[allow(dead_code, reason = "it is shared with the other tests")]
#[path = "api/c.rs"]
mod c;

use std::cell::Cell;
use std::hint::black_box;

use c::*;
use usmpool_test_support::alone;
use usmpool_umf as _;

unsafe extern "C" {
    fn __libc_malloc(size: usize) -> usize;
    fn __libc_calloc(count: usize, size: usize) -> usize;
    fn __libc_free(block: usize);
}

thread_local! {
    /// Serves this thread while it is set.
    static HEAP: Cell<Option<Pool>> = const { Cell::new(None) };
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

fn heap() -> Option<Pool> {
    HEAP.get().inspect(|_| CALLS.set(CALLS.get() + 1))
}

#[unsafe(no_mangle)]
extern "C" fn malloc(size: usize) -> usize {
    unsafe { heap().map_or_else(|| __libc_malloc(size), |pool| umfPoolMalloc(pool.0, size)) }
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, size: usize) -> usize {
    let pooled = |pool: Pool| unsafe { umfPoolCalloc(pool.0, count, size) };
    heap().map_or_else(|| unsafe { __libc_calloc(count, size) }, pooled)
}

#[unsafe(no_mangle)]
extern "C" fn free(block: usize) {
    match heap().and_then(|_| owner(block).ok()) {
        Some(pool) => ok(pool.free(block)),
        None => unsafe { __libc_free(block) },
    }
}

#[test]
fn the_pools_bookkeeping_never_calls_the_programs_malloc() {
    // Otherwise the compiler would know the two by their names, and leave them out.
    let malloc = black_box(malloc as extern "C" fn(usize) -> usize);
    let free = black_box(free as extern "C" fn(usize));
    for ops in unsafe { [umfDisjointPoolOps(), umfProxyPoolOps(), umfScalablePoolOps()] } {
        alone(|| {
            let pool = Pool::new(ops, os_provider(), 0, 0).unwrap();
            HEAP.set(Some(pool));
            let blocks: [_; 1000] = std::array::from_fn(|number| malloc(8 << (number % 20)));
            let refused = malloc(1 << 46 | 1 << 47);
            blocks.into_iter().for_each(|block| free(block));
            HEAP.set(None);
            assert!(!blocks.contains(&0) && refused == 0);
            assert_eq!((CALLS.get(), pool.read("stats.alloc_count")), (2001, Ok(0)));
        });
    }
}
