//! The lock around the arena, and a shortcut for temporaries.
//!
//! Freeing the newest block restores the holes that it was placed among, so the same request would
//! get the same place again. Such a block stays cut out until anything else happens.

#![forbid(unsafe_code)]

use super::arena::Arena;
use super::best_fit::State;
use super::{NodeKey, Placed, Request};
use crate::map::Span;
use crate::util::{SpinGuard, SpinLock};
use crate::{Block, IdleLimit, PoolError};

/// A stream, with the number of its list in the backlog.
#[derive(Clone, Copy)]
pub(crate) struct OnStream {
    pub(crate) id: usize,
    pub(crate) list: usize,
}

/// The block that the last change to the arena placed.
#[derive(Clone, Copy)]
pub(super) struct Newest {
    node: NodeKey,
    /// Its size, its alignment and the run of repeats that it was placed in.
    request: (usize, usize, u64),
    stream: Option<OnStream>,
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

pub(super) struct LockedArena(SpinLock<Arena>);

impl LockedArena {
    pub(super) fn new(arena: Arena) -> Self {
        Self(SpinLock::new(arena))
    }

    /// The arena, with every free carried out.
    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, Arena> {
        let mut arena = self.0.lock();
        arena.forget_newest();
        arena
    }

    /// Places a new request, if that takes no provider call.
    #[inline(always)]
    pub(super) fn place(&self, request: Request, limit: &IdleLimit) -> Option<Placed> {
        let arena = &mut *self.0.lock();
        if request.is_block {
            arena.observe(request);
        }
        let request_now = (request.size, request.align, arena.repeats.run());
        let is_repeat = |it: &Newest| it.fate == Fate::Free && it.request == request_now;
        let node = match arena.newest.filter(|it| request.is_block && is_repeat(it)) {
            Some(newest) => newest.node,
            None => {
                arena.forget_newest();
                arena.best_fit.make_room().ok()?;
                let node = arena.hold_backed_fit(request)?;
                if request.is_block {
                    arena.index_or_release(node).ok()?;
                }
                arena.charge(limit);
                node
            }
        };
        Some(arena.deliver_newest(node, request, None, limit))
    }

    /// Gives a stream the newest block again, if it has freed that and asks for the same.
    #[inline(always)]
    pub(super) fn repeat_on(&self, stream: usize, request: Request) -> Option<Placed> {
        let arena = &mut *self.0.lock();
        arena.observe(request);
        let request_now = (request.size, request.align, arena.repeats.run());
        let newest = arena.newest.as_mut().filter(|it| it.is_of(stream))?;
        (matches!(newest.fate, Fate::Pending(_)) && newest.request == request_now).then_some(())?;
        newest.fate = Fate::Live;
        let node = newest.node;
        Some(arena.deliver(node, true))
    }

    /// Frees the newest block on the stream that it was placed for, and returns its length.
    #[inline(always)]
    pub(super) fn free_newest_on(
        &self,
        stream: usize,
        batch: u64,
        address: usize,
    ) -> Option<usize> {
        let arena = &mut *self.0.lock();
        let newest =
            arena.newest.as_mut().filter(|it| it.is_of(stream) && it.fate == Fate::Live)?;
        (arena.best_fit.nodes[newest.node].start == address).then_some(())?;
        newest.fate = Fate::Pending(batch);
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
        arena.forget_newest();
        arena.release(key);
        Ok(Some(Freed { len, is_within_idle_limit: arena.charge(limit) }))
    }

    pub(super) fn block_at(&self, span: &Span, address: usize) -> Option<Block> {
        let arena = self.0.lock();
        arena.live_block(span, address).map(|(_, node)| Block { base: node.start, size: node.len })
    }
}

impl Newest {
    #[inline(always)]
    fn is_of(&self, stream: usize) -> bool {
        self.stream.is_some_and(|it| it.id == stream)
    }
}

impl Arena {
    /// Completes a request whose node is held and backed, and remembers it.
    #[inline(always)]
    pub(super) fn deliver_newest(
        &mut self,
        node: NodeKey,
        Request { size, align, is_block, .. }: Request,
        stream: Option<OnStream>,
        limit: &IdleLimit,
    ) -> Placed {
        let newest =
            Newest { node, request: (size, align, self.repeats.run()), stream, fate: Fate::Live };
        // An idle limit has to hear of each free at once.
        self.newest = (is_block && limit.bytes().is_none()).then_some(newest);
        self.deliver(node, is_block)
    }

    #[inline(always)]
    fn forget_newest(&mut self) {
        match self.newest.take() {
            Some(Newest { node, fate: Fate::Free, .. }) => _ = self.release(node),
            Some(Newest { node, fate: Fate::Pending(batch), stream: Some(stream), .. }) => {
                self.park(node, stream.list, batch);
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn park(&mut self, node: NodeKey, list: usize, batch: u64) {
        self.best_fit.park(node, list, batch);
    }
}
