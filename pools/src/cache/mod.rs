//! Each thread's own stock of free chunks.

mod per_thread;
pub(crate) mod thread_index;

pub(crate) use per_thread::PerThread;
pub(crate) use thread_index::current as current_thread;

use crate::map::{Candidate, Chunk, Fate, Keeper};
use crate::os::{barrier, clock};

/// The classes that can have magazines. Having those inside the cache saves the fast path a load.
pub(crate) const CACHED_CLASSES: usize = 64;

/// At least one allocation in this many takes the slow path, where time is checked for decay.
const MOST_PER_TICK: u16 = 1024;
/// A magazine that goes from one such tick to the next within this time doubles their distance.
const BRISK_TICK_MILLIS: u32 = 100;

/// A stack of one class's free chunks.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Magazine {
    /// As many as the magazine may hold.
    places: Vec<Chunk>,
    len: usize,
    chunk_size: usize,
    pub(crate) allocations: u64,
    /// The count of allocations at which the next one takes the slow path.
    next_tick: u64,
    last_tick_millis: u32,
    per_tick: u16,
    /// Another thread has freed a chunk that this one kept, so it keeps no more slabs.
    pub(crate) is_shared: bool,
}

impl Magazine {
    /// The keeper of the slabs that this magazine opens, which is `thread`'s.
    pub(crate) fn keeper(&self, thread: usize) -> Keeper {
        if self.is_shared || !barrier::is_available() {
            Keeper::SHARED
        } else {
            Keeper::thread(thread)
        }
    }

    /// Counts an allocation of the slow path. In a pool that decays, a thread that allocates seldom
    /// has to come here each time, or it would hardly ever look at the clock.
    pub(crate) fn count_slow_allocation(&mut self, decays: bool) {
        self.allocations += 1;
        if self.allocations < self.next_tick {
            return;
        }
        if decays {
            let now = (clock::coarse_nanos() / 1_000_000) as u32;
            let since = now.wrapping_sub(std::mem::replace(&mut self.last_tick_millis, now));
            self.per_tick = if since < BRISK_TICK_MILLIS { self.per_tick * 2 } else { 1 };
        }
        self.per_tick = self.per_tick.clamp(if decays { 1 } else { MOST_PER_TICK }, MOST_PER_TICK);
        self.next_tick = self.allocations + u64::from(self.per_tick);
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn limit(&self) -> usize {
        self.places.len()
    }

    /// `limit` is at least `len()`.
    pub(crate) fn set_limit(&mut self, limit: usize, chunk_size: usize) {
        self.places.resize(limit, Chunk::placeholder());
        if limit == 0 {
            self.places = Vec::new();
        }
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
    /// The most that the change has been.
    pub(crate) high: isize,
    /// How far it is below that now. In this form, an update is nearly always one instruction.
    slack: isize,
}

impl Tally {
    #[inline]
    pub(crate) fn net(self) -> isize {
        self.high.wrapping_sub(self.slack)
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, bytes: usize) {
        self.slack = self.slack.wrapping_sub_unsigned(bytes);
        if self.slack < 0 {
            std::hint::cold_path();
            *self = Self { high: self.net(), slack: 0 };
        }
    }

    #[inline(always)]
    pub(crate) fn subtract(&mut self, bytes: usize) {
        self.slack = self.slack.wrapping_add_unsigned(bytes);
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

    #[inline(always)]
    fn alloc(&mut self, class: usize) -> Option<usize> {
        let magazine = self.magazines.get_mut(class)?;
        let allocations = magazine.allocations.wrapping_add(1);
        if allocations >= magazine.next_tick {
            std::hint::cold_path();
            return None;
        }
        let chunk = magazine.pop()?;
        magazine.allocations = allocations;
        self.tally.add(magazine.chunk_size);
        Some(chunk.activate())
    }

    #[inline(always)]
    fn free(&mut self, candidate: Candidate, thread: usize) -> Option<()> {
        let magazine = self.magazines.get_mut(candidate.class)?;
        let (len, size) = (magazine.len, magazine.chunk_size);
        let place = magazine.places.get_mut(len)?;
        *place = candidate.claim_from_cache(Keeper::thread(thread), Fate::Free)?;
        magazine.len = len + 1;
        self.tally.subtract(size);
        Some(())
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let places: usize = self.magazines.iter().map(|magazine| magazine.places.capacity()).sum();
        size_of::<Self>() + places * size_of::<Chunk>()
    }
}

/// The fast path.
impl PerThread<ThreadCache> {
    /// Allocates a chunk of `class` from this thread's magazine.
    #[inline(always)]
    pub(crate) fn alloc(&self, class: usize) -> Option<usize> {
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(|cache, _| cache.alloc(class)) }
    }

    /// Claims the chunk that `find` gives, if this thread's magazine has room for it.
    #[inline(always)]
    pub(crate) fn free(&self, find: impl FnOnce() -> Option<Candidate>) -> bool {
        // SAFETY: the closure touches only the cache that it is given and the map, and cannot panic.
        unsafe { self.try_with(|cache, thread| cache.free(find()?, thread)) }.is_some()
    }

    /// Makes a live chunk pending, and counts it as freed.
    #[inline(always)]
    pub(crate) fn retire(&self, candidate: Candidate) -> Option<Chunk> {
        let retire = |cache: &mut ThreadCache, thread| {
            let chunk = candidate.claim_from_cache(Keeper::thread(thread), Fate::Pending)?;
            cache.tally.subtract(chunk.size());
            Some(chunk)
        };
        // SAFETY: the closure touches only the cache that it is given and the chunk, and cannot panic.
        unsafe { self.try_with(retire) }
    }

    /// Counts an allocation that went past the magazine, and returns whether it did.
    #[inline]
    pub(crate) fn count_allocation(&self, chunk: Chunk) -> bool {
        let count = |cache: &mut ThreadCache, _| {
            let magazine = cache.magazines.get_mut(chunk.span.class())?;
            magazine.allocations = magazine.allocations.wrapping_add(1);
            cache.tally.add(chunk.size());
            Some(())
        };
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(count) }.is_some()
    }

    /// Takes this thread's tally, if that needs no lock.
    #[inline]
    pub(crate) fn take_tally(&self) -> Option<Tally> {
        // SAFETY: the closure touches only the cache that it is given, and cannot panic.
        unsafe { self.try_with(|cache, _| Some(std::mem::take(&mut cache.tally))) }
    }
}
