//! Exporting blocks, and keeping their memory in place meanwhile.

use std::sync::Arc;

use usmpool_pools::{Hold, PoolError};
use usmpool_providers::Ipc;
use usmpool_providers::sharing::{Export, Tracked};

use super::{DmaBufSegment, IpcHandle};
use crate::error::{check_range, unsupported};
use crate::{Config, Context, Error, Memory, PoolDescriptor, Result, UsmBlock, UsmPool, UsmPtr};

/// Keeps a block's memory from being reused, moved or given back.
#[derive(Debug)]
struct Held {
    _hold: Hold,
    _pool: UsmPool,
}

/// A block that other processes may open. Until this is dropped, the block's memory is not reused,
/// moved or given back, even if the block is freed. Then its handle is stale.
#[derive(Debug)]
pub struct IpcExport {
    // First, so that the handle is stale before the memory can be reused.
    export: Export,
    _held: Held,
}

impl IpcExport {
    /// What to give to the other process.
    pub fn handle(&self) -> &IpcHandle {
        self.export.handle()
    }
}

/// A range of a block as dma-bufs. Until this is dropped, the block's memory is not reused, moved
/// or given back, even if the block is freed.
#[derive(Debug)]
pub struct DmaBufExport {
    segments: Vec<DmaBufSegment>,
    _held: Held,
}

impl DmaBufExport {
    /// The descriptors and offsets, in the order of their addresses. There is one, unless the
    /// range spans granules on HIP. With `vmm=off` none does.
    pub fn segments(&self) -> &[DmaBufSegment] {
        &self.segments
    }
}

impl UsmPool {
    /// Exports a live block of this pool, from `ptr` to its end, to other processes. It first waits
    /// for the block's queued copies and fills.
    ///
    /// An importer can reach the block's neighbours too. See [`Context::alloc_isolated`].
    pub fn export_ipc(&self, ptr: UsmPtr) -> Result<IpcExport> {
        let (tracked, rest, held) = self.hold(ptr)?;
        Ok(IpcExport { export: tracked.export(ptr.address()..ptr.address() + rest)?, _held: held })
    }

    /// Exports `len` bytes of a live block of this pool to other devices.
    pub fn export_dma_buf(&self, ptr: UsmPtr, len: usize) -> Result<DmaBufExport> {
        let (tracked, rest, held) = self.hold(ptr)?;
        check_range(0, len, rest)?;
        if len == 0 {
            return Err(Error::InvalidArgument("a dma-buf cannot be empty"));
        }
        // SAFETY: the range lies in a block that is held.
        let segments = unsafe { tracked.export_dma_buf(ptr.address()..ptr.address() + len) }?;
        Ok(DmaBufExport { segments, _held: held })
    }

    /// Holds the block around `ptr`. Also returns its adaptor, and its bytes from `ptr` on.
    fn hold(&self, ptr: UsmPtr) -> Result<(Arc<Tracked>, usize, Held)> {
        let (address, info) = (ptr.address(), self.0.context.pointer_info(ptr)?);
        if info.pool != *self {
            return Err(PoolError::WrongPool(address).into());
        }
        let pool = self.pool_for(info.memory)?;
        let tracked = self.0.trackers.of(pool).filter(|_| self.is_exportable());
        let tracked = tracked.ok_or_else(|| unsupported("the pool is not exportable"))?;
        // That includes the queued fill that clears a stream's new block.
        pool.wait_for_transfers(address)?;
        let hold = Hold::new();
        // Looked up again, since the block may have been another until it was held.
        let block = pool.hold(address, &hold).then(|| pool.block_at(address)).flatten();
        let block = block.ok_or(Error::UnknownPointer(address))?;
        Ok((tracked, block.base + block.size - address, Held { _hold: hold, _pool: info.pool }))
    }
}

impl Context {
    /// Allocates a zeroed block that has no neighbours, so that exporting it shows an importer
    /// nothing else. Export it through [its pool](UsmBlock::pool), which has no other block.
    ///
    /// It comes straight from the driver, rounded up to 2 MiB (to a page on `system`).
    pub fn alloc_isolated(&self, memory: Memory, size: usize) -> Result<UsmBlock> {
        let unpooled = PoolDescriptor::from(Config::default()).max_poolable_size(0);
        let mut descriptor = unpooled.exportable(true);
        descriptor.is_isolated = true;
        let pool = UsmPool::new(self, descriptor)?;
        let provider = pool.pool_for(memory)?.provider();
        let cannot = || unsupported(format!("{} memory cannot be isolated", provider.info().name));
        let unit = provider.ipc().and_then(Ipc::isolation).ok_or_else(cannot)?;
        let whole = size.checked_next_multiple_of(unit).ok_or(PoolError::SizeOverflow)?;
        let ptr = pool.alloc(memory, whole, 0)?;
        // SAFETY: the block is new, and long enough.
        Ok(unsafe { UsmBlock::from_ptr(&pool, memory, ptr, size) })
    }
}
