//! Allocating and freeing.

use std::ptr::null;
use std::sync::Arc;

use super::api::{self, call, check, create};
use super::context::Context;
use super::platform::{Device, enter};
use super::queue::Blocking;
use crate::backends::driver::{Handle, alloc_aligned, if_supported};
use crate::traits::{
    AllocFlags, Allocation, Hints, MemoryKind, MemoryProvider, Placement, ProviderInfo, Result,
    Transfer, no_cancel,
};

pub(super) struct Provider {
    queue: Option<Blocking>,
    context: Arc<Context>,
    device: Handle,
    info: ProviderInfo,
    native_flags: u64,
    frees_blocking: bool,
}

impl Provider {
    pub(super) fn new(
        context: Arc<Context>,
        device: &Device,
        kind: MemoryKind,
        flags: AllocFlags,
        frees_blocking: bool,
    ) -> Result<Self> {
        // Drivers accept larger alignments, but PoCL ignores them.
        let mut info = ProviderInfo::new(format!("opencl-{kind}"), kind, device.largest_type);
        info.location = Some(crate::traits::Location::of(kind, "opencl", device.info.native_id));
        info.survives_fork = false;
        let devices = context.platform.devices.iter();
        info.cache_line = devices.map(|device| device.cache_line).fold(0, usize::max);
        info.recommended_page_size = 64 << 10;
        info.max_allocation = device.max_allocation;
        info.total_memory = Some(match kind {
            MemoryKind::Host => crate::backends::os::total_memory(),
            MemoryKind::Device | MemoryKind::Shared => device.total_memory,
        });
        let native_flags = match (kind, flags.initial_placement) {
            (MemoryKind::Host, _) if flags.write_combined => api::CL_MEM_ALLOC_WRITE_COMBINED_INTEL,
            (MemoryKind::Shared, Some(Placement::Device)) => {
                api::CL_MEM_ALLOC_INITIAL_PLACEMENT_DEVICE_INTEL
            }
            (MemoryKind::Shared, Some(Placement::Host)) => {
                api::CL_MEM_ALLOC_INITIAL_PLACEMENT_HOST_INTEL
            }
            _ => 0,
        };
        let queue = if_supported(Blocking::new(Arc::clone(&context), device))?;
        Ok(Self { queue, context, device: device.handle, info, native_flags, frees_blocking })
    }

    fn alloc_native(&self, len: usize, align: usize, flags: u64) -> Result<usize> {
        let (usm, context) = (&self.context.platform.usm, self.context.object.handle);
        let properties = [api::CL_MEM_ALLOC_FLAGS_INTEL, flags, 0];
        let properties = if flags == 0 { null() } else { properties.as_ptr() };
        let (device, align) = (self.device, align as u32);
        // SAFETY: the handles are live, and the properties end with 0.
        let address = unsafe {
            match self.info.kind {
                MemoryKind::Host => create("clHostMemAllocINTEL", |status| {
                    (usm.clHostMemAllocINTEL)(context, properties, len, align, status)
                }),
                MemoryKind::Device => create("clDeviceMemAllocINTEL", |status| {
                    (usm.clDeviceMemAllocINTEL)(context, device, properties, len, align, status)
                }),
                MemoryKind::Shared => create("clSharedMemAllocINTEL", |status| {
                    (usm.clSharedMemAllocINTEL)(context, device, properties, len, align, status)
                }),
            }
        };
        let refusals = [api::CL_INVALID_PROPERTY.into(), api::CL_INVALID_VALUE.into()];
        match address {
            // The flags are only hints, and older drivers do not know them.
            Err(error)
                if flags != 0 && error.code().is_some_and(|code| refusals.contains(&code)) =>
            {
                self.alloc_native(len, align as usize, 0)
            }
            address => Ok(address?.0),
        }
    }
}

/// # Safety
///
/// `base` is a live pointer from [`Provider::alloc_native`] in this context.
unsafe fn free_native(context: &Context, blocking: bool, base: usize) -> Result<()> {
    enter()?;
    let (usm, context) = (&context.platform.usm, context.object.handle);
    // SAFETY: the caller's promise.
    unsafe {
        if blocking {
            return call!(usm, clMemBlockingFreeINTEL(context, Handle(base)));
        }
        check("clMemFreeINTEL", no_cancel(|| (usm.clMemFreeINTEL)(context, Handle(base))))
    }
}

// SAFETY: the driver's allocations are disjoint, and the CPU can reach its host and shared memory.
unsafe impl MemoryProvider for Provider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        enter()?;
        let alloc = |len, align| self.alloc_native(len, align, self.native_flags);
        let (context, blocking) = (Arc::clone(&self.context), self.frees_blocking);
        // SAFETY: it is only passed an allocation that nobody has seen.
        let free = move |base| unsafe { free_native(&context, blocking, base) };
        alloc_aligned(&self.info, size, align, alloc, free)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the handle of a live allocation is the driver's pointer.
        unsafe { free_native(&self.context, self.frees_blocking, allocation.handle) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self.queue.as_ref()?)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        self.context.platform.usm.clEnqueueMigrateMemINTEL?;
        (self.info.kind == MemoryKind::Shared).then_some(self.queue.as_ref()?)
    }
}
