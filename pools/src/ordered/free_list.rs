//! The blocks of one pool that were freed on one stream.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::heaps::Retired;
use crate::large::Work;
use crate::small::SmallHeap;
use crate::util::Headroom;

/// Blocks with their batches, oldest first.
pub(super) type Queue = VecDeque<(Retired, u64)>;

/// Stands for the class of direct blocks.
pub(super) const DIRECT: u32 = u32::MAX;

/// The large-block pool keeps track of its own, and a thread's magazine keeps some of the newest.
#[derive(Default)]
pub(super) struct FreeList {
    /// In the order of their class numbers.
    /// Each has the number of blocks that have come since the last look for empty slabs.
    queues: Vec<(u32, Queue, usize)>,
}

impl FreeList {
    /// Adds a small or a direct block.
    #[inline]
    pub(super) fn push(&mut self, block: Retired, batch: u64) {
        let class = block.as_small().map_or(DIRECT, |(class, _)| class);
        let at = self.queues.binary_search_by_key(&class, |it| it.0).unwrap_or_else(|at| {
            Headroom::insist(2 * size_of_val(&*self.queues));
            self.queues.insert(at, (class, Queue::new(), 0));
            at
        });
        let (_, queue, unswept) = &mut self.queues[at];
        *unswept += 1;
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

    /// Turns the slabs that only its chunks keep into pending memory of the large-block pool. It waits
    /// until many are new, so that the cost for each stays the same.
    pub(super) fn release_slabs(&mut self, small: &SmallHeap, stream: usize) {
        for (class, queue, unswept) in &mut self.queues {
            if *unswept * 8 < queue.len()
                || Headroom::take(2 * queue.len() * size_of::<usize>()).is_err()
            {
                continue;
            }
            *unswept = 0;
            let (Some(class), Some(&(_, batch))) = (small.classes.by_number(*class), queue.back())
            else {
                continue;
            };
            let mut addresses: Vec<_> = queue.iter().map(|(block, _)| block.address).collect();
            addresses.sort_unstable();
            let left = small.release_after(class, &addresses, Work { stream, batch });
            queue.retain(|(block, _)| left.binary_search(&block.address).is_ok());
        }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Retired> {
        self.queues.iter().flat_map(|it| &it.1).map(|(block, _)| *block)
    }

    pub(super) fn bytes(&self) -> usize {
        let bytes = |(class, queue, _): &(u32, Queue, usize)| match *class {
            DIRECT => queue.iter().map(|(block, _)| block.size).sum(),
            _ => queue.front().map_or(0, |(block, _)| block.size * queue.len()),
        };
        self.queues.iter().map(bytes).sum()
    }

    pub(super) fn newest_batch(&self) -> Option<u64> {
        self.queues.iter().filter_map(|(_, queue, _)| Some(queue.back()?.1)).max()
    }

    /// Takes out a block of a batch up to `completed`.
    pub(super) fn pop_completed(&mut self, completed: u64) -> Option<Retired> {
        let pop =
            |(_, queue, _): &mut (u32, Queue, usize)| queue.pop_front_if(|it| it.1 <= completed);
        self.queues.iter_mut().find_map(pop).map(|(block, _)| block)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let entries: usize = self.queues.iter().map(|(_, queue, _)| queue.capacity()).sum();
        size_of::<Self>()
            + self.queues.capacity() * size_of::<(u32, Queue, usize)>()
            + entries * size_of::<(Retired, u64)>()
    }
}
