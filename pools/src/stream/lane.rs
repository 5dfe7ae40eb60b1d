//! The blocks that were freed on one stream, pool by pool.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::hold::HoldState;
use crate::map::Chunk;

/// Chunks of one class with their batches, oldest first.
pub(crate) type Queue = VecDeque<(Chunk, u64)>;

/// One pool's part of a stream. Its large blocks are listed in the large-block pool, under `key`.
pub(crate) struct Lane {
    pool: usize,
    /// The stream's key in the pool's list of streams.
    pub(crate) key: usize,
    /// Of the classes that have been freed here, which are few.
    queues: Vec<Queue>,
    /// By [`place`], the index of the class's queue, or one that is too high.
    indices: Vec<u32>,
    /// The batch of the latest free.
    pub(crate) newest: u64,
}

/// Direct blocks have the highest number, and so come first.
#[inline]
fn place(class: u32) -> usize {
    class.wrapping_add(1) as usize
}

impl Lane {
    #[inline]
    pub(crate) fn push(&mut self, chunk: Chunk, batch: u64) {
        let class = chunk.span.class() as u32;
        match self.queue(class) {
            Some(queue) => queue.push_back((chunk, batch)),
            None => self.add_queue(class, Queue::from([(chunk, batch)])),
        }
        self.newest = batch;
    }

    #[cold]
    fn add_queue(&mut self, class: u32, queue: Queue) {
        self.indices.resize(self.indices.len().max(place(class) + 1), u32::MAX);
        self.indices[place(class)] = self.queues.len() as u32;
        self.queues.push(queue);
    }

    #[inline]
    pub(crate) fn queue(&mut self, class: u32) -> Option<&mut Queue> {
        self.queues.get_mut(*self.indices.get(place(class))? as usize)
    }

    /// Takes out the shortest of the newest direct blocks that `suits`, with its batch.
    pub(crate) fn take_direct(&mut self, suits: impl Fn(Chunk) -> bool) -> Option<(Chunk, u64)> {
        const SCAN: usize = 64;
        let queue = self.queue(u32::MAX)?;
        let newest = queue.iter().enumerate().rev().take(SCAN);
        let (at, _) = newest.filter(|(_, it)| suits(it.0)).min_by_key(|(_, it)| it.0.size())?;
        queue.remove(at)
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.queues.iter().flatten().map(|(chunk, _)| *chunk)
    }

    /// Takes out the chunks of batches up to `completed`, class by class.
    pub(crate) fn take_completed(&mut self, completed: u64) -> Vec<Chunk> {
        let mut done = Vec::new();
        for queue in &mut self.queues {
            while let Some((chunk, _)) = queue.pop_front_if(|(_, batch)| *batch <= completed) {
                done.push(chunk);
            }
        }
        done
    }
}

pub(crate) struct Lanes {
    /// The batch that frees join now.
    pub(crate) batch: u64,
    /// The hold of the graph that the stream's work is being captured into.
    pub(crate) graph: Option<Arc<HoldState>>,
    /// The driver's number for that capture, if it has no scope.
    pub(super) unscoped: Option<u64>,
    /// The holds of earlier captures, each with the batch that it ended in.
    past_graphs: Vec<(Arc<HoldState>, u64)>,
    lanes: Vec<Lane>,
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self { batch: 1, graph: None, unscoped: None, past_graphs: Vec::new(), lanes: Vec::new() }
    }

    /// Opens a new batch, and returns the one that it closes.
    pub(super) fn next_batch(&mut self) -> u64 {
        self.batch += 1;
        self.batch - 1
    }

    pub(super) fn is_in_scope(&self) -> bool {
        self.graph.is_some() && self.unscoped.is_none()
    }

    /// Ends the capture, if there is one, and returns its graph's hold.
    pub(super) fn end_capture(&mut self) -> Option<Arc<HoldState>> {
        let (graph, batch) = (self.graph.take()?, self.next_batch());
        self.unscoped = None;
        let past = &mut self.past_graphs;
        past.retain_mut(|(hold, _)| hold.in_force().cloned().map(|now| *hold = now).is_some());
        // Graphs that have passed to the same fence need one entry, with the last batch.
        past.dedup_by(|later, kept| {
            Arc::ptr_eq(&later.0, &kept.0).then(|| kept.1 = later.1).is_some()
        });
        past.push((graph.clone(), batch));
        Some(graph)
    }

    /// The holds for the graphs that were captured in `batch` or later, or are being captured.
    pub(crate) fn graphs_since(&self, batch: u64) -> impl Iterator<Item = &Arc<HoldState>> {
        let past = self.past_graphs.iter().filter(move |(_, ended_in)| *ended_in >= batch);
        past.filter_map(|(hold, _)| hold.in_force()).chain(&self.graph)
    }

    /// The pool's lane, except in a capture: a graph runs in no order with the work before it.
    #[inline]
    pub(crate) fn reusable(&mut self, pool: usize) -> Option<&mut Lane> {
        if self.graph.is_some() { None } else { self.of(pool) }
    }

    #[inline]
    pub(crate) fn of(&mut self, pool: usize) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.pool == pool)
    }

    /// The pool's lane. For a new one, `register` gives the key.
    #[inline]
    pub(crate) fn open(&mut self, pool: usize, register: impl FnOnce() -> usize) -> &mut Lane {
        let index = self.lanes.iter().position(|lane| lane.pool == pool);
        let index = index.unwrap_or_else(|| self.add(pool, register));
        &mut self.lanes[index]
    }

    #[cold]
    fn add(&mut self, pool: usize, register: impl FnOnce() -> usize) -> usize {
        self.lanes.push(Lane {
            pool,
            key: register(),
            queues: Vec::new(),
            indices: Vec::new(),
            newest: 0,
        });
        self.lanes.len() - 1
    }

    pub(crate) fn close(&mut self, pool: usize) {
        self.lanes.retain(|lane| lane.pool != pool);
    }
}
