//! Memory from the operating system that other processes can map.
//!
//! It all lies in one file with no name, so that a pool of any size takes one descriptor. No
//! offset is used twice: what is given back becomes a hole, which takes no memory even while an
//! importer still has it mapped.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::HugePages;
use super::provider::SystemProvider;
use crate::backends::os::{self, HUGE_PAGE, check_units, failed};
use crate::traits::{
    Allocation, DriverIpcHandle, ErrorKind, Granule, Hints, Ipc, MemoryProvider, Piece,
    ProviderError, ProviderInfo, Result, Transfer, VirtualMemory, check_request,
};

/// Marks the handle of an imported granule. The rest is where its pages wait to be mapped, or 0.
/// Every other handle is an offset in the file.
const IMPORTED: usize = 1;

pub(super) struct SharedProvider {
    /// Has the properties and the options, and does whatever takes no pages.
    private: SystemProvider,
    file: Arc<OwnedFd>,
    end: Mutex<usize>,
    process: u32,
}

impl SharedProvider {
    pub(super) fn new(mut private: SystemProvider) -> Result<Self> {
        private.info.survives_fork = false;
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        if private.options.huge_pages == HugePages::Reserved {
            flags |= MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        }
        let file = fs::memfd_create("usmpool", flags).map_err(failed("memfd_create"))?;
        // Nobody can then make the others fault by cutting the file short.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed("fcntl"))?;
        Ok(Self { private, file: file.into(), end: Mutex::new(0), process: std::process::id() })
    }

    /// A forked child has the same file, in which the parent still allocates.
    fn check_owner(&self) -> Result<()> {
        if self.process == std::process::id() {
            return Ok(());
        }
        let message = format!("the exportable memory belongs to process {}", self.process);
        Err(ProviderError::new(ErrorKind::Forked, message))
    }

    /// Adds `len` bytes to the file, and returns their offset.
    fn extend(&self, len: usize) -> Result<usize> {
        self.check_owner()?;
        // The kernel counts a file's pages only as they are touched, and would accept any size.
        if len > os::memory_and_swap() {
            let message = format!("{len} bytes are more than the machine has");
            return Err(ProviderError::new(ErrorKind::OutOfMemory, message));
        }
        let mut end = self.end.lock();
        let offset = end.next_multiple_of(if len < HUGE_PAGE { 1 } else { HUGE_PAGE });
        os::grow_file(&self.file, offset + len)?;
        *end = offset + len;
        Ok(offset)
    }

    /// A forked child leaves the pages to its parent.
    fn discard(&self, offset: usize, len: usize) -> Result<()> {
        if self.check_owner().is_ok() { os::punch_hole(&self.file, offset, len) } else { Ok(()) }
    }
}

// SAFETY: every allocation is a writable mapping of a part of the file that no other has.
unsafe impl MemoryProvider for SharedProvider {
    fn info(&self) -> &ProviderInfo {
        self.private.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let (len, align) = check_request(self.info(), size, align)?;
        let offset = self.extend(len)?;
        let address = os::map_file(&self.file, offset, len, align, os::READ_WRITE)?;
        let allocation = Allocation { address, len, handle: offset };
        // SAFETY: the mapping was just made, and nobody else knows of it.
        unsafe { self.private.configure(address, len).inspect_err(|_| _ = self.free(allocation)) }?;
        Ok(allocation)
    }

    unsafe fn free(&self, Allocation { address, len, handle }: Allocation) -> Result<()> {
        self.discard(handle, len)?;
        // SAFETY: the allocation is ours and unused.
        unsafe { os::unmap(address, len) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        self.private.transfer()
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.private.virtual_memory().map(|_| self as _)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        self.private.hints()
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(self)
    }
}

impl VirtualMemory for SharedProvider {
    fn granularity(&self) -> usize {
        self.private.granularity()
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.private.reserve(len)
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.private.unreserve(address, len) }
    }

    fn create(&self, len: usize) -> Result<Granule> {
        check_units(0, len, self.granularity())?;
        Ok(Granule { len, handle: self.extend(len)? })
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let Granule { len, handle } = *granule;
        check_units(address, len, self.granularity())?;
        // SAFETY: the destination is reserved and unmapped, and an import waits at its handle.
        unsafe {
            if handle & IMPORTED != 0 {
                os::move_in(handle - IMPORTED, address, len)?;
                granule.handle = IMPORTED;
                return Ok(());
            }
            os::map_file_at(&self.file, handle, address, len, os::READ_WRITE)
                .and_then(|()| self.private.configure(address, len))
                .inspect_err(|_| _ = os::blank(address, len))
        }
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        check_units(address, granule.len, self.granularity())?;
        // SAFETY: the range is ours and unused.
        unsafe { os::blank(address, granule.len) }
    }

    unsafe fn release(&self, &Granule { len, handle }: &Granule) -> Result<()> {
        if handle & IMPORTED == 0 {
            self.discard(handle, len)?;
        } else if handle != IMPORTED {
            // SAFETY: the import was never mapped, so it still waits at its handle.
            unsafe { os::unmap(handle - IMPORTED, len) }?;
        }
        Ok(())
    }
}

impl Ipc for SharedProvider {
    fn isolation(&self) -> Option<usize> {
        Some(self.info().min_page_size)
    }

    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle> {
        self.check_owner()?;
        let (Piece::Allocation(Allocation { handle, .. }) | Piece::Granule { handle, .. }) = piece;
        Ok(DriverIpcHandle {
            bytes: Vec::new(),
            descriptor: Some(self.file.clone()),
            offset: handle,
        })
    }

    unsafe fn open(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
        os::map_exported(driver_handle, len)
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        // SAFETY: the mapping is ours and unused.
        unsafe { os::unmap(opened.address, opened.len) }
    }

    unsafe fn import(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Granule> {
        Ok(Granule { len, handle: os::map_exported(driver_handle, len)?.address | IMPORTED })
    }
}
