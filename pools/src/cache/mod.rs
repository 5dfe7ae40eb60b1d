//! Each thread's own stock of free chunks.

mod barrier;
mod per_thread;
mod thread_index;

pub(crate) use per_thread::PerThread;

use crate::map::{Chunk, Claim};

/// The classes that can have magazines. Having those inside the cache saves the fast path a load.
pub(crate) const CACHED_CLASSES: usize = 64;

/// One allocation in this many takes the slow path, where time is checked for decay.
const ALLOCATIONS_PER_TICK: u64 = 1024;

/// A stack of one class's free chunks.
#[derive(Default)]
pub(crate) struct Magazine {
    /// As many as the magazine may hold.
    places: Vec<Chunk>,
    len: usize,
    chunk_size: usize,
    pub(crate) allocations: u64,
}

impl Magazine {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn limit(&self) -> usize {
        self.places.len()
    }

    /// `limit` is at least `len()`.
    pub(crate) fn set_limit(&mut self, limit: usize, chunk_size: usize) {
        self.places.resize(limit, Chunk::placeholder());
        self.chunk_size = chunk_size;
    }

    /// Returns whether there was room.
    #[inline]
    pub(crate) fn push(&mut self, chunk: Chunk) -> bool {
        let Some(place) = self.places.get_mut(self.len) else { return false };
        *place = chunk;
        self.len += 1;
        true
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Chunk> {
        let chunk = *self.places.get(self.len.wrapping_sub(1))?;
        self.len -= 1;
        Some(chunk)
    }

    /// Passes the oldest chunks to `sink`, and keeps `keep`.
    pub(crate) fn spill(&mut self, keep: usize, sink: impl FnOnce(&[Chunk])) {
        let spilled = self.len.saturating_sub(keep);
        sink(&self.places[..spilled]);
        self.places.copy_within(spilled..self.len, 0);
        self.len -= spilled;
    }
}

/// A thread's change to its pool's used bytes since they were last added up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) net: isize,
    /// The most that `net` has been.
    pub(crate) high: isize,
}

impl Tally {
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) {
        self.net = self.net.wrapping_add_unsigned(bytes);
        self.high = self.high.max(self.net);
    }

    #[inline]
    pub(crate) fn subtract(&mut self, bytes: usize) {
        self.net = self.net.wrapping_sub_unsigned(bytes);
    }
}

/// One thread's magazines for one pool.
#[repr(C)]
pub(crate) struct ThreadCache {
    pub(crate) tally: Tally,
    pub(crate) thread: usize,
    /// By class number. That of a class that is not cached has no room.
    pub(crate) magazines: [Magazine; CACHED_CLASSES],
}

impl ThreadCache {
    pub(crate) fn new(thread: usize) -> Self {
        let magazines = std::array::from_fn(|_| Magazine::default());
        Self { magazines, tally: Tally::default(), thread }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let places: usize = self.magazines.iter().map(|magazine| magazine.places.capacity()).sum();
        size_of::<Self>() + places * size_of::<Chunk>()
    }
}

/// The fast path.
impl PerThread<ThreadCache> {
    /// Takes a chunk of `class` from this thread's magazine.
    #[inline]
    pub(crate) fn pop(&self, class: usize) -> Option<Chunk> {
        let pop = |cache: &mut ThreadCache| {
            let magazine = cache.magazines.get_mut(class)?;
            let allocations = magazine.allocations.wrapping_add(1);
            if allocations.is_multiple_of(ALLOCATIONS_PER_TICK) {
                return None;
            }
            let chunk = magazine.pop()?;
            magazine.allocations = allocations;
            cache.tally.add(magazine.chunk_size);
            Some(chunk)
        };
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(pop) }
    }

    /// Puts a freed chunk in this thread's magazine, and returns whether it did.
    #[inline]
    pub(crate) fn push(&self, claim: Claim) -> bool {
        let push = |cache: &mut ThreadCache| {
            let magazine = cache.magazines.get_mut(claim.class)?;
            magazine.push(claim.chunk).then_some(())?;
            cache.tally.subtract(magazine.chunk_size);
            Some(())
        };
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(push) }.is_some()
    }

    /// Counts an allocation that went past the magazine, and returns whether it did.
    #[inline]
    pub(crate) fn count_allocation(&self, chunk: Chunk) -> bool {
        let count = |cache: &mut ThreadCache| {
            let magazine = cache.magazines.get_mut(chunk.span.class())?;
            magazine.allocations = magazine.allocations.wrapping_add(1);
            cache.tally.add(chunk.size());
            Some(())
        };
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(count) }.is_some()
    }

    /// Counts a free that goes past the magazine, and returns whether it did.
    #[inline]
    pub(crate) fn count_free(&self, chunk: Chunk) -> bool {
        let count = |cache: &mut ThreadCache| {
            cache.tally.subtract(chunk.size());
            Some(())
        };
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(count) }.is_some()
    }

    /// Takes this thread's tally, if that needs no lock.
    #[inline]
    pub(crate) fn take_tally(&self) -> Option<Tally> {
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(|cache| Some(std::mem::take(&mut cache.tally))) }
    }
}
