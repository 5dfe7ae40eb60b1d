//! The lock around the arena, and a shortcut for temporaries.
//!
//! Freeing the newest block restores the holes that it was placed among, so the same request would
//! get the same place again. Such a block stays cut out until anything else happens.

#![forbid(unsafe_code)]

use super::arena::Arena;
use super::best_fit::State;
use super::pending::Work;
use super::{NodeKey, Placed, Request};
use crate::map::Span;
use crate::util::{SpinGuard, SpinLock};
use crate::{Block, IdleLimit, PoolError};

/// The block that the last change to the arena placed.
#[derive(Clone, Copy)]
pub(super) struct Newest {
    node: NodeKey,
    size: usize,
    align: usize,
    /// The stream on which it can be freed with no further record, or 0.
    stream: usize,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Live,
    Free,
    /// Freed on its stream, in this batch.
    Pending(u64),
}

/// What a free did.
pub(super) struct Freed {
    pub(super) len: usize,
    pub(super) is_within_idle_limit: bool,
}

#[derive(Default)]
pub(super) struct LockedArena(SpinLock<Arena>);

impl LockedArena {
    /// The arena, with every free carried out.
    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, Arena> {
        let mut arena = self.0.lock();
        forget_newest(&mut arena);
        arena
    }

    /// Gives a request the newest block again if it can. Otherwise `hold` finds its node. A free of
    /// that on `stream` can then take the shortcut.
    #[inline(always)]
    pub(super) fn place(
        &self,
        (request, stream): (Request, usize),
        limit: &IdleLimit,
        hold: impl FnOnce(&mut Arena) -> Option<NodeKey>,
    ) -> Option<Placed> {
        let arena = &mut *self.0.lock();
        if let Some(placed) = repeat(arena, request) {
            return Some(placed);
        }
        forget_newest(arena);
        let (node, Request { size, align, is_block, .. }) = (hold(arena)?, request);
        arena.charge(limit);
        // An idle limit has to hear of each free at once.
        arena.newest = (is_block && limit.bytes().is_none()).then_some(Newest {
            node,
            size,
            align,
            stream,
            fate: Fate::Live,
        });
        Some(arena.deliver(node, is_block))
    }

    /// The shortcut of [`place`](Self::place) alone, for a block that is pending on the request's stream.
    #[inline(always)]
    pub(super) fn repeat_pending(&self, request: Request) -> Option<Placed> {
        let arena = &mut *self.0.lock();
        arena.newest.is_some_and(|it| it.fate != Fate::Free).then(|| repeat(arena, request))?
    }

    /// Frees the newest block on the stream that it was placed for, and returns its length.
    #[inline(always)]
    pub(super) fn free_newest_on(&self, work: Work, address: usize) -> Option<usize> {
        let arena = &mut *self.0.lock();
        let newest =
            arena.newest.as_mut().filter(|it| it.stream == work.stream && it.fate == Fate::Live)?;
        (arena.best_fit.nodes[newest.node].start == address).then_some(())?;
        newest.fate = Fate::Pending(work.batch);
        let node = newest.node;
        Some(arena.retire(node).len)
    }

    /// Frees the block at `address` in the region `span`, unless it is marked.
    #[inline(always)]
    pub(super) fn free(
        &self,
        span: &Span,
        address: usize,
        limit: &IdleLimit,
    ) -> Result<Option<Freed>, PoolError> {
        let arena = &mut *self.0.lock();
        let (key, State::Live) = arena.block_starting_at(span, address)? else { return Ok(None) };
        let len = arena.retire(key).len;
        if let Some(newest) = arena.newest.as_mut().filter(|it| it.node == key) {
            newest.fate = Fate::Free;
            return Ok(Some(Freed { len, is_within_idle_limit: true }));
        }
        forget_newest(arena);
        arena.release(key, None);
        Ok(Some(Freed { len, is_within_idle_limit: arena.charge(limit) }))
    }

    pub(super) fn block_at(&self, span: &Span, address: usize) -> Option<Block> {
        let arena = self.0.lock();
        arena.live_block(span, address).map(|(_, node)| Block { base: node.start, size: node.len })
    }
}

#[inline(always)]
fn repeat(arena: &mut Arena, request: Request) -> Option<Placed> {
    let newest =
        arena.newest.as_mut().filter(|it| (it.size, it.align) == (request.size, request.align))?;
    match newest.fate {
        Fate::Free if request.is_block => {}
        Fate::Pending(_) if request.is_block && newest.stream == request.stream => {}
        _ => return None,
    }
    newest.fate = Fate::Live;
    let node = newest.node;
    Some(arena.deliver(node, true))
}

#[inline(always)]
fn forget_newest(arena: &mut Arena) {
    match arena.newest.take() {
        Some(Newest { node, fate: Fate::Free, .. }) => arena.release(node, None),
        Some(Newest { node, fate: Fate::Pending(batch), stream, .. }) => {
            arena.release(node, Some(Work { stream, batch }))
        }
        _ => {}
    }
}
