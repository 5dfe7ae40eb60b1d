//! The functions for a pool's IPC handles.

use std::ffi::c_void;

use super::{handles, read_handle};
use crate::boundary::{Argument, Out, exports, require};
use crate::pool::UmfPool;
use crate::tracker::pool_at;

exports! {
    fn umfPoolGetIPCHandleSize(pool: &UmfPool, out: Out<usize>) {
        out.set(pool.ipc_cache()?.handle_len())
    }

    /// A pool is its own handler.
    fn umfPoolGetIPCHandler(pool: &UmfPool, out: Out<usize>) {
        require(pool.is_tracked())?;
        out.set(pool.handle())
    }

    fn umfGetIPCHandle(address: usize, out: Out<*const c_void>, size: Out<usize>) {
        // SAFETY: the caller is not destroying the pool that holds the address.
        let pool = unsafe { <&UmfPool>::from_c(pool_at(address)?) }?;
        // SAFETY: a pool ends its handles before it is destroyed.
        let (bytes, len) =
            unsafe { handles::get(pool.ipc_cache()?, pool.provider(), pool.builtin(), address) }?;
        out.set(bytes.cast()).and(size.set(len))
    }

    fn umfPutIPCHandle(handle: usize) {
        if handle == 0 { Ok(()) } else { handles::put(handle) }
    }

    fn umfOpenIPCHandle(pool: &UmfPool, handle: *const u8, out: Out<usize>) {
        // SAFETY: the caller's promise.
        let handle = unsafe { read_handle(handle, pool.ipc_cache()?.handle_len()) }?;
        out.set(handles::open(pool.ipc_cache()?, &handle)?)
    }

    fn umfCloseIPCHandle(address: usize) {
        handles::close(address)
    }
}
