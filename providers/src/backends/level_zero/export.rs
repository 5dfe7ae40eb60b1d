//! Sharing allocations of device memory with other processes and devices.
//!
//! Granules are not shared. An IPC handle covers one and opens at an address of the driver's
//! choice, so a block over several would not be in one piece.

use std::os::fd::{AsRawFd, RawFd};

use super::api::{self, Api, call, later, ze_ipc_mem_handle_t};
use super::driver::{enter, properties};
use super::provider::Target;
use crate::backends::driver::{Handle, copy_descriptor, if_supported, optional};
use crate::traits::{
    Allocation, DmaBuf, DmaBufs, DriverIpcHandle, ErrorKind, Ipc, Piece, ProviderError, Result,
};

/// Its drivers' IPC handles start with a descriptor of the exporter. No specification says so.
const INTEL: u32 = 0x8086;
/// Intel's driver packs smaller allocations into one buffer, and shares all of it.
const ISOLATION: usize = 2 << 20;

fn allocation(piece: Piece) -> Result<Allocation> {
    match piece {
        Piece::Allocation(allocation) => Ok(allocation),
        Piece::Granule { .. } => {
            Err(ProviderError::new(ErrorKind::Unsupported, "the granules are not exportable"))
        }
    }
}

pub(super) struct Handles {
    api: Api,
    later: later::Api,
    context: Handle,
    device: Handle,
    has_descriptor: bool,
}

impl Handles {
    /// # Safety
    ///
    /// The context and its device are of these tables' loader, and outlive the result.
    pub(super) unsafe fn new(
        api: Api,
        later: later::Api,
        context: Handle,
        device: Handle,
    ) -> Result<Self> {
        optional(api.zeMemGetIpcHandle, "zeMemGetIpcHandle")?;
        optional(api.zeMemOpenIpcHandle, "zeMemOpenIpcHandle")?;
        optional(api.zeMemCloseIpcHandle, "zeMemCloseIpcHandle")?;
        // SAFETY: the caller's promise.
        let has_descriptor = unsafe { properties(&api, device, Handle::NULL) }?.vendorId == INTEL;
        Ok(Self { api, later, context, device, has_descriptor })
    }

    /// Before specification 1.6, a handle lasts as long as its allocation.
    ///
    /// # Safety
    ///
    /// The handle is this context's, and is put back once.
    unsafe fn put(&self, handle: ze_ipc_mem_handle_t) {
        // SAFETY: the caller's promise.
        let _ = enter()
            .map(|()| unsafe { call!(self.later, zeMemPutIpcHandle?(self.context, handle)) });
    }
}

impl Ipc for Handles {
    fn isolation(&self) -> Option<usize> {
        Some(ISOLATION)
    }

    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle> {
        let Allocation { address, handle: base, .. } = allocation(piece)?;
        enter()?;
        let mut handle = ze_ipc_mem_handle_t::default();
        // SAFETY: the caller promises a live allocation. The descriptor stays the driver's.
        let descriptor = unsafe {
            call!(self.api, zeMemGetIpcHandle?(self.context, Handle(base), &raw mut handle))?;
            let [a, b, c, d, ..] = handle.data;
            let copy = || copy_descriptor(RawFd::from_ne_bytes([a, b, c, d]));
            self.has_descriptor.then(copy).transpose().inspect_err(|_| self.put(handle))?
        };
        Ok(DriverIpcHandle { bytes: handle.data.into(), descriptor, offset: address - base })
    }

    unsafe fn retract(&self, driver_handle: &DriverIpcHandle) {
        if let Ok(data) = driver_handle.required_bytes() {
            // SAFETY: the caller's promise is the same.
            unsafe { self.put(ze_ipc_mem_handle_t { data }) };
        }
    }

    unsafe fn open(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
        let mut handle = ze_ipc_mem_handle_t { data: driver_handle.required_bytes()? };
        let mut renumbered = None;
        if self.has_descriptor {
            let mut ours = driver_handle.required_descriptor()?.as_raw_fd();
            // Under the exporter's own number, the driver would ask that process for it.
            if handle.data.starts_with(&ours.to_ne_bytes()) {
                // SAFETY: `driver_handle` keeps it open.
                ours = renumbered.insert(unsafe { copy_descriptor(ours) }?).as_raw_fd();
            }
            handle.data[..size_of::<RawFd>()].copy_from_slice(&ours.to_ne_bytes());
        }
        enter()?;
        let mut base = Handle::NULL;
        // SAFETY: the driver checks the handle, and its descriptor is open during the call.
        unsafe {
            call!(
                self.api,
                zeMemOpenIpcHandle?(self.context, self.device, handle, 0, &raw mut base)
            )
        }?;
        Ok(Allocation { address: base.0.wrapping_add(driver_handle.offset), len, handle: base.0 })
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        enter()?;
        // SAFETY: the handle is what the driver returned, and the caller promises the rest.
        unsafe { call!(self.api, zeMemCloseIpcHandle?(self.context, Handle(opened.handle))) }
    }
}

/// The dma-bufs of allocations that were made with [`request`](Self::request).
pub(super) struct DmaBufExporter(Target);

impl DmaBufExporter {
    /// `None` if the device exports none.
    pub(super) fn new(target: &Target) -> Result<Option<Self>> {
        let api = target.context.api();
        let mut found = api::ze_device_external_memory_properties_t {
            stype: api::ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES,
            ..Default::default()
        };
        // SAFETY: the device is the driver's, and the struct names its type.
        if_supported(unsafe {
            call!(api, zeDeviceGetExternalMemoryProperties?(target.device().handle, &raw mut found))
        })?;
        let exports = found.memoryAllocationExportTypes & api::ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF;
        Ok((exports != 0 && api.zeMemGetAllocProperties.is_some()).then(|| Self(target.clone())))
    }

    /// What to chain to an allocation's descriptor, in front of `next`.
    pub(super) fn request(&self, next: Handle) -> api::ze_external_memory_export_desc_t {
        api::ze_external_memory_export_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC,
            pNext: next,
            flags: api::ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
        }
    }
}

impl DmaBufs for DmaBufExporter {
    unsafe fn export(&self, piece: Piece) -> Result<DmaBuf> {
        let Allocation { address, handle: base, .. } = allocation(piece)?;
        enter()?;
        let (api, context) = (self.0.context.api(), self.0.context.native.handle);
        let mut export = api::ze_external_memory_export_fd_t {
            stype: api::ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD,
            pNext: Handle::NULL,
            flags: api::ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF,
            fd: -1,
        };
        let mut found = api::ze_memory_allocation_properties_t {
            stype: api::ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES,
            pNext: Handle::of(&raw mut export),
            ..Default::default()
        };
        let (out, no_device) = (&raw mut found, std::ptr::null_mut());
        // SAFETY: the caller promises a live allocation. The descriptor stays the driver's.
        let descriptor = unsafe {
            call!(api, zeMemGetAllocProperties?(context, Handle(base), out, no_device))?;
            copy_descriptor(export.fd)?
        };
        Ok(DmaBuf { descriptor, offset: (address - base) as u64 })
    }
}
