//! The `umfPool*` functions, and `umfFree`. Each passes on what its caller has vouched for.

use std::ffi::c_char;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use usmpool_pools::PoolError;

use super::{Engine, Pool, builtin, pool_at, search_ledgers};
use crate::abi::PoolOps;
use crate::boundary::{Argument, Out, Result, exports, last_allocation_error};
use crate::ledger::{self, SCOPE};
use crate::provider::Provider;

impl Pool {
    /// # Safety
    ///
    /// As for `umfPoolFree`.
    #[inline(always)]
    unsafe fn free(&self, address: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.engine {
                Engine::Builtin(pool) => pool.free(address),
                Engine::Custom(pool) => pool.free(address),
            }
        }
    }
}

/// Frees a block that the built-in pools have refused with `error`, or have not been asked about.
///
/// # Safety
///
/// As for `umfFree`.
#[cold]
#[inline(never)]
unsafe fn free_by_ledger(address: usize, error: Option<PoolError>) -> Result {
    match error {
        // SAFETY: the caller's promise.
        None | Some(PoolError::ForeignPointer(_) | PoolError::WrongPool(_)) => unsafe {
            <&Pool>::from_c(search_ledgers(address)?)?.free(address)
        },
        Some(error) => Err(builtin::status(error)),
    }
}

exports! {
    fn umfPoolCreate(
        ops: *const PoolOps, provider: &Provider, params: usize, flags: i32, out: Out<usize>,
    ) {
        // SAFETY: the caller's promise.
        out.set(unsafe { Pool::create(ops, provider, params, flags) }?)
    }

    fn umfPoolDestroy(handle: usize) {
        // SAFETY: the caller's promise.
        unsafe { Pool::destroy(handle) }
    }

    fn umfPoolMalloc(pool: &Pool, size: usize) -> usize {
        match &pool.engine {
            Engine::Builtin(pool) => pool.alloc(size, 0),
            Engine::Custom(pool) => Ok(pool.malloc(size)),
        }
    }

    fn umfPoolAlignedMalloc(pool: &Pool, size: usize, align: usize) -> usize {
        match &pool.engine {
            Engine::Builtin(pool) => pool.alloc(size, align),
            Engine::Custom(pool) => Ok(pool.aligned_malloc(size, align)),
        }
    }

    fn umfPoolCalloc(pool: &Pool, count: usize, size: usize) -> usize {
        match &pool.engine {
            Engine::Builtin(pool) => pool.calloc(count, size),
            Engine::Custom(pool) => Ok(pool.calloc(count, size)),
        }
    }

    fn umfPoolRealloc(pool: &Pool, address: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match &pool.engine {
                Engine::Builtin(pool) => pool.realloc(address, size),
                Engine::Custom(pool) => Ok(pool.realloc(address, size)),
            }
        }
    }

    fn umfPoolMallocUsableSize(pool: &Pool, address: usize, out: Out<usize>) {
        match &pool.engine {
            Engine::Builtin(pool) => pool.usable_size(address, out),
            // SAFETY: the caller's promise.
            Engine::Custom(pool) => unsafe { pool.usable_size(address, out.as_ptr()) },
        }
    }

    fn umfPoolFree(pool: &Pool, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { pool.free(address) }
    }

    fn umfFree(address: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if ledger::has_nested() {
                return free_by_ledger(address, None);
            }
            SCOPE.free(address).or_else(|error| free_by_ledger(address, Some(error)))
        }
    }

    fn umfPoolByPtr(address: usize, out: Out<usize>) {
        // SAFETY: the caller is not destroying the pool that holds the address.
        out.set(unsafe { pool_at(address) }?)
    }

    fn umfPoolGetLastAllocationError(pool: &Pool) {
        match &pool.engine {
            Engine::Builtin(_) => last_allocation_error(),
            Engine::Custom(pool) => pool.last_error(),
        }
    }

    fn umfPoolTrimMemory(pool: &Pool, keep: usize) {
        pool.gateway.get().inspect(|gateway| gateway.trim());
        match &pool.engine {
            Engine::Builtin(pool) => pool.trim(keep),
            Engine::Custom(pool) => pool.trim(keep),
        }
    }

    fn umfPoolGetName(pool: &Pool, out: Out<*const c_char>) {
        match &pool.engine {
            Engine::Builtin(pool) => out.set(pool.params().name.as_ptr()),
            // SAFETY: the caller's promise.
            Engine::Custom(pool) => unsafe { pool.name(out.as_ptr()) },
        }
    }

    fn umfPoolGetMemoryProvider(pool: &Pool, out: Out<usize>) {
        out.set(pool.provider.handle())
    }

    fn umfPoolSetTag(pool: &Pool, tag: usize, old: Option<Out<usize>>) {
        let replaced = pool.tag.swap(tag, AcqRel);
        old.map_or(Ok(()), |old| old.set(replaced))
    }

    fn umfPoolGetTag(pool: &Pool, out: Out<usize>) {
        out.set(pool.tag.load(Acquire))
    }
}
