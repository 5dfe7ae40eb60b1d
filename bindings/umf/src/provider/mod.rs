//! What a provider handle stands for: a table of functions, built in or the user's, with its state.

mod exports;
mod ipc;

use std::cell::Cell;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_pools::{ForkDelay, PoolGroup};

use crate::abi::{self, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED, ProviderOps};
use crate::boundary::{Result, call, output, read_name, read_table, require};
use crate::ctl::{self, Family, Query};
use crate::ledger::Ledger;
use crate::native::Native;

thread_local! {
    static LAST_FAILED: Cell<usize> = const { Cell::new(0) };
}

/// The user's handle, or a pool's view of it, which also records the pool's allocations.
pub(crate) struct Provider {
    shared: Arc<Shared>,
    ledger: Option<Ledger>,
}

/// The entries of `ops` are as UMF's header describes them and take `state`. That, and the
/// arguments that a method's own caller vouches for, makes each call of them sound.
struct Shared {
    ops: ProviderOps,
    state: usize,
    /// The user's handle.
    handle: AtomicUsize,
    allocated: AtomicUsize,
    peak: AtomicUsize,
    pools: PoolGroup,
}

impl Shared {
    fn finalize(&mut self) -> Result {
        // SAFETY: nothing else has the state, and this happens once.
        unsafe { call!(self.ops.finalize.take(), self.state) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}

/// How much of the table each minor version has.
const TABLE_LENGTHS: [usize; 3] = [
    offset_of!(ProviderOps, ext_get_allocation_properties),
    offset_of!(ProviderOps, get_cache_line_size),
    size_of::<ProviderOps>(),
];

fn validate(ops: &ProviderOps) -> Result {
    macro_rules! present {
        ($($entry:ident),*) => { [$(ops.$entry.is_some()),*] };
    }
    let all_or_none = |present: &[bool]| require(present.iter().all(|&it| it == present[0]));
    require(!present!(initialize, finalize, alloc, free, get_name).contains(&false))?;
    require(!present!(get_min_page_size, get_recommended_page_size).contains(&false))?;
    require(ops.get_last_native_error.is_some())?;
    require(ops.get_cache_line_size.is_some() || ops.version != abi::PROVIDER_OPS_VERSION)?;
    all_or_none(&present!(ext_allocation_split, ext_allocation_merge))?;
    all_or_none(&present!(ext_get_allocation_properties, ext_get_allocation_properties_size))?;
    all_or_none(&present!(ext_get_ipc_handle_size, ext_get_ipc_handle, ext_put_ipc_handle))?;
    all_or_none(&present!(ext_get_ipc_handle, ext_open_ipc_handle, ext_close_ipc_handle))
}

impl Provider {
    /// # Safety
    ///
    /// As for `umfMemoryProviderCreate`.
    unsafe fn create(table: *const ProviderOps, params: usize) -> Result<usize> {
        // SAFETY: the caller's promise.
        let ops = unsafe { read_table(table, ProviderOps::EMPTY, &TABLE_LENGTHS) }?;
        validate(&ops)?;
        // SAFETY: likewise.
        let state = output(|out| unsafe { call!(ops.initialize, params, out) })?;
        let [handle, allocated, peak] = [0; 3].map(AtomicUsize::new);
        let shared = Shared { ops, state, handle, allocated, peak, pools: PoolGroup::new() };
        let provider = Box::new(Self { shared: Arc::new(shared), ledger: None });
        let name = provider.name()?;
        // SAFETY: see `Shared`.
        unsafe {
            ctl::apply_defaults(Family::Provider, &name, ops.ext_ctl, state);
            // Version 1.0 had no such step, and Unified Runtime's provider refuses it.
            if ops.version & 0xffff > 0 {
                ctl::post_initialize(ops.ext_ctl, state)?;
            }
        }
        let shared = Arc::clone(&provider.shared);
        let handle = Box::into_raw(provider).expose_provenance();
        shared.handle.store(handle, Relaxed);
        Ok(handle)
    }

    /// Finalizes the provider, or leaves that to the last pool that still uses it.
    pub(crate) fn destroy(self) -> Result {
        Arc::into_inner(self.shared).map_or(Ok(()), |mut shared| shared.finalize())
    }

    /// A view of the provider for one pool.
    pub(crate) fn recording_in(&self, ledger: Ledger) -> Self {
        Self { shared: Arc::clone(&self.shared), ledger: Some(ledger) }
    }

    /// A view of the provider that records nothing.
    pub(crate) fn unrecorded(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), ledger: None }
    }

    pub(crate) fn name(&self) -> Result<String> {
        // SAFETY: see `Shared`.
        unsafe { read_name(|out| call!(self.shared.ops.get_name, self.shared.state, out)) }
    }

    pub(crate) fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_ref()
    }

    pub(crate) fn handle(&self) -> usize {
        self.shared.handle.load(Relaxed)
    }

    /// The pools that compete for this provider's memory.
    pub(crate) fn pools(&self) -> &PoolGroup {
        &self.shared.pools
    }

    pub(crate) fn native(&self) -> Option<&Native> {
        // SAFETY: the state is what this table made, and lives as long as `self`.
        unsafe { Native::of(&self.shared.ops, self.shared.state) }
    }

    /// Runs a call of the table, and remembers a failure.
    fn with<T>(&self, call: impl FnOnce(&ProviderOps, usize) -> Result<T>) -> Result<T> {
        call(&self.shared.ops, self.shared.state).inspect_err(|_| LAST_FAILED.set(self.handle()))
    }

    pub(crate) fn alloc(&self, size: usize, align: usize) -> Result<usize> {
        let _delay = ForkDelay::begin();
        let address = self.with(|ops, state| {
            // SAFETY: see `Shared`.
            output(|out| unsafe { call!(ops.alloc, state, size, align, out) })
        })?;
        if address != 0 {
            let allocated = self.shared.allocated.fetch_add(size, Relaxed).wrapping_add(size);
            self.shared.peak.fetch_max(allocated, Relaxed);
            self.ledger().inspect(|ledger| ledger.add(address, size));
        }
        Ok(address)
    }

    /// A pool's view knows the size itself.
    ///
    /// # Safety
    ///
    /// As for `umfMemoryProviderFree`.
    pub(crate) unsafe fn free(&self, address: usize, size: usize) -> Result {
        let _delay = ForkDelay::begin();
        // The record goes first, since the provider may hand the address out again at once.
        let taken = match self.ledger().filter(|_| address != 0) {
            Some(ledger) => Some((ledger, ledger.take(address).ok_or(INVALID_ARGUMENT)?)),
            None => None,
        };
        let size = taken.as_ref().map_or(size, |(_, record)| record.size);
        // SAFETY: the caller's promise.
        let outcome = self.with(|ops, state| unsafe { call!(ops.free, state, address, size) });
        match (outcome, taken) {
            (Err(_), Some((ledger, record))) => ledger.restore(record),
            (Ok(()), _) if address != 0 => {
                let less = |allocated: usize| allocated.saturating_sub(size);
                self.shared.allocated.update(Relaxed, Relaxed, less);
            }
            _ => {}
        }
        outcome
    }

    /// Frees whatever a pool's view still records, and returns the first error.
    ///
    /// # Safety
    ///
    /// Nothing uses that memory any more.
    pub(crate) unsafe fn free_all(&self) -> Result {
        let bases = self.ledger().map(Ledger::bases).unwrap_or_default();
        // SAFETY: the caller's promise.
        bases.into_iter().map(|base| unsafe { self.free(base, 0) }).fold(Ok(()), Result::and)
    }

    /// Runs a split or a merge, which replaces the allocations `old` by `new`.
    fn reshape(
        &self,
        old: &[(usize, usize)],
        new: &[(usize, usize)],
        call: impl FnOnce(&ProviderOps, usize) -> Result,
    ) -> Result {
        let Some(ledger) = self.ledger() else { return self.with(call) };
        for &(base, size) in old {
            require(ledger.with_record(base, |it| (it.base, it.size)) == Some((base, size)))?;
        }
        old.iter().for_each(|&(base, _)| ledger.end_exports(base));
        self.with(call)?;
        new.iter().for_each(|&(base, size)| ledger.add(base, size));
        old.iter().skip(1).for_each(|&(base, _)| drop(ledger.take(base)));
        Ok(())
    }

    /// `address` is null, or in an allocation of the provider.
    pub(crate) fn min_page_size(&self, address: usize) -> Result<usize> {
        self.with(|ops, state| {
            // SAFETY: see `Shared`.
            output(|out| unsafe { call!(ops.get_min_page_size, state, address, out) })
        })
    }

    pub(crate) fn cache_line(&self) -> Result<usize> {
        const BEFORE_VERSION_1_2: usize = 64;
        self.with(|ops, state| match ops.get_cache_line_size {
            // SAFETY: see `Shared`.
            Some(_) => output(|out| unsafe { call!(ops.get_cache_line_size, state, out) }),
            None => Ok(BEFORE_VERSION_1_2),
        })
    }

    pub(crate) fn property_size(&self, id: i32) -> Result<usize> {
        let Shared { ops, state, .. } = &*self.shared;
        // SAFETY: see `Shared`.
        output(|out| unsafe { call!(ops.ext_get_allocation_properties_size, *state, id, out) })
    }

    /// # Safety
    ///
    /// `address` is in an allocation of the provider, and `out` has room for the property.
    pub(crate) unsafe fn property(&self, address: usize, id: i32, out: *mut u8) -> Result {
        let Shared { ops, state, .. } = &*self.shared;
        // SAFETY: the caller's promise.
        unsafe { call!(ops.ext_get_allocation_properties, *state, address, id, out) }
    }

    /// The `umf_usm_memory_type_t` of an address in one of the provider's allocations.
    pub(crate) fn pointer_type(&self, address: usize) -> Result<i32> {
        let id = abi::PROPERTY_POINTER_TYPE;
        // SAFETY: that property is an enum.
        match output::<i32>(|out| unsafe { self.property(address, id, out.cast()) }) {
            Err(NOT_SUPPORTED | INVALID_ARGUMENT) => Ok(abi::MEMORY_UNKNOWN),
            outcome => outcome,
        }
    }

    /// The provider's own answer comes first. Those that have none still get statistics.
    pub(crate) fn ctl(&self, path: &str, query: &Query) -> Result {
        let Shared { ops, state, allocated, peak, .. } = &*self.shared;
        // SAFETY: see `Shared`.
        match (unsafe { query.forward(ops.ext_ctl, *state, path) }, path) {
            (Err(INVALID_CTL_PATH), "stats.allocated_memory") => {
                query.answer(allocated.load(Relaxed))
            }
            (Err(INVALID_CTL_PATH), "stats.peak_memory") => query.answer(peak.load(Relaxed)),
            (Err(INVALID_CTL_PATH), "stats.peak_memory.reset") => {
                require(query.kind() == abi::QUERY_RUN)?;
                peak.store(allocated.load(Relaxed), Relaxed);
                Ok(())
            }
            (Err(INVALID_CTL_PATH), "params.ipc_enabled") if self.native().is_some() => {
                query.answer(i32::from(self.native().is_some_and(|it| it.ipc_handle_len().is_ok())))
            }
            (outcome, _) => outcome,
        }
    }
}
