//! Host memory for bookkeeping that is read at random.

use std::ptr;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

pub(crate) const HUGE: usize = 2 << 20;

/// [`HUGE`] zeroed bytes that are never given back, in one page if the kernel has one.
pub(crate) fn huge() -> Option<*mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks unused addresses, and the advice changes no contents. The padding is
    // never touched, and so costs nothing.
    unsafe {
        let padded = mmap_anonymous(ptr::null_mut(), 2 * HUGE, access, MapFlags::PRIVATE).ok()?;
        let page = padded.map_addr(|address| address.next_multiple_of(HUGE));
        let _ = madvise(page, HUGE, Advice::LinuxHugepage);
        Some(page.cast())
    }
}
