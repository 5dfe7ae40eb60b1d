//! Capturing a stream's work into a graph.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::memory::Owner;
use super::queue::{Operation, StreamId, Work};
use super::refusal::{Checked, Refusal};
use super::{Call, Sim, State};
use crate::traits::{Callback, Lock, Result, StreamOrder, run_callback};

/// The copies and fills of a finished capture, with the addresses that they had then. It ends when
/// its last clone has gone and its launches have finished.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    work: Vec<Work>,
    /// Its own, and those of the graphs that were launched into it.
    user_objects: Vec<Arc<UserObject>>,
}

/// Runs a callback when it is dropped.
struct UserObject(Lock<Option<Callback>>);

impl Drop for UserObject {
    fn drop(&mut self) {
        if let Some(callback) = self.0.get_mut().take() {
            run_callback(callback, Ok(()));
        }
    }
}

impl fmt::Debug for UserObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UserObject")
    }
}

/// The captures under way, by the stream that began each.
#[derive(Default)]
pub(super) struct Captures {
    active: BTreeMap<StreamId, (usize, Graph)>,
    begun: usize,
}

impl Captures {
    /// Tells a stream's current capture from its earlier ones.
    pub(super) fn number(&self, origin: StreamId) -> Option<usize> {
        self.active.get(&origin).map(|(number, _)| *number)
    }

    pub(super) fn add(&mut self, origin: StreamId, work: Work) {
        self.active.entry(origin).and_modify(|(_, graph)| graph.work.push(work));
    }

    /// Gives `callback` to the graph of a capture, if that is still under way.
    pub(super) fn add_user_object(&mut self, number: usize, callback: &mut Option<Callback>) {
        if let Some((_, graph)) = self.active.values_mut().find(|(it, _)| *it == number) {
            graph.user_objects.push(Arc::new(UserObject(Lock::new(callback.take()))));
        }
    }

    /// Refuses a call while a stream that `is_affected` is being captured.
    pub(super) fn check_none(&self, is_affected: impl Fn(StreamId) -> bool) -> Checked<()> {
        if !self.active.keys().copied().any(is_affected) {
            return Ok(());
        }
        Err(Refusal::forbidden("called during a graph capture"))
    }
}

impl State {
    /// Giving memory back waits for its device. For host memory, that is every device.
    pub(super) fn check_may_give_back(&self, owner: Owner) -> Checked<()> {
        self.captures.check_none(|stream| match owner {
            Owner::Host => true,
            Owner::Device(device) | Owner::Shared(device) => {
                self.queues.device_of(stream).is_none_or(|it| it == device)
            }
        })
    }

    pub(super) fn end_capture(&mut self, origin: StreamId) -> Option<Graph> {
        let (_, graph) = self.captures.active.remove(&origin)?;
        for queue in self.queues.by_id.values_mut() {
            queue.capture.take_if(|joined| *joined == origin);
        }
        Some(graph)
    }
}

/// Graph capture, by the rules of CUDA's global mode.
impl Sim {
    /// From now on, a stream's work goes into a graph and does not run. Another stream joins the
    /// capture by waiting for an event recorded in it.
    pub fn begin_capture(&self, stream: usize) -> Result<()> {
        self.control(stream, |state, id| {
            let queue = state.queues.live(id)?;
            if queue.capture.is_some() {
                return Err(Refusal::misuse("the stream is capturing already"));
            }
            queue.capture = Some(id);
            let captures = &mut state.captures;
            captures.begun += 1;
            captures.active.insert(id, (captures.begun, Graph::default()));
            Ok(())
        })
    }

    /// Ends the capture that began on `stream`.
    pub fn end_capture(&self, stream: usize) -> Result<Graph> {
        self.control(stream, |state, id| {
            state.end_capture(id).ok_or_else(|| Refusal::misuse("the stream began no capture"))
        })
    }

    /// Queues a graph's work on an in-order stream. This is a driver call, and a violation if any
    /// of the memory has gone back to sim since the capture.
    ///
    /// # Safety
    ///
    /// The graph is this simulation's, and what [`DriverStream::copy`](crate::DriverStream::copy)
    /// and [`fill`](crate::DriverStream::fill) require holds again for its work.
    pub unsafe fn launch(&self, graph: &Graph, stream: usize) -> Result<()> {
        let (id, device) = self.control(stream, |state, id| {
            Ok((id, state.queues.by_id.get(&id).map_or(0, |queue| queue.device)))
        })?;
        self.call(Call::Launch, device, |state| {
            if state.queues.live(id)?.order != StreamOrder::InOrder {
                return Err(Refusal::misuse("a graph needs an in-order stream"));
            }
            for (address, len) in graph.work.iter().flat_map(Work::ranges) {
                state.memory.check_again(address, len)?;
            }
            graph.work.iter().try_for_each(|work| state.submit(id, work.clone()))?;
            let kept = graph.user_objects.clone();
            if let Some(origin) = state.queues.live(id)?.capture {
                state.captures.active.entry(origin).and_modify(|it| it.1.user_objects.extend(kept));
            } else if !kept.is_empty() {
                state.queues.push(id, || Operation::Callback(Box::new(|_| drop(kept))))?;
            }
            Ok(())
        })
    }
}
