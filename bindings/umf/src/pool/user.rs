//! A pool that the user defines.

use std::ffi::c_char;
use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use usmpool::ffi::NoCancel;

use crate::abi::PoolOps;
use crate::boundary::{Result, call, output, read_name, read_table, require};
use crate::ctl::defaults::{self, Family};
use crate::ctl::query::Query;
use crate::provider::Provider;

/// How much of the table each minor version has.
const TABLE_LENGTHS: [usize; 2] = [offset_of!(PoolOps, ext_trim_memory), size_of::<PoolOps>()];

/// The entries of `ops` are as UMF's header describes them and take `state`. That, and the
/// arguments that a method's own caller vouches for, makes each call of them sound.
pub(super) struct UserPool {
    ops: PoolOps,
    state: usize,
    live: AtomicUsize,
}

impl UserPool {
    /// Returns the pool's name too.
    ///
    /// # Safety
    ///
    /// As for `umfPoolCreate`, and `provider` outlives the pool.
    pub(super) unsafe fn new(
        table: *const PoolOps,
        provider: &Provider,
        params: usize,
    ) -> Result<(String, Self)> {
        // SAFETY: the caller's promise.
        let ops = unsafe { read_table(table, PoolOps::EMPTY, &TABLE_LENGTHS) }?;
        macro_rules! require_all {
            ($($entry:ident),*) => { require($(ops.$entry.is_some())&&*) };
        }
        require_all!(initialize, finalize, malloc, calloc, realloc, aligned_malloc, free)?;
        require_all!(malloc_usable_size, get_last_allocation_error, get_name)?;
        let provider = std::ptr::from_ref(provider).expose_provenance();
        // SAFETY: likewise.
        unsafe {
            let state = output(|out| call!(ops.initialize, provider, params, out))?;
            let pool = Self { ops, state, live: AtomicUsize::new(0) };
            let name = read_name(|out| pool.name(out))
                .and_then(|name| {
                    defaults::apply_defaults(Family::Pool, &name, ops.ext_ctl, state);
                    defaults::post_initialize(ops.ext_ctl, state).map(|()| name)
                })
                .inspect_err(|_| _ = pool.finalize())?;
            Ok((name, pool))
        }
    }

    /// # Safety
    ///
    /// The pool is not used again.
    pub(super) unsafe fn finalize(&self) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call!(self.ops.finalize, self.state) }
    }

    /// Counts a new block. The pool keeps its own last error.
    fn counted(&self, address: Option<usize>) -> usize {
        let address = address.unwrap_or(0);
        self.live.fetch_add(usize::from(address != 0), Relaxed);
        address
    }

    fn uncount(&self, address: usize) {
        self.live.fetch_sub(usize::from(address != 0), Relaxed);
    }

    #[inline(never)]
    pub(super) fn malloc(&self, size: usize) -> usize {
        let _no_cancel = NoCancel::enter();
        // SAFETY: see `UserPool`.
        self.counted(self.ops.malloc.map(|entry| unsafe { entry(self.state, size) }))
    }

    #[inline(never)]
    pub(super) fn aligned_malloc(&self, size: usize, align: usize) -> usize {
        let _no_cancel = NoCancel::enter();
        // SAFETY: see `UserPool`.
        self.counted(self.ops.aligned_malloc.map(|entry| unsafe { entry(self.state, size, align) }))
    }

    pub(super) fn calloc(&self, count: usize, size: usize) -> usize {
        // SAFETY: see `UserPool`.
        self.counted(self.ops.calloc.map(|entry| unsafe { entry(self.state, count, size) }))
    }

    /// # Safety
    ///
    /// As for `umfPoolRealloc`.
    pub(super) unsafe fn realloc(&self, old: usize, size: usize) -> usize {
        // SAFETY: the caller's promise.
        let new = self.ops.realloc.map(|entry| unsafe { entry(self.state, old, size) });
        if size == 0 || new != Some(0) {
            self.uncount(old);
        }
        self.counted(new)
    }

    /// # Safety
    ///
    /// As for `umfPoolFree`.
    #[inline(never)]
    pub(super) unsafe fn free(&self, address: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call!(self.ops.free, self.state, address) }.inspect(|()| self.uncount(address))
    }

    /// # Safety
    ///
    /// As for `umfPoolMallocUsableSize`.
    pub(super) unsafe fn usable_size(&self, address: usize, out: *mut usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call!(self.ops.malloc_usable_size, self.state, address, out) }
    }

    /// # Safety
    ///
    /// `out` has room for a pointer.
    pub(super) unsafe fn name(&self, out: *mut *const c_char) -> Result {
        // SAFETY: the caller's promise.
        unsafe { call!(self.ops.get_name, self.state, out) }
    }

    pub(super) fn last_error(&self) -> Result {
        // SAFETY: see `UserPool`.
        unsafe { call!(self.ops.get_last_allocation_error, self.state) }
    }

    pub(super) fn trim(&self, keep: usize) -> Result {
        // SAFETY: see `UserPool`.
        unsafe { call!(self.ops.ext_trim_memory, self.state, keep) }
    }

    pub(super) fn ctl(&self, path: &str, query: &Query) -> Result {
        const COUNT: &str = "stats.alloc_count";
        if path == COUNT || path == "stats.{}" && query.spelled_out(path)? == COUNT {
            return query.answer(self.live.load(Relaxed));
        }
        // SAFETY: see `UserPool`.
        unsafe { query.forward(self.ops.ext_ctl, self.state, path) }
    }
}
