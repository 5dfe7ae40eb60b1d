//! What a replay reports, as plain data.

use std::time::Duration;

use usmpool_pools::PoolStats;

use crate::trace::{Event, Op};

/// The outcome of a replay, or of its events so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Allocations and frees.
    pub events: u64,
    /// Allocations.
    pub allocations: u64,
    /// The bytes of the live blocks, as they were asked for.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: usize,
    /// The time spent on the events, without reading them or reporting progress.
    pub elapsed: Duration,
    /// Whether blocks were verified. If so, `elapsed` includes writing and checking their tags.
    pub verified: bool,
    /// The statistics of the pool that served the events. They count from that pool's creation, so
    /// only a new pool gives the figures of the trace alone.
    pub stats: PoolStats,
    /// The most host memory spent on bookkeeping after any batch of events, the pointer map included.
    pub peak_metadata_bytes: usize,
    /// The pointer map's part of that. All pools of the process share the map.
    pub pointer_map_bytes: usize,
}

impl Report {
    /// The mean time of an event, unless there was none.
    pub fn ns_per_event(&self) -> Option<f64> {
        (self.events > 0).then(|| self.elapsed.as_nanos() as f64 / self.events as f64)
    }

    /// Peak reserved bytes over peak live bytes, unless nothing was allocated.
    pub fn footprint_ratio(&self) -> Option<f64> {
        (self.peak_live_bytes > 0)
            .then(|| self.stats.peak_reserved as f64 / self.peak_live_bytes as f64)
    }

    /// Counts an event that has been replayed.
    pub(super) fn count(&mut self, event: &Event) {
        self.events += 1;
        match event.op {
            Op::Alloc => {
                self.allocations += 1;
                self.live_bytes += event.size;
                self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
            }
            Op::Free => self.live_bytes -= event.size,
        }
    }

    pub(super) fn observe(&mut self, stats: PoolStats, pointer_map_bytes: usize) {
        if stats.metadata + pointer_map_bytes > self.peak_metadata_bytes {
            self.peak_metadata_bytes = stats.metadata + pointer_map_bytes;
            self.pointer_map_bytes = pointer_map_bytes;
        }
        self.stats = stats;
    }
}
