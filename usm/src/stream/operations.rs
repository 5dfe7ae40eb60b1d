//! Asynchronous copies and fills by bare pointer.

use usmpool_pools::{Scope, UseExtent};
use usmpool_providers::{DriverStream, ProviderError};

use super::Stream;
use crate::context::{check_disjoint, check_pattern};
use crate::{Result, UsmPtr};

/// Each call returns once its work is queued. A range that does not lie inside one live block of the
/// context is an error. The blocks may be freed at any time afterwards, in any way: their memory
/// waits for the work.
impl Stream {
    /// Queues a copy between two ranges that do not overlap.
    ///
    /// # Safety
    ///
    /// Neither block is freed during the call. Until the copy has finished, nothing that is not
    /// ordered with it writes `src` or uses `dst`.
    pub unsafe fn copy(&self, dst: UsmPtr, src: UsmPtr, len: usize) -> Result<()> {
        check_disjoint(dst.address(), src.address(), len)?;
        // SAFETY: the ranges are checked and kept, and the caller vouches for their use.
        unsafe {
            self.queue(
                [dst, src],
                None,
                len,
                |driver| driver.copy(dst.address(), src.address(), len),
                || self.context().copy(dst, src, len),
            )
        }
    }

    /// Queues a copy from any host memory. A driver may block unless that memory is pinned.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). Also, `src` stays valid until the copy has finished, unless it
    /// lies in a pool's block.
    pub unsafe fn write(&self, dst: UsmPtr, src: *const [u8]) -> Result<()> {
        let (address, len) = (src.cast::<u8>().expose_provenance(), src.len());
        check_disjoint(dst.address(), address, len)?;
        // SAFETY: `dst` is checked and kept, and the caller vouches for the rest.
        unsafe {
            let now = || self.context().write(dst, &*src);
            self.queue(
                [dst],
                Some(address),
                len,
                |driver| driver.copy(dst.address(), address, len),
                now,
            )
        }
    }

    /// Queues a copy to any host memory. A driver may block unless that memory is pinned.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy). Also, `dst` stays valid until the copy has finished, unless it
    /// lies in a pool's block.
    pub unsafe fn read(&self, dst: *mut [u8], src: UsmPtr) -> Result<()> {
        let (address, len) = (dst.cast::<u8>().expose_provenance(), dst.len());
        check_disjoint(address, src.address(), len)?;
        // SAFETY: `src` is checked and kept, and the caller vouches for the rest.
        unsafe {
            let now = || self.context().read(&mut *dst, src);
            self.queue(
                [src],
                Some(address),
                len,
                |driver| driver.copy(address, src.address(), len),
                now,
            )
        }
    }

    /// Queues a fill of `len` bytes, a multiple of the pattern's length.
    ///
    /// # Safety
    ///
    /// The block is not freed during the call. Until the fill has finished, nothing that is not
    /// ordered with it uses the range.
    pub unsafe fn fill(&self, dst: UsmPtr, len: usize, pattern: &[u8]) -> Result<()> {
        check_pattern(len, pattern)?;
        // SAFETY: the range is checked and kept, and the caller vouches for its use.
        unsafe {
            let now = || self.context().fill(dst, len, pattern);
            self.queue([dst], None, len, |driver| driver.fill(dst.address(), len, pattern), now)
        }
    }

    /// Checks `len` bytes at each pointer, then does the work `later` or, with no queue, `now`.
    /// `host_side` is any host memory, which may be a block of any pool in the process.
    fn queue<const N: usize>(
        &self,
        pointers: [UsmPtr; N],
        host_side: Option<usize>,
        len: usize,
        later: impl FnOnce(&dyn DriverStream) -> std::result::Result<(), ProviderError>,
        now: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let blocks = pointers.map(|ptr| self.context().block_around(ptr, len));
        if let Some(error) = blocks.iter().find_map(|block| block.as_ref().err()) {
            return Err(error.clone());
        }
        let queue = match &self.0.queue {
            _ if len == 0 => return Ok(()),
            Some(queue) => queue,
            None => return now(),
        };
        queue.notice_capture()?;
        let outcome = later(queue.driver());
        // Also after an error, since a part of the work may be queued.
        host_side.map(|address| Scope::default().record_use(address, queue, UseExtent::Queued));
        for block in blocks.iter().flatten() {
            self.note_use(&block.pool, block.memory, block.base, UseExtent::Queued)?;
        }
        Ok(outcome?)
    }
}
