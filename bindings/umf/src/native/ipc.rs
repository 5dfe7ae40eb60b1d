//! The IPC entries of the built-in providers. A handle is a serialised [`IpcHandle`].

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use usmpool_providers::sharing::{BackingRange, Export, Import, Importer, IpcError, IpcHandle};
use usmpool_providers::{MemoryProvider, Piece};

use super::{Call, Native};
use crate::abi::{Error, INVALID_ARGUMENT, NOT_SUPPORTED};
use crate::boundary::{Result, require};
use crate::ipc::{read_handle, status};

/// The length of CUDA's and Level Zero's own handles.
const DRIVER_HANDLE_LEN: usize = 64;

pub(super) struct Sharing {
    /// By the address of their allocation.
    exported: Mutex<BTreeMap<usize, Exported>>,
    imports: Mutex<Vec<Import>>,
    importer: Importer,
}

struct Exported {
    /// With their bytes.
    handles: Vec<(Vec<u8>, Export)>,
    range: Arc<BackingRange>,
}

impl Sharing {
    /// A driver that refuses this process's own handles finds their memory where it is.
    pub(super) fn new(memory: Arc<dyn MemoryProvider>, opens_own_handles: bool) -> Self {
        let importer = Importer::new(memory);
        let importer = if opens_own_handles { importer.opening_own_handles() } else { importer };
        Self { exported: Mutex::default(), imports: Mutex::default(), importer }
    }

    /// Makes an allocation's handles stale, before it is freed, split or merged.
    pub(super) fn end_exports(&self, base: usize) {
        self.exported.lock().remove(&base);
    }
}

impl Native {
    pub(crate) fn ipc_handle_len(&self) -> Result<usize> {
        self.memory.ipc().ok_or(NOT_SUPPORTED)?;
        let driver_len = if self.gpu.is_some() { DRIVER_HANDLE_LEN } else { 0 };
        Ok(IpcHandle::len_for(self.info().name.len(), driver_len))
    }

    fn ipc_status(&self, error: IpcError) -> Error {
        status(error, |error| self.fail(error, Call::Alloc))
    }

    /// # Safety
    ///
    /// `out` has room for a handle, and the allocation is not freed during the call.
    pub(super) unsafe fn get_ipc_handle(&self, address: usize, len: usize, out: *mut u8) -> Result {
        let handle_len = self.ipc_handle_len()?;
        let below = self.live.lock().range(..=address).next_back().map(|(_, it)| *it);
        let allocation = below.ok_or(INVALID_ARGUMENT)?;
        require(len > 0 && (address - allocation.address).saturating_add(len) <= allocation.len)?;
        let mut exported = self.sharing.exported.lock();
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
        let (bytes, mut exported) = (handle.to_bytes(), self.sharing.exported.lock());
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
        let import = self.sharing.importer.open(&handle).map_err(|it| self.ipc_status(it))?;
        let address = import.address();
        self.sharing.imports.lock().push(import);
        Ok(address)
    }

    pub(super) fn close_ipc_handle(&self, address: usize) -> Result {
        self.ipc_handle_len()?;
        let mut imports = self.sharing.imports.lock();
        let at = imports.iter().rposition(|it| it.address() == address).ok_or(INVALID_ARGUMENT)?;
        let closed = imports.swap_remove(at);
        drop((imports, closed));
        Ok(())
    }

    pub(crate) fn trim_imports(&self) {
        self.sharing.importer.trim();
    }
}
