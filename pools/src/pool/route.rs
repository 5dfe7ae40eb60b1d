//! Sends each request and free that misses the fast path to the part that serves it.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::{After, Block, Core};
use crate::class::MAX_SIZE;
use crate::error::Refusal;
use crate::large::LargePool;
use crate::map::{self, Candidate, Keeper, Role, Span};
use crate::{ForkDelay, PoolError, Stream};

/// Checks a request, and returns its alignment: 1 for the default.
#[inline]
pub(super) fn check_request(size: usize, align: usize) -> Result<usize, PoolError> {
    match align.max(1) {
        align if !align.is_power_of_two() => Err(PoolError::InvalidAlignment(align)),
        _ if size == 0 => Err(PoolError::ZeroSize),
        align if size.saturating_add(align) > MAX_SIZE => Err(PoolError::SizeOverflow),
        align => Ok(align),
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn probe(&self, address: usize) -> Option<Candidate> {
        map::probe_chunk(address).filter(|it| it.pool == std::ptr::from_ref(self).addr())
    }

    #[inline(never)]
    pub(super) fn alloc_slow(&self, size: usize, align: usize) -> Result<usize, PoolError> {
        let _delay = ForkDelay::begin();
        if self.is_detoured.load(Relaxed) {
            return self.alloc_detour(size, align, None);
        }
        self.alloc_plain(size, align)
    }

    #[inline(always)]
    pub(super) fn alloc_plain(&self, size: usize, align: usize) -> Result<usize, PoolError> {
        let align = check_request(size, align)?;
        self.tick();
        if let Some(address) = self.alloc_held(size, align) {
            return Ok(address);
        }
        self.alloc_missed(size, align, None)
    }

    /// Serves a request that the free memory cannot: from pending blocks, else by growing.
    #[cold]
    pub(super) fn alloc_missed(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Stream>,
    ) -> Result<usize, PoolError> {
        self.source.streams.notice_ended_captures();
        self.recover(size, |is_pressed| {
            match self.alloc_from_pending(size, align, stream, is_pressed) {
                Some(address) => Ok(address),
                None => self.alloc_growing(size, align, is_pressed),
            }
        })
    }

    /// Serves a valid request from what the pool holds.
    #[inline(always)]
    pub(super) fn alloc_held(&self, size: usize, align: usize) -> Option<usize> {
        match self.classes.for_request(size, align) {
            Some(class) => self
                .take_cached_chunk(class)
                .or_else(|| self.take_chunk(class, None, false))
                .or_else(|| self.take_from_carved_slab(class)),
            None => {
                let large = self.large_for(size)?;
                Some(self.note_placed(large.try_alloc(large.block(size, align))?))
            }
        }
    }

    pub(super) fn alloc_growing(
        &self,
        size: usize,
        align: usize,
        is_pressed: bool,
    ) -> Result<usize, Refusal> {
        self.settle_debts();
        match (self.classes.for_request(size, align), self.large_for(size)) {
            (Some(class), _) => self.grow_class(class, is_pressed),
            (None, Some(large)) => {
                // One cached chunk can pin a granule or a segment, and draining costs less than either.
                if self.slab_source().is_some() {
                    self.release_unused_slabs();
                }
                large.grow(large.block(size, align), is_pressed).map(|it| self.note_placed(it))
            }
            (None, None) => self.alloc_direct(size, align),
        }
    }

    #[inline]
    pub(super) fn large_for(&self, size: usize) -> Option<&LargePool> {
        self.large.as_ref().filter(|_| size <= self.params.max_poolable_size)
    }

    /// Frees a large block, a chunk with no room in the cache or in a crowded cell, or nothing.
    #[inline(never)]
    pub(super) fn free_slow(&self, address: usize) -> Result<(), PoolError> {
        let _delay = ForkDelay::begin();
        let is_plain =
            |it: &Candidate| it.keeper() == Keeper::SHARED && !self.is_detoured.load(Relaxed);
        match self.probe(address).filter(is_plain).and_then(Candidate::claim) {
            Some(chunk) => self.free_claimed(chunk),
            None => self.free_found(self.span_at(address)?, address, After::Nothing),
        }
    }

    /// Every free that has missed the fast path comes here, under a [`ForkDelay`].
    #[inline(always)]
    pub(super) fn free_found(
        &self,
        span: &'static Span,
        address: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        if self.is_detoured.load(Relaxed) {
            return self.free_detour(span, address, after);
        }
        self.free_by(span, address, after)
    }

    #[inline(always)]
    pub(super) fn free_by(
        &self,
        span: &'static Span,
        address: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        match after {
            After::Nothing | After::Owner => self.free_in(span, address, after),
            After::Stream(stream) => self.free_on_slow(span, address, stream),
            After::Event(_) => self.free_after(span, address, after),
        }
    }

    #[inline]
    pub(super) fn free_in(
        &self,
        span: &'static Span,
        address: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        if let (Role::Region, Some(large)) = (span.role(), &self.large) {
            self.tick();
            if let Some(len) = large.free(span, address)? {
                self.note_large(-len.cast_signed());
                return Ok(());
            }
        } else if let Some(chunk) = self.candidate(span, address).and_then(Candidate::claim) {
            return self.free_claimed(chunk);
        }
        self.free_after(span, address, after)
    }

    #[inline(never)]
    pub(super) fn find_block(&self, address: usize) -> Option<Block> {
        let _delay = ForkDelay::begin();
        if self.debugger().is_some() {
            return self.debugged_block_at(address);
        }
        self.whole_block_at(address)
    }

    /// The live block that holds `address`, with its guard zones.
    #[inline]
    pub(super) fn whole_block_at(&self, address: usize) -> Option<Block> {
        let span = self.span_at(address).ok()?;
        match span.role() {
            Role::Region => self.large.as_ref()?.block_at(span, address),
            Role::Slab(_) | Role::Direct => {
                let (base, size) = span.live_chunk_at(address, self.owner.pool)?;
                Some(Block { base, size })
            }
        }
    }

    #[inline]
    pub(super) fn span_at(&self, address: usize) -> Result<&'static Span, PoolError> {
        let found = map::find(address, |owner| owner.pool == self.owner.pool);
        found.map(|(span, _)| span).ok_or_else(|| not_ours(address))
    }

    /// Why no chunk of `span` could be claimed at `address`.
    #[cold]
    pub(super) fn bad_free(&self, span: &'static Span, address: usize) -> PoolError {
        match span.live_chunk_at(address, self.owner.pool) {
            Some((base, _)) if base != address => PoolError::InteriorPointer { address, base },
            _ => PoolError::DoubleFree(address),
        }
    }

    /// Finishes a free that has won its chunk, and found no room in the thread's cache.
    #[inline(never)]
    pub(super) fn free_claimed(&self, chunk: map::Chunk) -> Result<(), PoolError> {
        self.tick();
        match self.classes.by_number(chunk.span.class()) {
            Some(class) => self.put_chunk(class, chunk),
            None => self.free_direct(chunk)?,
        }
        Ok(())
    }
}

#[cold]
pub(super) fn not_ours(address: usize) -> PoolError {
    match map::find(address, |_| true) {
        Some(_) => PoolError::WrongPool(address),
        None => PoolError::ForeignPointer(address),
    }
}
