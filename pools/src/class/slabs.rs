//! The slabs of one class, and their free chunks.

use slab::Slab;
use usmpool_providers::ProviderError;

use super::Class;
use crate::IdleLimit;
use crate::large::NodeKey;
use crate::map::{Chunk, Keeper, Span};
use crate::source::Extent;
use crate::util::{BitSet, Headroom, Linked, Links, Lists};

/// Partly used slabs are listed by lane, then by how full they are. Each thread refills from its
/// own lane, so that threads seldom write state words in the same cache line.
const LANES: usize = 8;
const FULLNESS_STEPS: usize = 4;

/// A thread takes over another lane's slab, and gets no new one, once this fraction is free.
const TOLERATED_WASTE: usize = 8;

/// Where a slab's memory came from.
#[derive(Debug)]
pub(crate) enum SlabMemory {
    Provider(Extent),
    LargeBlock(NodeKey),
}

pub(crate) struct SlabRecord {
    pub(crate) span: &'static Span,
    pub(crate) memory: SlabMemory,
    free: BitSet,
    free_count: u32,
    lane: u8,
    links: Links,
}

impl SlabRecord {
    pub(crate) fn new(class: &Class, span: &'static Span, memory: SlabMemory) -> Self {
        let free_count = class.chunks_per_slab;
        let free =
            if class.is_chunked() { BitSet::full(free_count as usize) } else { BitSet::default() };
        Self { span, memory, free, free_count, lane: 0, links: Links::UNLINKED }
    }

    /// Whether the chunk is neither live, cached nor pending.
    pub(crate) fn is_free(&self, index: usize) -> bool {
        self.free.next(index) == Some(index)
    }

    pub(crate) fn is_empty(&self, class: &Class) -> bool {
        self.free_count == class.chunks_per_slab
    }

    /// What keeping the slab costs.
    pub(crate) fn bytes(&self, class: &Class) -> usize {
        match &self.memory {
            SlabMemory::Provider(extent) => extent.reserved(),
            SlabMemory::LargeBlock(_) => class.slab_len,
        }
    }
}

impl Linked for SlabRecord {
    fn links(&self) -> Links {
        self.links
    }

    fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }
}

#[derive(Default)]
pub(crate) struct Slabs {
    records: Slab<SlabRecord>,
    lists: Lists,
    /// The keys of the empty slabs.
    shelf: Vec<usize>,
    /// Chunks that are live, cached or pending.
    pub(crate) out: usize,
    pub(crate) empty_bytes: usize,
    /// Allocations that no magazine counted.
    pub(crate) allocations: u64,
    pub(crate) created: u64,
    pub(crate) peak_in_use: usize,
    pub(crate) peak_empty: usize,
    /// Whether a slab has become empty in this period of decay.
    pub(crate) emptied_recently: bool,
}

impl Slabs {
    pub(crate) fn count(&self) -> usize {
        self.records.len()
    }

    /// Fails if the host has no memory for another slab's record.
    pub(crate) fn check_room(&self) -> Result<(), ProviderError> {
        Headroom::check_for(&self.records)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &SlabRecord> {
        self.records.iter().map(|(_, record)| record)
    }

    #[inline]
    pub(crate) fn empty(&self) -> usize {
        self.shelf.len()
    }

    pub(crate) fn free_chunks(&self, class: &Class) -> usize {
        self.count() * class.chunks_per_slab as usize - self.out
    }

    /// Adds a new slab, which the same thread's next `take` has to follow under the same lock.
    pub(crate) fn add(&mut self, mut record: SlabRecord, thread: usize) -> usize {
        record.lane = (thread % LANES) as u8;
        let span = record.span;
        let key = self.records.insert(record);
        span.set_record(key);
        self.created += 1;
        key
    }

    /// The slab that `thread` should allocate from: the fullest of its own, else an empty one, else
    /// another thread's. With `any`, it takes another's however little is free.
    pub(crate) fn choose(
        &mut self,
        class: &Class,
        thread: usize,
        any: bool,
        idle: &IdleLimit,
    ) -> Option<usize> {
        let key = self.fullest(thread).or_else(|| self.pop_empty(class, idle)).or_else(|| {
            let free = self.free_chunks(class);
            let is_wasteful = free * TOLERATED_WASTE >= free + self.out;
            self.lists.head(self.lists.next_occupied(0).filter(|_| any || is_wasteful)?)
        })?;
        self.records[key].lane = (thread % LANES) as u8;
        Some(key)
    }

    fn fullest(&self, thread: usize) -> Option<usize> {
        let lane = thread % LANES;
        let list = self.lists.next_occupied(lane * FULLNESS_STEPS)?;
        self.lists.head(list).filter(|_| list / FULLNESS_STEPS == lane)
    }

    /// Takes up to `count` chunks, at least one: from the slab `key`, then from its lane's others.
    /// A slab that was wholly free gets `keeper`.
    pub(crate) fn take(
        &mut self,
        class: &Class,
        (mut key, keeper): (usize, Keeper),
        mut count: usize,
        mut sink: impl FnMut(Chunk),
    ) {
        self.peak_in_use = self.peak_in_use.max(self.count() - self.empty());
        loop {
            let record = &mut self.records[key];
            let (span, lane, taken) =
                (record.span, record.lane.into(), count.min(record.free_count as usize));
            if record.free_count == class.chunks_per_slab && !class.is_watched {
                span.set_keeper(keeper);
            }
            record.free.take_smallest(taken, |index| sink(span.chunk(index)));
            record.free_count -= taken as u32;
            self.out += taken;
            count -= taken;
            self.relist(class, key);
            match self.fullest(lane) {
                Some(next) if count > 0 => key = next,
                _ => return,
            }
        }
    }

    /// Takes the only chunk of `fresh`, else of an empty slab, in a class that is not chunked.
    #[inline(always)]
    pub(crate) fn take_whole(
        &mut self,
        class: &Class,
        fresh: Option<SlabRecord>,
        idle: &IdleLimit,
    ) -> Option<Chunk> {
        let key = match fresh {
            Some(record) => {
                record.span.set_keeper(if class.is_watched {
                    Keeper::SLOW
                } else {
                    Keeper::SHARED
                });
                self.add(record, 0)
            }
            None => self.pop_empty(class, idle)?,
        };
        self.out += 1;
        self.allocations += 1;
        self.peak_in_use = self.peak_in_use.max(self.out);
        let record = &mut self.records[key];
        record.free_count = 0;
        Some(record.span.chunk(0))
    }

    /// Undoes [`take_whole`](Self::take_whole). Returns the slab if it may not be kept.
    #[inline]
    pub(crate) fn put_whole(
        &mut self,
        class: &Class,
        chunk: Chunk,
        idle: &IdleLimit,
    ) -> Option<SlabRecord> {
        self.out -= 1;
        self.shelve(class, chunk.span.record(), idle)
    }

    /// Takes free chunks of a chunked class back. Empty slabs beyond what may be kept move to `surplus`.
    pub(crate) fn put(
        &mut self,
        class: &Class,
        chunks: &[Chunk],
        idle: &IdleLimit,
        surplus: &mut Vec<SlabRecord>,
    ) {
        self.out -= chunks.len();
        for run in chunks.chunk_by(|a, b| std::ptr::eq(a.span, b.span)) {
            let key = run[0].span.record();
            let record = &mut self.records[key];
            run.iter().for_each(|chunk| record.free.insert(chunk.index()));
            record.free_count += run.len() as u32;
            if record.free_count < class.chunks_per_slab {
                self.relist(class, key);
                continue;
            }
            self.lists.unlink(&mut self.records, key);
            surplus.extend(self.shelve(class, key, idle));
        }
    }

    /// Keeps a slab that has become empty, or removes and returns it.
    #[inline]
    fn shelve(&mut self, class: &Class, key: usize, idle: &IdleLimit) -> Option<SlabRecord> {
        let record = &mut self.records[key];
        record.free_count = class.chunks_per_slab;
        let bytes = record.bytes(class);
        if self.empty() >= class.keep || !idle.try_charge(bytes) {
            return Some(self.records.remove(key));
        }
        self.shelf.push(key);
        self.peak_empty = self.peak_empty.max(self.empty());
        self.empty_bytes += bytes;
        self.emptied_recently = true;
        None
    }

    /// Shares the slabs of a keeper whose cache is stopped.
    pub(crate) fn share(&self, keeper: Keeper) {
        let spans = self.records.iter().map(|(_, record)| record.span);
        spans.filter(|span| span.keeper() == keeper).for_each(|it| it.set_keeper(Keeper::SHARED));
    }

    /// Removes one empty slab.
    pub(crate) fn evict(&mut self, class: &Class, idle: &IdleLimit) -> Option<SlabRecord> {
        self.pop_empty(class, idle).map(|key| self.records.remove(key))
    }

    /// Removes every slab, whatever is live in it.
    pub(crate) fn abandon(&mut self, idle: &IdleLimit) -> impl Iterator<Item = SlabRecord> + use<> {
        idle.refund(self.empty_bytes);
        std::mem::take(self).records.into_iter().map(|(_, record)| record)
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let own =
            |(_, record): (_, &SlabRecord)| record.span.heap_bytes() + record.free.heap_bytes();
        self.records.capacity() * size_of::<SlabRecord>()
            + self.lists.heap_bytes()
            + self.shelf.capacity() * size_of::<usize>()
            + self.records.iter().map(own).sum::<usize>()
    }

    #[inline]
    fn pop_empty(&mut self, class: &Class, idle: &IdleLimit) -> Option<usize> {
        let key = self.shelf.pop()?;
        let bytes = self.records[key].bytes(class);
        self.empty_bytes -= bytes;
        idle.refund(bytes);
        Some(key)
    }

    /// Moves a slab that is not empty to the list for its lane and fullness. A full one is on none.
    #[inline]
    fn relist(&mut self, class: &Class, key: usize) {
        let record = &self.records[key];
        let quarters = record.free_count as usize * FULLNESS_STEPS;
        let step = (1..FULLNESS_STEPS).filter(|n| quarters >= n * class.chunks_per_slab as usize);
        let list = (record.free_count > 0)
            .then(|| usize::from(record.lane) * FULLNESS_STEPS + step.count());
        if list != record.links.list() {
            self.lists.unlink(&mut self.records, key);
            if let Some(list) = list {
                self.lists.push(&mut self.records, list, key);
            }
        }
    }
}
