//! What a pool handle stands for.

mod adapter;
mod builtin;
mod config;
mod ctl;
mod exports;
mod params;
pub(crate) mod table;
mod user;

use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use usmpool::ffi::ProviderCall;
use usmpool_pools::{ForkSafeLock, PoolId};

use builtin::BuiltinPool;
use user::UserPool;

use crate::abi::{self, INVALID_ARGUMENT, PoolOps};
use crate::boundary::{Argument, Result, require};
use crate::ctl::query::Query;
use crate::ipc::cache::IpcCache;
use crate::ipc::handles;
use crate::log::{Level, log};
use crate::provider::Provider;
use crate::tracker::{self, Owner, Tracker};

/// The handle and name of each pool, oldest first. A pool leaves before it is destroyed.
static POOLS: ForkSafeLock<Vec<(usize, String)>> = ForkSafeLock::new(Vec::new());

#[repr(u8)]
enum Implementation {
    Builtin(BuiltinPool),
    User(UserPool),
}

pub(crate) struct UmfPool {
    implementation: Implementation,
    /// Spares the hot path a look at `implementation`.
    builtin_id: PoolId,
    tag: AtomicUsize,
    /// A user-defined pool keeps its address.
    provider: Box<Provider>,
    /// Made on first use.
    ipc_cache: OnceLock<IpcCache>,
    owns_provider: bool,
    is_tracked: bool,
}

impl UmfPool {
    /// # Safety
    ///
    /// As for `umfPoolCreate`.
    pub(crate) unsafe fn create(
        ops: *const PoolOps,
        provider: &Provider,
        params: usize,
        flags: i32,
    ) -> Result<usize> {
        require(flags & !(abi::OWN_PROVIDER | abi::DISABLE_TRACKING) == 0)?;
        let _call = ProviderCall::enter();
        let mut storage: Box<MaybeUninit<Self>> = Box::new_uninit();
        let handle = storage.as_mut_ptr().expose_provenance();
        let (pool_type, is_tracked) = (table::type_of(ops), flags & abi::DISABLE_TRACKING == 0);
        let owns_provider = flags & abi::OWN_PROVIDER != 0 && provider.tracker().is_none();
        let owner = match pool_type {
            _ if !is_tracked => Owner::Untracked,
            Some(_) => Owner::Builtin,
            None => Owner::User,
        };
        let is_device_only = provider.builtin().is_some_and(|it| !it.is_host_accessible());
        let tracker = Tracker::new(handle, owner, is_device_only);
        let provider = Box::new(provider.tracked_by(tracker.clone()));
        // SAFETY: the caller vouches for the table and its parameters, and the provider's view
        // outlives the implementation.
        let created = unsafe {
            match pool_type {
                Some(pool_type) => {
                    BuiltinPool::new(pool_type, &provider, params, is_tracked.then_some(handle))
                        .map(|pool| (pool.params().name(), Implementation::Builtin(pool)))
                }
                None => UserPool::new(ops, &provider, params)
                    .map(|(name, pool)| (name, Implementation::User(pool))),
            }
        };
        // SAFETY: nothing is left that could use the memory.
        let (name, implementation) = created.inspect_err(|_| _ = unsafe { provider.free_all() })?;
        let (tag, ipc_cache) = (0.into(), OnceLock::new());
        let builtin_id = match &implementation {
            Implementation::Builtin(builtin) => builtin.pool().id(),
            Implementation::User(_) => PoolId::NONE,
        };
        let pool = Self {
            implementation,
            builtin_id,
            tag,
            provider,
            ipc_cache,
            owns_provider,
            is_tracked,
        };
        log(Level::Info, &format_args!("created the pool {name} at {handle:#x}"));
        POOLS.write().push((Box::into_raw(Box::write(storage, pool)).expose_provenance(), name));
        tracker.list();
        Ok(handle)
    }

    /// Goes on after an error, and returns the first.
    ///
    /// # Safety
    ///
    /// As for `umfPoolDestroy`.
    unsafe fn destroy(handle: usize) -> Result {
        let _call = ProviderCall::enter();
        let mut pools = POOLS.write();
        let at = pools.iter().rposition(|pool| pool.0 == handle).ok_or(INVALID_ARGUMENT)?;
        pools.remove(at);
        drop(pools);
        log(Level::Info, &format_args!("destroying the pool at {handle:#x}"));
        tracker::unlist(handle);
        handles::end_for_pool(handle);
        // SAFETY: the handle is a pool's, and the caller gives up it and its memory.
        unsafe {
            // A user's `finalize` may still use the handle.
            let finalized = match &<&Self>::from_c(handle)?.implementation {
                Implementation::Builtin(_) => Ok(()),
                Implementation::User(pool) => pool.finalize(),
            };
            let Self { implementation, provider, ipc_cache, owns_provider, .. } =
                *Box::from_c(handle)?;
            drop((ipc_cache, implementation));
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

    pub(crate) fn is_tracked(&self) -> bool {
        self.is_tracked
    }

    /// As in UMF, only a pool that is tracked has IPC.
    pub(crate) fn ipc_cache(&self) -> Result<&IpcCache> {
        require(self.is_tracked)?;
        match self.ipc_cache.get() {
            Some(ipc_cache) => Ok(ipc_cache),
            None => {
                // A child that was forked during `get_or_init` would wait for it for ever.
                let _call = ProviderCall::enter();
                let new = IpcCache::new(&self.provider, self.handle())?;
                Ok(self.ipc_cache.get_or_init(|| new))
            }
        }
    }

    /// The pool behind a built-in one.
    #[inline(always)]
    pub(crate) fn builtin(&self) -> Option<&usmpool_pools::Pool> {
        match &self.implementation {
            Implementation::Builtin(builtin) => Some(builtin.pool()),
            Implementation::User(_) => None,
        }
    }

    /// The handles of the pools with this name, oldest first.
    pub(crate) fn named(name: &str) -> Vec<usize> {
        POOLS.read().iter().filter(|it| it.1 == name).map(|it| it.0).collect()
    }

    pub(crate) fn ctl(&self, path: &str, query: &Query) -> Result {
        match &self.implementation {
            Implementation::Builtin(pool) => table::query(pool, path, query),
            Implementation::User(pool) => pool.ctl(path, query),
        }
    }
}
