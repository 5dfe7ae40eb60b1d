//! What a pool handle stands for, and finding it from an address.

mod builtin;
mod custom;
mod exports;
mod overrides;
mod params;
mod supply;
mod table;

use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use parking_lot::RwLock;
use usmpool_pools::{ForkDelay, Hold};

pub(crate) use builtin::Builtin;
use custom::Custom;
pub(crate) use params::{Design, Params};
pub(crate) use supply::{failure, status_of};

use crate::abi::{self, INVALID_ARGUMENT, PoolOps};
use crate::boundary::{Argument, Result, require};
use crate::ctl::{self, Query};
use crate::ipc::{self, Gateway};
use crate::ledger::{self, Ledger, Record, SCOPE};
use crate::provider::Provider;

/// The handles of all pools, oldest first. A pool leaves before it is destroyed.
static POOLS: RwLock<Vec<usize>> = RwLock::new(Vec::new());

#[repr(u8)]
enum Engine {
    Builtin(Builtin),
    Custom(Custom),
}

pub(crate) struct Pool {
    engine: Engine,
    tag: AtomicUsize,
    /// The engine keeps its address.
    provider: Box<Provider>,
    /// Made on first use.
    gateway: OnceLock<Gateway>,
    name: String,
    owns_provider: bool,
    is_tracked: bool,
}

impl Pool {
    /// # Safety
    ///
    /// As for `umfPoolCreate`.
    unsafe fn create(
        ops: *const PoolOps,
        provider: &Provider,
        params: usize,
        flags: i32,
    ) -> Result<usize> {
        require(flags & !(abi::OWN_PROVIDER | abi::DISABLE_TRACKING) == 0)?;
        let _delay = ForkDelay::begin();
        let mut place: Box<MaybeUninit<Self>> = Box::new_uninit();
        let handle = place.as_mut_ptr().expose_provenance();
        let (design, is_tracked) = (table::design_of(ops), flags & abi::DISABLE_TRACKING == 0);
        let owns_provider = flags & abi::OWN_PROVIDER != 0 && provider.ledger().is_none();
        let ledger = Ledger::new(handle, is_tracked && design.is_none());
        let provider = Box::new(provider.recording_in(ledger));
        // SAFETY: the caller vouches for the table and its parameters, and the provider's view
        // outlives the engine.
        let created = unsafe {
            match design {
                Some(design) => {
                    Builtin::new(design, &provider, params, is_tracked.then_some(handle))
                        .map(|pool| (pool.params().name(), Engine::Builtin(pool)))
                }
                None => Custom::new(ops, &provider, params)
                    .map(|(name, pool)| (name, Engine::Custom(pool))),
            }
        };
        // SAFETY: nothing is left that could use the memory.
        let (name, engine) = created.inspect_err(|_| _ = unsafe { provider.free_all() })?;
        let (tag, gateway) = (0.into(), OnceLock::new());
        let pool = Self { engine, tag, provider, gateway, name, owns_provider, is_tracked };
        POOLS.write().push(Box::into_raw(Box::write(place, pool)).expose_provenance());
        Ok(handle)
    }

    /// Goes on after an error, and returns the first.
    ///
    /// # Safety
    ///
    /// As for `umfPoolDestroy`.
    unsafe fn destroy(handle: usize) -> Result {
        let _delay = ForkDelay::begin();
        let mut pools = POOLS.write();
        let at = pools.iter().rposition(|pool| *pool == handle).ok_or(INVALID_ARGUMENT)?;
        pools.remove(at);
        drop(pools);
        ipc::end_for_pool(handle);
        // SAFETY: the handle is a pool's, and the caller gives up it and its memory.
        unsafe {
            // A user's `finalize` may still use the handle.
            let finalized = match &<&Self>::from_c(handle)?.engine {
                Engine::Builtin(_) => Ok(()),
                Engine::Custom(pool) => pool.finalize(),
            };
            let Self { engine, provider, gateway, owns_provider, .. } = *Box::from_c(handle)?;
            drop((gateway, engine));
            let outcome = finalized.and(provider.free_all());
            let owned = owns_provider.then(|| provider.handle());
            let outcome = outcome.and(provider.destroy());
            outcome.and(owned.map_or(Ok(()), |owned| Box::<Provider>::from_c(owned)?.destroy()))
        }
    }

    /// The pool's view of its provider.
    pub(crate) fn provider(&self) -> &Provider {
        &self.provider
    }

    pub(crate) fn handle(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    /// As in UMF, only a pool that is tracked has IPC.
    pub(crate) fn gateway(&self) -> Result<&Gateway> {
        require(self.is_tracked)?;
        match self.gateway.get() {
            Some(gateway) => Ok(gateway),
            None => Gateway::new(&self.provider, self.handle())
                .map(|new| self.gateway.get_or_init(|| new)),
        }
    }

    /// Keeps the memory of the live block around `address` in place, if the pool is built in.
    pub(crate) fn hold(&self, address: usize) -> Result<Option<Hold>> {
        match &self.engine {
            Engine::Builtin(pool) => pool.hold(address).map(Some),
            Engine::Custom(_) => Ok(None),
        }
    }

    /// Whether a block that is [held](Self::hold) has been freed.
    pub(crate) fn has_freed(&self, address: usize) -> bool {
        matches!(&self.engine, Engine::Builtin(pool) if !pool.is_live(address))
    }

    /// The handles of the pools with this name, oldest first.
    pub(crate) fn named(name: &str) -> Vec<usize> {
        find_all(|pool| (pool.name == name).then_some(())).into_iter().map(|it| it.1).collect()
    }

    pub(crate) fn ctl(&self, path: &str, query: &Query) -> Result {
        match &self.engine {
            Engine::Builtin(pool) => ctl::builtin_pool(pool, path, query),
            Engine::Custom(pool) => pool.ctl(path, query),
        }
    }
}

/// What `pick` makes of each pool, with its handle.
fn find_all<T>(pick: impl Fn(&Pool) -> Option<T>) -> Vec<(T, usize)> {
    // SAFETY: a listed pool is alive while the list is locked.
    let picked = |&handle: &usize| Some((pick(unsafe { <&Pool>::from_c(handle) }.ok()?)?, handle));
    let _delay = ForkDelay::begin();
    POOLS.read().iter().filter_map(picked).collect()
}

/// The handle of the innermost pool that holds `address`.
///
/// # Safety
///
/// That pool is not being destroyed.
#[inline(always)]
pub(crate) unsafe fn pool_at(address: usize) -> Result<usize> {
    // SAFETY: the caller's promise is the same.
    match unsafe { SCOPE.tag_at(address) } {
        Some(handle) if !ledger::has_nested() => Ok(handle),
        _ => search_ledgers(address),
    }
}

#[cold]
#[inline(never)]
fn search_ledgers(address: usize) -> Result<usize> {
    let has_nested = ledger::has_nested();
    let holders = find_all(|pool| {
        let may_hold = pool.is_tracked && (has_nested || matches!(pool.engine, Engine::Custom(_)));
        pool.provider.ledger().filter(|_| may_hold)?.with_record(address, |record| record.id)
    });
    let innermost = holders.into_iter().max().map(|(_, handle)| handle);
    // The last nested allocation may have gone since the caller looked.
    // SAFETY: the caller of `pool_at` has promised that the pool is not being destroyed.
    innermost.or_else(|| unsafe { SCOPE.tag_at(address) }).ok_or(INVALID_ARGUMENT)
}

/// Reads the record of another process's allocation that some pool has open around `address`.
pub(crate) fn with_import<T>(address: usize, read: impl Fn(&Record) -> T) -> Option<T> {
    find_all(|pool| pool.gateway.get()?.opened().with_record(address, &read)).pop().map(|it| it.0)
}

/// False if `address` is in a pool whose built-in provider keeps the CPU out of its memory.
pub(crate) fn may_be_host_memory(address: usize) -> bool {
    let holds_out_of_reach = |pool: &Pool| {
        pool.provider.native().filter(|native| !native.is_host_accessible())?;
        pool.provider.ledger()?.with_record(address, |_| ())
    };
    find_all(holds_out_of_reach).is_empty()
}
