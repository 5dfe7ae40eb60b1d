//! The `umfPool*` functions, and `umfFree`. Each passes on what its caller has vouched for.

use std::ffi::c_char;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use usmpool_pools::PoolError;

use super::{Engine, Pool, builtin, pool_at, search_ledgers};
use crate::abi::{PoolOps, SUCCESS, Status};
use crate::boundary::{Argument, Out, Result, entries, exports, last_allocation_error};
use crate::ledger::{self, SCOPE};
use crate::provider::Provider;

impl Pool {
    #[inline(always)]
    fn builtin(pool: Option<&Self>) -> Option<&usmpool_pools::Pool> {
        match &pool?.engine {
            Engine::Builtin(builtin) => Some(builtin.pool()),
            Engine::Custom(_) => None,
        }
    }

    #[inline(always)]
    fn address(pool: Option<&Self>) -> usize {
        pool.map_or(0, |pool| std::ptr::from_ref(pool).addr())
    }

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

entries! {
    #[cold]
    #[inline(never)]
    fn malloc(pool: &Pool, size: usize) -> usize {
        match &pool.engine {
            Engine::Builtin(pool) => pool.alloc(size, 0),
            Engine::Custom(pool) => Ok(pool.malloc(size)),
        }
    }

    #[cold]
    #[inline(never)]
    fn aligned_malloc(pool: &Pool, size: usize, align: usize) -> usize {
        match &pool.engine {
            Engine::Builtin(pool) => pool.alloc(size, align),
            Engine::Custom(pool) => Ok(pool.aligned_malloc(size, align)),
        }
    }

    #[cold]
    #[inline(never)]
    fn free(pool: &Pool, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { pool.free(address) }
    }

    #[cold]
    #[inline(never)]
    fn free_anywhere(address: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if ledger::has_nested() {
                return free_by_ledger(address, None);
            }
            SCOPE.free_uncached(address).or_else(|error| free_by_ledger(address, Some(error)))
        }
    }
}

// These try the thread's cache, which cannot panic, and otherwise jump to the entries above. They
// so need no stack frame for errors or unwinding.

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolMalloc(pool: Option<&Pool>, size: usize) -> usize {
    let cached = Pool::builtin(pool).and_then(|it| it.alloc_cached(size, 0));
    // SAFETY: the caller's promise.
    cached.unwrap_or_else(|| unsafe { malloc(Pool::address(pool), size) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolAlignedMalloc(pool: Option<&Pool>, size: usize, align: usize) -> usize {
    let cached = Pool::builtin(pool).and_then(|it| it.alloc_cached(size, align));
    // SAFETY: the caller's promise.
    cached.unwrap_or_else(|| unsafe { aligned_malloc(Pool::address(pool), size, align) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolFree(pool: Option<&Pool>, address: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        if Pool::builtin(pool).is_some_and(|it| it.free_cached(address)) {
            return SUCCESS;
        }
        free(Pool::address(pool), address)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfFree(address: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        if !ledger::has_nested() && LazyLock::get(&SCOPE).is_some_and(|it| it.free_cached(address))
        {
            return SUCCESS;
        }
        free_anywhere(address)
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
        pool.gateway.get().inspect(|gateway| gateway.trim(pool.provider()));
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
