//! Device memory as tensors, and host memory from the operating system.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::api::{NRT_INVALID, check};
use super::runtime::{DEFERRED, FORK, ProviderId, Runtime, enter, not_allocated};
use crate::backends::cpu_transfer::CpuTransfer;
use crate::backends::driver::{adopt_descriptor, alloc_aligned, optional};
use crate::backends::system::System;
use crate::traits::{
    AllocFlags, Allocation, Backend, DmaBuf, DmaBufs, ErrorKind, MemoryKind, MemoryProvider,
    NoCancel, Piece, ProviderError, ProviderInfo, Purge, Result, SplitMerge, Transfer,
    VirtualMemory,
};

const PAGE_SIZE: usize = 4096;

/// Frees every tensor that it still has when it is dropped.
pub(super) struct DeviceProvider {
    runtime: Arc<Runtime>,
    core: usize,
    owner: ProviderId,
    info: ProviderInfo,
}

impl DeviceProvider {
    pub(super) fn new(runtime: Arc<Runtime>, core: usize) -> Result<Self> {
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
        runtime.initialise()?;
        // The runtime promises no alignment, so each address is checked.
        let mut info = ProviderInfo::new("neuron-device", MemoryKind::Device, PAGE_SIZE);
        info.survives_fork = false;
        info.location = Some(crate::traits::Location::Device { backend: "neuron", id: core });
        info.total_memory = runtime.memory_usage(core)?.total;
        info.max_allocation = info.total_memory.unwrap_or(usize::MAX);
        Ok(Self { runtime, core, owner: NEXT_OWNER.fetch_add(1, Ordering::Relaxed), info })
    }
}

// SAFETY: each allocation lies in a tensor of its own.
unsafe impl MemoryProvider for DeviceProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        enter()?;
        let alloc = |len, _| self.runtime.allocate(self.owner, self.core, len);
        let (runtime, owner) = (Arc::clone(&self.runtime), self.owner);
        let free = move |address| enter().and_then(|()| runtime.free(owner, address));
        let allocation = alloc_aligned(&self.info, size, align, alloc, free)?;
        let handle = self.runtime.locate(allocation.address).map_or(0, |at| at.tensor);
        Ok(Allocation { handle, ..allocation })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        enter()?;
        self.runtime.free(self.owner, allocation.address)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        let api = &self.runtime.api;
        (api.nrt_tensor_read.is_some() && api.nrt_tensor_write.is_some()).then_some(&*self.runtime)
    }

    fn dma_bufs(&self) -> Option<&dyn DmaBufs> {
        self.runtime.api.nrt_get_dmabuf_fd.map(|_| self as _)
    }
}

/// A dma-buf is a whole tensor, and does not keep it alive.
impl DmaBufs for DeviceProvider {
    unsafe fn export(&self, piece: Piece) -> Result<DmaBuf> {
        const NAME: &str = "nrt_get_dmabuf_fd";
        let unsupported =
            |why| ProviderError::new(ErrorKind::Unsupported, format!("{NAME}: {why}"));
        enter()?;
        let export = optional(self.runtime.api.nrt_get_dmabuf_fd, NAME)?;
        let address = piece.range().start;
        let at = self.runtime.locate(address).ok_or_else(|| not_allocated(address))?;
        let (base, mut number) = (address - at.offset, -1);
        if !base.is_multiple_of(PAGE_SIZE) {
            return Err(unsupported("the tensor does not start at a page"));
        }
        let _no_cancel = NoCancel::enter();
        // SAFETY: the caller keeps the tensor, and the new descriptor is ours.
        let descriptor = unsafe {
            match export(base as u64, at.tensor_len as u64, &raw mut number) {
                // Some runtimes have the function, and answer this to any tensor.
                NRT_INVALID => Err(unsupported("the runtime refuses").with_code(NRT_INVALID))?,
                status => check(NAME, status).and_then(|()| adopt_descriptor(number))?,
            }
        };
        Ok(DmaBuf { descriptor, offset: at.offset as u64 })
    }
}

impl Drop for DeviceProvider {
    fn drop(&mut self) {
        if FORK.check().is_ok() {
            let (runtime, owner) = (Arc::clone(&self.runtime), self.owner);
            DEFERRED.run(move || runtime.free_all(owner));
        }
    }
}

/// The `system` provider, with copies that also know the addresses of tensors.
pub(super) struct HostProvider {
    runtime: Arc<Runtime>,
    system: Arc<dyn MemoryProvider>,
    info: ProviderInfo,
}

impl HostProvider {
    pub(super) fn new(runtime: Arc<Runtime>, flags: AllocFlags) -> Result<Self> {
        let flags = AllocFlags { exportable: false, ..flags };
        let system = System::new().provider(MemoryKind::Host, 0, flags)?;
        let info = ProviderInfo { name: "neuron-host".to_owned(), ..system.info().clone() };
        Ok(Self { runtime, system, info })
    }
}

// SAFETY: all memory is the `system` provider's.
unsafe impl MemoryProvider for HostProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.system.alloc(size, align)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.system.free(allocation) }
    }

    fn purge(&self) -> Option<&dyn Purge> {
        self.system.purge()
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        self.system.split_merge()
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.system.virtual_memory()
    }
}

impl Transfer for HostProvider {
    unsafe fn write(&self, dst: usize, src: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { CpuTransfer.write(dst, src) }
    }

    unsafe fn read(&self, dst: &mut [u8], src: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { CpuTransfer.read(dst, src) }
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.runtime.copy(dst, src, len) }
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { CpuTransfer.fill(dst, len, pattern) }
    }
}
