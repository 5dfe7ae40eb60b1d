//! Allocating and freeing in the order of a stream.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::pending::{Retired, Waits};
use super::uses::Uses;
use super::{Core, Pool, check_request};
use crate::cache::{CACHED_CLASSES, ThreadCache};
use crate::map::{Candidate, Chunk, Role, Span};
use crate::stream::Timeline;
use crate::{Event, ForkDelay, Hold, PoolError, Stream};

/// How long a stream may use a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    /// Nothing either, for a safe owner's drop. It may ask the driver about graph captures.
    Owner,
    Stream(&'a Stream),
    Event(&'a Event),
}

impl Pool {
    /// Allocates a block for the work queued on `stream` from now on. Anything else, the host and a
    /// plain free included, may touch it only once the stream has reached this point.
    ///
    /// An in-order stream reuses what was freed on it at once. It gets another
    /// stream's blocks when their work has finished, or behind a wait if the pool would have to grow.
    #[inline(always)]
    pub fn alloc_on(&self, stream: &Stream, size: usize, align: usize) -> Result<usize, PoolError> {
        let core = &*self.0;
        if align <= core.classes.alignment
            && align & align.wrapping_sub(1) == 0
            && let Some(class) = core.classes.quick_number(size).filter(|&it| it < CACHED_CLASSES)
            && let Some(address) =
                core.reuse_own_chunk(stream.timeline(), class as u32, Timeline::reuses_unasked)
        {
            return Ok(address);
        }
        core.alloc_on_slow(stream, size, align)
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
    /// Serves a valid request from what was freed on the same stream.
    fn reuse_own(&self, timeline: &Timeline, size: usize, align: usize) -> Option<usize> {
        if let Some(class) = self.classes.for_request(size, align) {
            return self.reuse_own_chunk(timeline, class.number, |it| it.is_in_order);
        }
        let large = self.large_for(size)?;
        let mut lanes = timeline.lanes.lock();
        let lane = lanes.reusable(self.owner.pool).filter(|_| timeline.is_in_order)?;
        let placed = large.try_alloc_on(lane.key, large.block(size, align))?;
        drop(lanes);
        Some(self.note_placed(placed))
    }

    #[inline(always)]
    fn reuse_own_chunk(
        &self,
        timeline: &Timeline,
        class: u32,
        may_reuse: impl Fn(&Timeline) -> bool,
    ) -> Option<usize> {
        let mut lanes = timeline.lanes.lock();
        let lane = lanes.reusable(self.owner.pool).filter(|_| may_reuse(timeline))?;
        let (chunk, _) = lane.queue(class)?.pop_back()?;
        drop(lanes);
        Some(self.revive_chunk(chunk))
    }

    #[inline(always)]
    pub(super) fn revive_chunk(&self, chunk: Chunk) -> usize {
        if !self.caches.count_allocation(chunk) {
            self.count_uncached(chunk);
        }
        chunk.activate()
    }

    #[inline(never)]
    fn count_uncached(&self, chunk: Chunk) {
        if let Some(class) = self.classes.by_number(chunk.span.class()) {
            class.slabs.lock().allocations += 1;
        }
        self.note_allocated(chunk.size());
    }

    #[inline(never)]
    fn alloc_on_slow(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<usize, PoolError> {
        let _delay = ForkDelay::begin();
        if self.is_detoured.load(Relaxed) {
            return self.alloc_detour(size, align, Some(stream));
        }
        self.alloc_ordered(stream, size, align)
    }

    #[inline(always)]
    pub(super) fn alloc_ordered(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<usize, PoolError> {
        let align = check_request(size, align)?;
        stream.notice_capture()?;
        if let Some(address) = self.reuse_own(stream.timeline(), size, align) {
            return Ok(address);
        }
        self.tick();
        let address = match self.alloc_held(size, align) {
            Some(address) => address,
            None => self.alloc_missed(size, align, Some(stream))?,
        };
        let graph = stream.timeline().lanes.lock().graph.clone();
        if let Some(graph) = graph {
            self.mark(address, |uses| uses.allocated_for(graph));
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
            .or_else(|| {
                self.release_gathered_if_many()
                    .then(|| self.alloc_held(size, align).or_else(own))?
            })
    }

    pub(super) fn record_use(
        &self,
        address: usize,
        timeline: &Arc<Timeline>,
        extent: UseExtent,
    ) -> bool {
        let lanes = timeline.lanes.lock();
        let (batch, graph) = (lanes.batch, lanes.graph.clone());
        drop(lanes);
        self.mark(address, |uses| {
            // What is queued in a capture runs only at the graph's launches.
            if graph.is_none() || extent == UseExtent::UntilFreed {
                uses.add_stream(timeline, batch, extent);
            }
            uses.add_hold(graph);
        })
    }

    /// Lets `note` add to the uses of the live block that holds `address`, if there is one.
    pub(super) fn mark(&self, address: usize, note: impl FnOnce(&mut Uses)) -> bool {
        let _delay = ForkDelay::begin();
        let Ok(span) = self.span_at(address) else { return false };
        // Held while marking, so that a free that sees the mark also finds the entry.
        let mut uses = self.pending.uses.lock();
        let base = match (span.role(), &self.large) {
            (Role::Region, Some(large)) => large.mark(span, address),
            _ => span
                .live_chunk_at(address, self.owner.pool)
                .and_then(|(base, _)| self.candidate(span, base)?.mark()),
        };
        base.map(|base| note(uses.entry(base).or_default())).is_some()
    }

    /// Reads the uses of the live block that holds `address`, if it has any.
    pub(super) fn with_uses<T>(&self, address: usize, read: impl FnOnce(&Uses) -> T) -> Option<T> {
        let uses = self.pending.uses.lock();
        let block = (!uses.is_empty()).then(|| self.whole_block_at(address))??;
        uses.get(&block.base).map(read)
    }

    /// Finishes a stream's free of an unmarked chunk that it has claimed.
    #[inline(always)]
    pub(super) fn free_claimed_on(&self, chunk: Chunk, stream: &Stream) {
        let timeline = stream.timeline();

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
        self.park(Retired::Chunk(chunk), self.waits_of(After::Stream(stream), Uses::default()));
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
                    drop(lanes);
                    self.note_large(-len.cast_signed());
                    return Ok(());
                }
            }
        } else if !self.caches.has_own() {
            // The fast path needs a cache, which a thread that never allocates lacks.
            self.caches.with(ThreadCache::new, |_| ());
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
        let (block, uses) = self.retire(span, address)?;
        self.park(block, self.waits_of(after, uses));
        Ok(())
    }

    /// Makes a live block pending, and takes its recorded uses.
    pub(super) fn retire(
        &self,
        span: &'static Span,
        address: usize,
    ) -> Result<(Retired, Uses), PoolError> {
        let (block, is_marked) = match (span.role(), &self.large) {
            (Role::Region, Some(large)) => large
                .retire(span, address)
                .map(|(block, is_marked)| (Retired::Large(block), is_marked))?,
            _ => {
                let claimed = self.candidate(span, address).and_then(Candidate::retire);
                let (chunk, is_marked) = claimed.ok_or_else(|| self.bad_free(span, address))?;
                (Retired::Chunk(chunk), is_marked)
            }
        };
        match block {
            Retired::Chunk(chunk) => self.note_freed(chunk.size()),
            Retired::Large(block) => self.note_large(-block.len.cast_signed()),
        }
        let uses = is_marked.then(|| self.pending.uses.lock().remove(&address)).flatten();
        Ok((block, uses.unwrap_or_default()))
    }

    /// All that a free of a block with these uses has to wait for.
    pub(super) fn waits_of(&self, after: After<'_>, mut uses: Uses) -> Waits {
        match after {
            After::Owner => uses.notice_captures(&self.source.streams),
            After::Stream(stream) => {
                let timeline = stream.timeline();
                uses.add_stream(timeline, timeline.batch(), UseExtent::UntilFreed);
            }
            After::Nothing | After::Event(_) => {}
        }
        let mut waits = uses.into_waits(&self.source.streams);
        if let After::Event(event) = after {
            let (gate, graph) = event.gate();
            waits.gates.push(gate);
            waits.holds.extend(graph);
        }
        waits
    }
}
