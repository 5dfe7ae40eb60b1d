//! A UMF provider, as the pools see it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_pools::ForkSafeLock;
use usmpool_providers::{
    AddressSpace, Allocation, ErrorKind, Leftover, MemoryKind, MemoryProvider, ProviderError,
    ProviderInfo, Result,
};

use super::params::{BuiltinParams, PoolType};
use crate::abi;
use crate::builtin_provider::has_run_out;
use crate::provider::Provider;
use crate::status::to_provider_error;

/// Slabs are aligned to the provider's page, up to this. Drivers report larger pages than they
/// align their small allocations to.
const MAX_SLAB_ALIGNMENT: usize = 4096;
const MAX_UNIT: usize = 1 << 40;

/// The ways to get memory that is aligned as slabs are. The first is UMF's, and each next one is
/// for a provider on which the last gave less.
const ASK_NOTHING: u8 = 0;
const ASK: u8 = 1;
const PAD: u8 = 2;

pub(super) struct ProviderAdapter {
    provider: Provider,
    info: ProviderInfo,
    way: AtomicU8,
    /// What the pool has given back, if the provider may not have it yet.
    kept: Option<ForkSafeLock<Vec<Allocation>>>,
}

impl ProviderAdapter {
    pub(super) fn new(provider: &Provider, pool_type: PoolType, params: &BuiltinParams) -> Self {
        let builtin = provider.builtin();
        let max_alignment = match (pool_type, builtin) {
            (PoolType::Proxy, _) => MAX_UNIT,
            (_, Some(builtin)) => builtin.info().max_alignment,
            (_, None) => {
                provider.min_page_size(0).ok().filter(|it| it.is_power_of_two()).unwrap_or(1)
            }
        };
        let alignment =
            if pool_type == PoolType::Proxy { 1 } else { max_alignment.min(MAX_SLAB_ALIGNMENT) };
        let mut info = ProviderInfo::new("umf", MemoryKind::Device, alignment);
        info.max_alignment = max_alignment;
        if let Some(builtin) = builtin {
            info.survives_fork = builtin.info().survives_fork;
            info.location = builtin.info().location;
            // A disjoint pool keeps the slabs that its parameters say, and no more.
            info.is_pageable = builtin.info().is_pageable && pool_type.is_heap();
            // The CPU may not touch shared memory while some devices run a kernel.
            if builtin.is_host_accessible() && builtin.info().kind == MemoryKind::Host {
                info.kind = MemoryKind::Host;
                // Under a sanitizer too, a proxy pool's blocks are exactly the provider's.
                if pool_type != PoolType::Proxy {
                    info.address_space = AddressSpace::Host;
                }
            }
        }
        // UMF passes sizes on unrounded, and leaves cache lines to the smallest class.
        info.cache_line = 1;
        info.min_page_size = params.granularity.min(MAX_UNIT).next_power_of_two();
        info.recommended_page_size = info.min_page_size;
        if params.granularity != 0 {
            info.max_growth = info.min_page_size;
        }
        let way = AtomicU8::new(if builtin.is_some() { ASK } else { ASK_NOTHING });
        Self {
            provider: provider.clone(),
            info,
            way,
            kept: params.keep_all.then(ForkSafeLock::default),
        }
    }

    /// [`Allocation::handle`] is the provider's address, which comes before any padding.
    fn ask(&self, len: usize, align: usize) -> Result<Allocation> {
        match self.provider.alloc(len, align).map_err(|status| self.refusal(status))? {
            0 => Err(to_provider_error(abi::OUT_OF_HOST_MEMORY)),
            address => Ok(Allocation { address, len, handle: address }),
        }
    }

    /// A built-in provider tells exhaustion from other failures, which no trim would cure.
    fn refusal(&self, status: abi::Error) -> ProviderError {
        let error = to_provider_error(status);
        let is_builtin = self.provider.builtin().is_some();
        if status == abi::PROVIDER_SPECIFIC && is_builtin && !has_run_out() {
            return ProviderError::new(ErrorKind::Driver, error.message()).with_code(status.get());
        }
        error
    }

    fn ask_as_for_slabs(&self, len: usize) -> Result<Allocation> {
        let align = self.info.alignment;
        for way in self.way.load(Relaxed)..PAD {
            let allocation = self.ask(len, if way == ASK && align > 1 { align } else { 0 })?;
            if allocation.address.is_multiple_of(align) {
                return Ok(allocation);
            }
            self.way.fetch_max(way + 1, Relaxed);
            // SAFETY: nobody has seen it.
            unsafe {
                self.give_back(allocation).map_err(|it| it.with_leftover(self.leftover(allocation)))
            }?;
        }
        let padded = self.ask(len + align, 0)?;
        let address = padded.address.next_multiple_of(align);
        Ok(Allocation { address, len: padded.len - (address - padded.address), ..padded })
    }

    /// # Safety
    ///
    /// As for [`MemoryProvider::free`].
    unsafe fn give_back(&self, Allocation { address, len, handle }: Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.provider.free(handle, address - handle + len) }.map_err(to_provider_error)
    }

    /// # Safety
    ///
    /// As for [`give_back`](Self::give_back), and the allocation is not padded.
    unsafe fn leftover(&self, Allocation { address, len, .. }: Allocation) -> Leftover {
        let provider = self.provider.clone();
        // SAFETY: the caller's promise.
        Leftover::new(move || unsafe { provider.free(address, len) }.map_err(to_provider_error))
    }

    fn take_kept(&self, len: usize, align: usize) -> Option<Allocation> {
        let mut kept = self.kept.as_ref()?.write();
        let align = if align == 0 { self.info.alignment } else { align };
        let fits = |it: &Allocation| it.len >= len && it.address.is_multiple_of(align);
        let (at, _) =
            kept.iter().enumerate().filter(|(_, it)| fits(it)).min_by_key(|it| it.1.len)?;
        Some(kept.swap_remove(at))
    }
}

// SAFETY: a UMF provider's allocations are disjoint, and `info` lets the CPU touch only those
// of a built-in provider that says so.
unsafe impl MemoryProvider for ProviderAdapter {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, len: usize, align: usize) -> Result<Allocation> {
        match (self.take_kept(len, align), align) {
            (Some(allocation), _) => Ok(allocation),
            (None, 1) => self.ask(len, 0),
            (None, _) if align == 0 || align == self.info.alignment => self.ask_as_for_slabs(len),
            (None, _) => self.ask(len, align),
        }
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        match &self.kept {
            Some(kept) => kept.write().push(allocation),
            // SAFETY: the caller's promise is the same.
            None => unsafe { self.give_back(allocation) }?,
        }
        Ok(())
    }
}

impl Drop for ProviderAdapter {
    fn drop(&mut self) {
        for allocation in self.kept.iter().flat_map(|kept| std::mem::take(&mut *kept.write())) {
            // SAFETY: the pool has given it back. What fails stays in the provider's tracker.
            let _ = unsafe { self.give_back(allocation) };
        }
    }
}
