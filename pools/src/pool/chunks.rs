//! The slow path of small blocks: between thread caches, classes and the memory of slabs.

#![forbid(unsafe_code)]

use super::Core;
use crate::cache::{Magazine, ThreadCache, current_thread};
use crate::class::{Class, SlabMemory, SlabRecord, Slabs};
use crate::error::Refusal;
use crate::large::LargePool;
use crate::map::{self, Candidate, Chunk, Keeper, Role, Span};
use crate::source::Holding;
use crate::util::Headroom;

/// A magazine starts this small, and doubles each time it runs empty or full.
const FIRST_LIMIT: usize = 4;

impl Core {
    /// Allocates from `fresh` if that is given, else from the slabs that the class has. With `any`,
    /// another thread's slab will do.
    #[inline(always)]
    pub(super) fn take_chunk(
        &self,
        class: &Class,
        fresh: Option<SlabRecord>,
        any: bool,
    ) -> Option<usize> {
        let chunk = match class.is_chunked() {
            true => self.take_part(class, fresh, any),
            false => class.slabs.lock().take_whole(class, fresh, &self.idle_limit),
        }?;
        self.note_allocated(class.size);
        Some(chunk.activate())
    }

    #[inline(never)]
    fn take_part(&self, class: &Class, mut fresh: Option<SlabRecord>, any: bool) -> Option<Chunk> {
        let mut choose = |slabs: &mut Slabs, thread| match fresh.take() {
            Some(record) => Some(slabs.add(record, thread)),
            None => slabs.choose(class, thread, any, &self.idle_limit),
        };
        let cached = self.with_magazine(class, |magazine, thread| {
            let mut slabs = class.slabs.lock();
            if let Some(key) = choose(&mut slabs, thread) {
                self.refill(class, &mut slabs, (key, magazine.keeper(thread)), magazine)
            } else {
                None
            }
        });
        cached.unwrap_or_else(|| {
            let (mut slabs, mut taken) = (class.slabs.lock(), None);
            let key = choose(&mut slabs, 0)?;
            slabs.take(class, (key, Keeper::SHARED), 1, |chunk| taken = Some(chunk));
            slabs.allocations += 1;
            taken
        })
    }

    /// Takes one chunk for the caller from a slab on, and half fills the magazine.
    fn refill(
        &self,
        class: &Class,
        slabs: &mut Slabs,
        from: (usize, Keeper),
        magazine: &mut Magazine,
    ) -> Option<Chunk> {
        let live = slabs.out + 1 - magazine.len();
        let limit = self.next_limit(class, slabs, magazine, live, magazine.len());
        magazine.set_limit(limit, class.size);
        let mut first = None;
        slabs.take(class, from, 1 + (limit / 2).saturating_sub(magazine.len()), |chunk| {
            if first.is_none() {
                first = Some(chunk);
            } else {
                magazine.push(chunk);
            }
        });
        magazine.count_slow_allocation(self.decay.is_some());
        first
    }

    /// Allocates from the thread's magazine, for a request that the fast path passed over.
    #[inline]
    pub(super) fn take_cached_chunk(&self, class: &Class) -> Option<usize> {
        let pop = |magazine: &mut Magazine, _| {
            magazine.pop().inspect(|_| magazine.count_slow_allocation(self.decay.is_some()))
        };
        let chunk = self.with_magazine(class, pop)??;
        self.note_allocated(class.size);
        Some(chunk.activate())
    }

    pub(super) fn grow_class(&self, class: &Class, is_pressed: bool) -> Result<usize, Refusal> {
        let mut address = is_pressed.then(|| self.take_chunk(class, None, true)).flatten();
        loop {
            match address {
                Some(address) => return Ok(address),
                None => {
                    address = self.take_chunk(class, Some(self.new_slab(class, is_pressed)?), true)
                }
            }
        }
    }

    /// This pool's chunk that starts at `address`, with no other thread as its keeper.
    #[inline]
    pub(super) fn candidate(&self, span: &'static Span, address: usize) -> Option<Candidate> {
        let candidate = span.candidate(address).filter(|it| it.pool == self.owner.pool)?;
        if let Some(keeper) = candidate.keeper().index().filter(|&it| it != current_thread()) {
            self.share_slabs(keeper, candidate.class);
        }
        Some(candidate)
    }

    /// Ends a thread's keeping of a class's slabs for good, so that the barrier is paid once.
    #[cold]
    fn share_slabs(&self, thread: usize, class: usize) {
        self.caches.with_other(thread, |cache| {
            if let Some(magazine) = cache.and_then(|cache| cache.magazines.get_mut(class)) {
                magazine.is_shared = true;
            }
            if let Some(class) = self.classes.by_number(class) {
                class.slabs.lock().share(Keeper::thread(thread));
            }
        });
    }

    /// Takes back a chunk that has just been freed.
    #[inline]
    pub(super) fn put_chunk(&self, class: &Class, chunk: Chunk) {
        self.note_freed(class.size);
        if class.is_chunked() {
            self.cache_chunk(class, chunk)
        } else {
            self.return_chunk(class, chunk)
        }
    }

    /// Takes back a free chunk, past the thread's cache.
    #[inline]
    pub(super) fn return_chunk(&self, class: &Class, chunk: Chunk) {
        if class.is_chunked() {
            let mut surplus = Vec::new();
            class.slabs.lock().put(class, &[chunk], &self.idle_limit, &mut surplus);
            return self.release_slabs(surplus);
        }
        let surplus = class.slabs.lock().put_whole(class, chunk, &self.idle_limit);
        if let Some(record) = surplus {
            self.release_slabs([record]);
        }
    }

    #[inline(never)]
    fn cache_chunk(&self, class: &Class, chunk: Chunk) {
        let mut surplus = Vec::new();
        let is_cached = self.with_magazine(class, |magazine, _| {
            magazine.push(chunk) || {
                let mut slabs = class.slabs.lock();
                let live = slabs.out - 1 - magazine.len();
                let limit = self.next_limit(class, &slabs, magazine, live, 0);
                if limit <= magazine.len() {
                    magazine.spill(limit / 2, |it| {
                        slabs.put(class, it, &self.idle_limit, &mut surplus)
                    });
                }
                magazine.set_limit(limit, class.size);
                magazine.push(chunk)
            }
        });
        if is_cached != Some(true) {
            class.slabs.lock().put(class, &[chunk], &self.idle_limit, &mut surplus);
        }
        self.release_slabs(surplus);
    }

    /// How many chunks a magazine may hold from now on, at least `floor`, with the idle limit
    /// charged for them. At most `live` chunks of the class are in use.
    fn next_limit(
        &self,
        class: &Class,
        slabs: &Slabs,
        magazine: &Magazine,
        live: usize,
        floor: usize,
    ) -> usize {
        let mut wanted = (magazine.limit() * 2).max(FIRST_LIMIT).min(class.max_cached);
        // Cached chunks pin slabs. A magazine too small for all live chunks makes the last frees
        // reach the class, so that it ends with no more slabs than it may keep.
        if self.slab_source().is_none() && slabs.count() > class.keep {
            wanted = wanted.min(live / 2);
        }
        self.idle_limit.resize_cache(magazine.limit(), wanted.max(floor), class.slab_len)
    }

    /// Runs `work` on this thread's magazine for `class` and the thread's index, if it has one.
    fn with_magazine<R>(
        &self,
        class: &Class,
        work: impl FnOnce(&mut Magazine, usize) -> R,
    ) -> Option<R> {
        if class.max_cached == 0 || !(self.caches.has_own() || Headroom::take(0).is_ok()) {
            return None;
        }
        self.caches.with(ThreadCache::new, |cache| {
            work(&mut cache.magazines[class.number as usize], cache.thread)
        })
    }

    /// Returns every thread's cached chunks to their classes.
    pub(super) fn drain_caches(&self) {
        // It takes several rounds only if the host has no memory to list the slabs that fall empty.
        loop {
            let mut surplus = Vec::new();
            let is_done = self.caches.with_all(|caches| {
                let mut pairs = caches
                    .iter_mut()
                    .flat_map(|it| it.magazines.iter_mut().zip(self.classes.iter()));
                pairs.all(|(magazine, class)| self.drain(magazine, class, &mut surplus))
            });
            let is_stuck = surplus.is_empty();
            self.release_slabs(surplus);
            if is_done || is_stuck {
                return;
            }
        }
    }

    /// Returns whether `surplus` had room for all of it.
    fn drain(&self, magazine: &mut Magazine, class: &Class, surplus: &mut Vec<SlabRecord>) -> bool {
        const BATCH: usize = 64;
        while magazine.len() > 0 {
            if surplus.try_reserve(BATCH).is_err() {
                return false;
            }
            let (mut slabs, keep) = (class.slabs.lock(), magazine.len().saturating_sub(BATCH));
            magazine.spill(keep, |it| slabs.put(class, it, &self.idle_limit, surplus));
        }
        self.idle_limit.resize_cache(magazine.limit(), 0, class.slab_len);
        magazine.set_limit(0, class.size);
        true
    }

    /// Releases every slab that no live or pending block keeps.
    pub(super) fn release_unused_slabs(&self) {
        self.drain_caches();
        self.evict_slabs(|_| true);
    }

    /// Releases empty slabs, those of the largest class first, while `should_evict` agrees.
    pub(super) fn evict_slabs(&self, mut should_evict: impl FnMut(&Slabs) -> bool) {
        for class in self.classes.iter().rev() {
            loop {
                let mut slabs = class.slabs.lock();
                let is_due = slabs.empty() > 0 && should_evict(&slabs);
                let Some(record) = is_due.then(|| slabs.evict(class, &self.idle_limit)).flatten()
                else {
                    break;
                };
                drop(slabs);
                self.release_slabs([record]);
            }
        }
    }

    /// Releases the empty slabs of classes that `is_due` picks, until at most `keep` bytes are idle.
    pub(super) fn evict_slabs_above(&self, keep: usize, is_due: impl Fn(&Slabs) -> bool) {
        let mut idle = self.idle_slab_bytes() + self.large.as_ref().map_or(0, LargePool::idle);
        self.evict_slabs(|slabs| {
            let should_evict = idle > keep && is_due(slabs);
            idle =
                idle.saturating_sub(usize::from(should_evict) * slabs.empty_bytes / slabs.empty());
            should_evict
        });
    }

    /// The pool that slabs are carved from. Under an idle limit they come from the provider, since
    /// one cached chunk could otherwise pin a whole segment.
    pub(super) fn slab_source(&self) -> Option<&LargePool> {
        self.large.as_ref().filter(|_| self.idle_limit.bytes().is_none())
    }

    /// Allocates from a new slab, if the large-block pool has room for one as it is.
    pub(super) fn take_from_carved_slab(&self, class: &Class) -> Option<usize> {
        let large = self.slab_source()?;
        Headroom::take(0).ok()?;
        let placed = large.try_alloc(large.slab(class.slab_len, class.slab_align))?;
        let slab = self.describe_slab(class, placed.address, SlabMemory::LargeBlock(placed.node));
        self.take_chunk(class, Some(slab.ok()?), true)
    }

    fn new_slab(&self, class: &Class, is_pressed: bool) -> Result<SlabRecord, Refusal> {
        match self.slab_source() {
            Some(large) => {
                let placed =
                    large.grow(large.slab(class.slab_len, class.slab_align), is_pressed)?;
                self.describe_slab(class, placed.address, SlabMemory::LargeBlock(placed.node))
            }
            None => {
                let extent = self.source.alloc(class.slab_len, class.slab_align)?;
                self.describe_slab(class, extent.address, SlabMemory::Provider(extent))
            }
        }
    }

    fn describe_slab(
        &self,
        class: &Class,
        address: usize,
        memory: SlabMemory,
    ) -> Result<SlabRecord, Refusal> {
        let role = Role::Slab(class.number);
        let has_room = class.slabs.lock().check_room();
        let register =
            || map::register(self.owner, role, address, class.size, class.chunks_per_slab);
        match has_room.and_then(|()| register()) {
            Ok(span) => Ok(SlabRecord::new(class, span, memory)),
            Err(error) => {
                self.release_memory(memory);
                Err(error.into())
            }
        }
    }

    pub(super) fn release_slabs(&self, records: impl IntoIterator<Item = SlabRecord>) {
        for record in records {
            map::unregister(record.span);
            self.release_memory(record.memory);
        }
    }

    fn release_memory(&self, memory: SlabMemory) {
        match (memory, &self.large) {
            (SlabMemory::Provider(extent), _) => self.source.give_back(Holding::Extent(extent)),
            (SlabMemory::LargeBlock(node), Some(large)) => large.free_held(node),
            (SlabMemory::LargeBlock(_), None) => {}
        }
    }

    /// Gives up every slab, for a pool that is being dropped.
    pub(super) fn abandon_slabs(&mut self) {
        self.caches.for_each_mut(|cache| {
            for (magazine, class) in cache.magazines.iter().zip(self.classes.iter()) {
                self.idle_limit.resize_cache(magazine.limit(), 0, class.slab_len);
            }
        });
        for record in self.classes.iter().flat_map(|it| it.slabs.lock().abandon(&self.idle_limit)) {
            record.span.free_all_chunks();
            map::unregister(record.span);
            if let SlabMemory::Provider(extent) = record.memory {
                self.source.owe(Holding::Extent(extent));
            }
        }
    }
}
