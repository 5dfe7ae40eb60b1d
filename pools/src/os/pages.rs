//! Host memory for tables that are mostly never touched.

use std::ptr;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

/// `len` zeroed bytes whose addresses stay valid for ever.
pub(crate) fn zeroed(len: usize) -> Option<*mut u8> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
    // SAFETY: the kernel picks unused addresses, and the advice changes no contents.
    unsafe {
        let start = mmap_anonymous(ptr::null_mut(), len, access, flags).ok()?;
        let _ = madvise(start, len, Advice::LinuxNoHugepage);
        Some(start.cast())
    }
}

/// Lets the kernel take back the pages of a range from [`zeroed`].
///
/// # Safety
///
/// The range holds only zeros, and nothing writes it.
pub(crate) unsafe fn discard(start: *mut u8, len: usize) {
    // SAFETY: the pages read as zeros afterwards too.
    let _ = unsafe { madvise(start.cast(), len, Advice::LinuxDontNeed) };
}
