//! The lock around the books, and a shortcut for temporaries.
//!
//! Freeing the newest block restores the holes that it was placed among, so the same request would
//! get the same place again. Such a block stays cut out until anything else happens.

#![forbid(unsafe_code)]

use super::arena::Arena;
use super::placement::State;
use super::{NodeKey, Placed, Request};
use crate::map::Span;
use crate::util::{SpinGuard, SpinLock};
use crate::{Block, IdleLimit, PoolError};

/// The block that the last change to the books placed.
#[derive(Clone, Copy)]
pub(super) struct Newest {
    node: NodeKey,
    size: usize,
    align: usize,
    streak: u64,
    is_freed: bool,
}

/// What a free did.
pub(super) struct Freed {
    pub(super) len: usize,
    pub(super) is_within_idle_limit: bool,
}

pub(super) struct Books(SpinLock<Arena>);

impl Books {
    pub(super) fn new(arena: Arena) -> Self {
        Self(SpinLock::new(arena))
    }

    /// The books, with every free carried out.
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
        let (size, align, streak) = (request.size, request.align, arena.streak.number());
        let is_repeat = |it: &Newest| {
            it.is_freed
                && request.is_block
                && (it.size, it.align, it.streak) == (size, align, streak)
        };
        let node = match arena.newest.filter(is_repeat) {
            Some(newest) => newest.node,
            None => {
                arena.forget_newest();
                arena.placement.make_room().ok()?;
                let node = arena.hold_backed_fit(request)?;
                if request.is_block {
                    arena.index_or_release(node).ok()?;
                }
                arena.charge(limit);
                node
            }
        };
        // An idle limit has to hear of each free at once.
        arena.newest = (request.is_block && limit.bytes().is_none()).then_some(Newest {
            node,
            size,
            align,
            streak,
            is_freed: false,
        });
        Some(arena.deliver(node, request.is_block))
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
            newest.is_freed = true;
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

impl Arena {
    #[inline(always)]
    fn forget_newest(&mut self) {
        if let Some(newest) = self.newest.take().filter(|it| it.is_freed) {
            self.release(newest.node);
        }
    }
}
