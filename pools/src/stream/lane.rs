//! The blocks that were freed on one stream, pool by pool.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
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
    /// By class number. Direct blocks have a number of their own, which no request asks for.
    pub(crate) chunks: BTreeMap<usize, Queue>,
    /// The batch of the latest free.
    pub(crate) newest: u64,
}

impl Lane {
    #[inline]
    pub(crate) fn push(&mut self, chunk: Chunk, batch: u64) {
        self.chunks.entry(chunk.span.class()).or_default().push_back((chunk, batch));
        self.newest = batch;
    }

    /// Takes out the chunks of batches up to `completed`.
    pub(crate) fn take_completed(&mut self, completed: u64) -> Vec<Chunk> {
        let done = |queue: &mut Queue| {
            let count = queue.partition_point(|(_, batch)| *batch <= completed);
            queue.drain(..count).map(|(chunk, _)| chunk).collect::<Vec<_>>()
        };
        self.chunks.values_mut().flat_map(done).collect()
    }
}

pub(crate) struct Lanes {
    /// The batch that frees join now.
    pub(crate) batch: u64,
    /// The hold of the graph that the stream's work is being captured into.
    pub(crate) graph: Option<Arc<HoldState>>,
    lanes: Vec<Lane>,
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self { batch: 1, graph: None, lanes: Vec::new() }
    }

    /// Opens a new batch, and returns the one that it closes.
    pub(super) fn next_batch(&mut self) -> u64 {
        self.batch += 1;
        self.batch - 1
    }

    #[inline]
    pub(crate) fn of(&mut self, pool: usize) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.pool == pool)
    }

    /// The pool's lane. For a new one, `register` gives the key.
    #[inline]
    pub(crate) fn open(&mut self, pool: usize, register: impl FnOnce() -> usize) -> &mut Lane {
        let index = self.lanes.iter().position(|lane| lane.pool == pool).unwrap_or_else(|| {
            self.lanes.push(Lane { pool, key: register(), chunks: BTreeMap::new(), newest: 0 });
            self.lanes.len() - 1
        });
        &mut self.lanes[index]
    }

    pub(crate) fn close(&mut self, pool: usize) {
        self.lanes.retain(|lane| lane.pool != pool);
    }
}
