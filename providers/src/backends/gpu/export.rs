//! Sharing memory with other processes and devices.
//!
//! An allocation is named by the driver's handle for its base, and a granule by a descriptor.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use super::api::{self, Address, CUipcMemHandle, output};
use super::memory::{DEVICE_PAGE, GpuProvider};
use super::vendor::is_status;
use super::virtual_memory::Mapper;
use crate::backends::driver::{Handle, adopt_descriptor};
use crate::traits::{
    Allocation, DmaBuf, DmaBufs, DriverIpcHandle, ErrorKind, Granule, Ipc, Piece, ProviderError,
    Result,
};

impl GpuProvider {
    fn check_exportable_granules(&self) -> Result<()> {
        if self.mapper.as_ref().is_some_and(Mapper::is_exportable) {
            return Ok(());
        }
        Err(ProviderError::new(ErrorKind::Unsupported, "the granules are not exportable"))
    }

    /// # Safety
    ///
    /// `handle` is a live granule's.
    unsafe fn descriptor_of(&self, handle: usize) -> Result<Arc<OwnedFd>> {
        self.check_exportable_granules()?;
        let mut number: RawFd = -1;
        let out = Handle::of(&raw mut number);
        // SAFETY: it writes a new descriptor, which is then ours.
        self.device.run(|driver| unsafe {
            driver.export_granule(out, Address(handle), api::AS_DESCRIPTOR, 0)?;
            adopt_descriptor(number)
        })
    }
}

impl Ipc for GpuProvider {
    /// The drivers pack smaller allocations into one page, and share all of it.
    fn isolation(&self) -> Option<usize> {
        Some(DEVICE_PAGE)
    }

    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle> {
        match piece {
            Piece::Allocation(Allocation { address, handle: base, .. }) => {
                // SAFETY: the caller promises a live allocation, whose handle is its base.
                let handle = self.device.run(|driver| unsafe {
                    output(|out| driver.export_allocation(out, Address(base)))
                })?;
                Ok(DriverIpcHandle {
                    bytes: handle.reserved.into(),
                    descriptor: None,
                    offset: address - base,
                })
            }
            Piece::Granule { handle, .. } => {
                // SAFETY: the caller promises a live granule.
                let descriptor = Some(unsafe { self.descriptor_of(handle) }?);
                Ok(DriverIpcHandle { descriptor, ..DriverIpcHandle::default() })
            }
        }
    }

    unsafe fn open(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
        let handle = CUipcMemHandle { reserved: driver_handle.required_bytes()? };
        let base = self.device.take(|driver| {
            // SAFETY: the handle is plain bytes, which the driver checks.
            let open = |flags| output(|out| unsafe { driver.open_allocation(out, handle, flags) });
            match (open(api::LAZY_PEER_ACCESS), driver.vendor.older_open_flags()) {
                (Err(error), Some(flags)) if is_status(&error, api::INVALID_VALUE) => open(flags),
                (outcome, _) => outcome,
            }
        })?;
        Ok(Allocation { address: base.0.wrapping_add(driver_handle.offset), len, handle: base.0 })
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        // SAFETY: the handle is what the driver returned, and the caller promises the rest.
        self.device.give_back(|driver| unsafe { driver.close_allocation(Address(opened.handle)) })
    }

    unsafe fn import(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Granule> {
        self.check_exportable_granules()?;
        let number = driver_handle.required_descriptor()?.as_raw_fd();
        let handle = self.device.take(|driver| {
            let descriptor = driver.vendor.descriptor_argument(&number);
            // SAFETY: the descriptor is open, and stays ours.
            output(|out| unsafe { driver.import_granule(out, descriptor, api::AS_DESCRIPTOR) })
        })?;
        Ok(Granule { len, handle: handle.0 })
    }
}

impl DmaBufs for GpuProvider {
    unsafe fn export(&self, piece: Piece) -> Result<DmaBuf> {
        let range = piece.range();
        // SAFETY: the piece is live, and whole pages, as all of this provider's are.
        unsafe {
            match piece {
                Piece::Granule { handle, .. }
                    if self.device.driver.vendor.exports_granules_as_dma_bufs() =>
                {
                    Ok(DmaBuf { descriptor: self.descriptor_of(handle)?, offset: 0 })
                }
                _ => self.device.run(|driver| driver.vendor.dma_buf(range.start, range.len())),
            }
        }
    }

    unsafe fn export_granules(&self, address: usize, len: usize) -> Result<Option<DmaBuf>> {
        if self.device.driver.vendor.exports_granules_as_dma_bufs() {
            return Ok(None);
        }
        // SAFETY: the caller's promise is the same.
        self.device.run(|driver| unsafe { driver.vendor.dma_buf(address, len) }).map(Some)
    }
}
