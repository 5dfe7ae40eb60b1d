//! The fixed provider: pieces of a range that the user supplies.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Arc;

use rustix::mm::{Advice, madvise};
use usmpool_pools::{ForkSafeLock, Pool, PoolError, PoolParams};
use usmpool_providers::{
    self as providers, AddressSpace, Allocation, ErrorKind, MemoryKind, MemoryProvider,
    ProviderError, ProviderInfo, Purge, PurgeMode, SplitMerge,
};

use super::{BuiltinProvider, ProviderParams};
use crate::abi::{self, INVALID_ARGUMENT, NOT_SUPPORTED, OUT_OF_HOST_MEMORY, PROVIDER_SPECIFIC};
use crate::boundary::{Out, Result, export_params, exports, into_handle, require};
use crate::tracker;

/// Every piece starts at a multiple of this.
const UNIT: usize = 8;

pub(super) struct FixedParams {
    name: CString,
    address: usize,
    len: usize,
}

export_params!(FixedParams: umfFixedMemoryProviderParamsDestroy, umfFixedMemoryProviderParamsSetName);

exports! {
    fn umfFixedMemoryProviderParamsCreate(address: usize, len: usize, out: Out<usize>) {
        require(address != 0 && len != 0)?;
        out.set(into_handle(FixedParams { name: FixedParams::NAME.into(), address, len }))
    }

    fn umfFixedMemoryProviderParamsSetMemory(params: &mut FixedParams, address: usize, len: usize) {
        require(address != 0 && len != 0)?;
        (params.address, params.len) = (address, len);
        Ok(())
    }
}

impl ProviderParams for FixedParams {
    const NAME: &CStr = c"FIXED";

    fn open(&self) -> Result<BuiltinProvider> {
        let mut info = ProviderInfo::new("fixed", MemoryKind::Host, UNIT);
        if tracker::is_device_only(self.address) {
            info.address_space = AddressSpace::Device;
        }
        let mut range = info.clone();
        // A sanitizer would otherwise get guard zones between pieces that have to be neighbours.
        (range.cache_line, range.address_space) = (UNIT, AddressSpace::Device);
        // With no size classes, all of the range is there for any request.
        let mut params = PoolParams::TUNED;
        (params.slab_min_size, params.min_bucket_size) = (0, UNIT);
        // SAFETY: the C caller has given the range to the provider.
        let pool = unsafe { Pool::over_range(self.address, self.len, range, params) };
        let pool = pool.map_err(|_| INVALID_ARGUMENT)?;

        (info.min_page_size, info.recommended_page_size) = (1, rustix::param::page_size());
        (info.max_alignment, info.total_memory) = (info.recommended_page_size, Some(self.len));
        let memory = Arc::new(Fixed { info, pool, in_use: ForkSafeLock::default() });
        Ok(BuiltinProvider::new(&self.name, memory, |error, _| match error.kind() {
            ErrorKind::OutOfMemory => (OUT_OF_HOST_MEMORY, 0),
            ErrorKind::InvalidArgument => (INVALID_ARGUMENT, 0),
            ErrorKind::Unsupported => (NOT_SUPPORTED, 0),
            _ => (PROVIDER_SPECIFIC, abi::FIXED_PURGE_FAILED),
        }))
    }
}

fn invalid(message: &str) -> ProviderError {
    ProviderError::new(ErrorKind::InvalidArgument, message)
}

struct Fixed {
    info: ProviderInfo,
    pool: Pool,
    /// Each of the pool's blocks by address: its end, and how many of its bytes are not yet freed.
    /// After a split or a merge, an allocation is part of a block or covers several.
    in_use: ForkSafeLock<BTreeMap<usize, (usize, usize)>>,
}

// SAFETY: the pool's blocks are disjoint, and one is freed only when no allocation overlaps it.
unsafe impl MemoryProvider for Fixed {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, len: usize, align: usize) -> providers::Result<Allocation> {
        let address = self.pool.alloc(len, align).map_err(|error| match error {
            PoolError::OutOfMemory(_) => {
                ProviderError::new(ErrorKind::OutOfMemory, "the fixed range has no more room")
            }
            _ => invalid(&error.to_string()),
        })?;
        self.in_use.write().insert(address, (address + len, len));
        Ok(Allocation { address, len, handle: 0 })
    }

    unsafe fn free(&self, allocation: Allocation) -> providers::Result<()> {
        let (mut at, end) = (allocation.address, allocation.address + allocation.len);
        let mut in_use = self.in_use.write();
        while at < end
            && let Some((&base, (block_end, left))) = in_use.range_mut(..=at).next_back()
        {
            let next = end.min(*block_end);
            *left -= next - at;
            if *left == 0 {
                in_use.remove(&base);
                // SAFETY: every part of the block has been freed.
                unsafe { self.pool.free(base) }.map_err(|error| invalid(&error.to_string()))?;
            }
            at = next;
        }
        Ok(())
    }

    fn purge(&self) -> Option<&dyn Purge> {
        (self.info.address_space == AddressSpace::Host).then_some(self)
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        Some(self)
    }
}

impl Purge for Fixed {
    unsafe fn purge(&self, address: usize, len: usize, mode: PurgeMode) -> providers::Result<()> {
        if mode == PurgeMode::Lazy {
            return Err(ProviderError::new(ErrorKind::Unsupported, "no lazy purge"));
        }
        // SAFETY: the range is live and unused.
        unsafe {
            madvise(std::ptr::with_exposed_provenance_mut(address), len, Advice::LinuxDontNeed)
        }
        .map_err(|errno| ProviderError::new(ErrorKind::Driver, format!("madvise: {errno}")))
    }
}

impl SplitMerge for Fixed {
    unsafe fn split(
        &self,
        whole: Allocation,
        first_len: usize,
    ) -> providers::Result<(Allocation, Allocation)> {
        if !(1..whole.len).contains(&first_len) {
            return Err(invalid("the split is outside the allocation"));
        }
        let (address, len) = (whole.address + first_len, whole.len - first_len);
        Ok((Allocation { len: first_len, ..whole }, Allocation { address, len, ..whole }))
    }

    unsafe fn merge(&self, low: Allocation, high: Allocation) -> providers::Result<Allocation> {
        let whole = Allocation { len: low.len + high.len, ..low };
        let are_neighbours = low.address + low.len == high.address;
        are_neighbours.then_some(whole).ok_or_else(|| invalid("they are not neighbours"))
    }
}
