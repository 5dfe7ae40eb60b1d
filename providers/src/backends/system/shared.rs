//! Memory from the operating system that other processes can map.
//!
//! It all lies in one file with no name, so that a pool of any size takes one descriptor. What is
//! given back becomes a hole, which takes no memory even while an importer still has it mapped. Its
//! offsets are used again, since `ulimit -f` may bound the file's length.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::HugePages;
use super::provider::SystemProvider;
use crate::backends::file_space::FileSpace;
use crate::backends::os::{self, HUGE_PAGE, check_units, failed};
use crate::traits::{
    Allocation, DriverIpcHandle, ErrorKind, Granule, Hints, Ipc, Lock, MemoryProvider, NoCancel,
    NoCancelDrop, Piece, ProviderError, ProviderInfo, Result, Transfer, VirtualMemory,
    check_request,
};

/// Marks the handle of an imported granule. The rest is where its pages wait to be mapped, or 0.
/// Every other handle is an offset in the file.
const IMPORTED: usize = 1;

pub(super) struct SharedProvider {
    /// Has the properties and the options, and does whatever takes no pages.
    private: SystemProvider,
    file: NoCancelDrop<Arc<OwnedFd>>,
    offsets: Lock<Offsets>,
    process: u32,
}

#[derive(Default)]
struct Offsets {
    space: FileSpace,
    /// It never shrinks.
    file_len: usize,
}

impl SharedProvider {
    pub(super) fn new(mut private: SystemProvider) -> Result<Self> {
        let _no_cancel = NoCancel::enter();
        private.info.survives_fork = false;
        let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        if private.options.huge_pages == HugePages::Reserved {
            flags |= MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        }
        let file = fs::memfd_create("usmpool", flags).map_err(failed("memfd_create"))?;
        // Nobody can then make the others fault by cutting the file short.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed("fcntl"))?;
        let (file, process) = (Arc::new(file).into(), std::process::id());
        Ok(Self { private, file, offsets: Lock::default(), process })
    }

    /// A forked child has the same file, in which the parent still allocates.
    fn check_owner(&self) -> Result<()> {
        if self.process == std::process::id() {
            return Ok(());
        }
        let message = format!("the exportable memory belongs to process {}", self.process);
        Err(ProviderError::new(ErrorKind::Forked, message))
    }

    /// Takes `len` bytes of the file, and returns their offset.
    fn take(&self, len: usize) -> Result<usize> {
        self.check_owner()?;
        // The kernel counts a file's pages only as they are touched, and would accept any size.
        if len > os::memory_and_swap() {
            let message = format!("{len} bytes are more than the machine has");
            return Err(ProviderError::new(ErrorKind::OutOfMemory, message));
        }
        let mut offsets = self.offsets.lock()?;
        let offset = offsets.space.take(len, if len < HUGE_PAGE { 1 } else { HUGE_PAGE });
        if offset + len > offsets.file_len {
            os::grow_file(&*self.file, offset + len)
                .inspect_err(|_| offsets.space.give_back(offset, len))?;
            offsets.file_len = offset + len;
        }
        Ok(offset)
    }

    /// The lock fails only in a forked child, which takes no offsets.
    fn give_back(&self, offset: usize, len: usize) {
        if let Ok(mut offsets) = self.offsets.lock() {
            offsets.space.give_back(offset, len);
        }
    }

    /// A forked child leaves the pages to its parent.
    fn discard(&self, offset: usize, len: usize) -> Result<()> {
        if self.check_owner().is_ok() { os::punch_hole(&*self.file, offset, len) } else { Ok(()) }
    }
}

// SAFETY: every allocation is a writable mapping of a part of the file that no other has.
unsafe impl MemoryProvider for SharedProvider {
    fn info(&self) -> &ProviderInfo {
        self.private.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let (len, align) = check_request(self.info(), size, align)?;
        let offset = self.take(len)?;
        let address = os::map_file(&*self.file, offset, len, align, os::READ_WRITE)
            .inspect_err(|_| self.give_back(offset, len))?;
        let allocation = Allocation { address, len, handle: offset };
        // SAFETY: the mapping was just made, and nobody else knows of it.
        unsafe { self.private.configure(address, len).inspect_err(|_| _ = self.free(allocation)) }?;
        Ok(allocation)
    }

    unsafe fn free(&self, Allocation { address, len, handle }: Allocation) -> Result<()> {
        self.discard(handle, len)?;
        // SAFETY: the allocation is ours and unused.
        unsafe { os::free(address, len) }.map(|()| self.give_back(handle, len))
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
        Ok(Granule { len, handle: self.take(len)? })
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
            os::map_file_at(&*self.file, handle, address, len, os::READ_WRITE)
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
            self.give_back(handle, len);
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
            descriptor: Some(Arc::clone(&self.file)),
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
