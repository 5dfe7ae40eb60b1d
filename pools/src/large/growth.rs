//! Serving a request that needs the provider.

#![forbid(unsafe_code)]

use usmpool_providers::{ErrorKind, Granule};

use super::arena::{Idle, Slot};
use super::best_fit::{Fit, Zone};
use super::granules::{Eligible, Granules, SLOT_BITS};
use super::region::{Backing, Segment};
use super::{GRANULE, LargeHeap, NodeKey, Placed, Request};
use crate::error::Refusal;
use crate::map::{self, Role, SpanLayout};
use crate::source::Holding;
use crate::thread::{self, ProviderCall};
use crate::util::{LogBins, align_up, floor_pow2, wait_until};

/// The first address range of a zone. Each further one is four times all that is reserved.
const FIRST_RANGE: usize = 16 << 30;

/// Segments double the pool until they are this long, and then add this fraction of it.
const SEGMENT_DOUBLING_ENDS: usize = 16 << 20;
const SEGMENT_FRACTION: usize = 32;
/// The empty segment of one huge block is not pinned for less than this fraction of it.
const SMALLEST_SHARE: usize = 1024;

impl LargeHeap {
    /// Serves a request that [`try_alloc`](Self::try_alloc) could not. Under pressure, it settles
    /// for any room at all, or for a segment of just that size.
    pub(crate) fn grow(&self, request: Request, is_pressed: bool) -> Result<Placed, Refusal> {
        self.source.check_calls_allowed()?;
        self.arena.lock().best_fit.make_room()?;
        let outcome = {
            let may_wait = !ProviderCall::is_under_way();
            let _alone = (may_wait && is_pressed).then(|| self.growth.write());
            let _shared = (may_wait && !is_pressed).then(|| self.growth.read());
            if is_pressed { self.squeeze(request) } else { self.expand(request) }
        };
        let placed = outcome.and_then(|node| {
            let mut arena = self.arena.lock();
            if request.is_block {
                arena.index_or_release(node)?;
            }
            Ok(arena.deliver(node, request.is_block))
        });
        self.obey_idle_limit();
        placed
    }

    /// Reserves `bytes` and leaves them idle.
    pub(crate) fn prefill(&self, bytes: usize) -> Result<(), Refusal> {
        let piece = match self.granule {
            Some(_) => bytes,
            None => {
                self.source.info.max_allocation.saturating_sub(self.source.padding(self.alignment))
                    & !(self.unit.max(self.source.info.min_page_size) - 1)
            }
        };
        let mut held = Vec::new();
        let outcome = (0..bytes).step_by(piece.max(self.unit)).try_for_each(|done| {
            let request = Request { is_block: false, ..self.block(piece.min(bytes - done), 1) };
            let placed = match self.granule {
                Some(_) => self.grow(request, true)?.node,
                None => self.add_segment(request, request.size)?,
            };
            held.push(placed);
            Ok(())
        });
        held.into_iter().for_each(|node| self.free_held(node));
        self.arena.lock().repeats.restart();
        outcome
    }

    fn squeeze(&self, request: Request) -> Result<NodeKey, Refusal> {
        let mut arena = self.arena.lock();
        if let Some(fit) = arena.find_backed(request) {
            return Ok(arena.hold(fit, request.size));
        }
        drop(arena);
        match self.expand(request) {
            Err(refusal) if refusal.is_exhaustion() => {
                // Slots round a block up at both ends, so a plain allocation may still fit.
                self.shed_while_growing(|arena| arena.take_idle(Eligible::All, None))?;
                if request.size > self.source.info.max_allocation {
                    return Err(refusal);
                }
                self.add_segment(request, request.size)
            }
            outcome => outcome,
        }
    }

    fn expand(&self, request: Request) -> Result<NodeKey, Refusal> {
        if let Some(node) = self.hold_best_fit(request)? {
            return self.fill_slots(node, request);
        }
        let fits_device = self.source.info.total_memory.is_none_or(|total| request.size <= total);
        // A block far into its range would have a wide slot, and a long index of starts below it.
        if let Some(granule) = self.granule.filter(|_| fits_device && request.align <= FIRST_RANGE)
            && self.add_range(request, granule)?
            && let Some(node) = self.hold_best_fit(request)?
        {
            return self.fill_slots(node, request);
        }
        // An empty segment did not fit this request, so its memory is better spent on the new one.
        self.shed_while_growing(|arena| {
            arena.take_idle(Eligible::UnusedIn(arena.repeats.run()), None)
        })?;
        self.add_segment(request, self.segment_len(request))
    }

    fn hold_best_fit(&self, request: Request) -> Result<Option<NodeKey>, Refusal> {
        let mut arena = self.arena.lock();
        let Some(fit) = arena.best_fit.find(request.zone, request.size, request.align) else {
            return Ok(None);
        };
        let backing = &arena.region_of(fit.hole).backing;
        if matches!(backing, Backing::Segment(it) if !it.accepts(request.size)) {
            return Ok(None);
        }
        if let Backing::Granules(granules) = backing {
            // Spares the driver calls that a limit would make useless.
            let missing =
                granules.unmapped_bytes(granules.under(&(fit.start..fit.start + request.size)));
            if missing > self.source.headroom().saturating_add(arena.idle) {
                return Err(Refusal::Limit);
            }
        }
        if request.zone == Zone::Slabs {
            let reach = fit.start - arena.region_of(fit.hole).range.start + request.size;
            arena.repeats.observe_slabs(reach);
        }
        Ok(Some(arena.hold(fit, request.size)))
    }

    /// Puts memory behind all of a held node, or frees the node.
    fn fill_slots(&self, node: NodeKey, request: Request) -> Result<NodeKey, Refusal> {
        let mut granules = GranuleSource { pool: self, credit: 0, is_pressed: false };
        let mut missing = self.missing_slots(node).into_iter();
        let outcome =
            missing.try_fold(true, |all, it| Ok(all && self.fill_slot(it, &mut granules)?));
        if !matches!(outcome, Ok(true)) {
            self.arena.lock().release(node);
        }
        outcome.and_then(|all| if all { Ok(node) } else { self.add_segment(request, request.size) })
    }

    /// Maps a granule, unless another thread does. Returns `false` if this thread is itself at work
    /// on the slot, and the provider has called back.
    fn fill_slot(
        &self,
        (slot, width): (Slot, usize),
        granules: &mut GranuleSource<'_>,
    ) -> Result<bool, Refusal> {
        let (own, mut arena) = (thread::current().index, self.arena.lock());
        while let Some(mover) = arena.mover_of(slot) {
            if mover == own {
                return Ok(false);
            }
            drop(arena);
            wait_until(|| self.arena.lock().mover_of(slot).is_none());
            arena = self.arena.lock();
        }
        if arena.regions[slot.region].is_backed(&(slot.address..slot.address + width)) {
            return Ok(true);
        }
        arena.begin_transit(slot);
        drop(arena);
        let mut mapped = None;
        let outcome = granules.granule(width).and_then(|mut granule| {
            let outcome = self.source.map(&mut granule, slot.address);
            match outcome {
                Ok(()) => mapped = Some(granule),
                Err(_) => self.source.give_back(Holding::Granule(granule)),
            }
            Ok(outcome?)
        });
        self.arena.lock().end_transit(slot, mapped);
        outcome.map(|()| true)
    }

    /// The slots under a node that have no granule, with their widths.
    fn missing_slots(&self, node: NodeKey) -> Vec<(Slot, usize)> {
        let arena = self.arena.lock();
        let node = &arena.best_fit.nodes[node];
        let region = node.region as usize;
        let Backing::Granules(granules) = &arena.regions[region].backing else { return Vec::new() };
        let missing = granules.under(&node.range()).filter(|&it| !granules.all_mapped(it..it + 1));
        let addressed = missing.map(|number| (number, granules.addresses(number)));
        addressed
            .map(|(number, at)| (Slot { region, number, address: at.start }, at.len()))
            .collect()
    }

    /// Reserves an address range with room for `request`. Returns `false` if none is to be had.
    fn add_range(&self, request: Request, granule: usize) -> Result<bool, Refusal> {
        let reserved = if request.zone == Zone::Blocks { self.source.reserved() } else { 0 };
        let widest = floor_pow2(self.source.info.max_allocation);
        let narrowest = floor_pow2(reserved >> SLOT_BITS).clamp(granule, widest);
        let padding = if request.align > granule { request.align } else { 0 };
        // A power of two ends where a slot does.
        let needed = (request.size + padding).max(narrowest).next_power_of_two();
        let wanted = needed.saturating_mul(2).max(reserved.saturating_mul(4)).max(FIRST_RANGE);
        let mut len = floor_pow2(wanted);
        let base = loop {
            match self.source.reserve(len) {
                Ok(base) => break base,
                Err(error) => match error.kind() {
                    ErrorKind::OutOfMemory | ErrorKind::InvalidArgument if len > needed => {
                        len = (len / 4).max(needed);
                    }
                    ErrorKind::OutOfMemory
                    | ErrorKind::InvalidArgument
                    | ErrorKind::Unsupported => {
                        return Ok(false);
                    }
                    _ => return Err(error.into()),
                },
            }
        };
        let span = map::register(self.owner, SpanLayout::whole(Role::Region, base, len))
            .inspect_err(|_| self.source.give_back(Holding::Range(base, len)))?;
        let slots = LogBins::new(narrowest, SLOT_BITS).no_wider_than(widest);
        let backing = Backing::Granules(Granules::new(base, slots));
        self.arena.lock().add_region(span, backing, request.zone, self.min_block);
        Ok(true)
    }

    /// How long a new segment should be. A whole number of such blocks fit in it,
    /// since more of the same size tend to follow.
    fn segment_len(&self, Request { size, align, .. }: Request) -> usize {
        let (info, reserved) = (&self.source.info, self.source.reserved());
        let step = reserved.min(SEGMENT_DOUBLING_ENDS).max(reserved / SEGMENT_FRACTION);
        let len = (size * (step / size).max(1)).max(self.min_segment);
        let len = align_up(len, info.recommended_page_size.max(GRANULE));
        let padding = self.source.padding(align.max(self.alignment));
        let most = info.max_allocation.min(self.source.headroom()).saturating_sub(padding);
        // One block can pin all of a segment, so its spare room also stays within the idle limit.
        let most = most.min(size.saturating_add(self.idle_limit.bytes().unwrap_or(usize::MAX)));
        len.min(most & !(self.unit.max(info.min_page_size) - 1)).max(size)
    }

    /// Adds a segment of `len` bytes, and holds its start for `request`.
    fn add_segment(&self, request: Request, len: usize) -> Result<NodeKey, Refusal> {
        let extent = self.source.alloc(len, request.align.max(self.alignment))?;
        // The padding in front of an aligned block is a hole like any other.
        let (start, front) = (extent.address, extent.padding() / self.unit * self.unit);
        let len = front + extent.len() / self.unit * self.unit;
        let span =
            match map::register(self.owner, SpanLayout::whole(Role::Region, start - front, len)) {
                Ok(span) => span,
                Err(error) => {
                    self.source.give_back(Holding::Extent(extent));
                    return Err(error.into());
                }
            };
        let is_for_one_block =
            request.is_block && request.size > (len / 2).max(SEGMENT_DOUBLING_ENDS);
        let is_choosy = is_for_one_block && self.granule.is_none();
        let shortest = if is_choosy { len / SMALLEST_SHARE } else { 0 };
        let backing = Backing::Segment(Segment::new(extent, shortest));
        let mut arena = self.arena.lock();
        let hole = arena.add_region(span, backing, request.zone, self.min_block);
        Ok(arena.hold(Fit { hole, start }, request.size))
    }
}

/// Finds the granules for one block.
struct GranuleSource<'a> {
    pool: &'a LargeHeap,
    /// Bytes given back for this block, and not yet asked for again.
    credit: usize,
    /// Whether the provider or a limit has refused a granule.
    is_pressed: bool,
}

impl GranuleSource<'_> {
    /// Moves an idle granule of `width` if it can. Otherwise it creates one, in exchange for idle
    /// memory of other sizes.
    fn granule(&mut self, width: usize) -> Result<Granule, Refusal> {
        loop {
            if self.credit < width
                && let Some(idle) = self.take_idle(width)
            {
                let len = match &idle {
                    Idle::Granule(granule, _) => granule.len,
                    Idle::Region(region) => region.range.len(),
                };
                match self.pool.detach(idle)? {
                    Some(granule) if len == width => return Ok(granule),
                    Some(granule) => self.pool.source.give_back(Holding::Granule(granule)),
                    None => {}
                }
                self.credit += len;
                continue;
            }
            match self.pool.source.create(width) {
                Err(refusal)
                    if refusal.is_exhaustion() && (!self.is_pressed || self.credit >= width) =>
                {
                    (self.is_pressed, self.credit) = (true, 0);
                }
                outcome => {
                    self.credit = self.credit.saturating_sub(width);
                    return outcome;
                }
            }
        }
    }

    fn take_idle(&self, width: usize) -> Option<Idle> {
        self.pool.take(|arena| {
            let unused = Eligible::UnusedIn(arena.repeats.run());
            arena.take_idle(if self.is_pressed { Eligible::All } else { unused }, Some(width))
        })
    }
}
