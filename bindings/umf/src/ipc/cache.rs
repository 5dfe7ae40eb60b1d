//! A pool's exports through its provider's IPC entries, and the allocations that it has open.

use std::sync::Arc;

use usmpool::ffi::ProviderCall;
use usmpool_providers::sharing::{BackingRange, Export, Import, Importer, IpcHandle};
use usmpool_providers::{
    self as providers, Allocation, DriverIpcHandle, ErrorKind, Ipc, MemoryKind, MemoryProvider,
    Piece, ProviderError, ProviderInfo,
};

use crate::abi::INVALID_ARGUMENT;
use crate::boundary::{Result, require};
use crate::provider::Provider;
use crate::status;
use crate::tracker::{Owner, Tracker};

pub(crate) struct IpcCache {
    importer: Importer,
    handle_len: usize,
    pool: usize,
}

impl IpcCache {
    pub(crate) fn new(provider: &Provider, pool: usize) -> Result<Self> {
        let driver_len = provider.ipc_handle_size()?;
        // A handle stores its length in 32 bits.
        require(driver_len <= i32::MAX as usize)?;
        // A built-in provider may have any name, and checks its back end itself.
        let name = if provider.builtin().is_some() { "umf".into() } else { provider.name()? };
        let handle_len = IpcHandle::len_for(name.len(), driver_len);
        let info = ProviderInfo::new(name, MemoryKind::Device, 1);
        let (provider, opened) = (provider.untracked(), Tracker::new(pool, Owner::Peers, false));
        opened.list();
        let adapter = Arc::new(IpcAdapter { provider, info, driver_len, opened });
        Ok(Self { importer: Importer::new(adapter).opening_own_handles(), handle_len, pool })
    }

    /// The pool's handle.
    pub(super) fn pool(&self) -> usize {
        self.pool
    }

    pub(super) fn handle_len(&self) -> usize {
        self.handle_len
    }

    /// Exports from `address` to the end of its allocation. `provider` is the pool's view.
    pub(super) fn export(&self, provider: &Provider, address: usize) -> Result<Export> {
        let _call = ProviderCall::enter();
        let range = provider.tracker().and_then(|tracker| {
            tracker.with_record(address, |record| {
                let allocation = Allocation { address: record.base, len: record.size, handle: 0 };
                let (adapter, piece) = (self.importer.provider(), Piece::Allocation(allocation));
                // SAFETY: the record retires the range before the allocation is freed or reshaped.
                let new = || Arc::new(unsafe { BackingRange::new(adapter.clone(), piece, 0..0) });
                Arc::clone(record.exported.get_or_init(new))
            })
        });
        let range = range.ok_or(INVALID_ARGUMENT)?;
        let bytes = address..range.addresses().end;
        Export::new(&[range], bytes).map_err(|error| status::of_ipc(error, status::of_provider))
    }

    pub(super) fn open(&self, handle: &IpcHandle) -> Result<Import> {
        self.importer.open(handle).map_err(|error| status::of_ipc(error, status::of_provider))
    }

    /// Tries again to close what `provider`, or the driver behind it, has refused to.
    pub(crate) fn trim(&self, provider: &Provider) {
        let _call = ProviderCall::enter();
        self.importer.trim();
        provider.builtin().inspect(|builtin| builtin.trim_imports());
    }
}

/// A UMF provider that has only IPC. Its handles have `driver_len` bytes.
struct IpcAdapter {
    provider: Provider,
    info: ProviderInfo,
    driver_len: usize,
    opened: Arc<Tracker>,
}

impl IpcAdapter {
    /// Runs `call` on a copy of a handle that is aligned for any struct, and returns that copy.
    fn on_copy<T>(
        &self,
        bytes: &[u8],
        call: impl FnOnce(*mut u8) -> Result<T>,
    ) -> providers::Result<(T, Vec<u8>)> {
        if bytes.len() != self.driver_len {
            return Err(status::to_provider_error(INVALID_ARGUMENT));
        }
        let mut words = vec![0_u128; bytes.len().div_ceil(size_of::<u128>()).max(1)];
        // SAFETY: the words are at least that many bytes.
        let copy =
            unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), bytes.len()) };
        copy.copy_from_slice(bytes);
        Ok((call(copy.as_mut_ptr()).map_err(status::to_provider_error)?, copy.to_vec()))
    }
}

fn only_ipc() -> ProviderError {
    ProviderError::new(ErrorKind::Unsupported, "this provider only shares memory")
}

// SAFETY: it makes no allocations.
unsafe impl MemoryProvider for IpcAdapter {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, _: usize, _: usize) -> providers::Result<Allocation> {
        Err(only_ipc())
    }

    unsafe fn free(&self, _: Allocation) -> providers::Result<()> {
        Err(only_ipc())
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(self)
    }
}

impl Ipc for IpcAdapter {
    unsafe fn export(&self, piece: Piece) -> providers::Result<DriverIpcHandle> {
        let range = piece.range();
        // SAFETY: the caller promises a live allocation, and the copy has room for a handle.
        let get = |out| unsafe { self.provider.get_ipc_handle(range.start, range.len(), out) };
        let ((), bytes) = self.on_copy(&vec![0; self.driver_len], get)?;
        Ok(DriverIpcHandle::new(bytes))
    }

    unsafe fn retract(&self, driver_handle: &DriverIpcHandle) {
        // SAFETY: the caller promises a handle of this provider. There is nobody to tell of failure.
        let _ =
            self.on_copy(&driver_handle.bytes, |it| unsafe { self.provider.put_ipc_handle(it) });
    }

    unsafe fn open(
        &self,
        driver_handle: &DriverIpcHandle,
        len: usize,
    ) -> providers::Result<Allocation> {
        // SAFETY: the caller promises a handle of such a provider.
        let open = |handle| unsafe { self.provider.open_ipc_handle(handle) };
        let address = self.on_copy(&driver_handle.bytes, open)?.0;
        self.opened.add(address, len);
        Ok(Allocation { address, len, handle: 0 })
    }

    unsafe fn close(&self, opened: Allocation) -> providers::Result<()> {
        // It goes first, since the address may be opened again at once.
        let record = self.opened.take(opened.address);
        // SAFETY: the caller's promise is the same.
        let closed = unsafe { self.provider.close_ipc_handle(opened.address, opened.len) };
        closed
            .inspect_err(|_| record.into_iter().for_each(|it| self.opened.restore(it)))
            .map_err(status::to_provider_error)
    }
}
