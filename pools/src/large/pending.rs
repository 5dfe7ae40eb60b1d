//! Large blocks that were freed on a stream.
//!
//! A pending node is not a hole: its memory is in use, so it is never trimmed or moved. It merges
//! with pending neighbours of the same stream. Whoever is ordered after that stream may place a
//! block across its nodes and the holes between them.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::arena::Arena;
use super::placement::{Fit, State, start_within};
use super::{LargePool, NodeKey, Placed, Request};
use crate::PoolError;
use crate::map::Span;

/// Once there is a fit, no more than this many of a stream's nodes are compared.
const SCAN: usize = 64;

/// A place for a block that overlaps the pending node `first`, and none below it.
#[derive(Clone, Copy)]
struct Overlay {
    first: NodeKey,
    start: usize,
    /// The room there, by which places are compared.
    room: usize,
    /// The latest batch that it overlaps.
    batch: u64,
}

impl Arena {
    fn best_overlay(&self, lane: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        let mut best: Option<Overlay> = None;
        for (seen, first) in self.placement.pending_in(lane).enumerate() {
            if best.is_some_and(|best| seen >= SCAN || best.room == request.size) {
                break;
            }
            let overlay = self.overlay_from(first, lane, request, max_batch);
            best = best.into_iter().chain(overlay).min_by_key(|it| (it.room, it.start));
        }
        best
    }

    /// Places a request in `first`, or failing that across it and its neighbours.
    fn overlay_from(
        &self,
        first: NodeKey,
        lane: usize,
        request: Request,
        max_batch: u64,
    ) -> Option<Overlay> {
        let (placement, region) = (&self.placement, self.region_of(first));
        let node = Some(&placement.nodes[first]).filter(|node| node.batch <= max_batch)?;
        let (mut room, mut batch, mut last) = (node.range(), node.batch, first);
        let fit = |room: &Range<usize>, batch| {
            let start = start_within(room.clone(), request.size, request.align)?;
            Some(Overlay { first, start, room: room.len(), batch })
        };
        if let Some(overlay) = fit(&room, batch) {
            return Some(overlay);
        }
        if let Some(hole) = placement
            .below(first)
            .map(|key| &placement.nodes[key])
            .filter(|it| it.state == State::Hole)
        {
            let tail = region.backed_runs(hole.range()).pop().filter(|run| run.end == room.start);
            // No more than is needed, so that the block does overlap `first`.
            let lowest = room.end.saturating_sub(request.size);
            room.start = tail.map_or(room.start, |run| run.start.max(lowest));
        }
        loop {
            if let Some(overlay) = fit(&room, batch) {
                return Some(overlay);
            }
            last = placement.above(last)?;
            let next = Some(&placement.nodes[last]).filter(|next| next.start == room.end)?;
            room.end = match next.state {
                State::Hole => {
                    let wanted = next.start
                        ..next
                            .range()
                            .end
                            .min(next.start.saturating_add(request.size + request.align));
                    region.backed_runs(wanted).first().filter(|run| run.start == room.end)?.end
                }
                State::Pending if next.lane() == Some(lane) && next.batch <= max_batch => {
                    batch = batch.max(next.batch);
                    next.range().end
                }
                _ => return None,
            };
        }
    }

    /// Frees the pending parts of an overlay's range, and holds that range.
    fn hold_overlay(&mut self, overlay: Overlay, size: usize) -> NodeKey {
        let range = overlay.start..overlay.start + size;
        let (mut next, mut hole) = (Some(overlay.first), overlay.first);
        while let Some(key) = next.filter(|&key| self.placement.nodes[key].start < range.end) {
            let node = &self.placement.nodes[key];
            let is_overlapped = node.state == State::Pending && node.range().end > range.start;
            hole = key;
            if is_overlapped {
                let part = self.placement.take_pending(key, &range);
                hole = self.release(part);
            }
            if self.placement.nodes[hole].range().end >= range.end {
                break;
            }
            next = self.placement.above(hole);
        }
        self.hold(Fit { hole, start: range.start }, size)
    }
}

impl LargePool {
    /// Takes the live block at `address` out of use, and returns it with whether it was marked.
    pub(crate) fn retire(&self, span: &Span, address: usize) -> Result<(Placed, bool), PoolError> {
        let mut arena = self.arena.lock();
        let (node, state) = arena.block_starting_at(span, address)?;
        Ok((arena.retire(node), state == State::Marked))
    }

    /// Makes a retired block live again.
    pub(crate) fn revive(&self, node: NodeKey) -> Placed {
        self.arena.lock().deliver(node, true)
    }

    /// Marks the live block that holds `address`, so that its free takes the slow path.
    pub(crate) fn mark(&self, span: &Span, address: usize) -> Option<usize> {
        let mut arena = self.arena.lock();
        let (key, _) = arena.live_block(span, address)?;
        arena.placement.nodes[key].state = State::Marked;
        Some(arena.placement.nodes[key].start)
    }

    /// Lists a retired block as pending on a stream.
    pub(crate) fn park(&self, node: NodeKey, lane: usize, batch: u64) {
        self.arena.lock().placement.park(node, lane, batch);
    }

    /// Places a new request of a stream, among its own pending blocks or in a hole, if that takes no
    /// provider call.
    pub(crate) fn try_alloc_on(&self, lane: usize, request: Request) -> Option<Placed> {
        let mut arena = self.arena.lock();
        arena.observe(request);
        let hole = arena.backed_fit(request);
        let hole_len = hole.map_or(usize::MAX, |fit| arena.placement.nodes[fit.hole].len);
        let node = match arena.best_overlay(lane, request, u64::MAX) {
            Some(overlay) if overlay.room <= hole_len => arena.hold_overlay(overlay, request.size),
            _ => arena.hold(hole?, request.size),
        };
        arena.charge(&self.idle_limit);
        Some(arena.deliver(node, true))
    }

    /// The batch that has to be waited for to place `request` among a stream's pending blocks.
    pub(crate) fn batch_needed(&self, lane: usize, request: Request) -> Option<u64> {
        self.arena.lock().best_overlay(lane, request, u64::MAX).map(|overlay| overlay.batch)
    }

    /// Places `request` among a stream's pending blocks, for a caller that is ordered after `batch`.
    pub(crate) fn alloc_after(&self, lane: usize, batch: u64, request: Request) -> Option<Placed> {
        let mut arena = self.arena.lock();
        let overlay = arena.best_overlay(lane, request, batch)?;
        let node = arena.hold_overlay(overlay, request.size);
        arena.charge(&self.idle_limit);
        Some(arena.deliver(node, true))
    }

    pub(crate) fn has_pending(&self, lane: usize) -> bool {
        self.arena.lock().placement.pending_in(lane).next().is_some()
    }

    /// Frees a stream's pending blocks of the batches up to `completed`. The caller then has the
    /// idle limit obeyed, with no lock held.
    pub(crate) fn free_completed(&self, lane: usize, completed: u64) {
        let mut arena = self.arena.lock();
        let is_done = |&key: &NodeKey| arena.placement.nodes[key].batch <= completed;
        let done: Vec<_> = arena.placement.pending_in(lane).filter(is_done).collect();
        for key in done {
            let whole = arena.placement.nodes[key].range();
            let key = arena.placement.take_pending(key, &whole);
            arena.release(key);
        }
    }
}
