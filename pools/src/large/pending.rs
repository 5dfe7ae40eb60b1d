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
use super::best_fit::{Fit, State, start_within};
use super::{LargeHeap, NodeKey, OnStream, Placed, Request};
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
    pub(crate) list: usize,
    pub(crate) batch: u64,
}

impl Arena {
    /// The shortest of a stream's pending nodes that has room by itself.
    #[inline]
    fn inside_node(&self, list: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.best_fit.backlog.search(list, request.size, |bin| {
            let mut best: Option<Overlay> = None;
            for &Entry { node: first, len: room, batch, .. } in bin.take(BIN_SCAN) {
                let range = self.best_fit.nodes[first].range();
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
    fn across_nodes(&self, list: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.across(list, request, &|entry| entry.list == list && entry.batch <= max_batch)
    }

    /// The tightest place that starts at one of a stream's newest nodes, and goes on through holes
    /// and usable nodes.
    fn across(&self, list: usize, request: Request, is_usable: Usable<'_>) -> Option<Overlay> {
        let newest = self.best_fit.backlog.newest_first(list).take(NEIGHBOUR_SCAN);
        let overlays = newest
            .filter(|entry| is_usable(entry))
            .filter_map(|entry| self.overlay_from(entry, request, is_usable));
        overlays.min_by_key(|it| (it.room, it.start))
    }

    fn best_overlay(&self, list: usize, request: Request, max_batch: u64) -> Option<Overlay> {
        self.inside_node(list, request, max_batch)
            .or_else(|| self.across_nodes(list, request, max_batch))
    }

    /// Places a request in a pending node, or failing that across it and its neighbours.
    fn overlay_from(
        &self,
        entry: &Entry,
        request: Request,
        is_usable: Usable<'_>,
    ) -> Option<Overlay> {
        let (best_fit, first) = (&self.best_fit, entry.node);
        let region = self.region_of(first);
        let (mut room, mut batch, mut last) = (best_fit.nodes[first].range(), entry.batch, first);
        let fit = |room: &Range<usize>, batch| {
            let start = start_within(room.clone(), request.size, request.align)?;
            Some(Overlay { first, start, room: room.len(), batch })
        };
        if let Some(overlay) = fit(&room, batch) {
            return Some(overlay);
        }
        if let Some(hole) = best_fit
            .below(first)
            .map(|key| &best_fit.nodes[key])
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
            last = best_fit.above(last)?;
            let next = Some(&best_fit.nodes[last]).filter(|next| next.start == room.end)?;
            room.end = if next.state == State::Hole {
                let wanted = next.start..next.start + next.len.min(request.size + request.align);
                region.backed_runs(wanted).first().filter(|run| run.start == room.end)?.end
            } else {
                batch = batch.max(best_fit.pending(last).filter(|it| is_usable(it))?.batch);
                next.range().end
            };
        }
    }

    /// Frees the pending parts of an overlay's range, and holds that range.
    #[inline]
    fn hold_overlay(&mut self, overlay: Overlay, size: usize) -> NodeKey {
        let (range, node) =
            (overlay.start..overlay.start + size, &self.best_fit.nodes[overlay.first]);
        if range.start < node.start || range.end > node.range().end {
            return self.hold_across(overlay.first, range);
        }
        // None of it is idle, but the repeat detector has to see it used.
        self.regions[node.region as usize].claim(&range, self.repeats.run());
        self.best_fit.take_pending(overlay.first, &range)
    }

    fn hold_across(&mut self, first: NodeKey, range: Range<usize>) -> NodeKey {
        let (mut next, mut hole) = (Some(first), first);
        while let Some(key) = next.filter(|&key| self.best_fit.nodes[key].start < range.end) {
            let node = &self.best_fit.nodes[key];
            let is_overlapped = node.state == State::Pending && node.range().end > range.start;
            hole = key;
            if is_overlapped {
                let part = self.best_fit.take_pending(key, &range);
                hole = self.release(part);
            }
            if self.best_fit.nodes[hole].range().end >= range.end {
                break;
            }
            next = self.best_fit.above(hole);
        }
        self.hold(Fit { hole, start: range.start }, range.len())
    }
}

impl LargeHeap {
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
        arena.best_fit.nodes[key].state = State::Marked;
        Some(arena.best_fit.nodes[key].start)
    }

    /// Lists a retired block as pending on a stream.
    pub(crate) fn park(&self, node: NodeKey, list: usize, batch: u64) {
        self.arena.lock().best_fit.park(node, list, batch);
    }

    /// Frees the block at `address` on a stream, and returns its length. A marked block is left as
    /// it is, and gives `None`.
    pub(crate) fn free_on(
        &self,
        span: &Span,
        address: usize,
        (list, batch): (usize, u64),
    ) -> Result<Option<usize>, PoolError> {
        let mut arena = self.arena.lock();
        let (node, State::Live) = arena.block_starting_at(span, address)? else { return Ok(None) };
        let len = arena.retire(node).len;
        arena.best_fit.park(node, list, batch);
        Ok(Some(len))
    }

    /// As [`free_on`](Self::free_on) with no list, which only the stream's newest block can do without.
    #[inline(always)]
    pub(crate) fn free_newest_on(
        &self,
        stream: usize,
        batch: u64,
        address: usize,
    ) -> Option<usize> {
        self.arena.free_newest_on(stream, batch, address)
    }

    /// Undoes that, for the same request.
    #[inline(always)]
    pub(crate) fn repeat_on(&self, stream: usize, request: Request) -> Option<Placed> {
        self.arena.repeat_on(stream, request)
    }

    /// Places a new request of a stream, among its own pending blocks or in a hole, if that takes no
    /// provider call.
    pub(crate) fn try_alloc_on(&self, stream: OnStream, request: Request) -> Option<Placed> {
        let (mut arena, list) = (self.arena.lock(), stream.list);
        arena.best_fit.make_room().ok()?;
        let inside = arena.inside_node(list, request, u64::MAX);
        let room = inside.map_or(usize::MAX, |overlay| overlay.room);
        let hole = (room > request.size).then(|| arena.backed_fit(request)).flatten();
        let node = match hole.filter(|fit| arena.best_fit.nodes[fit.hole].len < room) {
            Some(fit) => arena.hold(fit, request.size),
            None => {
                let overlay = inside.or_else(|| arena.across_nodes(list, request, u64::MAX))?;
                arena.hold_overlay(overlay, request.size)
            }
        };
        arena.charge(&self.idle_limit);
        Some(arena.deliver_newest(node, request, Some(stream), &self.idle_limit))
    }

    /// The batch that has to be waited for to place `request` among a stream's pending blocks.
    pub(crate) fn batch_needed(&self, list: usize, request: Request) -> Option<u64> {
        self.arena.lock().best_overlay(list, request, u64::MAX).map(|overlay| overlay.batch)
    }

    /// Places `request` among a stream's pending blocks, for a caller that is ordered after `batch`.
    pub(crate) fn alloc_after(&self, list: usize, batch: u64, request: Request) -> Option<Placed> {
        let mut arena = self.arena.lock();
        let overlay = arena.best_overlay(list, request, batch)?;
        let node = arena.hold_overlay(overlay, request.size);
        arena.charge(&self.idle_limit);
        Some(arena.deliver(node, true))
    }

    /// Pending nodes, the first from one of `lists`, that with the holes between them have room.
    pub(crate) fn pieces_for(
        &self,
        request: Request,
        lists: impl Iterator<Item = usize>,
    ) -> Option<Vec<Piece>> {
        let arena = self.arena.lock();
        let best_fit = &arena.best_fit;
        let overlays = lists.filter_map(|list| arena.across(list, request, &|_| true));
        let best = overlays.min_by_key(|it| (it.room, it.start))?;
        let pieces = successors(Some(best.first), |&key| best_fit.above(key))
            .take_while(|&key| best_fit.nodes[key].start < best.start + request.size)
            .filter_map(|key| best_fit.pending(key))
            .map(|&Entry { node, list, batch, .. }| Piece { node, list, batch });
        Some(pieces.collect())
    }

    /// Turns a piece into a retired block, if it is still pending on its stream, no later than it was.
    pub(crate) fn take_piece(&self, piece: &Piece) -> Option<Placed> {
        let best_fit = &mut self.arena.lock().best_fit;
        let whole = best_fit.nodes.get(piece.node)?.range();
        best_fit
            .pending(piece.node)
            .filter(|it| it.list == piece.list && it.batch <= piece.batch)?;
        let node = best_fit.take_pending(piece.node, &whole);
        Some(Placed { node, address: whole.start, len: whole.len() })
    }

    /// The batch of a stream's latest pending block.
    pub(crate) fn newest_batch(&self, list: usize) -> Option<u64> {
        self.arena.lock().best_fit.backlog.newest_first(list).next().map(|entry| entry.batch)
    }

    /// Frees a stream's pending blocks of the batches up to `completed`. The caller then has the
    /// idle limit obeyed, with no lock held.
    pub(crate) fn free_completed(&self, list: usize, completed: u64) {
        let mut arena = self.arena.lock();
        while let Some(&Entry { node, batch, .. }) = arena.best_fit.backlog.oldest(list)
            && batch <= completed
        {
            let whole = arena.best_fit.nodes[node].range();
            let key = arena.best_fit.take_pending(node, &whole);
            arena.release(key);
        }
        arena.best_fit.backlog.shrink(list);
    }
}
