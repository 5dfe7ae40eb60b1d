//! The blocks of one pool that were freed on one stream.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::heaps::Retired;
use crate::util::Headroom;

/// Blocks with their batches, oldest first.
pub(super) type Queue = VecDeque<(Retired, u64)>;

/// Stands for the class of direct blocks.
pub(super) const DIRECT: u32 = u32::MAX;

/// The large-block pool lists its own, under `key`. A thread's magazine keeps some of the newest.
pub(super) struct FreeList {
    /// The stream's key in the pool's list of streams.
    pub(super) key: usize,
    /// In the order of their class numbers.
    queues: Vec<(u32, Queue)>,
}

impl FreeList {
    pub(super) fn new(key: usize) -> Self {
        Self { key, queues: Vec::new() }
    }

    /// Adds a small or a direct block.
    #[inline]
    pub(super) fn push(&mut self, block: Retired, batch: u64) {
        let class = block.as_small().map_or(DIRECT, |(class, _)| class);
        let at = self.queues.binary_search_by_key(&class, |it| it.0).unwrap_or_else(|at| {
            Headroom::insist(2 * size_of_val(&*self.queues));
            self.queues.insert(at, (class, Queue::new()));
            at
        });
        let queue = &mut self.queues[at].1;
        if queue.len() == queue.capacity() {
            Headroom::insist(2 * queue.len() * size_of::<(Retired, u64)>());
        }
        // Without host memory, keeping the block until its pool goes is better than aborting.
        if queue.try_reserve(1).is_ok() {
            // A magazine's blocks can come late, and then wait as long as those before them.
            queue.push_back((block, queue.back().map_or(batch, |last| last.1.max(batch))));
        }
    }

    #[inline]
    pub(super) fn queue(&mut self, class: u32) -> Option<&mut Queue> {
        let at = self.queues.binary_search_by_key(&class, |it| it.0).ok()?;
        Some(&mut self.queues[at].1)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Retired> {
        self.queues.iter().flat_map(|it| &it.1).map(|(block, _)| *block)
    }

    pub(super) fn newest_batch(&self) -> Option<u64> {
        self.queues.iter().filter_map(|(_, queue)| Some(queue.back()?.1)).max()
    }

    /// Takes out a block of a batch up to `completed`.
    pub(super) fn pop_completed(&mut self, completed: u64) -> Option<Retired> {
        let pop = |(_, queue): &mut (u32, Queue)| queue.pop_front_if(|it| it.1 <= completed);
        self.queues.iter_mut().find_map(pop).map(|(block, _)| block)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let entries: usize = self.queues.iter().map(|(_, queue)| queue.capacity()).sum();
        size_of::<Self>()
            + self.queues.capacity() * size_of::<(u32, Queue)>()
            + entries * size_of::<(Retired, u64)>()
    }
}
