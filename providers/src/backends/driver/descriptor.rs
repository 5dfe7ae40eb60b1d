//! The descriptors that drivers hand out, which need not be close-on-exec.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use crate::backends::os::failed;
use crate::traits::{ErrorKind, ProviderError, Result};

/// # Safety
///
/// `number` is negative, or stays open while the result is used.
unsafe fn close_on_exec<'a>(number: RawFd) -> Result<BorrowedFd<'a>> {
    if number < 0 {
        return Err(ProviderError::new(ErrorKind::Driver, "the driver gave no descriptor"));
    }
    // SAFETY: the caller's promise.
    let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
    fcntl_setfd(descriptor, FdFlags::CLOEXEC).map_err(failed("fcntl")).map(|()| descriptor)
}

/// Takes over a descriptor that its receiver has to close.
///
/// # Safety
///
/// `number` is negative, or open and nobody else's.
pub(crate) unsafe fn adopt_descriptor(number: RawFd) -> Result<Arc<OwnedFd>> {
    // SAFETY: the caller's promise.
    unsafe { close_on_exec(number).map(|_| Arc::new(OwnedFd::from_raw_fd(number))) }
}

/// Duplicates a descriptor that the driver closes itself.
///
/// # Safety
///
/// `number` is negative, or stays open during the call.
pub(crate) unsafe fn copy_descriptor(number: RawFd) -> Result<Arc<OwnedFd>> {
    // SAFETY: the caller's promise.
    let original = unsafe { close_on_exec(number) }?;
    fcntl_dupfd_cloexec(original, 0).map(Arc::new).map_err(failed("dup"))
}
