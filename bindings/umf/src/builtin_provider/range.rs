//! Pieces of one range of addresses, for the fixed and devdax providers.

use std::ops::Range;

use rustix::mm::{Advice, madvise};
use usmpool_pools::ForkSafeLock;
use usmpool_providers::file::{DaxMapping, FileSpace};
use usmpool_providers::{
    AddressSpace, Allocation, ErrorKind, Ipc, MemoryKind, MemoryProvider, ProviderError,
    ProviderInfo, Purge, PurgeMode, Result, SplitMerge,
};

use crate::abi::{self, Error};

/// Every piece starts at a multiple of this.
const UNIT: usize = 8;

pub(super) struct Pieces {
    info: ProviderInfo,
    addresses: Range<usize>,
    space: ForkSafeLock<FileSpace>,
    /// What is behind the addresses, unless that is the user's.
    device: Option<DaxMapping>,
}

impl Pieces {
    pub(super) fn new(
        addresses: Range<usize>,
        address_space: AddressSpace,
        device: Option<DaxMapping>,
    ) -> Self {
        let (name, page) = match device {
            Some(_) => ("devdax", DaxMapping::PAGE),
            None => ("fixed", rustix::param::page_size()),
        };
        let mut info = ProviderInfo::new(name, MemoryKind::Host, UNIT);
        (info.min_page_size, info.recommended_page_size, info.max_alignment) = (1, page, page);
        (info.address_space, info.total_memory) = (address_space, Some(addresses.len()));
        info.survives_fork = device.is_none();
        let space = ForkSafeLock::new(FileSpace::starting_at(addresses.start));
        Self { info, addresses, space, device }
    }
}

/// The result code of a failure, and `purge_failed` as the native one.
pub(super) fn translate(error: &ProviderError, purge_failed: i32) -> (Error, i32) {
    match error.kind() {
        ErrorKind::OutOfMemory => (abi::OUT_OF_HOST_MEMORY, 0),
        _ => (abi::PROVIDER_SPECIFIC, purge_failed),
    }
}

fn invalid(message: &str) -> ProviderError {
    ProviderError::new(ErrorKind::InvalidArgument, message)
}

// SAFETY: the pieces are disjoint parts of the range, which `info` describes.
unsafe impl MemoryProvider for Pieces {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, len: usize, align: usize) -> Result<Allocation> {
        let is_possible = (1..=self.addresses.len()).contains(&len) && align < self.addresses.end;
        let mut space = self.space.write();
        // UMF starts each piece on a page. The gaps serve once no page is left.
        for least in [self.info.recommended_page_size, UNIT].into_iter().filter(|_| is_possible) {
            let address = space.take(len, align.max(least));
            if address + len <= self.addresses.end {
                return Ok(Allocation { address, len, handle: 0 });
            }
            space.give_back(address, len);
        }
        Err(ProviderError::new(ErrorKind::OutOfMemory, "the range has no more room"))
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        self.space.write().give_back(allocation.address, allocation.len);
        Ok(())
    }

    fn purge(&self) -> Option<&dyn Purge> {
        (self.info.address_space == AddressSpace::Host).then_some(self)
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        Some(self)
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        self.device.as_ref().map(|device| device as _)
    }
}

impl Purge for Pieces {
    unsafe fn purge(&self, address: usize, len: usize, _: PurgeMode) -> Result<()> {
        // The last page may hold something else of the user's.
        let page = rustix::param::page_size();
        let len = len.min((self.addresses.end - address) / page * page);
        // SAFETY: the range is live and unused.
        unsafe {
            madvise(std::ptr::with_exposed_provenance_mut(address), len, Advice::LinuxDontNeed)
        }
        .map_err(|errno| ProviderError::new(ErrorKind::Driver, format!("madvise: {errno}")))
    }
}

impl SplitMerge for Pieces {
    unsafe fn split(
        &self,
        whole: Allocation,
        first_len: usize,
    ) -> Result<(Allocation, Allocation)> {
        if !(1..whole.len).contains(&first_len) {
            return Err(invalid("the split is outside the allocation"));
        }
        let (address, len) = (whole.address + first_len, whole.len - first_len);
        Ok((Allocation { len: first_len, ..whole }, Allocation { address, len, ..whole }))
    }

    unsafe fn merge(&self, low: Allocation, high: Allocation) -> Result<Allocation> {
        let whole = Allocation { len: low.len + high.len, ..low };
        let are_neighbours = low.address + low.len == high.address;
        are_neighbours.then_some(whole).ok_or_else(|| invalid("they are not neighbours"))
    }
}
