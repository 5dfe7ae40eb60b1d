//! What a replay reports, as plain data.

use std::time::Duration;

use usmpool_pools::{PoolStats, pointer_map_bytes};

use super::targets::Targets;
use crate::Result;
use crate::config::PoolKind;
use crate::trace::{Event, Op};

/// The outcome of a replay, or of its events so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Allocations, frees and synchronisations.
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
    /// only a new pool gives the figures of the trace alone. For several [`pools`](Self::pools),
    /// each figure is their sum, peaks included, and their classes follow one another.
    pub stats: PoolStats,
    /// One entry for each kind and device of the trace.
    pub pools: Vec<PoolReport>,
    /// The most host memory spent on bookkeeping after any batch of events, the pointer map included.
    pub peak_metadata_bytes: usize,
    /// The pointer map's part of that. All pools of the process share the map.
    pub pointer_map_bytes: usize,
}

/// The part of a [`Report`] for one kind of memory on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolReport {
    /// The kind.
    pub kind: PoolKind,
    /// The device's number in the trace, or `None` for host memory.
    pub device: Option<usize>,
    /// The most bytes live at once, as they were asked for.
    pub peak_live_bytes: usize,
    /// The statistics of its pool.
    pub stats: PoolStats,
}

/// The live bytes of one pool.
#[derive(Clone, Copy, Default)]
pub(super) struct LiveBytes {
    current: usize,
    peak: usize,
}

impl LiveBytes {
    pub(super) fn is_used(&self) -> bool {
        self.peak > 0
    }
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

    /// Counts an event that has been replayed, here and for its pool.
    pub(super) fn count(&mut self, event: &Event, pool: &mut LiveBytes) {
        self.events += 1;
        match event.op {
            Op::Alloc => {
                self.allocations += 1;
                self.live_bytes += event.size;
                self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
                pool.current += event.size;
                pool.peak = pool.peak.max(pool.current);
            }
            Op::Free => {
                self.live_bytes -= event.size;
                pool.current -= event.size;
            }
            Op::Synchronize => {}
        }
    }

    pub(super) fn observe(&mut self, targets: &Targets, live: &[LiveBytes]) -> Result<()> {
        self.pools.clear();
        for (target, live) in targets.all.iter().zip(live) {
            if live.is_used() || self.allocations == 0 {
                self.pools.push(PoolReport {
                    kind: target.memory.pool_kind(),
                    device: targets.trace_device(target),
                    peak_live_bytes: live.peak,
                    stats: targets.pool_of(target)?.stats(),
                });
            }
        }
        self.stats = PoolStats::default();
        self.pools.iter().for_each(|pool| add(&mut self.stats, &pool.stats));
        let map = pointer_map_bytes();
        if self.stats.metadata + map > self.peak_metadata_bytes {
            self.peak_metadata_bytes = self.stats.metadata + map;
            self.pointer_map_bytes = map;
        }
        Ok(())
    }
}

fn add(sum: &mut PoolStats, part: &PoolStats) {
    sum.used += part.used;
    sum.peak_used += part.peak_used;
    sum.reserved += part.reserved;
    sum.peak_reserved += part.peak_reserved;
    sum.idle += part.idle;
    sum.cached += part.cached;
    sum.pending += part.pending;
    sum.live_blocks += part.live_blocks;
    sum.metadata += part.metadata;
    sum.calls += part.calls;
    sum.classes.extend(&part.classes);
}
