//! A DAX device: persistent or CXL memory that is mapped with no page cache in between.

use std::fs::OpenOptions;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FileType, fstat};

use super::disk;
use crate::backends::os;
use crate::traits::{
    Allocation, DriverIpcHandle, ErrorKind, Ipc, NoCancelDrop, Piece, ProviderError, Result,
};

/// The start of a device, mapped whole.
#[derive(Debug)]
pub struct DaxMapping {
    file: NoCancelDrop<Arc<OwnedFd>>,
    addresses: Range<usize>,
}

impl DaxMapping {
    /// A device refuses mappings that are not made of these.
    pub const PAGE: usize = os::HUGE_PAGE;

    /// Maps `len` bytes for reading and writing.
    ///
    /// # Safety
    ///
    /// Nothing else writes to those bytes of the device.
    pub unsafe fn open(path: &Path, len: usize) -> Result<Self> {
        let file: NoCancelDrop<_> =
            Arc::new(OwnedFd::from(disk::open(&mut OpenOptions::new(), path)?)).into();
        let len = len.checked_next_multiple_of(Self::PAGE).unwrap_or(0);
        let address = map(&*file, 0, len)?;
        Ok(Self { file, addresses: address..address + len })
    }

    /// Where it is mapped.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }
}

fn map(file: impl AsFd, offset: usize, len: usize) -> Result<usize> {
    os::check_units(offset, len, DaxMapping::PAGE)?;
    let status = fstat(&file).map_err(os::failed("fstat"))?;
    // A device has no length to check.
    let is_device = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
    if !is_device && (status.st_size as usize) < offset.saturating_add(len) {
        return Err(ProviderError::new(ErrorKind::InvalidArgument, "the file is too short"));
    }
    os::map_file(file, offset, len, DaxMapping::PAGE, os::READ_WRITE)
}

/// The whole pages around a range.
fn pages(start: usize, len: usize) -> (usize, usize) {
    let before = start % DaxMapping::PAGE;
    let len = before.saturating_add(len).checked_next_multiple_of(DaxMapping::PAGE);
    (start - before, len.unwrap_or(0))
}

impl Drop for DaxMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its addresses are not valid past this.
        let _ = unsafe { os::unmap(self.addresses.start, self.addresses.len()) };
    }
}

impl Ipc for DaxMapping {
    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle> {
        let offset = piece.range().start - self.addresses.start;
        Ok(DriverIpcHandle { bytes: Vec::new(), descriptor: Some(Arc::clone(&self.file)), offset })
    }

    unsafe fn open(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
        let (offset, mapped_len) = pages(driver_handle.offset, len);
        let start = map(driver_handle.required_descriptor()?, offset, mapped_len)?;
        Ok(Allocation { address: start + (driver_handle.offset - offset), len, handle: 0 })
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        let (start, len) = pages(opened.address, opened.len);
        // SAFETY: that is what `open` mapped, and it is unused.
        unsafe { os::unmap(start, len) }
    }
}
