//! Host memory that a mapped file backs, for staging more than fits in RAM.
//!
//! Each allocation maps a range of the file, whose disk blocks are reserved first. So a full disk
//! is [`ErrorKind::OutOfMemory`] when allocating, and not `SIGBUS` when writing. (A copy-on-write
//! file system can still run out when a page is written again.) The file never shrinks: freed
//! ranges keep their contents and are used again.
//!
//! ```
//! use usmpool_providers::MemoryProvider;
//! use usmpool_providers::file::{FileProvider, Visibility};
//!
//! let provider = FileProvider::temporary(std::env::temp_dir(), Visibility::Shared)?;
//! let allocation = provider.alloc(1 << 20, 0)?;
//! // SAFETY: nothing uses it.
//! unsafe { provider.free(allocation) }?;
//! # Ok::<(), usmpool_providers::ProviderError>(())
//! ```

mod backend;
mod space;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::os::{self, Backing, check_units};
use crate::os_memory::CpuTransfer;
use crate::provider::check_request;
use crate::{
    Allocation, ErrorKind, Ipc, MemoryKind, MemoryProvider, Piece, ProviderError, ProviderInfo,
    Purge, PurgeMode, Result, SplitMerge, Ticket, Transfer,
};
use space::Space;

/// Where writes to the memory go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// To pages of this process, which take RAM or swap. The file's contents stay as they were.
    Private,
    /// To the file, so the kernel can write pages out. A forked child shares them, and must not
    /// allocate from the provider. It has [`Ipc`], by which an importer gets the whole file.
    Shared,
}

/// Host memory in a file. [`Allocation::handle`] is the offset in the file.
#[derive(Debug)]
pub struct FileProvider {
    info: ProviderInfo,
    file: Arc<OwnedFd>,
    visibility: Visibility,
    space: Mutex<Space>,
}

impl FileProvider {
    /// Uses a file with no name in `folder`, which goes away with the provider and its memory.
    pub fn temporary(folder: impl AsRef<Path>, visibility: Visibility) -> Result<Self> {
        let file = open(OpenOptions::new().custom_flags(libc::O_TMPFILE), folder.as_ref())?;
        // SAFETY: nothing else can name the file.
        Ok(unsafe { Self::from_file(file, visibility) })
    }

    /// Uses the file at `path` from its start. A missing one is created, for its owner only.
    ///
    /// # Safety
    ///
    /// As for [`from_file`](Self::from_file).
    pub unsafe fn open(path: impl AsRef<Path>, visibility: Visibility) -> Result<Self> {
        let file = open(OpenOptions::new().create(true), path.as_ref())?;
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { Self::from_file(file, visibility) })
    }

    /// Uses a file that is open for reading and writing, from its start.
    ///
    /// # Safety
    ///
    /// Nothing else writes or shortens the file while memory is allocated from it.
    pub unsafe fn from_file(file: File, visibility: Visibility) -> Self {
        let mut info = ProviderInfo::new("file", MemoryKind::Host, os::page_size());
        info.max_alignment = 1 << 30;
        info.survives_fork = visibility == Visibility::Private;
        Self { info, file: Arc::new(file.into()), visibility, space: Mutex::default() }
    }

    fn reserve_blocks(&self, offset: usize, len: usize) -> Result<()> {
        // Growing past the process's limit would raise `SIGXFSZ`.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(i64::MAX as u64);
        let mut errno = if (offset + len) as u64 > limit { libc::EFBIG } else { libc::EINTR };
        while errno == libc::EINTR {
            // SAFETY: the descriptor is open, and the call changes no contents.
            errno = unsafe { libc::posix_fallocate(self.file.as_raw_fd(), offset as _, len as _) };
        }
        match errno {
            0 => Ok(()),
            _ => Err(failed("fallocate", &io::Error::from_raw_os_error(errno))),
        }
    }

    fn map(&self, offset: usize, len: usize, align: usize) -> Result<usize> {
        let sharing = match self.visibility {
            Visibility::Private => MapFlags::PRIVATE,
            Visibility::Shared => MapFlags::SHARED,
        };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, sharing | MapFlags::FIXED);
        // Addresses come first, so that an absurd size fails before it fills the disk.
        let address = os::map(len, align, Backing::None)?;
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the addresses were reserved just now, and nobody else knows of them.
        unsafe {
            self.reserve_blocks(offset, len)
                .and_then(|()| {
                    mm::mmap(start, len, access, flags, &self.file, offset as u64)
                        .map_err(|errno| failed("mmap", &errno.into()))
                })
                .map(|mapped| mapped.expose_provenance())
                .inspect_err(|_| _ = os::unmap(address, len))
        }
    }
}

fn open(options: &mut OpenOptions, path: &Path) -> Result<File> {
    let opened = options.read(true).write(true).mode(0o600).open(path);
    opened.map_err(|error| failed(&format!("opening {}", path.display()), &error))
}

fn failed(call: &str, error: &io::Error) -> ProviderError {
    use io::ErrorKind::*;
    let kind = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge | OutOfMemory => ErrorKind::OutOfMemory,
        NotFound | PermissionDenied | ReadOnlyFilesystem => ErrorKind::Unavailable,
        InvalidInput | InvalidFilename | IsADirectory | NotADirectory => ErrorKind::InvalidArgument,
        Unsupported => ErrorKind::Unsupported,
        _ => ErrorKind::Driver,
    };
    let failure = ProviderError::new(kind, format!("{call}: {}", error.kind()));
    error.raw_os_error().into_iter().fold(failure, ProviderError::with_code)
}

// SAFETY: every allocation is a writable mapping of a range of the file that no other has.
unsafe impl MemoryProvider for FileProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let (len, align) = check_request(&self.info, size, align)?;
        // Held throughout, so that a request that fails pushes no other far into the file.
        let mut space = self.space.lock();
        let offset = space.take(len);
        let address = self.map(offset, len, align).inspect_err(|_| space.give_back(offset, len))?;
        Ok(Allocation { address, len, handle: offset })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the allocation is ours and unused.
        unsafe { os::unmap(allocation.address, allocation.len) }?;
        self.space.lock().give_back(allocation.handle, allocation.len);
        Ok(())
    }

    fn purge(&self) -> Option<&dyn Purge> {
        Some(self)
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        Some(self)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(&CpuTransfer)
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        (self.visibility == Visibility::Shared).then_some(self)
    }
}

impl Ipc for FileProvider {
    unsafe fn export(&self, piece: Piece) -> Result<Ticket> {
        let (Piece::Allocation(Allocation { handle, .. }) | Piece::Granule { handle, .. }) = piece;
        Ok(Ticket { bytes: Vec::new(), descriptor: Some(self.file.clone()), offset: handle })
    }

    unsafe fn open(&self, ticket: &Ticket, len: usize) -> Result<Allocation> {
        os::map_ticket(ticket, len)
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        // SAFETY: the mapping is ours and unused.
        unsafe { os::unmap(opened.address, opened.len) }
    }
}

/// Drops pages from memory. Their disk blocks stay reserved.
impl Purge for FileProvider {
    unsafe fn purge(&self, address: usize, len: usize, mode: PurgeMode) -> Result<()> {
        check_units(address, len, self.info.min_page_size)?;
        // SAFETY: the range is live and unused.
        unsafe { os::purge(address, len, mode) }
    }
}

impl SplitMerge for FileProvider {
    unsafe fn split(
        &self,
        whole: Allocation,
        first_len: usize,
    ) -> Result<(Allocation, Allocation)> {
        check_units(0, first_len, self.info.min_page_size)?;
        let len = whole.len.saturating_sub(first_len);
        check_units(0, len, self.info.min_page_size)?;
        let (address, handle) = (whole.address + first_len, whole.handle + first_len);
        Ok((Allocation { len: first_len, ..whole }, Allocation { address, len, handle }))
    }

    unsafe fn merge(&self, low: Allocation, high: Allocation) -> Result<Allocation> {
        if (low.address + low.len, low.handle + low.len) != (high.address, high.handle) {
            let message = "the allocations are not neighbours both in memory and in the file";
            return Err(ProviderError::new(ErrorKind::InvalidArgument, message));
        }
        Ok(Allocation { len: low.len + high.len, ..low })
    }
}
