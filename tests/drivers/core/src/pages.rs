//! Anonymous mappings, which move into a file when they are shared.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr;

pub(crate) const PAGE: usize = 4096;

/// A mapping that costs nothing until it is touched.
pub(crate) struct Pages {
    pub(crate) start: usize,
    pub(crate) len: usize,
    file: Option<File>,
}

/// A file with no name that has `bytes` at `offset`.
pub(crate) fn file_with(bytes: &[u8], offset: usize) -> Option<File> {
    // SAFETY: the name is a C string.
    let number = unsafe { libc::memfd_create(c"simdrv".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new.
    let file = (number >= 0).then(|| unsafe { File::from_raw_fd(number) })?;
    file.write_all_at(bytes, offset as u64).ok().map(|()| file)
}

impl Pages {
    /// Addresses that fault when the CPU touches them.
    pub(crate) fn forbidden(len: usize) -> Option<Self> {
        Self::map(len, libc::PROT_NONE)
    }

    /// Memory that starts with garbage. Spoiling all of it would make large blocks resident.
    pub(crate) fn dirty(len: usize) -> Option<Self> {
        let pages = Self::map(len, libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the mapping is new, writable and at least this long.
        unsafe { ptr::write_bytes(pages.start as *mut u8, 0xA5, len.min(256 << 10)) };
        Some(pages)
    }

    fn map(len: usize, protection: i32) -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping replaces nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start as usize, len, file: None })
    }

    /// Another view of what [`share`](Self::share) has put in `file`.
    pub(crate) fn of_file(file: &File, offset: usize, len: usize) -> Option<Self> {
        Self::forbidden(len).filter(|pages| pages.map_file(file, offset))
    }

    /// The file that holds the contents. The first call moves them there, to `offset`.
    pub(crate) fn share(&mut self, offset: usize) -> Option<&File> {
        if self.file.is_none() {
            // SAFETY: the mapping is this value's own, and readable.
            let bytes = unsafe { std::slice::from_raw_parts(self.start as *const u8, self.len) };
            self.file = file_with(bytes, offset).filter(|file| self.map_file(file, offset));
        }
        self.file.as_ref()
    }

    fn map_file(&self, file: &File, offset: usize) -> bool {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let (start, file) = (self.start as *mut _, file.as_raw_fd());
        // SAFETY: it replaces only this value's own mapping.
        unsafe { libc::mmap(start, self.len, access, flags, file, offset as i64) == start }
    }

    pub(crate) fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.start as *mut _, self.len) };
    }
}

/// Whether the process has anything mapped over the whole range.
pub(crate) fn is_mapped(address: usize, len: usize) -> bool {
    let start = address / PAGE * PAGE;
    // SAFETY: an asynchronous `msync` changes nothing; it only fails over a hole.
    unsafe { libc::msync(start as *mut _, address - start + len, libc::MS_ASYNC) == 0 }
}
