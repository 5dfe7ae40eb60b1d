//! Sharing memory with other processes.
//!
//! A pool's handle is a serialised [`IpcHandle`] around the provider's own handle for the
//! allocation, so pools work alike on built-in and user-defined providers.

mod gateway;
mod handles;

use std::ffi::c_void;

use usmpool_providers::sharing::{IpcError, IpcHandle};
use usmpool_providers::{ErrorKind, ProviderError};

pub(crate) use gateway::Gateway;
pub(crate) use handles::{end_abandoned, end_for_pool};

use crate::abi::{Error, INVALID_ARGUMENT, NOT_SUPPORTED};
use crate::boundary::{Argument, Out, Result, exports, log, require};
use crate::pool::{Pool, pool_at};

/// The result code of a failure. `of_provider` gives that of a provider's.
pub(crate) fn status(error: IpcError, of_provider: impl FnOnce(&ProviderError) -> Error) -> Error {
    log(&error);
    match error {
        IpcError::Provider(error) if error.kind() == ErrorKind::Unsupported => NOT_SUPPORTED,
        IpcError::Provider(error) => of_provider(&error),
        IpcError::Denied(_) => NOT_SUPPORTED,
        _ => INVALID_ARGUMENT,
    }
}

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
    handle.map_err(|error| status(error, |_| INVALID_ARGUMENT))
}

exports! {
    fn umfPoolGetIPCHandleSize(pool: &Pool, out: Out<usize>) {
        out.set(pool.gateway()?.handle_len())
    }

    /// A pool is its own handler.
    fn umfPoolGetIPCHandler(pool: &Pool, out: Out<usize>) {
        out.set(pool.gateway().map(|_| pool.handle())?)
    }

    fn umfGetIPCHandle(address: usize, out: Out<*const c_void>, size: Out<usize>) {
        // SAFETY: the caller is not destroying the pool that holds the address.
        let (bytes, len) = handles::get(unsafe { <&Pool>::from_c(pool_at(address)?) }?, address)?;
        out.set(bytes.cast()).and(size.set(len))
    }

    fn umfPutIPCHandle(handle: usize) {
        handles::put(handle)
    }

    fn umfOpenIPCHandle(pool: &Pool, handle: *const u8, out: Out<usize>) {
        // SAFETY: the caller's promise.
        let handle = unsafe { read_handle(handle, pool.gateway()?.handle_len()) }?;
        out.set(handles::open(pool, &handle)?)
    }

    fn umfCloseIPCHandle(address: usize) {
        handles::close(address)
    }
}
