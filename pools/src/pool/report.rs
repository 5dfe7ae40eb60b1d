//! Counting used bytes, and gathering statistics.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Core;
use super::debug::Debugger;
use super::pending::Retired;
use crate::cache::{Tally, ThreadCache};
use crate::class::Class;
use crate::large::{LargePool, Placed};
use crate::map::Span;
use crate::source::Extent;
use crate::{ClassStats, PoolStats};

/// The bytes of live chunks and direct blocks, less what threads have tallied since their last slow
/// path. The large-block pool counts its own. Aligned to keep writes away from what the fast path reads.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Usage {
    used: AtomicIsize,
    peak: AtomicIsize,
}

impl Usage {
    /// Adds a tally that was run up while large blocks took `large` bytes.
    #[inline]
    fn add(&self, tally: Tally, large: isize) {
        self.add_reaching(tally.net(), tally.high.wrapping_add(large));
    }

    #[inline]
    fn add_reaching(&self, net: isize, high: isize) {
        let before = match net {
            0 => self.used.load(Relaxed),
            net => self.used.fetch_add(net, Relaxed),
        };
        let high = before.wrapping_add(high);
        if high > self.peak.load(Relaxed) {
            self.peak.fetch_max(high, Relaxed);
        }
    }
}

impl Core {
    #[inline]
    pub(super) fn note_allocated(&self, bytes: usize) {
        let mut tally = self.caches.take_tally().unwrap_or_default();
        tally.add(bytes);
        self.usage.add(tally, self.large_used());
    }

    #[inline]
    pub(super) fn note_freed(&self, bytes: usize) {
        let mut tally = self.caches.take_tally().unwrap_or_default();
        tally.subtract(bytes);
        self.usage.add(tally, self.large_used());
    }

    #[inline]
    pub(super) fn note_placed(&self, block: Placed) -> usize {
        self.note_large(block.len.cast_signed());
        block.address
    }

    /// Keeps the peak right after the large-block pool's count has changed by `change`.
    #[inline]
    pub(super) fn note_large(&self, change: isize) {
        let (tally, large) = (self.caches.take_tally().unwrap_or_default(), self.large_used());
        let high = tally.high.wrapping_sub(change).max(tally.net());
        self.usage.add_reaching(tally.net(), high.wrapping_add(large));
    }

    #[inline]
    fn large_used(&self) -> isize {
        self.large.as_ref().map_or(0, |large| large.used().cast_signed())
    }

    pub(super) fn idle_slab_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.slabs.lock().empty_bytes).sum()
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let mut stats = PoolStats { metadata: size_of::<Self>(), ..PoolStats::default() };
        // Pending chunks by class number.
        let mut pending = BTreeMap::<usize, usize>::new();
        self.for_each_pending(|block| {
            stats.pending += block.size();
            if let Retired::Chunk(chunk) = block {
                *pending.entry(chunk.span.class()).or_default() += 1;
            }
        });
        self.caches.with_all(|caches| {
            // Those that only freed go first, so that the sum never overshoots on its way.
            caches.sort_unstable_by_key(|cache| cache.tally.net());
            for cache in caches.iter_mut() {
                self.usage.add(std::mem::take(&mut cache.tally), self.large_used());
                stats.metadata += cache.heap_bytes();
            }
            for class in self.classes.iter() {
                let pending = pending.remove(&(class.number as usize)).unwrap_or(0);
                add_class(&mut stats, class, caches, pending);
            }
        });
        stats.classes.sort_unstable_by_key(|class| (class.size, class.slab_alignment));

        let large = self.large.as_ref().map(LargePool::totals).unwrap_or_default();
        let direct = self.direct.lock();
        stats.live_blocks +=
            large.live_blocks + direct.len().saturating_sub(pending.values().sum());
        stats.pending += large.pending + self.source.owed();
        stats.idle += large.idle;
        stats.metadata += large.heap_bytes
            + direct.capacity() * size_of::<(&Span, Extent)>()
            + direct.iter().map(|(_, (span, _))| span.heap_bytes()).sum::<usize>();
        stats.reserved = self.source.reserved();
        stats.peak_reserved = self.source.peak_reserved().max(stats.reserved);
        let bytes = |count: isize| usize::try_from(count).unwrap_or(0);
        stats.used = bytes(self.usage.used.load(Relaxed) + self.large_used()).min(stats.reserved);
        stats.peak_used =
            bytes(self.usage.peak.load(Relaxed)).clamp(stats.used, stats.peak_reserved);
        stats.calls = self.source.calls();
        stats.faults = self.debugger().map_or(0, Debugger::faults);
        stats
    }
}

fn add_class(stats: &mut PoolStats, class: &Class, caches: &[&mut ThreadCache], pending: usize) {
    let magazines = || caches.iter().filter_map(|cache| cache.magazines.get(class.number as usize));
    let slabs = class.slabs.lock();
    let cached: usize = magazines().map(|magazine| magazine.len()).sum();
    let counts = ClassStats {
        size: class.size,
        slab_alignment: class.slab_align,
        allocations: slabs.allocations + magazines().map(|it| it.allocations).sum::<u64>(),
        live: slabs.out.saturating_sub(cached + pending),
        cached,
        slabs: slabs.count(),
        empty_slabs: slabs.empty(),
        slabs_created: slabs.created,
        peak_slabs_in_use: slabs.peak_in_use,
        peak_empty_slabs: slabs.peak_empty,
    };
    stats.live_blocks += counts.live;
    stats.cached += cached * class.size;
    stats.idle += slabs.empty_bytes;
    stats.metadata += size_of::<Class>() + slabs.heap_bytes();
    if counts.allocations > 0 {
        stats.classes.push(counts);
    }
}
