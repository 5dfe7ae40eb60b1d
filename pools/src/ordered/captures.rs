//! The graph captures among a group's streams, and the work that waits for their end.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use usmpool_providers::NoDriverCalls;

use super::hold::HoldState;
use crate::capture::CaptureCount;

pub(crate) type Task = Box<dyn FnOnce() + Send>;

/// Stands for the end of a capture that is under way.
const NOT_YET: u64 = u64::MAX;
/// How many captures have ended. It is one clock, since a lent address can reach any context's stream.
static ENDED: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub(crate) struct Captures {
    pub(super) under_way: CaptureCount,
    /// Those of them that have no [`GraphScope`](super::GraphScope), and end without notice.
    unscoped: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The hold of each live graph, with how many captures had ended before its own did.
    graphs: Vec<(Arc<HoldState>, u64)>,
    tasks: Vec<Task>,
}

impl Captures {
    #[inline]
    pub(crate) fn are_under_way(&self) -> bool {
        self.under_way.get() > 0
    }

    #[inline]
    pub(super) fn has_unscoped(&self) -> bool {
        self.unscoped.load(SeqCst) > 0
    }

    pub(super) fn has_scoped(&self) -> bool {
        let _state = self.state.lock();
        self.under_way.get() > self.unscoped.load(SeqCst)
    }

    pub(super) fn begin(&self, graph: Arc<HoldState>, device: usize, is_scoped: bool) {
        let mut state = self.state.lock();
        state.graphs.push((graph, NOT_YET));
        self.unscoped.fetch_add(usize::from(!is_scoped), SeqCst);
        self.under_way.add(device, 1);
    }

    /// Ends a capture, and runs the waiting tasks if it was the last.
    pub(super) fn end(&self, graph: &Arc<HoldState>, device: usize, is_scoped: bool) {
        let mut state = self.state.lock();
        let ended = ENDED.fetch_add(1, SeqCst);
        state.graphs.iter_mut().filter(|it| Arc::ptr_eq(&it.0, graph)).for_each(|it| it.1 = ended);
        self.unscoped.fetch_sub(usize::from(!is_scoped), SeqCst);
        self.under_way.add(device, -1);
        let tasks =
            if self.are_under_way() { Vec::new() } else { std::mem::take(&mut state.tasks) };
        drop(state);
        self.forget_released();
        tasks.into_iter().for_each(|task| self.run_when_allowed(task));
    }

    pub(super) fn forget_released(&self) {
        self.state.lock().graphs.retain(|(graph, _)| !graph.is_released());
    }

    /// A moment for [`graphs_since`](Self::graphs_since).
    pub(crate) fn now() -> u64 {
        ENDED.load(SeqCst)
    }

    /// Adds the holds of the graphs whose capture had not ended at `moment`.
    pub(crate) fn graphs_since(&self, moment: u64, holds: &mut Vec<Arc<HoldState>>) {
        let state = self.state.lock();
        let since = state.graphs.iter().filter(|(_, ended)| *ended >= moment);
        holds.extend(since.map(|(graph, _)| graph.clone()));
    }

    /// Runs a task that calls the driver, as soon as that is allowed.
    pub(crate) fn run_when_allowed(&self, task: Task) {
        let mut state = self.state.lock();
        if self.are_under_way() {
            return state.tasks.push(task);
        }
        drop(state);
        if NoDriverCalls::is_active() {
            // With no later call to wait for, another thread has to make these.
            drop(std::thread::Builder::new().name("usmpool-close".into()).spawn(task));
        } else {
            task();
        }
    }
}
