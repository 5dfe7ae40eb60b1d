//! The tables of the built-in pools.
//!
//! `umfPoolCreate` knows them by their addresses and calls the pools directly. The entries serve
//! a user's pool that copies or wraps a table.

use std::ffi::{CStr, c_char};

use super::builtin::BuiltinPool;
use super::ctl;
use super::params::PoolType;
use crate::abi::{POOL_OPS_VERSION, PoolOps};
use crate::boundary::{
    Out, Result, entries, export_tables, exports, into_handle, last_allocation_error,
};
use crate::ctl::query::Query;
use crate::provider::Provider;

unsafe extern "C" {
    /// Takes the `va_list`, and goes on to [`usmpool_umf_builtin_query`].
    fn usmpool_umf_builtin_ctl();
}

macro_rules! table {
    ($pool_type:expr) => {{
        entries! {
            fn initialize(provider: &Provider, params: usize, out: Out<usize>) {
                // SAFETY: the caller passes the pool type's parameters.
                out.set(into_handle(unsafe { BuiltinPool::new($pool_type, provider, params, None) }?))
            }

            fn name(pool: Option<&BuiltinPool>, out: Out<*const c_char>) {
                out.set(pool.map_or($pool_type.name(), |pool| &pool.params().name).as_ptr())
            }
        }
        PoolOps {
            version: POOL_OPS_VERSION,
            initialize: Some(initialize),
            finalize: Some(finalize),
            malloc: Some(malloc),
            calloc: Some(calloc),
            realloc: Some(realloc),
            aligned_malloc: Some(aligned_malloc),
            malloc_usable_size: Some(usable_size),
            free: Some(free),
            get_last_allocation_error: Some(last_error),
            get_name: Some(name),
            ext_ctl: Some(usmpool_umf_builtin_ctl),
            ext_trim_memory: Some(trim),
        }
    }};
}

static DISJOINT: PoolOps = table!(PoolType::Disjoint);
static PROXY: PoolOps = table!(PoolType::Proxy);
pub(crate) static SCALABLE: PoolOps = table!(PoolType::Scalable);
static JEMALLOC: PoolOps = table!(PoolType::Jemalloc);

export_tables! {
    PoolOps:
    umfDisjointPoolOps => &DISJOINT,
    umfProxyPoolOps => &PROXY,
    umfScalablePoolOps => &SCALABLE,
    umfJemallocPoolOps => &JEMALLOC,
}

pub(super) fn type_of(ops: *const PoolOps) -> Option<PoolType> {
    [
        (&DISJOINT, PoolType::Disjoint),
        (&PROXY, PoolType::Proxy),
        (&SCALABLE, PoolType::Scalable),
        (&JEMALLOC, PoolType::Jemalloc),
    ]
    .into_iter()
    .find_map(|(table, pool_type)| std::ptr::eq(table, ops).then_some(pool_type))
}

/// Goes through the table, whose copy of the wildcards leaves them for the next pool of that name.
pub(super) fn query(pool: &BuiltinPool, path: &str, query: &Query) -> Result {
    let state = std::ptr::from_ref(pool).expose_provenance();
    // SAFETY: the entry takes a built-in pool.
    unsafe { query.forward(Some(usmpool_umf_builtin_ctl), state, path) }
}

entries! {
    fn finalize(pool: Box<BuiltinPool>) {
        drop(pool);
        Ok(())
    }

    fn malloc(pool: &BuiltinPool, size: usize) -> usize {
        pool.alloc(size, 0)
    }

    fn aligned_malloc(pool: &BuiltinPool, size: usize, align: usize) -> usize {
        pool.alloc(size, align)
    }

    fn calloc(pool: &BuiltinPool, count: usize, size: usize) -> usize {
        pool.calloc(count, size)
    }

    fn realloc(pool: &BuiltinPool, address: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { pool.realloc(address, size) }
    }

    fn usable_size(pool: &BuiltinPool, address: usize, out: Out<usize>) {
        pool.usable_size(address, out)
    }

    fn free(pool: &BuiltinPool, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { pool.free(address) }
    }

    fn last_error(_state: usize) {
        last_allocation_error()
    }

    fn trim(pool: &BuiltinPool, keep: usize) {
        pool.trim(keep)
    }
}

exports! {
    fn usmpool_umf_builtin_query(pool: &BuiltinPool, path: &CStr, query: &Query) {
        ctl::answer(pool, &path.to_string_lossy(), query)
    }
}
