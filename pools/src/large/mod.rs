//! The coalescing pool behind the size classes.
//!
//! Placement and backing are separate. A block goes to the best-fitting hole, whether or not that
//! has memory behind it. With virtual memory, the slots under it are then filled, with idle granules
//! from elsewhere before new ones. Without, every region is a segment from the provider.
//!
//! The arena's lock is held only for arithmetic, and threads grow the pool side by side. So a call
//! waits for another's driver only if both need the same slot, or memory is short.

mod arena;
mod backlog;
mod best_fit;
mod granules;
mod growth;
mod locked;
mod pending;
mod region;
mod repeats;
mod snapshot;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;
use usmpool_providers::ProviderError;

pub(crate) use best_fit::NodeKey;
pub(crate) use locked::OnStream;

use crate::map::{self, Owner, Span};
use crate::params::MAX_SIZE;
use crate::source::{Holding, Source};
use crate::thread::ProviderCall;
use crate::util::{align_up, floor_pow2};
use crate::{Block, IdleLimit, PoolError, PoolParams, PoolStats};
use arena::{Arena, Idle};
use best_fit::Zone;
use granules::Eligible;
use locked::LockedArena;
use region::Backing;

/// The smallest granule, and the unit of segments: a huge page on CPUs and GPUs alike.
pub(crate) const GRANULE: usize = 2 << 20;

/// A request, rounded for the large-block pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) size: usize,
    pub(crate) align: usize,
    zone: Zone,
    /// Whether it is a user's block, which is freed by address.
    is_block: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub(crate) node: NodeKey,
    pub(crate) address: usize,
    pub(crate) len: usize,
}

pub(crate) struct LargeHeap {
    arena: LockedArena,
    live_bytes: Arc<AtomicUsize>,
    /// Shared by the threads that are in the provider. One that is short of memory takes it alone,
    /// so that none is on its way elsewhere. A provider's own use of a pool does not take it.
    growth: RwLock<()>,
    source: Arc<Source>,
    idle_limit: IdleLimit,
    owner: Owner,
    /// Every length is a multiple of this.
    unit: usize,
    /// Every block has this alignment.
    alignment: usize,
    /// No block is shorter.
    min_block: usize,
    /// No segment is shorter, unless memory is short.
    min_segment: usize,
    /// The narrowest granule, if virtual memory is used.
    granule: Option<usize>,
}

impl LargeHeap {
    /// Requests of up to `classes_end` bytes are served elsewhere, unless their alignment is larger.
    pub(crate) fn new(
        source: Arc<Source>,
        idle_limit: IdleLimit,
        owner: Owner,
        params: &PoolParams,
        classes_end: usize,
    ) -> Self {
        let unit = params.smallest_class(&source.info);
        let min_segment = params
            .slab_min_size
            .min(floor_pow2(source.info.max_allocation))
            .clamp(GRANULE, MAX_SIZE);
        let memory = source.provider.virtual_memory().filter(|_| params.vmm);
        let granule = memory
            .map(|memory| memory.granularity().max(min_segment.next_power_of_two()))
            .filter(|&granule| granule.is_power_of_two() && granule <= source.info.max_allocation);
        let arena = Arena::default();
        Self {
            live_bytes: arena.live_bytes.clone(),
            arena: LockedArena::new(arena),
            alignment: unit.min(source.info.alignment).max(source.info.cache_line),
            growth: RwLock::default(),
            source,
            idle_limit,
            owner,
            unit,
            min_block: floor_pow2(classes_end).clamp(512, GRANULE).max(unit),
            min_segment,
            granule,
        }
    }

    /// The request for a user's block.
    #[inline]
    pub(crate) fn block(&self, size: usize, align: usize) -> Request {
        let size = align_up(size, self.unit).max(self.min_block);
        let align = if align <= self.alignment { 1 } else { align };
        Request { size, align, zone: Zone::Blocks, is_block: true }
    }

    /// The request for a slab. With virtual memory, slabs have an address range of their own: when
    /// they come and go depends on thread caches, which must not disturb where blocks are placed.
    pub(crate) fn slab(&self, len: usize, align: usize) -> Request {
        let zone = if self.granule.is_some() { Zone::Slabs } else { Zone::Blocks };
        Request { size: align_up(len, self.unit), align, zone, is_block: false }
    }

    /// Places a new request, if that takes no provider call.
    #[inline(always)]
    pub(crate) fn try_alloc(&self, request: Request) -> Option<Placed> {
        self.arena.place(request, &self.idle_limit)
    }

    /// Frees the block at `address` in the region `span`, and returns its length. A marked block
    /// is left as it is, and gives `None`.
    #[inline(always)]
    pub(crate) fn free(&self, span: &Span, address: usize) -> Result<Option<usize>, PoolError> {
        let freed = self.arena.free(span, address, &self.idle_limit)?;
        if freed.as_ref().is_some_and(|it| !it.is_within_idle_limit) {
            self.obey_idle_limit();
        }
        Ok(freed.map(|it| it.len))
    }

    /// Frees a slab, or a retired block.
    pub(crate) fn free_held(&self, node: NodeKey) {
        self.arena.lock().release(node);
        self.obey_idle_limit();
    }

    pub(crate) fn block_at(&self, span: &Span, address: usize) -> Option<Block> {
        self.arena.block_at(span, address)
    }

    /// Gives back idle memory until at most `keep` bytes are left, and then any bare address range.
    pub(crate) fn trim(&self, keep: usize) -> Result<(), ProviderError> {
        self.shed(|arena| match arena.idle > keep {
            true => arena.take_idle(Eligible::All, None),
            false => arena.take_bare_range(),
        })
    }

    /// Gives back what has been idle since the last call, down to `keep` idle and `floor` reserved.
    pub(crate) fn decay(&self, keep: usize, floor: usize) {
        // What the provider refuses stays idle, for a later call.
        let _ = self.shed(|arena| {
            let has_surplus = arena.idle > keep && self.source.reserved() > floor;
            has_surplus.then(|| arena.take_idle(Eligible::Stale, None)).flatten()
        });
        self.start_period();
    }

    /// Makes everything that is idle now count as stale.
    pub(crate) fn start_period(&self) {
        self.arena.lock().regions.iter_mut().for_each(|(_, region)| region.start_period());
    }

    pub(crate) fn largest_free_block(&self) -> usize {
        self.arena.lock().largest_free_block()
    }

    /// What the live blocks take.
    #[inline]
    pub(crate) fn used(&self) -> usize {
        self.live_bytes.load(Relaxed)
    }

    pub(crate) fn add_stats(&self, stats: &mut PoolStats) {
        let arena = self.arena.lock();
        stats.live_blocks += arena.live_blocks;
        stats.idle += arena.idle;
        stats.pending += arena.best_fit.backlog.bytes;
        stats.metadata += arena.heap_bytes();
    }

    /// Leaves every region to be given back, whatever is live in it.
    pub(crate) fn abandon(&self) {
        let arena = std::mem::take(&mut *self.arena.lock());
        self.idle_limit.refund(arena.charged);
        for (_, region) in arena.regions {
            map::unregister(region.span);
            match region.backing {
                Backing::Segment(segment) => self.source.owe(Holding::Extent(segment.extent)),
                Backing::Granules(granules) => {
                    for (granule, address) in granules.into_mapped() {
                        self.source.owe(Holding::MappedGranule(granule, address));
                    }
                    self.source.owe(Holding::Range(region.range.start, region.range.len()));
                }
            }
        }
    }

    #[cold]
    pub(crate) fn obey_idle_limit(&self) {
        if !self.arena.lock().charge(&self.idle_limit) {
            // What the provider refuses stays idle, and the next free tries again.
            let _ = self.shed(|arena| {
                let is_over = !arena.charge(&self.idle_limit);
                is_over.then(|| arena.take_idle(Eligible::All, None)).flatten()
            });
        }
    }

    /// Gives back what `next` takes out of the arena, until it returns `None`.
    fn shed(&self, next: impl Fn(&mut Arena) -> Option<Idle>) -> Result<(), ProviderError> {
        // Checked first: a callback may not wait for a thread that is inside the driver.
        if !self.source.may_give_back() {
            return Ok(());
        }
        let _growth = (!ProviderCall::is_under_way()).then(|| self.growth.read_recursive());
        self.shed_while_growing(next)
    }

    fn shed_while_growing(
        &self,
        next: impl Fn(&mut Arena) -> Option<Idle>,
    ) -> Result<(), ProviderError> {
        while let Some(idle) = self.take(&next) {
            if let Some(granule) = self.detach(idle)? {
                self.source.give_back(Holding::Granule(granule));
            }
        }
        Ok(())
    }

    /// Takes idle memory out of the arena, unless it may not go back now.
    fn take(&self, next: impl FnOnce(&mut Arena) -> Option<Idle>) -> Option<Idle> {
        let mut arena = self.arena.lock();
        let idle = self.source.may_give_back().then(|| next(&mut arena)).flatten();
        arena.charge(&self.idle_limit);
        idle
    }

    /// Unmaps a granule and returns it, or gives a region back.
    fn detach(&self, idle: Idle) -> Result<Option<usmpool_providers::Granule>, ProviderError> {
        match idle {
            Idle::Granule(mut granule, slot) => {
                let outcome = self.source.unmap(&mut granule, slot.address);
                let (kept, unmapped) =
                    if outcome.is_ok() { (None, Some(granule)) } else { (Some(granule), None) };
                self.arena.lock().end_transit(slot, kept);
                outcome.map(|()| unmapped)
            }
            Idle::Region(region) => {
                map::unregister(region.span);
                self.source.give_back(match region.backing {
                    Backing::Segment(segment) => Holding::Extent(segment.extent),
                    Backing::Granules(_) => Holding::Range(region.range.start, region.range.len()),
                });
                Ok(None)
            }
        }
    }
}
