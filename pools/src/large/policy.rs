//! Where a request goes. Plain and pending memory are placed alike, whatever backs them.
//!
//! 1. A block takes the best-fitting hole that has memory behind it.
//! 2. Failing that, a block that is large beside the pool takes a view whose granules are free.
//! 3. Failing that, it is stitched together from the largest holes, if that saves enough and the
//!    budget of calls allows. A free view that is too short is extended. A provider with no second mappings has idle granules moved instead.
//! 4. Otherwise the arena grows.
//!
//! Under pressure, no size is too small for any of these, and there is no budget.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::arena::Arena;
use super::best_fit::{Fit, Node, Zone, start_within};
use super::pending::{Order, Work};
use super::view::{Piece, View};
use super::{GRANULE, Request};

/// Stitching blocks below this fraction of the peak would chop up the holes that larger ones need.
const STITCHED_FRACTION: usize = 64;
/// A new view has to save this fraction of the peak.
const SAVED_FRACTION: usize = 256;
/// Blocks up to this fraction of the peak, and up to this size, share the zone of the slabs.
const SMALL_FRACTION: usize = 4096;
const LARGEST_SMALL: usize = 1 << 20;
/// A quick search looks at this many holes, and as many of its stream's pending ranges.
const QUICK_HOLES: usize = 24;

/// The ranges of the arena that a request is to hold.
pub(super) struct Plan {
    pub(super) pieces: Vec<Piece>,
    /// The view through which the block sees them, if that is there already.
    pub(super) view: Option<usize>,
    /// The bytes of their slots that have no granule.
    pub(super) missing: usize,
}

impl Plan {
    /// The pieces that its view does not have yet.
    pub(super) fn unmapped_pieces(&self, arena: &Arena) -> &[Piece] {
        let mapped = self.view.map_or(0, |key| arena.views[key].pieces.len());
        self.pieces.get(mapped..).unwrap_or_default()
    }
}

/// The parts of a run that lie outside of `taken`, which is sorted.
fn without((region, run): Piece, taken: &[Piece]) -> impl Iterator<Item = Range<usize>> {
    let first = taken.partition_point(|(at, it)| (*at, it.end) <= (region, run.start));
    let inside =
        taken[first..].iter().take_while(move |(at, it)| *at == region && it.start < run.end);
    let mut start = run.start;
    let gaps = inside.map(|(_, it)| it.clone()).chain(std::iter::once(run.end..run.end));
    gaps.map(move |it| std::mem::replace(&mut start, it.end)..it.start).filter(|it| !it.is_empty())
}

/// The policy at work on one request.
pub(super) struct Planner<'a> {
    pub(super) arena: &'a Arena,
    pub(super) request: Request,
    pub(super) order: Order<'a>,
    /// Pieces of a view are multiples of this.
    pub(super) cell: usize,
}

impl Arena {
    #[inline(always)]
    pub(super) fn zone_of(&self, request: Request) -> Zone {
        let is_small =
            !request.is_block || request.size <= (self.peak / SMALL_FRACTION).min(LARGEST_SMALL);
        if is_small && request.has_zones { Zone::Small } else { Zone::Large }
    }
}

impl Planner<'_> {
    /// The very best fit, if the request can have it as it is.
    #[inline(always)]
    pub(super) fn best_fit(&self) -> Option<Fit> {
        let (arena, Request { size, align, .. }) = (self.arena, self.request);
        let fit = arena.best_fit.find(arena.zone_of(self.request), size, align)?;
        let (hole, range) = (&arena.best_fit.nodes[fit.hole], fit.start..fit.start + size);
        let region = &arena.regions[hole.region as usize];
        (region.is_backed(&range)
            && region.welcomes(size, hole.len)
            && self.may_use(hole.region as usize, range))
        .then_some(fit)
    }

    /// A place that takes no provider call, found in a time that does not grow with the pool.
    #[inline(never)]
    pub(super) fn quick_plan(&self) -> Option<Plan> {
        let (arena, size) = (self.arena, self.request.size);
        let zone = arena.zone_of(self.request);
        let own = arena.pending.of(self.order.stream).rev().take(QUICK_HOLES);
        let own = own.filter_map(|(_, (region, address))| arena.hole_at(region, address));
        let own = own
            .map(|key| &arena.best_fit.nodes[key])
            .filter(|it| arena.regions[it.region as usize].zone == zone);
        let holes = arena.best_fit.holes(zone, size, QUICK_HOLES / 3).take(QUICK_HOLES).chain(own);
        self.backed_place(holes, false).or_else(|| self.cached_view(false))
    }

    /// The best place of all. `None` if no region has room.
    pub(super) fn plan(&self, is_pressed: bool, may_stitch: impl FnOnce() -> bool) -> Option<Plan> {
        let (arena, size, own) = (self.arena, self.request.size, self.arena.zone_of(self.request));
        let zones = [Zone::Large, Zone::Small].into_iter().filter(|&it| it == own || is_pressed);
        let holes = zones.flat_map(|zone| arena.best_fit.holes(zone, size, usize::MAX));
        if let Some(plan) =
            self.backed_place(holes, is_pressed).or_else(|| self.cached_view(is_pressed))
        {
            return Some(plan);
        }
        let grown = self.growth(size, false, &[])?;
        let stitch = || self.extended_view().or_else(|| self.stitch(&[]));
        let stitched = self.is_stitchable(is_pressed).then(stitch).flatten();
        let is_worthwhile = |plan: &Plan| {
            let granules = |(region, range): &Piece| {
                arena.regions[*region].granules().map_or(0, |it| it.under(range).len())
            };
            let least = if is_pressed { 0 } else { self.peak() / SAVED_FRACTION };
            plan.pieces.len() > 1
                && grown.missing.saturating_sub(plan.missing) > least
                && (is_pressed
                    || arena.can_afford(
                        1 + plan.unmapped_pieces(arena).iter().map(granules).sum::<usize>(),
                    ))
        };
        Some(stitched.filter(is_worthwhile).filter(|_| may_stitch()).unwrap_or(grown))
    }

    /// The parts of a plan that are pending, with their work.
    pub(super) fn pending_in(&self, plan: &Plan) -> Vec<(Piece, Work)> {
        let parts = plan.pieces.iter().flat_map(|(region, piece)| {
            let clip =
                |it: Range<usize>| (*region, it.start.max(piece.start)..it.end.min(piece.end));
            self.arena
                .pending
                .overlapping(*region, piece.clone())
                .map(move |(it, work)| (clip(it), work))
        });
        parts.collect()
    }

    fn peak(&self) -> usize {
        self.arena.peak.max(self.arena.live_bytes.load(Relaxed) + self.request.size)
    }

    fn is_stitchable(&self, is_pressed: bool) -> bool {
        let Request { size, align, is_block, .. } = self.request;
        is_block
            && align == 1
            && size > GRANULE
            && (is_pressed || size > self.peak() / STITCHED_FRACTION)
    }

    #[inline(always)]
    fn may_use(&self, region: usize, range: Range<usize>) -> bool {
        let pending = &self.arena.pending;
        pending.are_all_before(self.order)
            || pending.usable(region, range.clone(), self.order).next() == Some(range)
    }

    /// The runs of a hole that have memory behind them, and that the request may use.
    fn usable_runs(&self, hole: &Node) -> impl Iterator<Item = Piece> {
        let region = hole.region as usize;
        let runs = self
            .arena
            .backed_runs(hole)
            .flat_map(move |it| self.arena.pending.usable(region, it, self.order));
        runs.filter(|run| !run.is_empty()).map(move |run| (region, run))
    }

    /// The shortest run that has room, in any of `holes`.
    fn backed_place<'a>(
        &self,
        holes: impl Iterator<Item = &'a Node>,
        is_pressed: bool,
    ) -> Option<Plan> {
        let Request { size, align, .. } = self.request;
        let holes = holes.filter(|it| {
            is_pressed || self.arena.regions[it.region as usize].welcomes(size, it.len)
        });
        let places = holes
            .flat_map(|hole| self.usable_runs(hole))
            .filter_map(|(region, run)| Some((run.len(), start_within(run, size, align)?, region)));
        let (_, start, region) = places.min()?;
        Some(Plan { pieces: vec![(region, start..start + size)], view: None, missing: 0 })
    }

    /// The shortest view whose first pieces are free.
    fn cached_view(&self, is_pressed: bool) -> Option<Plan> {
        let (arena, len) = (self.arena, self.request.size.next_multiple_of(self.cell));
        self.is_stitchable(is_pressed).then_some(())?;
        let free = arena.views.iter().filter(|(_, it)| it.intact >= len && self.is_free(it, len));
        let (key, view) = free.min_by_key(|(_, it)| it.intact)?;
        Some(Plan { pieces: view.first(len).collect(), view: Some(key), missing: 0 })
    }

    fn is_free(&self, view: &View, len: usize) -> bool {
        let is_free = |(region, range): Piece| {
            let hole =
                self.arena.hole_at(region, range.start).map(|it| &self.arena.best_fit.nodes[it]);
            hole.is_some_and(|it| it.range().end >= range.end) && self.may_use(region, range)
        };
        view.block.is_none() && view.first(len).all(is_free)
    }

    /// The longest free view that is too short, with more pieces behind it. So a block that keeps
    /// growing costs calls only for what it grows by.
    fn extended_view(&self) -> Option<Plan> {
        let (arena, len) = (self.arena, self.request.size.next_multiple_of(self.cell));
        let short =
            arena.views.iter().filter(|(_, it)| (it.intact + 1..=it.range.len()).contains(&len));
        let free = short.filter(|(_, it)| it.is_whole() && self.is_free(it, it.intact));
        let (key, view) = free.max_by_key(|(_, it)| it.intact)?;
        let plan = self.stitch(&view.pieces)?;
        let (region, last) = plan.pieces.last()?;
        let overhang = arena.regions[*region].granules()?.slot_around(last.end - 1).end - last.end;
        (len + overhang <= view.range.len()).then_some(Plan { view: Some(key), ..plan })
    }

    /// The place for `size` bytes outside of `taken` that lacks the least memory. With `is_whole`, it
    /// starts a slot.
    fn growth(&self, size: usize, is_whole: bool, taken: &[Piece]) -> Option<Plan> {
        let (arena, align) = (self.arena, self.request.align);
        let places =
            arena.best_fit.holes(arena.zone_of(self.request), size, usize::MAX).flat_map(|hole| {
                let region = hole.region as usize;
                let runs = arena.pending.usable(region, hole.range(), self.order);
                runs.flat_map(move |run| without((region, run), taken)).filter_map(move |run| {
                    let granules =
                        arena.regions[region].granules().filter(|_| run.len() >= size)?;
                    let (len, run) =
                        (run.len(), if is_whole { granules.whole_slots(run) } else { run });
                    let start = start_within(run, size, align)?;
                    Some((granules.unmapped_bytes(&(start..start + size)), len, start, region))
                })
            });
        let (missing, _, start, region) = places.min()?;
        Some(Plan { pieces: vec![(region, start..start + size)], view: None, missing })
    }

    /// After the pieces of `start`, the whole granules of the largest holes, and new ones for the rest.
    fn stitch(&self, start: &[Piece]) -> Option<Plan> {
        let (arena, mut taken) = (self.arena, start.to_vec());
        taken.sort_unstable_by_key(|(region, it)| (*region, it.start));
        let len = self.request.size.next_multiple_of(self.cell)
            - start.iter().map(|(_, it)| it.len()).sum::<usize>();
        let holes = [Zone::Large, Zone::Small]
            .into_iter()
            .flat_map(|zone| arena.best_fit.holes(zone, GRANULE, usize::MAX));
        let runs =
            holes.flat_map(|hole| self.usable_runs(hole)).filter(|(_, run)| run.len() >= GRANULE);
        let runs = runs
            .flat_map(|(region, run)| without((region, run), &taken).map(move |it| (region, it)));
        let whole = runs.filter_map(|(region, run)| {
            Some((region, arena.regions[region].granules()?.whole_slots(run)))
        });
        let mut free: Vec<_> = whole.filter(|(_, run)| !run.is_empty()).collect();
        free.sort_unstable_by_key(|(_, run)| (std::cmp::Reverse(run.len()), run.start));
        let total: usize = free.iter().map(|(_, run)| run.len()).sum();
        if total < len {
            // The rest grows out of one of the runs, or starts anew.
            let (region, tail) = self.growth(len, true, &taken)?.pieces.pop()?;
            free.retain(|(at, run)| {
                *at != region || run.end <= tail.start || run.start >= tail.end
            });
            free.push((region, tail));
        }
        let (mut pieces, mut left) = (start.to_vec(), len);
        while left > 0 {
            // The last piece is the shortest run that will do.
            let (region, run) = (!free.is_empty()).then(|| match total < len {
                true => free.remove(0),
                false => {
                    free.remove(free.iter().rposition(|(_, run)| run.len() >= left).unwrap_or(0))
                }
            })?;
            pieces.push((region, run.start..run.start + run.len().min(left)));
            left -= run.len().min(left);
        }
        self.end_in_fragment(&mut pieces);
        let missing = |(region, range): &Piece| {
            arena.regions[*region].granules().map_or(0, |it| it.unmapped_bytes(range))
        };
        Some(Plan { missing: pieces.iter().map(missing).sum(), pieces, view: None })
    }

    /// Moves what lies in the last, partly needed slot to the free start of a slot that is in use.
    fn end_in_fragment(&self, pieces: &mut Vec<Piece>) -> Option<()> {
        let slot_around = |region: usize, address| {
            Some(self.arena.regions[region].granules()?.slot_around(address))
        };
        let (region, last) = pieces.last()?.clone();
        let cut = slot_around(region, last.end - 1)?.start;
        let (len, holes) =
            (last.end - cut, self.arena.best_fit.holes(Zone::Large, last.end - cut, usize::MAX));
        let fragments =
            holes.flat_map(|hole| self.usable_runs(hole)).filter_map(|(region, run)| {
                let slot = slot_around(region, run.end - 1)
                    .filter(|it| it.start >= run.start && it.end > run.end)?;
                Some((run.end - slot.start, slot.start, region)).filter(|it| it.0 >= len)
            });
        let (_, start, home) = fragments.min()?;
        pieces.pop();
        pieces.extend(
            [(region, last.start..cut), (home, start..start + len)]
                .into_iter()
                .filter(|it| !it.1.is_empty()),
        );
        Some(())
    }
}
