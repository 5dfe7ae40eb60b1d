//! The IPC entries of the built-in providers. A handle is a serialised [`IpcHandle`].

use std::sync::Arc;

use usmpool_providers::Piece;
use usmpool_providers::sharing::{BackingRange, Export, IpcError, IpcHandle};

use super::{BuiltinProvider, Call, Exported};
use crate::abi::{Error, INVALID_ARGUMENT};
use crate::boundary::{Result, require};
use crate::ipc::read_handle;
use crate::status;

/// The length of CUDA's and Level Zero's own handles.
const DRIVER_HANDLE_LEN: usize = 64;

impl BuiltinProvider {
    pub(crate) fn ipc_handle_len(&self) -> Result<usize> {
        self.memory.ipc().ok_or(self.no_ipc)?;
        let driver_len = if self.gpu.is_some() { DRIVER_HANDLE_LEN } else { 0 };
        Ok(IpcHandle::len_for(self.info().name.len(), driver_len))
    }

    fn ipc_status(&self, error: IpcError) -> Error {
        status::of_ipc(error, |error| self.fail(error, Call::Alloc))
    }

    /// # Safety
    ///
    /// `out` has room for a handle, and the allocation is not freed during the call.
    pub(super) unsafe fn get_ipc_handle(&self, address: usize, len: usize, out: *mut u8) -> Result {
        let handle_len = self.ipc_handle_len()?;
        let below = self.live.read().range(..=address).next_back().map(|(_, it)| *it);
        let allocation = below.ok_or(INVALID_ARGUMENT)?;
        require(len > 0 && (address - allocation.address).saturating_add(len) <= allocation.len)?;
        let mut exported = self.ipc.exported.write();
        let Exported { handles, range } = exported.entry(allocation.address).or_insert_with(|| {
            let (memory, piece) = (self.memory.clone(), Piece::Allocation(allocation));
            // SAFETY: `end_exports` drops the range before the allocation changes.
            let range = Arc::new(unsafe { BackingRange::new(memory, piece, 0..0) });
            Exported { handles: Vec::new(), range }
        });
        let export = Export::new(std::slice::from_ref(range), address..address + len);
        let export = export.map_err(|error| self.ipc_status(error))?;
        let bytes = export.handle().to_bytes();
        require(bytes.len() == handle_len)?;
        // SAFETY: the caller's promise.
        unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), handle_len) };
        handles.push((bytes, export));
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`read_handle`].
    pub(super) unsafe fn put_ipc_handle(&self, handle: *const u8) -> Result {
        // SAFETY: the caller's promise.
        let handle = unsafe { read_handle(handle, self.ipc_handle_len()?) }?;
        let (bytes, mut exported) = (handle.to_bytes(), self.ipc.exported.write());
        let base = handle.base_in_exporter();
        let handles = &mut exported.get_mut(&base).ok_or(INVALID_ARGUMENT)?.handles;
        require(handles.extract_if(.., |(known, _)| *known == bytes).count() == 1)
    }

    /// # Safety
    ///
    /// As for [`read_handle`].
    pub(super) unsafe fn open_ipc_handle(&self, handle: *const u8) -> Result<usize> {
        // SAFETY: the caller's promise.
        let handle = unsafe { read_handle(handle, self.ipc_handle_len()?) }?;
        let import = self.ipc.importer.open(&handle).map_err(|it| self.ipc_status(it))?;
        let address = import.address();
        self.ipc.imports.write().push(import);
        Ok(address)
    }

    pub(super) fn close_ipc_handle(&self, address: usize) -> Result {
        self.ipc_handle_len()?;
        let mut imports = self.ipc.imports.write();
        let at = imports.iter().rposition(|it| it.address() == address).ok_or(INVALID_ARGUMENT)?;
        let closed = imports.swap_remove(at);
        drop((imports, closed));
        Ok(())
    }

    pub(crate) fn trim_imports(&self) {
        self.ipc.importer.trim();
    }
}
