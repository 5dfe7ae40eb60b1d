//! The state word of each block in a span, and who may change it.
//!
//! A word holds its span's generation. A free loads the generation first and then expects it in the
//! word, so it cannot succeed on the strength of another generation's fields.
//!
//! Of two racing frees exactly one has to win, which takes a compare-and-swap, half of a pair's time.
//! So a slab starts with a *keeper*: the one thread that may take its chunks out of use, with a plain
//! store from inside its cache. Another thread first stops that cache and makes the slab shared.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Owner, Span};
use crate::sync::{AtomicU16, fence};

/// A state word is a generation plus one of these.
const FREE: u16 = 0;
const LIVE: u16 = 1;
/// Freed, but queued work may still use it.
const PENDING: u16 = 2;
/// Live, with uses on streams that its free has to look up.
const MARKED: u16 = 3;
pub(super) const NEXT_GENERATION: u16 = 4;

/// Who may change the words of a span's live chunks: a thread's index, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keeper(pub(super) u32);

impl Keeper {
    /// Any thread, by compare-and-swap.
    pub(crate) const SHARED: Self = Self(u32::MAX);
    /// The same, but never on the fast path.
    pub(crate) const SLOW: Self = Self(u32::MAX - 1);

    #[inline(always)]
    pub(crate) fn thread(index: usize) -> Self {
        Self(index as u32)
    }

    #[inline]
    pub(crate) fn index(self) -> Option<usize> {
        (self.0 < Self::SLOW.0).then_some(self.0 as usize)
    }
}

/// One block of a slab, or the only block of a direct span.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub(crate) span: &'static Span,
    pub(crate) address: usize,
    pub(super) state: &'static AtomicU16,
}

/// A chunk that a caller wants, with what its span said. None of that can be trusted until the
/// word has been found live. It is read first, because loads wait for a swap before them.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(super) chunk: Chunk,
    pub(super) generation: u16,
    pub(crate) pool: usize,
    pub(crate) class: usize,
}

/// What a free turns a live chunk into.
#[derive(Clone, Copy)]
#[repr(u16)]
pub(crate) enum Fate {
    Free = FREE,
    Pending = PENDING,
}

impl Candidate {
    #[inline(always)]
    pub(crate) fn owner(self) -> Owner {
        Owner { pool: self.pool, scope: self.chunk.span.scope() }
    }

    #[inline(always)]
    pub(crate) fn keeper(self) -> Keeper {
        self.chunk.span.keeper()
    }

    /// Whether the chunk is live and unmarked, which also vouches for what was read of its span.
    #[inline(always)]
    pub(crate) fn is_live(self) -> bool {
        self.state() == LIVE
    }

    /// Whether the chunk is live, marked or not.
    #[inline]
    pub(super) fn is_in_use(self) -> bool {
        matches!(self.state(), LIVE | MARKED)
    }

    #[inline(always)]
    pub(crate) fn live_size(self) -> Option<usize> {
        let size = self.chunk.size();
        self.is_live().then_some(size)
    }

    /// Takes the chunk out of use if it is live and `thread` may. The caller is inside that
    /// thread's cache.
    #[inline(always)]
    pub(crate) fn claim_from_cache(self, thread: Keeper, fate: Fate) -> Option<Chunk> {
        match self.keeper() {
            keeper if keeper == thread => self.is_live().then(|| {
                self.chunk.state.store(self.generation + fate as u16, Release);
                self.chunk
            }),
            Keeper::SHARED => self.swap(LIVE, fate as u16),
            _ => None,
        }
    }

    /// Frees the chunk if it is live. For this and the next two, no other thread is its keeper.
    #[inline]
    pub(crate) fn claim(self) -> Option<Chunk> {
        self.swap(LIVE, FREE)
    }

    /// Makes a live chunk pending, and says whether it was marked.
    pub(crate) fn retire(self) -> Option<(Chunk, bool)> {
        let retire = |from| Some((self.swap(from, PENDING)?, from == MARKED));
        retire(LIVE).or_else(|| retire(MARKED))
    }

    /// Marks a live chunk, and returns its address.
    pub(crate) fn mark(self) -> Option<usize> {
        self.swap(LIVE, MARKED).or_else(|| self.swap(MARKED, MARKED)).map(|chunk| chunk.address)
    }

    /// In another generation, a number that is no state.
    #[inline(always)]
    fn state(self) -> u16 {
        // Keeps the loads of the span's fields from moving past the one that vouches for them.
        fence(Acquire);
        self.chunk.state.load(Acquire).wrapping_sub(self.generation)
    }

    #[inline(always)]
    fn swap(self, from: u16, to: u16) -> Option<Chunk> {
        let (from, to) = (self.generation + from, self.generation + to);
        self.chunk.state.compare_exchange(from, to, AcqRel, Relaxed).ok().map(|_| self.chunk)
    }
}

impl Chunk {
    /// Fills unused places in a cache.
    pub(crate) fn placeholder() -> Self {
        static STATE: AtomicU16 = AtomicU16::new(FREE);
        Self { span: &super::VACANT, address: 0, state: &STATE }
    }

    /// Marks a free or pending chunk live, and returns its address.
    #[inline(always)]
    pub(crate) fn activate(self) -> usize {
        self.set(LIVE);
        self.address
    }

    /// Marks a pending chunk free.
    pub(crate) fn settle(self) {
        self.set(FREE);
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.span.index_of(self.address)
    }

    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        self.span.chunk_size()
    }

    /// Only the holder of a chunk that is not live writes its word, so this needs no swap.
    #[inline(always)]
    fn set(self, state: u16) {
        self.state.store(self.state.load(Relaxed) & !(NEXT_GENERATION - 1) | state, Release);
    }
}
