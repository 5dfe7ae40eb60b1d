//! The disjoint, proxy and scalable pools: one [`Pool`] with different settings.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;

use usmpool_pools::{Hold, Pool, PoolError, PoolOptions, PoolStats};

use super::overrides::Kind;
use super::supply::{Supply, status_of};
use super::{Design, Params};
use crate::abi::{self, Error, INVALID_ARGUMENT, NOT_SUPPORTED, OUT_OF_HOST_MEMORY};
use crate::boundary::{Argument, Out, Result};
use crate::ledger::SCOPE;
use crate::provider::Provider;
use crate::{ctl, ipc};

pub(crate) struct Builtin {
    pool: Pool,
    design: Design,
    /// Dropped after the pool.
    supply: LastUser,
    params: Params,
    has_large_blocks: bool,
}

/// A rival that is trimming the pool keeps it alive for a moment. This waits for that, so that no
/// call reaches the provider once the pool is destroyed.
struct LastUser(Arc<Supply>);

impl Drop for LastUser {
    fn drop(&mut self) {
        while Arc::get_mut(&mut self.0).is_none() {
            std::thread::yield_now();
        }
    }
}

#[cold]
#[inline(never)]
pub(super) fn status(error: PoolError) -> Error {
    match error {
        PoolError::InvalidAlignment(_) => abi::INVALID_ALIGNMENT,
        PoolError::SizeOverflow => OUT_OF_HOST_MEMORY,
        PoolError::OutOfMemory(state) => state.cause.as_ref().map_or(OUT_OF_HOST_MEMORY, status_of),
        PoolError::Provider(error) => status_of(&error),
        _ => INVALID_ARGUMENT,
    }
}

/// Size 0 gets a null pointer, and is no error.
#[cold]
#[inline(never)]
fn failed_alloc(error: PoolError) -> Result {
    if error == PoolError::ZeroSize { Ok(()) } else { Err(status(error)) }
}

#[cold]
#[inline(never)]
fn failed_free(error: PoolError) -> Result {
    if error == PoolError::ForeignPointer(0) { Ok(()) } else { Err(status(error)) }
}

impl Builtin {
    /// With a `handle`, the pool can be found by address.
    ///
    /// # Safety
    ///
    /// `params` is null or the design's, and `provider` outlives the pool.
    pub(super) unsafe fn new(
        design: Design,
        provider: &Provider,
        params: usize,
        handle: Option<usize>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise. The proxy pool has no parameters, and reads none.
        let given = (design != Design::Proxy).then(|| unsafe { <&Params>::from_c(params) }.ok());
        let mut params = given.flatten().cloned().unwrap_or_else(|| Params::new(design));
        let name = params.name();
        if design == Design::Disjoint {
            ctl::apply_disjoint_defaults(&name, &mut params);
        }
        if params.min_bucket_size == 0 {
            let line = provider.cache_line().ok().filter(|line| line.is_power_of_two());
            params.min_bucket_size = line.unwrap_or(8);
        }

        let kind = Kind::of(provider, &name);
        let configured = kind.filter(|_| design != Design::Proxy).map(Kind::configured);
        let (settings, idle_limit, limit) = match configured.transpose()?.flatten() {
            Some(it) => (it.params, it.idle_limit, it.limit),
            None => (params.for_pool(design), params.idle_limit.clone(), None),
        };
        params.adopt(&settings);
        let rivals = kind.map_or_else(|| provider.pools().clone(), Kind::rivals);
        let mut options = PoolOptions::new(settings).idle_limit(idle_limit).group(rivals);
        options = limit.into_iter().fold(options, PoolOptions::limit);
        options = options.on_out_of_memory(Arc::new(|_| ipc::end_abandoned()));
        options = kind.into_iter().fold(options, |options, kind| kind.label(options));
        if let Some(handle) = handle {
            options = options.scope(*SCOPE).tag(handle);
        }

        // SAFETY: the caller's promise, and `LastUser` keeps the supply from outliving the pool.
        let supply = LastUser(Arc::new(unsafe { Supply::new(provider, design, &params) }));
        let pool = Pool::new(supply.0.clone(), options).map_err(status)?;
        Ok(Self { pool, design, supply, params, has_large_blocks: settings.large_blocks })
    }

    #[inline(always)]
    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn design(&self) -> Design {
        self.design
    }

    /// The parameters in force.
    pub(crate) fn params(&self) -> &Params {
        &self.params
    }

    pub(crate) fn has_large_blocks(&self) -> bool {
        self.has_large_blocks
    }

    pub(crate) fn stats(&self) -> PoolStats {
        self.pool.stats()
    }

    /// For calls that have tried the thread's cache, or are too rare to.
    #[inline(always)]
    pub(super) fn alloc(&self, size: usize, align: usize) -> Result<usize> {
        self.pool.alloc_uncached(size, align).or_else(|error| failed_alloc(error).map(|()| 0))
    }

    /// # Safety
    ///
    /// As for [`Pool::free`].
    #[inline(always)]
    pub(super) unsafe fn free(&self, address: usize) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.pool.free_uncached(address) }.or_else(failed_free)
    }

    #[inline(always)]
    pub(super) fn usable_size(&self, address: usize, out: Out<usize>) -> Result {
        if self.design == Design::Proxy {
            return out.set(0).and(Err(NOT_SUPPORTED));
        }
        match self.pool.block_at(address) {
            Some(block) => out.set(block.base + block.size - address),
            None if address == 0 => out.set(0),
            None => Err(INVALID_ARGUMENT),
        }
    }

    pub(super) fn is_live(&self, address: usize) -> bool {
        self.pool.block_at(address).is_some()
    }

    pub(super) fn hold(&self, address: usize) -> Result<Hold> {
        let hold = Hold::new();
        self.pool.hold(address, &hold).then_some(hold).ok_or(INVALID_ARGUMENT)
    }

    pub(super) fn trim(&self, keep: usize) -> Result {
        match self.design {
            Design::Proxy => Err(NOT_SUPPORTED),
            _ => self.pool.trim(keep).map_err(|error| status_of(&error)),
        }
    }

    /// Allocates a block that the CPU is known to reach. UMF's scalable pool takes no other memory.
    fn alloc_on_host(&self, size: usize) -> Result<usize> {
        let provider = self.supply.0.provider();
        match provider.native() {
            Some(native) if native.is_host_accessible() => self.alloc(size, 0),
            None if self.design == Design::Scalable => self.alloc(size, 0),
            None if provider.property_size(abi::PROPERTY_POINTER_TYPE).is_ok() => {
                let address = self.alloc(size, 0)?;
                let on_host = [Ok(abi::MEMORY_HOST), Ok(abi::MEMORY_SHARED)];
                if address == 0 || on_host.contains(&provider.pointer_type(address)) {
                    return Ok(address);
                }
                // SAFETY: nobody else has the block.
                unsafe { self.free(address) }.and(Err(NOT_SUPPORTED))
            }
            _ => Err(NOT_SUPPORTED),
        }
    }

    pub(super) fn calloc(&self, count: usize, size: usize) -> Result<usize> {
        let size = count.checked_mul(size).ok_or(OUT_OF_HOST_MEMORY)?;
        let address = self.alloc_on_host(size)?;
        // SAFETY: the block is new, that long and within the CPU's reach; or the size is 0.
        unsafe { with_exposed_provenance_mut::<u8>(address).write_bytes(0, size) };
        Ok(address)
    }

    /// After a failure the old block is as it was.
    ///
    /// # Safety
    ///
    /// As for [`Pool::free`].
    pub(super) unsafe fn realloc(&self, old: usize, size: usize) -> Result<usize> {
        if old == 0 {
            return self.alloc_on_host(size);
        }
        let block = self.pool.block_at(old).filter(|it| it.base == old).ok_or(INVALID_ARGUMENT)?;
        let least = if self.pool.has_guard_zones() { block.size } else { block.size / 2 + 1 };
        if (least..=block.size).contains(&size) {
            return Ok(old);
        }
        let new = self.alloc_on_host(size)?;
        // SAFETY: both blocks are the caller's and within the CPU's reach, or the size is 0.
        unsafe {
            let (from, len) = (with_exposed_provenance::<u8>(old), size.min(block.size));
            from.copy_to_nonoverlapping(with_exposed_provenance_mut(new), len);
            match self.pool.free(old) {
                // Debug mode has reported that, and has freed the block all the same.
                Ok(()) | Err(PoolError::Corrupted(_)) => Ok(new),
                Err(error) => Err(status(error)).inspect_err(|_| _ = self.free(new)),
            }
        }
    }
}
