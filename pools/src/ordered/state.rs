//! What a stream's lock guards: its graph captures, and the blocks that were freed on it.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::free_list::FreeList;
use super::hold::HoldState;
use crate::util::Headroom;

#[derive(Default)]
pub(crate) struct StreamState {
    /// The hold of the graph that the stream's work is being captured into.
    pub(super) graph: Option<Arc<HoldState>>,
    /// The hold that names the memory which the capture reuses. Graphs that share memory have the same.
    pub(super) graph_memory: Option<Arc<HoldState>>,
    /// The driver's number for that capture, if it has no scope.
    pub(super) unscoped: Option<u64>,
    /// Whether the driver has been asked about it for the next free.
    pub(super) is_confirmed: bool,
    /// The holds of earlier captures, each with the batch that it ended in.
    past_graphs: Vec<(Arc<HoldState>, u64)>,
    /// By the address of their pool.
    lists: Vec<(usize, FreeList)>,
}

impl StreamState {
    pub(super) fn is_in_scope(&self) -> bool {
        self.graph.is_some() && self.unscoped.is_none()
    }

    /// For a free: the graph, if its capture is certainly under way. One with no scope ends unseen.
    pub(super) fn take_certain_graph(&mut self) -> Option<&Arc<HoldState>> {
        let is_certain = std::mem::take(&mut self.is_confirmed) || self.is_in_scope();
        self.graph.as_ref().filter(|_| is_certain)
    }

    /// Ends the capture, if there is one, in the batch that `close` ends. Returns its graph's hold.
    pub(super) fn end_capture(&mut self, close: impl FnOnce() -> u64) -> Option<Arc<HoldState>> {
        let (graph, batch) = (self.graph.take()?, close());
        self.unscoped = None;
        let past = &mut self.past_graphs;
        past.retain_mut(|(hold, _)| hold.in_force().cloned().map(|now| *hold = now).is_some());
        // Graphs that have passed to the same device hold need one entry, with the last batch.
        past.dedup_by(|later, kept| {
            Arc::ptr_eq(&later.0, &kept.0).then(|| kept.1 = later.1).is_some()
        });
        past.push((graph.clone(), batch));
        Some(graph)
    }

    /// The holds for the graphs that were captured in `batch` or later, or are being captured.
    pub(super) fn graphs_since(&self, batch: u64) -> impl Iterator<Item = &Arc<HoldState>> {
        let past = self.past_graphs.iter().filter(move |(_, ended_in)| *ended_in >= batch);
        past.filter_map(|(hold, _)| hold.in_force()).chain(&self.graph)
    }

    /// The pool's list, except in a capture: a graph runs in no order with the work before it.
    #[inline]
    pub(super) fn reusable(&mut self, pool: usize) -> Option<&mut FreeList> {
        if self.graph.is_some() { None } else { self.list(pool) }
    }

    #[inline]
    pub(super) fn list(&mut self, pool: usize) -> Option<&mut FreeList> {
        self.lists.iter_mut().find(|it| it.0 == pool).map(|(_, list)| list)
    }

    /// The pool's list. For a new one, it calls `register`.
    #[inline]
    pub(super) fn open(&mut self, pool: usize, register: impl FnOnce()) -> &mut FreeList {
        let at = self.lists.iter().position(|it| it.0 == pool).unwrap_or_else(|| {
            register();
            Headroom::push(&mut self.lists, (pool, FreeList::default()));
            self.lists.len() - 1
        });
        &mut self.lists[at].1
    }

    pub(super) fn close(&mut self, pool: usize) {
        self.lists.retain(|it| it.0 != pool);
    }
}
