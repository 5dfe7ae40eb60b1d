//! A provider's IPC entries. Each passes on what its caller has vouched for.

use super::Provider;
use crate::boundary::{Out, Result, call, exports, output, require};

impl Provider {
    pub(crate) fn ipc_handle_size(&self) -> Result<usize> {
        self.with(|ops, state| {
            // SAFETY: see `Instance`.
            output(|out| unsafe { call!(ops.ext_get_ipc_handle_size, state, out) })
        })
    }

    /// # Safety
    ///
    /// As for `umfMemoryProviderGetIPCHandle`.
    pub(crate) unsafe fn get_ipc_handle(&self, address: usize, len: usize, out: *mut u8) -> Result {
        // SAFETY: the caller's promise.
        self.with(|ops, state| unsafe { call!(ops.ext_get_ipc_handle, state, address, len, out) })
    }

    /// # Safety
    ///
    /// As for `umfMemoryProviderPutIPCHandle`.
    pub(crate) unsafe fn put_ipc_handle(&self, handle: *mut u8) -> Result {
        // SAFETY: the caller's promise.
        self.with(|ops, state| unsafe { call!(ops.ext_put_ipc_handle, state, handle) })
    }

    /// # Safety
    ///
    /// As for `umfMemoryProviderOpenIPCHandle`.
    pub(crate) unsafe fn open_ipc_handle(&self, handle: *mut u8) -> Result<usize> {
        self.with(|ops, state| {
            // SAFETY: the caller's promise.
            output(|out| unsafe { call!(ops.ext_open_ipc_handle, state, handle, out) })
        })
    }

    /// # Safety
    ///
    /// As for `umfMemoryProviderCloseIPCHandle`.
    pub(crate) unsafe fn close_ipc_handle(&self, address: usize, len: usize) -> Result {
        // SAFETY: the caller's promise.
        self.with(|ops, state| unsafe { call!(ops.ext_close_ipc_handle, state, address, len) })
    }
}

exports! {
    fn umfMemoryProviderGetIPCHandleSize(provider: &Provider, out: Out<usize>) {
        out.set(provider.ipc_handle_size()?)
    }

    fn umfMemoryProviderGetIPCHandle(provider: &Provider, address: usize, len: usize, out: Out<u8>) {
        require(address != 0)?;
        // SAFETY: the caller's promise.
        unsafe { provider.get_ipc_handle(address, len, out.as_ptr()) }
    }

    fn umfMemoryProviderPutIPCHandle(provider: &Provider, handle: Out<u8>) {
        // SAFETY: the caller's promise.
        unsafe { provider.put_ipc_handle(handle.as_ptr()) }
    }

    fn umfMemoryProviderOpenIPCHandle(provider: &Provider, handle: Out<u8>, out: Out<usize>) {
        // SAFETY: the caller's promise.
        out.set(unsafe { provider.open_ipc_handle(handle.as_ptr()) }?)
    }

    fn umfMemoryProviderCloseIPCHandle(provider: &Provider, address: usize, len: usize) {
        require(address != 0)?;
        // SAFETY: the caller's promise.
        unsafe { provider.close_ipc_handle(address, len) }
    }
}
