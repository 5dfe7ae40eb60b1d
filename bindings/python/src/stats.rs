//! `usmpool.Stats`.

#![forbid(unsafe_code)]

use pyo3::prelude::*;
use usmpool::PoolStats;

/// Sums over kinds and devices, in bytes. Each has peaks of its own, so their sum is an upper bound.
#[pyclass(frozen, eq, get_all, module = "usmpool")]
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Stats {
    /// What the live blocks take, after rounding.
    used: usize,
    /// The most that `used` has been.
    peak_used: usize,
    /// What is held from the driver.
    reserved: usize,
    /// The most that `reserved` has been.
    peak_reserved: usize,
    /// Wholly free slabs, granules and segments.
    idle: usize,
    /// Free blocks in thread caches.
    cached: usize,
    /// Freed blocks that wait for queued work.
    pending: usize,
    /// The number of live blocks.
    live_blocks: usize,
    /// Host memory spent on bookkeeping.
    metadata: usize,
    /// The number of calls that asked the driver for memory.
    driver_allocations: u64,
    /// The number of calls that allocated, freed, mapped or unmapped.
    driver_calls: u64,
}

impl Stats {
    pub(crate) fn plus(self, more: &PoolStats) -> Self {
        Self {
            used: self.used + more.used,
            peak_used: self.peak_used + more.peak_used,
            reserved: self.reserved + more.reserved,
            peak_reserved: self.peak_reserved + more.peak_reserved,
            idle: self.idle + more.idle,
            cached: self.cached + more.cached,
            pending: self.pending + more.pending,
            live_blocks: self.live_blocks + more.live_blocks,
            metadata: self.metadata + more.metadata,
            driver_allocations: self.driver_allocations + more.calls.allocations(),
            driver_calls: self.driver_calls + more.calls.total(),
        }
    }
}

#[pymethods]
impl Stats {
    fn __repr__(&self) -> String {
        format!("{self:?}").replace(" { ", "(").replace(": ", "=").replace(" }", ")")
    }
}
