//! Anonymous mappings.

use std::ptr;

pub(crate) const PAGE: usize = 4096;

/// A mapping that costs nothing until it is touched.
pub(crate) struct Pages {
    pub(crate) start: usize,
    pub(crate) len: usize,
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
        (start != libc::MAP_FAILED).then(|| Self { start: start as usize, len })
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
