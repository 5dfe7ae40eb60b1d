//! Sharing memory with other processes.
//!
//! A pool's handle is a serialised [`IpcHandle`] around the provider's own handle for the
//! allocation, so pools work alike on built-in and user-defined providers.

pub(crate) mod cache;
mod exports;
pub(crate) mod handles;

use usmpool_providers::sharing::{IpcError, IpcHandle};

use crate::abi::INVALID_ARGUMENT;
use crate::boundary::{Result, require};
use crate::status;

/// Reads a handle, which C passes without its length. It looks at no more than `len` bytes, and
/// only at the prefix of a handle that has another length.
///
/// # Safety
///
/// `bytes` is null, or has `len` bytes, or is a whole handle.
pub(crate) unsafe fn read_handle(bytes: *const u8, len: usize) -> Result<IpcHandle> {
    require(!bytes.is_null())?;
    // SAFETY: the caller's promise, and no handle is shorter than its prefix.
    let first = |len| unsafe { std::slice::from_raw_parts(bytes, len) };
    let handle = IpcHandle::encoded_len(first(IpcHandle::PREFIX_LEN)).and_then(|found| {
        if found == len { IpcHandle::from_bytes(first(len)) } else { Err(IpcError::Corrupt) }
    });
    handle.map_err(|error| status::of_ipc(error, |_| INVALID_ARGUMENT))
}
