//! The coalescing pool behind the size classes.
//!
//! Placement and backing are separate. A block goes to the best-fitting hole, whether or not that
//! has memory behind it. With virtual memory, the slots under it are then filled, with idle granules
//! from elsewhere before new ones. Without, every region is a segment from the provider.
//!
//! `arena` is held only for arithmetic. `growth` is held across provider calls, so frees, and
//! allocations that fit, never wait for a driver.

mod arena;
mod backlog;
mod books;
mod granules;
mod growth;
mod pending;
mod placement;
mod region;
mod streak;
mod survey;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::ReentrantMutex;
use usmpool_providers::ProviderError;

pub(crate) use placement::NodeKey;

use crate::class::{MAX_SIZE, smallest_class};
use crate::map::{self, Owner, Span};
use crate::nesting::Nesting;
use crate::source::{Holding, Source};
use crate::util::{align_up, floor_pow2};
use crate::{Block, IdleLimit, PoolError, PoolParams};
use arena::{Arena, Idle};
use books::Books;
use granules::Eligible;
use placement::Zone;
use region::Backing;

/// The smallest granule, and the unit of segments: a huge page on CPUs and GPUs alike.
const GRANULE: usize = 2 << 20;

/// A request, rounded for the large-block pool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    size: usize,
    align: usize,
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

/// What [`LargePool::totals`] reports.
#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) live_blocks: usize,
    pub(crate) idle: usize,
    pub(crate) pending: usize,
    pub(crate) heap_bytes: usize,
}

pub(crate) struct LargePool {
    arena: Books,
    live_bytes: Arc<AtomicUsize>,
    /// Reentrant, so that a provider that calls back into the pool is noticed and not deadlocked.
    growth: ReentrantMutex<RefCell<()>>,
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

impl LargePool {
    /// Requests of up to `classes_end` bytes are served elsewhere, unless their alignment is larger.
    pub(crate) fn new(
        source: Arc<Source>,
        idle_limit: IdleLimit,
        owner: Owner,
        params: &PoolParams,
        classes_end: usize,
    ) -> Self {
        let unit = smallest_class(params, &source.info);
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
            arena: Books::new(arena),
            alignment: unit.min(source.info.alignment).max(source.info.cache_line),
            growth: ReentrantMutex::default(),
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
    #[inline]
    pub(crate) fn try_alloc(&self, request: Request) -> Option<Placed> {
        self.arena.place(request, &self.idle_limit)
    }

    /// Frees the block at `address` in the region `span`, and returns its length. A marked block
    /// is left as it is, and gives `None`.
    #[inline]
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

    pub(crate) fn idle(&self) -> usize {
        self.arena.lock().idle
    }

    pub(crate) fn totals(&self) -> Totals {
        let arena = self.arena.lock();
        Totals {
            live_blocks: arena.live_blocks,
            idle: arena.idle,
            pending: arena.placement.backlog.bytes,
            heap_bytes: arena.heap_bytes(),
        }
    }

    /// Leaves every region to be given back, whatever is live in it.
    pub(crate) fn abandon(&mut self) {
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

    /// Gives back what `next` takes out of the books, until it returns `None`.
    fn shed(&self, next: impl Fn(&mut Arena) -> Option<Idle>) -> Result<(), ProviderError> {
        // Checked first: a callback may not wait for a thread that is inside the driver.
        if !self.source.may_give_back() {
            return Ok(());
        }
        // Under another pool's growth lock, waiting for this one could deadlock.
        let growth =
            if Nesting::depth() > 1 { self.growth.try_lock() } else { Some(self.growth.lock()) };
        let Some(Ok(_exclusive)) = growth.as_ref().map(|it| it.try_borrow_mut()) else {
            return Ok(());
        };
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

    /// Takes idle memory out of the books, unless it may not go back now.
    fn take(&self, next: impl FnOnce(&mut Arena) -> Option<Idle>) -> Option<Idle> {
        let mut arena = self.arena.lock();
        let idle = self.source.may_give_back().then(|| next(&mut arena)).flatten();
        arena.charge(&self.idle_limit);
        idle
    }

    /// Unmaps a granule and returns it, or gives a region back.
    fn detach(&self, idle: Idle) -> Result<Option<usmpool_providers::Granule>, ProviderError> {
        match idle {
            Idle::Granule(mut granule, slot) => match self.source.unmap(&mut granule, slot.address)
            {
                Ok(()) => Ok(Some(granule)),
                Err(error) => {
                    self.arena.lock().restore(granule, slot);
                    Err(error)
                }
            },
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
