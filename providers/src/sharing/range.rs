//! One piece of a provider's memory with its cached exports, and handles of bytes in such pieces.

use std::fmt;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::error::IpcError;
use super::export_table::{ExportTable, Lease};
use super::handle::{Attached, IpcHandle, Part};
use crate::traits::{
    DmaBuf, DriverIpcHandle, ErrorKind, Lock, MemoryProvider, NoCancel, NoCancelDrop, Piece,
    ProviderError,
};

type Result<T, E = ProviderError> = std::result::Result<T, E>;

/// An allocation, or a granule for as long as it stays in one place. It asks the driver for each
/// kind of export once.
pub struct BackingRange {
    id: u64,
    provider: Arc<dyn MemoryProvider>,
    piece: Piece,
    reservation: Range<usize>,
    /// `None` once it is retired.
    exports: Lock<Option<Cached>>,
}

#[derive(Default)]
struct Cached {
    ipc: Option<(Lease, DriverIpcHandle)>,
    dma_buf: Option<DmaBuf>,
}

pub(super) fn not_backed() -> ProviderError {
    ProviderError::new(ErrorKind::InvalidArgument, "the range has no memory behind it")
}

pub(super) fn lacks(provider: &dyn MemoryProvider, what: &str) -> ProviderError {
    let name = &provider.info().name;
    ProviderError::new(ErrorKind::Unsupported, format!("{name} memory has no {what}"))
}

impl BackingRange {
    /// `reservation` is the one that a granule is mapped in, and empty for an allocation.
    ///
    /// # Safety
    ///
    /// The piece is the provider's, and stays as it is until the range is retired or dropped.
    pub unsafe fn new(
        provider: Arc<dyn MemoryProvider>,
        piece: Piece,
        reservation: Range<usize>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, provider, piece, reservation, exports: Lock::new(Some(Cached::default())) }
    }

    /// A number that no other range of this process ever has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<usize> {
        self.piece.range()
    }

    pub(super) fn is_granule(&self) -> bool {
        matches!(self.piece, Piece::Granule { .. })
    }

    /// A dma-buf that holds all of it.
    pub fn dma_buf(&self) -> Result<DmaBufSegment> {
        let driver = self.provider.dma_bufs().ok_or_else(|| lacks(&*self.provider, "dma-buf"))?;
        let _no_cancel = NoCancel::enter();
        let mut exports = self.exports.lock()?;
        let cached = &mut exports.as_mut().ok_or_else(not_backed)?.dma_buf;
        let dma_buf = match cached {
            Some(dma_buf) => dma_buf,
            // SAFETY: the range is not retired, and cannot be while it is locked.
            None => cached.insert(unsafe { driver.export(self.piece) }?),
        };
        Ok(DmaBufSegment::new(dma_buf.clone(), self.addresses()))
    }

    /// Exports it if that has not been done.
    fn exported(&self) -> Result<(Part, DriverIpcHandle, Arc<ExportTable>), IpcError> {
        let driver = self.provider.ipc().ok_or_else(|| lacks(&*self.provider, "IPC"))?;
        let _no_cancel = NoCancel::enter();
        let mut exports = self.exports.lock()?;
        let cached = &mut exports.as_mut().ok_or_else(not_backed)?.ipc;
        let (lease, driver_handle) = match cached {
            Some(known) => known,
            None => {
                let lease = ExportTable::current_or_new()?.lease()?;
                // SAFETY: the piece stays as it is until `retire`, which retracts the driver handle.
                cached.insert((lease, unsafe { driver.export(self.piece) }?))
            }
        };
        let part = Part {
            lease: lease.id,
            range: self.addresses(),
            offset: driver_handle.offset,
            descriptor: driver_handle.descriptor.as_ref().map(AsRawFd::as_raw_fd),
            bytes: driver_handle.bytes.clone(),
        };
        Ok((part, driver_handle.clone(), Arc::clone(&lease.table)))
    }

    /// Ends its exports, before the memory goes or moves. Their handles become stale.
    pub fn retire(&self) {
        let _no_cancel = NoCancel::enter();
        let exported = self.exports.lock().ok().and_then(|mut exports| exports.take()?.ipc);
        if let (Some((lease, driver_handle)), Some(driver)) = (exported, self.provider.ipc()) {
            drop(lease);
            // SAFETY: the driver handle is this provider's, and has left the cache.
            unsafe { driver.retract(&driver_handle) };
        }
    }
}

impl Drop for BackingRange {
    fn drop(&mut self) {
        self.retire();
    }
}

impl fmt::Debug for BackingRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackingRange").field("id", &self.id).field("piece", &self.piece).finish()
    }
}

/// Addresses that lie one after the other in a dma-buf. It is [a descriptor](AsFd), which is
/// shared with a cache: duplicate it for anything that would close it.
#[derive(Clone, Debug)]
pub struct DmaBufSegment {
    descriptor: NoCancelDrop<Arc<OwnedFd>>,
    offset: u64,
    addresses: Range<usize>,
}

impl DmaBufSegment {
    pub(super) fn new(DmaBuf { descriptor, offset }: DmaBuf, addresses: Range<usize>) -> Self {
        Self { descriptor: descriptor.into(), offset, addresses }
    }

    /// Where the first of its addresses is in the dma-buf.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// The part that overlaps `wanted`, which has to overlap it.
    pub(super) fn within(mut self, wanted: &Range<usize>) -> Self {
        let start = wanted.start.max(self.addresses.start);
        self.offset += (start - self.addresses.start) as u64;
        self.addresses = start..wanted.end.min(self.addresses.end);
        self
    }
}

impl AsFd for DmaBufSegment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Bytes that other processes may open, until this is dropped or one of their ranges is retired.
pub struct Export {
    // First, so that the lease ends before the handle's descriptors can close.
    _lease: Lease,
    handle: IpcHandle,
}

impl Export {
    /// Exports `bytes`, which lie in `ranges`: one allocation, or a run of granules.
    pub fn new(ranges: &[Arc<BackingRange>], bytes: Range<usize>) -> Result<Self, IpcError> {
        let _no_cancel = NoCancel::enter();
        let first = ranges.first().ok_or_else(not_backed)?;
        let (table, info) = (first.exported()?.2, first.provider.info());
        let (lease, liveness) = (table.lease()?, &table.mapped.liveness);
        let own = [&*table.file, &liveness.pipe].map(|it| (it.as_raw_fd(), Arc::clone(it)));
        let mut attached = Attached { by_number: own.into(), pidfd: liveness.pidfd.clone() };
        let mut parts = Vec::new();
        for range in ranges {
            let (part, driver_handle, _) = range.exported()?;
            attached.by_number.extend(part.descriptor.zip(driver_handle.descriptor));
            parts.push(part);
        }
        let handle = IpcHandle {
            provider: info.name.clone(),
            kind: info.kind,
            process: table.process,
            token: table.mapped.token,
            table: table.file.as_raw_fd(),
            liveness_pipe: liveness.pipe.as_raw_fd(),
            lease: lease.id,
            bytes,
            reservation: first.reservation.clone(),
            parts,
            attached: attached.into(),
        };
        if !handle.is_coherent() {
            return Err(not_backed().into());
        }
        Ok(Self { _lease: lease, handle })
    }

    /// What to give to the other process.
    pub fn handle(&self) -> &IpcHandle {
        &self.handle
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.handle).finish()
    }
}
