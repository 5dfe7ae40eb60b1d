//! One kind of memory from the operating system.

use super::{HugePages, NumaPlacer, SystemOptions};
use crate::backends::cpu_transfer::CpuTransfer;
use crate::backends::os::{self, HUGE_PAGE, PageKind, check_units};
use crate::traits::{
    AddressSpace, Advice, Allocation, ErrorKind, Granule, Hints, MemoryKind, MemoryProvider,
    Placement, ProviderError, ProviderInfo, Purge, PurgeMode, Result, SplitMerge, Transfer,
    VirtualMemory, check_request,
};

const GRANULARITY: usize = HUGE_PAGE;

pub(super) struct SystemProvider {
    pub(super) info: ProviderInfo,
    pub(super) options: SystemOptions,
    placer: NumaPlacer,
}

fn invalid<T>(message: String) -> Result<T> {
    Err(ProviderError::new(ErrorKind::InvalidArgument, message))
}

impl SystemProvider {
    pub(super) fn new(kind: MemoryKind, options: SystemOptions) -> Self {
        let (min_page, recommended_page) = match options.huge_pages {
            HugePages::Default => (os::page_size(), os::page_size()),
            HugePages::Transparent => (os::page_size(), HUGE_PAGE),
            HugePages::Reserved => (HUGE_PAGE, HUGE_PAGE),
        };
        let mut info = ProviderInfo::new(format!("system-{kind}"), kind, min_page);
        info.address_space = AddressSpace::Host;
        info.location = Some(crate::traits::Location::Host);
        info.is_pageable = !options.locked && options.huge_pages != HugePages::Reserved;
        info.max_alignment = 1 << 30;
        info.recommended_page_size = recommended_page;
        info.total_memory = Some(os::total_memory());
        Self { info, placer: NumaPlacer::new(options.numa.clone(), min_page), options }
    }

    /// Makes a mapping with the options applied.
    fn new_mapping(&self, len: usize, align: usize) -> Result<usize> {
        let address = match self.options.huge_pages {
            HugePages::Reserved => os::map(len, align, PageKind::Huge)?,
            HugePages::Transparent if len >= HUGE_PAGE => {
                os::map(len, align.max(HUGE_PAGE), PageKind::Ordinary)?
            }
            _ => os::map(len, align, PageKind::Ordinary)?,
        };
        // SAFETY: the mapping was just made, and nobody else knows of it.
        unsafe { self.configure(address, len).inspect_err(|_| _ = os::unmap(address, len)) }?;
        Ok(address)
    }

    /// Applies the options to a new mapping.
    ///
    /// # Safety
    ///
    /// The range is mapped and readable.
    pub(super) unsafe fn configure(&self, address: usize, len: usize) -> Result<()> {
        let SystemOptions { huge_pages, locked, .. } = self.options;
        if huge_pages == HugePages::Transparent && len >= HUGE_PAGE {
            os::prefer_huge_pages(address, len);
        }
        // Locking touches the pages, so the nodes are chosen first.
        self.placer.apply(address, len)?;
        // SAFETY: the caller's promise.
        if locked { unsafe { os::lock(address, len) } } else { Ok(()) }
    }
}

// SAFETY: every allocation is a private, writable mapping of its own.
unsafe impl MemoryProvider for SystemProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let (len, align) = check_request(&self.info, size, align)?;
        Ok(Allocation { address: self.new_mapping(len, align)?, len, handle: 0 })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the allocation is ours and unused.
        unsafe { os::free(allocation.address, allocation.len) }
    }

    fn purge(&self) -> Option<&dyn Purge> {
        (!self.options.locked).then_some(self)
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        Some(self)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(&CpuTransfer)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        // `MREMAP_DONTUNMAP` refuses reserved huge pages, and unlocks the range that it leaves.
        let movable = !self.options.locked && self.options.huge_pages != HugePages::Reserved;
        movable.then_some(self)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        (self.info.kind == MemoryKind::Shared).then_some(self)
    }
}

impl Purge for SystemProvider {
    unsafe fn purge(&self, address: usize, len: usize, mode: PurgeMode) -> Result<()> {
        check_units(address, len, self.info.min_page_size)?;
        // SAFETY: the range is live and unused.
        unsafe { os::purge(address, len, mode) }
    }
}

/// The kernel unmaps any run of pages, so both are arithmetic.
impl SplitMerge for SystemProvider {
    unsafe fn split(
        &self,
        whole: Allocation,
        first_len: usize,
    ) -> Result<(Allocation, Allocation)> {
        check_units(whole.address, first_len, self.info.min_page_size)?;
        if first_len >= whole.len {
            return invalid(format!("cannot split {} bytes at {first_len}", whole.len));
        }
        let (address, len) = (whole.address + first_len, whole.len - first_len);
        Ok((Allocation { len: first_len, ..whole }, Allocation { address, len, ..whole }))
    }

    unsafe fn merge(&self, low: Allocation, high: Allocation) -> Result<Allocation> {
        if low.address + low.len != high.address {
            return invalid(format!("{:#x} does not follow {:#x}", high.address, low.address));
        }
        Ok(Allocation { len: low.len + high.len, ..low })
    }
}

/// While a granule is not mapped, its pages wait in a mapping of their own, at `handle`.
impl VirtualMemory for SystemProvider {
    fn granularity(&self) -> usize {
        GRANULARITY
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        check_units(0, len, GRANULARITY)?;
        os::map(len, GRANULARITY, PageKind::None)
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        check_units(address, len, GRANULARITY)?;
        // SAFETY: the range is an empty reservation of ours.
        unsafe { os::unmap(address, len) }
    }

    fn create(&self, len: usize) -> Result<Granule> {
        check_units(0, len, GRANULARITY)?;
        Ok(Granule { len, handle: self.new_mapping(len, 1)? })
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        check_units(address, granule.len, GRANULARITY)?;
        // SAFETY: the granule waits at its handle, and the destination is reserved and unmapped.
        unsafe { os::move_in(granule.handle, address, granule.len) }?;
        granule.handle = address;
        Ok(())
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let len = granule.len;
        check_units(address, len, GRANULARITY)?;
        // SAFETY: the range is ours and unused, and so is a mapping that was just made.
        unsafe {
            granule.handle = if let Ok(parked) = os::move_out(address, len) {
                // If this fails, the range is empty and still ours; it only does not fault.
                let _ = os::blank(address, len);
                parked
            } else {
                // The pages go even if what follows fails, as it does at `vm.max_map_count`.
                let _ = os::purge(address, len, PurgeMode::Forced);
                let fresh = self.new_mapping(len, 1)?;
                os::blank(address, len).inspect_err(|_| _ = os::free(fresh, len))?;
                fresh
            };
        }
        Ok(())
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        // SAFETY: the granule is not mapped, so it waits at its handle.
        unsafe { os::free(granule.handle, granule.len) }
    }
}

/// There is nowhere to migrate to.
impl Hints for SystemProvider {
    unsafe fn prefetch(&self, _address: usize, _len: usize, _to: Placement) -> Result<()> {
        Ok(())
    }

    unsafe fn advise(&self, _address: usize, _len: usize, _advice: Advice) -> Result<()> {
        Ok(())
    }
}
