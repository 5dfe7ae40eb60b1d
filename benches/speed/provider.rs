//! The memory under both pools: pages that fault when touched, as device memory does.

use std::ptr;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use usmpool::providers::{
    Allocation, Backend, DeviceInfo, ErrorKind, MemoryProvider, MemoryUsage, ProviderInfo, Result,
};
use usmpool::{AllocFlags, MemoryKind, ProviderError};

pub(crate) const PAGE: usize = 4096;

/// Maps whole pages at a multiple of `align`, which is 0 or a power of two.
pub(crate) fn map(size: usize, align: usize) -> rustix::io::Result<usize> {
    let (len, padding) = (size.next_multiple_of(PAGE), if align > PAGE { align } else { 0 });
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks addresses that are not in use.
    let mapping =
        unsafe { mmap_anonymous(ptr::null_mut(), len + padding, ProtFlags::empty(), flags) };
    let first = mapping?.expose_provenance();
    let start = first.next_multiple_of(align.max(PAGE));
    for (address, len) in [(first, start - first), (start + len, first + padding - start)] {
        if len > 0 {
            // SAFETY: this is padding of the new mapping.
            unsafe { unmap(address, len) }?;
        }
    }
    Ok(start)
}

/// # Safety
///
/// The range came from [`map`], and is no longer used.
pub(crate) unsafe fn unmap(address: usize, size: usize) -> rustix::io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { munmap(ptr::with_exposed_provenance_mut(address), size.next_multiple_of(PAGE)) }
}

/// A back end with one device, and no optional capability.
pub(crate) struct Untouchable([DeviceInfo; 1]);

impl Untouchable {
    pub(crate) fn new() -> Self {
        Self([DeviceInfo::new("untouchable pages", 0, false)])
    }
}

// SAFETY: each allocation is a mapping of its own, and no provider copies.
unsafe impl Backend for Untouchable {
    fn name(&self) -> &str {
        "untouchable"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.0
    }

    fn memory_usage(&self, _device: usize) -> Result<MemoryUsage> {
        Ok(MemoryUsage::default())
    }

    fn provider(
        &self,
        kind: MemoryKind,
        _: usize,
        _: AllocFlags,
    ) -> Result<Arc<dyn MemoryProvider>> {
        if kind != MemoryKind::Device {
            return Err(ProviderError::new(ErrorKind::Unsupported, "there is only device memory"));
        }
        let mut info = ProviderInfo::new("untouchable", kind, PAGE);
        info.max_alignment = 1 << 30;
        Ok(Arc::new(Pages(info)))
    }
}

struct Pages(ProviderInfo);

// SAFETY: each allocation is a mapping of its own, and the CPU is not said to reach it.
unsafe impl MemoryProvider for Pages {
    fn info(&self) -> &ProviderInfo {
        &self.0
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let address = map(size, align).map_err(|errno| {
            ProviderError::new(ErrorKind::OutOfMemory, format!("mmap: {errno}"))
        })?;
        Ok(Allocation { address, len: size.next_multiple_of(PAGE), handle: 0 })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { unmap(allocation.address, allocation.len) }
            .map_err(|errno| ProviderError::new(ErrorKind::Driver, format!("munmap: {errno}")))
    }
}
