//! Allocating and freeing in the order of a stream.

#![forbid(unsafe_code)]

use std::sync::Arc;

use usmpool_providers::ProviderError;

use super::pending::{POLL_BUDGET, Retired, Uses};
use super::{Core, Pool, check_request};
use crate::class::Class;
use crate::map::{Chunk, Role, Span};
use crate::stream::{Gate, Timeline};
use crate::{Event, Hold, PoolError, Stream};

/// How long a stream may use a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UseExtent {
    /// In the work queued so far.
    Queued,
    /// In any work queued before the block is freed.
    UntilFreed,
}

/// What a free is ordered after, besides the block's recorded uses.
#[derive(Clone, Copy)]
pub(super) enum After<'a> {
    Nothing,
    Stream(&'a Stream),
    Event(&'a Event),
}

impl Pool {
    /// Allocates a block for the work queued on `stream` from now on. Anything else, the host and a
    /// plain free included, may touch it only once the stream has reached this point.
    ///
    /// An in-order stream reuses what was freed on it at once, with no driver call. It gets another
    /// stream's blocks when their work has finished, or behind a wait if the pool would have to grow.
    #[inline]
    pub fn alloc_on(&self, stream: &Stream, size: usize, align: usize) -> Result<usize, PoolError> {
        let (core, align) = (&*self.0, check_request(size, align)?);
        match core.reuse_own(stream.timeline(), size, align) {
            Some(address) => Ok(address),
            None => core.alloc_on_slow(stream, size, align),
        }
    }

    /// Notes that `stream` uses the live block that holds `address`. However the block is freed, its
    /// memory then waits for that work. Returns whether there is such a block.
    pub fn record_use(&self, address: usize, stream: &Stream, extent: UseExtent) -> bool {
        self.0.record_use(address, stream.timeline(), extent)
    }

    /// Puts the live block that holds `address` under `hold`. Returns whether there is such a block.
    pub fn hold(&self, address: usize, hold: &Hold) -> bool {
        self.0.mark(address, |uses| uses.add_hold(Some(hold.0.clone())))
    }
}

impl Core {
    #[inline]
    fn reuse_own(&self, timeline: &Timeline, size: usize, align: usize) -> Option<usize> {
        let class = self.classes.for_request(size, align);
        let mut lanes = timeline.lanes.lock();
        if !timeline.is_in_order || lanes.graph.is_some() {
            return None;
        }
        let lane = lanes.of(self.owner.pool)?;
        let Some(class) = class else { return self.reuse_own_large(lane.key, size, align) };
        let (chunk, _) = lane.queue(class.number)?.pop_back()?;
        drop(lanes);
        Some(self.revive_chunk(class, chunk))
    }

    #[inline(never)]
    fn reuse_own_large(&self, lane: usize, size: usize, align: usize) -> Option<usize> {
        let large = self.large_for(size)?;
        large.try_alloc_on(lane, large.block(size, align)).map(|it| self.note_placed(it))
    }

    #[inline]
    fn revive_chunk(&self, class: &Class, chunk: Chunk) -> usize {
        if !self.caches.count_allocation(chunk) {
            class.slabs.lock().allocations += 1;
            self.note_allocated(class.size);
        }
        chunk.activate()
    }

    #[inline(never)]
    fn alloc_on_slow(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<usize, PoolError> {
        self.tick();
        let address = match self.alloc_held(size, align) {
            Some(address) => address,
            None => {
                stream.check_capture()?;
                self.alloc_missed(size, align, Some(stream))?
            }
        };
        if stream.timeline().lanes.lock().graph.is_some() {
            self.record_use(address, stream.timeline(), UseExtent::Queued);
        }
        Ok(address)
    }

    /// Serves a request from pending blocks: those whose work has finished, else behind a wait.
    ///
    /// One stream's failure does not stop the pool. Its blocks stay pending, nothing is made to wait
    /// for them, and the error is reported if the pool cannot grow either.
    pub(super) fn alloc_from_pending(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Stream>,
        is_pressed: bool,
    ) -> Option<usize> {
        let collected = self.collect(is_pressed);
        if collected == Ok(false) {
            return None;
        }
        // Blocks that others have finished with can move to the stream's own lane.
        let own = || self.reuse_own(stream?.timeline(), size, align);
        let borrowed = || self.alloc_behind_wait(stream?, size, align).ok()?;
        self.alloc_held(size, align)
            .or_else(own)
            .or_else(|| collected.ok().and_then(|_| borrowed()))
    }

    /// Takes a block that is pending elsewhere, and makes `stream` wait for its work.
    fn alloc_behind_wait(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        if !self.source.may_give_back() {
            return Ok(None);
        }
        let class = self.classes.for_request(size, align);
        for timeline in self.pending.streams() {
            let address = match class {
                Some(class) => self.borrow_chunks(stream, &timeline, class)?,
                None => self.borrow_large(stream, &timeline, size, align)?,
            };
            if address.is_some() {
                return Ok(address);
            }
        }
        match self.borrow_gated(stream, class, size, align)? {
            None if class.is_none() => self.borrow_from_several(stream, size, align),
            address => Ok(address),
        }
    }

    /// One wait covers all of a class's chunks in a batch, so an in-order stream takes the older
    /// half of them, and finds the next ones without a driver call.
    fn borrow_chunks(
        &self,
        stream: &Stream,
        lender: &Arc<Timeline>,
        class: &Class,
    ) -> Result<Option<usize>, ProviderError> {
        let (pool, number, own) = (self.owner.pool, class.number, stream.timeline());
        let oldest = || Some(lender.lanes.lock().of(pool)?.queue(number)?.front()?.1);
        let Some(batch) = oldest() else { return Ok(None) };
        if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
            return Ok(None);
        }
        let mut lanes = lender.lanes.lock();
        let Some(queue) = lanes.of(pool).and_then(|lane| lane.queue(number)) else {
            return Ok(None);
        };
        let covered = queue.partition_point(|(_, freed_in)| *freed_in <= batch);
        let count = if own.is_in_order { covered.div_ceil(2) } else { covered.min(1) };
        let mut taken: Vec<_> = queue.drain(..count).map(|(chunk, _)| chunk).collect();
        drop(lanes);
        let first = taken.pop();
        taken.into_iter().for_each(|chunk| self.park_on(own, Retired::Chunk(chunk)));
        Ok(first.map(|chunk| self.revive_chunk(class, chunk)))
    }

    fn borrow_large(
        &self,
        stream: &Stream,
        lender: &Arc<Timeline>,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        let Some(large) = self.large_for(size) else { return Ok(None) };
        let (pool, request) = (self.owner.pool, large.block(size, align));
        // A lane's key is the stream's only while its lock is held.
        let needed =
            lender.lanes.lock().of(pool).and_then(|it| large.batch_needed(it.key, request));
        let Some(batch) = needed else { return Ok(None) };
        if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
            return Ok(None);
        }
        let placed =
            lender.lanes.lock().of(pool).and_then(|it| large.alloc_after(it.key, batch, request));
        Ok(placed.map(|placed| self.note_placed(placed)))
    }

    /// Moves neighbours that are pending on different streams to `stream`, where they merge.
    fn borrow_from_several(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        let Some(large) = self.large_for(size) else { return Ok(None) };
        let Some(pieces) = large.pieces_for(large.block(size, align)) else { return Ok(None) };
        let (pool, own) = (self.owner.pool, stream.timeline());
        for lender in self.pending.streams() {
            let key = lender.lanes.lock().of(pool).map(|lane| lane.key);
            let lent = || pieces.iter().filter(|piece| Some(piece.lane) == key);
            let Some(batch) = lent().map(|piece| piece.batch).max() else { continue };
            if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
                return Ok(None);
            }
            let mut lanes = lender.lanes.lock();
            let is_same_lane = lanes.of(pool).map(|lane| lane.key) == key;
            let taken: Vec<_> =
                lent().filter(|_| is_same_lane).filter_map(|it| large.take_piece(it)).collect();
            drop(lanes);
            taken.into_iter().for_each(|block| self.park_on(own, Retired::Large(block)));
        }
        self.borrow_large(stream, own, size, align)
    }

    /// Takes one of the first gated blocks whole, if it has the request's class or at most twice
    /// its size.
    fn borrow_gated(
        &self,
        stream: &Stream,
        class: Option<&Class>,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        let suits = |block: &Retired| match (block, class) {
            (Retired::Chunk(chunk), Some(class)) => chunk.span.class() == class.number as usize,
            (Retired::Large(block), None) => {
                (size..=size * 2).contains(&block.len) && block.address.is_multiple_of(align)
            }
            _ => false,
        };
        let mut gated = self.pending.gated.lock();
        let found = gated
            .iter()
            .take(POLL_BUDGET)
            .position(|(block, _)| suits(block))
            .and_then(|at| gated.remove(at));
        drop(gated);
        let Some((block, gates)) = found else { return Ok(None) };
        let is_ordered =
            gates.iter().try_fold(true, |all, gate| Ok(all && gate.hold_back(stream)?));
        match (is_ordered, block, class, &self.large) {
            (Ok(true), Retired::Chunk(chunk), Some(class), _) => {
                Ok(Some(self.revive_chunk(class, chunk)))
            }
            (Ok(true), Retired::Large(block), _, Some(large)) => {
                Ok(Some(self.note_placed(large.revive(block.node))))
            }
            (outcome, ..) => {
                self.pending.gated.lock().push_front((block, gates));
                outcome.map(|_| None)
            }
        }
    }

    fn record_use(&self, address: usize, timeline: &Arc<Timeline>, extent: UseExtent) -> bool {
        let lanes = timeline.lanes.lock();
        let (batch, graph) =
            ((extent == UseExtent::Queued).then_some(lanes.batch), lanes.graph.clone());
        drop(lanes);
        self.mark(address, |uses| {
            uses.add_stream(timeline, batch);
            uses.add_hold(graph);
        })
    }

    /// Lets `note` add to the uses of the live block that holds `address`, if there is one.
    fn mark(&self, address: usize, note: impl FnOnce(&mut Uses)) -> bool {
        let Ok(span) = self.span_at(address) else { return false };
        // Held while marking, so that a free that sees the mark also finds the entry.
        let mut uses = self.pending.uses.lock();
        let base = match (span.role(), &self.large) {
            (Role::Region, Some(large)) => large.mark(span, address),
            _ => span.mark(address, self.owner.pool),
        };
        base.map(|base| note(uses.entry(base).or_default())).is_some()
    }

    /// Finishes a stream's free of an unmarked chunk that it has claimed.
    #[inline]
    pub(super) fn free_claimed_on(&self, chunk: Chunk, stream: &Stream) {
        let timeline = stream.timeline();
        if !self.caches.count_free(chunk) {
            self.note_freed(chunk.size());
        }
        let mut lanes = timeline.lanes.lock();
        if lanes.graph.is_some() {
            drop(lanes);
            return self.park_captured(chunk, stream);
        }
        let batch = lanes.batch;
        lanes.open(self.owner.pool, || self.pending.register(timeline)).push(chunk, batch);
    }

    #[cold]
    fn park_captured(&self, chunk: Chunk, stream: &Stream) {
        self.park_after(Retired::Chunk(chunk), Uses::default(), After::Stream(stream));
    }

    /// Frees on a stream what the probe missed: a large block, a marked one, or nothing.
    #[inline(never)]
    pub(super) fn free_on_slow(
        &self,
        span: &'static Span,
        address: usize,
        stream: &Stream,
    ) -> Result<(), PoolError> {
        if let (Role::Region, Some(large)) = (span.role(), &self.large) {
            let timeline = stream.timeline();
            let mut lanes = timeline.lanes.lock();
            if lanes.graph.is_none() {
                let batch = lanes.batch;
                let lane = lanes.open(self.owner.pool, || self.pending.register(timeline));
                if let Some(len) = large.free_on(span, address, (lane.key, batch))? {
                    lane.newest = batch;
                    self.note_freed(len);
                    return Ok(());
                }
            }
        }
        self.free_after(span, address, After::Stream(stream))
    }

    /// Frees any block, marked or not, behind its recorded uses and `after`.
    #[inline(never)]
    pub(super) fn free_after(
        &self,
        span: &'static Span,
        address: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        let (block, is_marked) = match (span.role(), &self.large) {
            (Role::Region, Some(large)) => large
                .retire(span, address)
                .map(|(block, is_marked)| (Retired::Large(block), is_marked))?,
            _ => {
                let claimed = span.retire(address, self.owner.pool);
                let (chunk, is_marked) = claimed.ok_or_else(|| self.bad_free(span, address))?;
                (Retired::Chunk(chunk), is_marked)
            }
        };
        match block {
            Retired::Chunk(chunk) => self.note_freed(chunk.size()),
            Retired::Large(block) => self.note_large(-block.len.cast_signed()),
        }
        let uses = is_marked.then(|| self.pending.uses.lock().remove(&address)).flatten();
        self.park_after(block, uses.unwrap_or_default(), after);
        Ok(())
    }

    fn park_after(&self, block: Retired, mut uses: Uses, after: After<'_>) {
        if let After::Stream(stream) = after {
            let graph = stream.timeline().lanes.lock().graph.clone();
            if graph.is_none() && uses.streams.is_empty() && uses.holds.is_empty() {
                return self.park_on(stream.timeline(), block);
            }
            uses.add_stream(stream.timeline(), None);
            uses.add_hold(graph);
        }
        let mut waits = uses.into_waits();
        if let After::Event(event) = after {
            waits.gates.push(Gate::Event(event.clone()));
        }
        self.park(block, waits);
    }
}
