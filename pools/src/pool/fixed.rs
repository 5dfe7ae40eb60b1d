//! A pool over a range that the user supplies.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use usmpool_providers::{Allocation, ErrorKind, MemoryProvider, ProviderError, ProviderInfo};

use super::Pool;
use crate::util::align_up;
use crate::{IdleLimit, PoolError, PoolOptions};

/// Lends its whole range to the first request that fits.
struct FixedRange {
    info: ProviderInfo,
    range: Allocation,
    is_lent: AtomicBool,
}

// SAFETY: there is one allocation at a time, and `Pool::over_range`'s caller vouches for the range.
unsafe impl MemoryProvider for FixedRange {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, _align: usize) -> Result<Allocation, ProviderError> {
        if size <= self.range.len && !self.is_lent.swap(true, Acquire) {
            return Ok(self.range);
        }
        let message = format!("the fixed range of {} bytes has no more room", self.range.len);
        Err(ProviderError::new(ErrorKind::OutOfMemory, message))
    }

    unsafe fn free(&self, _allocation: Allocation) -> Result<(), ProviderError> {
        self.is_lent.store(false, Release);
        Ok(())
    }
}

impl Pool {
    /// Creates a pool that serves every request from the `len` bytes at `address`, which `info`
    /// describes. The range is one segment of the large-block pool, so `options` cannot turn that
    /// off, limit the poolable size or limit idle bytes.
    ///
    /// # Safety
    ///
    /// The range stays valid, as `info` describes it, and is the pool's alone while the pool lives.
    pub unsafe fn over_range(
        address: usize,
        len: usize,
        mut info: ProviderInfo,
        options: impl Into<PoolOptions>,
    ) -> Result<Self, PoolError> {
        let mut options = options.into().idle_limit(IdleLimit::default());
        options.params.large_blocks = true;
        options.params.max_poolable_size = usize::MAX;
        options.validate(&info)?;
        info.alignment = info.alignment.max(info.cache_line);
        let start = align_up(address, info.alignment);
        let len = address
            .checked_add(len)
            .and_then(|end| end.checked_sub(start))
            .filter(|&len| {
                start >= address && len >= options.params.min_bucket_size.max(info.alignment)
            })
            .ok_or(PoolError::InvalidSettings("the fixed range is too short, or wraps around"))?;
        (info.max_alignment, info.min_page_size) = (info.alignment, 1);
        (info.max_allocation, info.total_memory) = (len, Some(len));
        let range = Allocation { address: start, len, handle: 0 };
        Self::new(Arc::new(FixedRange { info, range, is_lent: AtomicBool::new(false) }), options)
    }
}
