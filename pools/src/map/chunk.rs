//! The state word of each small block.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::{AtomicU16, AtomicUsize, fence};

/// One of the states below, or the number of the magazine that a live block came from.
pub(crate) type Word = AtomicU16;

/// Free, cached or pending.
pub(crate) const NOT_LIVE: u16 = 0;
/// Live, and closed to the fast path.
pub(crate) const SLOW: u16 = 1;
/// The same, with uses that its free has to look up.
pub(crate) const MARKED: u16 = 2;
pub(crate) const FIRST_MAGAZINE: u16 = 3;

/// One block of a slab.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub(crate) address: usize,
    pub(crate) word: &'static Word,
}

impl Chunk {
    /// Makes it live, and returns its address. Nobody else writes the word of a chunk that is not.
    #[inline(always)]
    pub(crate) fn activate(self, state: u16) -> usize {
        self.word.store(state, Release);
        self.address
    }
}

/// A chunk as a lookup with no lock has found it. Unless the chunk is live, its word may since have
/// passed to another address, which changes `version`.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) chunk: Chunk,
    pub(super) version: &'static AtomicUsize,
    pub(super) seen: usize,
}

impl Candidate {
    #[inline(always)]
    pub(crate) fn state(self) -> u16 {
        self.chunk.word.load(Acquire)
    }

    /// Whether all that has been read since the lookup is about this chunk.
    #[inline(always)]
    pub(crate) fn is_current(self) -> bool {
        fence(Acquire);
        self.version.load(Relaxed) == self.seen
    }

    /// Changes the state of a live chunk that no other thread owns. Of racing callers, one succeeds.
    #[inline(always)]
    pub(crate) fn swap(self, from: u16, to: u16) -> bool {
        let swap = |from, to| self.chunk.word.compare_exchange(from, to, AcqRel, Relaxed).is_ok();
        // A stale free can find another block's word, and then undoes its change.
        swap(from, to) && (self.is_current() || (swap(to, from), false).1)
    }
}
