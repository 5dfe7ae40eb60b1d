//! The `umfPool*` functions, and `umfFree`. Each passes on what its caller has vouched for.

use std::ffi::c_char;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use usmpool_pools::PoolError;

use super::{Implementation, UmfPool};
use crate::abi::{PoolOps, SUCCESS, Status};
use crate::boundary::{Argument, Out, Result, entries, exports, last_allocation_error};
use crate::provider::Provider;
use crate::{status, tracker};

impl UmfPool {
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
            match &self.implementation {
                Implementation::Builtin(pool) => pool.free(address),
                Implementation::User(pool) => pool.free(address),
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
unsafe fn free_by_search(address: usize, error: Option<PoolError>) -> Result {
    match error {
        // SAFETY: the caller's promise.
        None | Some(PoolError::ForeignPointer(_) | PoolError::WrongPool(_)) => unsafe {
            <&UmfPool>::from_c(tracker::search(address)?)?.free(address)
        },
        Some(error) => Err(status::of_pool(error)),
    }
}

entries! {
    catch:
    #[cold]
    #[inline(never)]
    fn malloc(pool: &UmfPool, size: usize) -> usize {
        match &pool.implementation {
            Implementation::Builtin(pool) => pool.alloc(size, 0),
            Implementation::User(pool) => Ok(pool.malloc(size)),
        }
    }

    #[cold]
    #[inline(never)]
    fn aligned_malloc(pool: &UmfPool, size: usize, align: usize) -> usize {
        match &pool.implementation {
            Implementation::Builtin(pool) => pool.alloc(size, align),
            Implementation::User(pool) => Ok(pool.aligned_malloc(size, align)),
        }
    }

    #[cold]
    #[inline(never)]
    fn free(pool: &UmfPool, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { pool.free(address) }
    }

    #[cold]
    #[inline(never)]
    fn free_anywhere(address: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match tracker::unnested_scope().map(|scope| scope.free_uncached(address)) {
                Some(outcome) => outcome.or_else(|error| free_by_search(address, Some(error))),
                None => free_by_search(address, None),
            }
        }
    }

    #[unsafe(no_mangle)]
    fn umfPoolMallocUsableSize(pool: &UmfPool, address: usize, out: Out<usize>) {
        match &pool.implementation {
            Implementation::Builtin(pool) => pool.usable_size(address, out),
            // SAFETY: the caller's promise.
            Implementation::User(pool) => unsafe { pool.usable_size(address, out.as_ptr()) },
        }
    }

    #[unsafe(no_mangle)]
    fn umfPoolByPtr(address: usize, out: Out<usize>) {
        // SAFETY: the caller is not destroying the pool that holds the address.
        match unsafe { tracker::pool_at(address) } {
            Ok(pool) => out.set(pool),
            Err(error) => out.set(0).and(Err(error)),
        }
    }
}

// These try the thread's cache, which cannot panic, and otherwise jump to the entries above. They
// so need no stack frame for errors or unwinding.

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolMalloc(pool: Option<&UmfPool>, size: usize) -> usize {
    let cached = pool.and_then(UmfPool::builtin).and_then(|it| it.alloc_cached(size, 0));
    // SAFETY: the caller's promise.
    cached.unwrap_or_else(|| unsafe { malloc(UmfPool::address(pool), size) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolAlignedMalloc(
    pool: Option<&UmfPool>,
    size: usize,
    align: usize,
) -> usize {
    let cached = pool.and_then(UmfPool::builtin).and_then(|it| it.alloc_cached(size, align));
    // SAFETY: the caller's promise.
    cached.unwrap_or_else(|| unsafe { aligned_malloc(UmfPool::address(pool), size, align) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfPoolFree(pool: Option<&UmfPool>, address: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        if pool.is_some_and(|it| it.builtin_id.free_cached(address)) {
            return SUCCESS;
        }
        free(UmfPool::address(pool), address)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfFree(address: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        if tracker::unnested_scope().is_some_and(|it| it.free_cached(address)) {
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
        out.set(unsafe { UmfPool::create(ops, provider, params, flags) }?)
    }

    fn umfPoolDestroy(handle: usize) {
        // SAFETY: the caller's promise.
        unsafe { UmfPool::destroy(handle) }
    }

    fn umfPoolCalloc(pool: &UmfPool, count: usize, size: usize) -> usize {
        match &pool.implementation {
            Implementation::Builtin(pool) => pool.calloc(count, size),
            Implementation::User(pool) => Ok(pool.calloc(count, size)),
        }
    }

    fn umfPoolRealloc(pool: &UmfPool, address: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match &pool.implementation {
                Implementation::Builtin(pool) => pool.realloc(address, size),
                Implementation::User(pool) => Ok(pool.realloc(address, size)),
            }
        }
    }

    fn umfPoolGetLastAllocationError(pool: &UmfPool) {
        match &pool.implementation {
            Implementation::Builtin(_) => last_allocation_error(),
            Implementation::User(pool) => pool.last_error(),
        }
    }

    fn umfPoolTrimMemory(pool: &UmfPool, keep: usize) {
        pool.ipc_cache.get().inspect(|ipc_cache| ipc_cache.trim(pool.provider()));
        match &pool.implementation {
            Implementation::Builtin(pool) => pool.trim(keep),
            Implementation::User(pool) => pool.trim(keep),
        }
    }

    fn umfPoolGetName(pool: &UmfPool, out: Out<*const c_char>) {
        match &pool.implementation {
            Implementation::Builtin(pool) => out.set(pool.params().name.as_ptr()),
            // SAFETY: the caller's promise.
            Implementation::User(pool) => unsafe { pool.name(out.as_ptr()) },
        }
    }

    fn umfPoolGetMemoryProvider(pool: &UmfPool, out: Out<usize>) {
        out.set(pool.provider.handle())
    }

    fn umfPoolSetTag(pool: &UmfPool, tag: usize, old: Option<Out<usize>>) {
        let replaced = pool.tag.swap(tag, AcqRel);
        old.map_or(Ok(()), |old| old.set(replaced))
    }

    fn umfPoolGetTag(pool: &UmfPool, out: Out<usize>) {
        out.set(pool.tag.load(Acquire))
    }
}
