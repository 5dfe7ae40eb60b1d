//! Large blocks that were freed on a stream.
//!
//! A pending node is not a hole: its memory is in use, so it is never trimmed or moved. It merges
//! with pending neighbours of the same stream. Whoever is ordered after that stream may place a
//! block across its nodes and the holes between them.

#![forbid(unsafe_code)]

use std::iter::successors;
use std::ops::Range;

use super::arena::Arena;
use super::backlog::Entry;
use super::placement::{Fit, State, start_within};
use super::{LargePool, NodeKey, Placed, Request};
use crate::PoolError;
use crate::map::Span;

/// How many nodes of a bin are compared.
const BIN_SCAN: usize = 16;
/// How many of a stream's newest nodes are tried together with their neighbours.
const NEIGHBOUR_SCAN: usize = 32;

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

type Usable<'a> = &'a dyn Fn(&Entry) -> bool;

/// A pending node as it was a moment ago.
pub(crate) struct Piece {
    pub(crate) node: NodeKey,
    pub(crate) lane: usize,
    pub(crate) batch: u64,
}

impl Arena {
    /// The shortest of a stream's pending nodes that has room by itself.
    #[inline]
    fn inside_node(&self, lane: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.placement.backlog.search(lane, request.size, |bin| {
            let mut best: Option<Overlay> = None;
            for &Entry { node: first, len: room, batch, .. } in bin.take(BIN_SCAN) {
                let range = self.placement.nodes[first].range();
                if batch <= max_batch
                    && let Some(start) = start_within(range, request.size, request.align)
                    && best.is_none_or(|best| (room, start) < (best.room, best.start))
                {
                    best = Some(Overlay { first, start, room, batch });
                    if room == request.size {
                        break;
                    }
                }
            }
            best
        })
    }

    /// The tightest place across a stream's pending nodes and the holes beside them.
    fn across_nodes(&self, lane: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.across(lane, request, &|entry| entry.lane == lane && entry.batch <= max_batch)
    }

    /// The tightest place that starts at one of a stream's newest nodes, and goes on through holes
    /// and usable nodes.
    fn across(&self, lane: usize, request: Request, is_usable: Usable<'_>) -> Option<Overlay> {
        let newest = self.placement.backlog.newest_first(lane).take(NEIGHBOUR_SCAN);
        let overlays = newest
            .filter(|entry| is_usable(entry))
            .filter_map(|entry| self.overlay_from(entry, request, is_usable));
        overlays.min_by_key(|it| (it.room, it.start))
    }

    fn best_overlay(&self, lane: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.inside_node(lane, request, max_batch)
            .or_else(|| self.across_nodes(lane, request, max_batch))
    }

    /// Places a request in a pending node, or failing that across it and its neighbours.
    fn overlay_from(
        &self,
        entry: &Entry,
        request: Request,
        is_usable: Usable<'_>,
    ) -> Option<Overlay> {
        let (placement, first) = (&self.placement, entry.node);
        let region = self.region_of(first);
        let (mut room, mut batch, mut last) = (placement.nodes[first].range(), entry.batch, first);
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
            room.end = if next.state == State::Hole {
                let wanted = next.start..next.start + next.len.min(request.size + request.align);
                region.backed_runs(wanted).first().filter(|run| run.start == room.end)?.end
            } else {
                batch = batch.max(placement.pending(last).filter(|it| is_usable(it))?.batch);
                next.range().end
            };
        }
    }

    /// Frees the pending parts of an overlay's range, and holds that range.
    #[inline]
    fn hold_overlay(&mut self, overlay: Overlay, size: usize) -> NodeKey {
        let (range, node) =
            (overlay.start..overlay.start + size, &self.placement.nodes[overlay.first]);
        if range.start < node.start || range.end > node.range().end {
            return self.hold_across(overlay.first, range);
        }
        // None of it is idle, but the streak has to see it used.
        self.regions[node.region as usize].claim(&range, self.streak.number());
        self.placement.take_pending(overlay.first, &range)
    }

    fn hold_across(&mut self, first: NodeKey, range: Range<usize>) -> NodeKey {
        let (mut next, mut hole) = (Some(first), first);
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
        self.hold(Fit { hole, start: range.start }, range.len())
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

    /// Frees the block at `address` on a stream, and returns its length. A marked block is left as
    /// it is, and gives `None`.
    pub(crate) fn free_on(
        &self,
        span: &Span,
        address: usize,
        (lane, batch): (usize, u64),
    ) -> Result<Option<usize>, PoolError> {
        let mut arena = self.arena.lock();
        let (node, State::Live) = arena.block_starting_at(span, address)? else { return Ok(None) };
        let len = arena.retire(node).len;
        arena.placement.park(node, lane, batch);
        Ok(Some(len))
    }

    /// Places a new request of a stream, among its own pending blocks or in a hole, if that takes no
    /// provider call.
    pub(crate) fn try_alloc_on(&self, lane: usize, request: Request) -> Option<Placed> {
        let mut arena = self.arena.lock();
        arena.observe(request);
        let inside = arena.inside_node(lane, request, u64::MAX);
        let room = inside.map_or(usize::MAX, |overlay| overlay.room);
        let hole = (room > request.size).then(|| arena.backed_fit(request)).flatten();
        let node = match hole.filter(|fit| arena.placement.nodes[fit.hole].len < room) {
            Some(fit) => arena.hold(fit, request.size),
            None => {
                let overlay = inside.or_else(|| arena.across_nodes(lane, request, u64::MAX))?;
                arena.hold_overlay(overlay, request.size)
            }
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

    /// Pending nodes of any streams that, with the holes between them, have room for `request`.
    pub(crate) fn pieces_for(&self, request: Request) -> Option<Vec<Piece>> {
        let arena = self.arena.lock();
        let placement = &arena.placement;
        let lanes = 0..placement.backlog.lanes();
        let overlays = lanes.filter_map(|lane| arena.across(lane, request, &|_| true));
        let best = overlays.min_by_key(|it| (it.room, it.start))?;
        let pieces = successors(Some(best.first), |&key| placement.above(key))
            .take_while(|&key| placement.nodes[key].start < best.start + request.size)
            .filter_map(|key| placement.pending(key))
            .map(|&Entry { node, lane, batch, .. }| Piece { node, lane, batch });
        Some(pieces.collect())
    }

    /// Turns a piece into a retired block, if it is still pending on its stream, no later than it was.
    pub(crate) fn take_piece(&self, piece: &Piece) -> Option<Placed> {
        let placement = &mut self.arena.lock().placement;
        let whole = placement.nodes.get(piece.node)?.range();
        placement
            .pending(piece.node)
            .filter(|it| it.lane == piece.lane && it.batch <= piece.batch)?;
        let node = placement.take_pending(piece.node, &whole);
        Some(Placed { node, address: whole.start, len: whole.len() })
    }

    pub(crate) fn has_pending(&self, lane: usize) -> bool {
        self.arena.lock().placement.backlog.oldest(lane).is_some()
    }

    /// Frees a stream's pending blocks of the batches up to `completed`. The caller then has the
    /// idle limit obeyed, with no lock held.
    pub(crate) fn free_completed(&self, lane: usize, completed: u64) {
        let mut arena = self.arena.lock();
        while let Some(&Entry { node, batch, .. }) = arena.placement.backlog.oldest(lane)
            && batch <= completed
        {
            let whole = arena.placement.nodes[node].range();
            let key = arena.placement.take_pending(node, &whole);
            arena.release(key);
        }
        arena.placement.backlog.shrink(lane);
    }
}
