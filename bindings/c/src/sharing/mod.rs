//! Sharing blocks with other processes, other devices and network stacks.

pub mod export;
pub mod import;

pub mod dma_buf;
pub mod subscription;

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use crate::result::{Failure, Result};

/// # Safety
///
/// `socket` is negative, or stays open while the result is used.
unsafe fn socket_from_c<'a>(socket: c_int) -> Result<BorrowedFd<'a>> {
    match socket {
        ..0 => Err(Failure::invalid(format_args!("{socket} is not a socket"))),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { BorrowedFd::borrow_raw(socket) }),
    }
}
