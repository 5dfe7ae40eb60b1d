//! Capturing a stream's work in a graph, and replaying it at the same addresses.

use std::cell::Cell;

use crate::call::free_handle;
use crate::stream::{Role, this_thread};
use crate::{Call, Operation, Out, Outcome, Status};

const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;

thread_local! {
    static THREAD_MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

/// It stays in the table after its end, so that its number is never used again.
pub(crate) struct Capture {
    mode: i32,
    thread: usize,
    active: bool,
    invalidated: bool,
    pub(crate) operations: Vec<Operation>,
}

#[allow(missing_docs)]
impl Call {
    /// Records a violation that invalidates a capture.
    pub(crate) fn ruin(&mut self, capture: usize, status: Status, what: &str) -> Status {
        self.state.captures.entry(capture).and_modify(|it| it.invalidated = true);
        self.violation(status, what)
    }

    /// Fails if a capture forbids this thread to allocate, free, poll or wait.
    pub(crate) fn check_unsafe_call(&mut self) -> Outcome {
        let mode = THREAD_MODE.get();
        let forbidding = self.state.captures.iter().find(|(_, it)| {
            let own = it.thread == this_thread() && it.mode != RELAXED && mode != RELAXED;
            it.active && (own || it.mode == GLOBAL && mode == GLOBAL)
        });
        match forbidding {
            Some((&id, _)) => Err(self.ruin(id, Status::CAPTURE_UNSUPPORTED, "during a capture")),
            None => Ok(()),
        }
    }

    pub(crate) fn check_unsafe_free(&mut self) -> Outcome {
        let capturing = self.state.captures.values().any(|capture| capture.active);
        self.machine.tally("frees-during-capture", capturing.into());
        self.check_unsafe_call()
    }

    /// The capture of a blocking stream that makes this default stream unusable.
    fn implicit_capture(&self, key: usize) -> Option<usize> {
        let stream = Some(self.state.streams[&key]).filter(|it| it.role == Role::Legacy)?;
        let others = self.state.streams.values();
        others
            .filter(|it| it.context == stream.context && it.role == Role::Blocking)
            .find_map(|it| it.capture)
    }

    /// The capture that takes a stream's work.
    pub(crate) fn capture_of(&mut self, key: usize) -> Outcome<Option<usize>> {
        if let Some(id) = self.implicit_capture(key) {
            return Err(self.ruin(id, Status::CAPTURE_IMPLICIT, "on the default stream"));
        }
        match self.state.streams[&key].capture {
            Some(id) if self.state.captures[&id].invalidated => Err(Status::CAPTURE_INVALIDATED),
            capture => Ok(capture),
        }
    }

    pub(crate) fn stream_outside_capture(&mut self, handle: usize) -> Outcome<usize> {
        let key = self.stream(handle)?;
        match self.capture_of(key)? {
            Some(id) => Err(self.ruin(id, Status::CAPTURE_UNSUPPORTED, "on a captured stream")),
            None => Ok(key),
        }
    }

    pub(crate) fn join_capture(&mut self, key: usize, id: usize) -> Outcome {
        if !self.state.captures[&id].active {
            return Err(self.violation(Status::CAPTURED_EVENT, "for an event of an ended capture"));
        }
        self.state.streams.entry(key).and_modify(|stream| stream.capture = Some(id));
        Ok(())
    }

    pub fn exchange_capture_mode(&mut self, mode: Out<i32>) -> Outcome {
        // SAFETY: this argument is read as well as written.
        let wanted =
            unsafe { mode.0.as_ref() }.copied().filter(|it| (GLOBAL..=RELAXED).contains(it));
        mode.set(THREAD_MODE.replace(wanted.ok_or(Status::INVALID_VALUE)?))
    }

    pub fn capture_status(&mut self, stream: usize, status: Out<i32>) -> Outcome {
        let key = self.stream(stream)?;
        if self.implicit_capture(key).is_some() {
            return Err(Status::CAPTURE_IMPLICIT);
        }
        let capture = self.state.streams[&key].capture.map(|id| &self.state.captures[&id]);
        status.set(capture.map_or(0, |it| 1 + i32::from(it.invalidated)))
    }

    pub fn begin_capture(&mut self, stream: usize, mode: i32) -> Outcome {
        self.require(stream > 1 && (GLOBAL..=RELAXED).contains(&mode), "with bad arguments")?;
        let (key, id) = (self.stream_outside_capture(stream)?, self.state.captures.len());
        let (thread, operations) = (this_thread(), Vec::new());
        let capture = Capture { mode, thread, active: true, invalidated: false, operations };
        self.state.captures.insert(id, capture);
        self.join_capture(key, id)
    }

    pub fn end_capture(&mut self, stream: usize, graph: Out<usize>) -> Outcome {
        let key = self.stream(stream)?;
        let id = self.state.streams[&key].capture.ok_or(Status::ILLEGAL_STATE)?;
        for stream in self.state.streams.values_mut() {
            stream.capture.take_if(|capture| *capture == id);
        }
        let capture = self.state.captures.get_mut(&id).expect("captures are kept");
        capture.active = false;
        if capture.invalidated {
            return Err(Status::CAPTURE_INVALIDATED);
        }
        let operations = std::mem::take(&mut capture.operations);
        self.add_graph(graph, operations)
    }

    fn add_graph(&mut self, graph: Out<usize>, operations: Vec<Operation>) -> Outcome {
        let handle = free_handle(&self.state.graphs, 0x300_0000);
        self.state.graphs.insert(handle, operations);
        graph.set(handle)
    }

    fn graph(&mut self, handle: usize) -> Outcome<Vec<Operation>> {
        let operations = self.state.graphs.get(&handle).cloned();
        operations.ok_or_else(|| self.violation(Status::INVALID_HANDLE, "of an unknown graph"))
    }

    pub fn instantiate_graph(&mut self, executable: Out<usize>, graph: usize, _: u64) -> Outcome {
        let operations = self.graph(graph)?;
        self.add_graph(executable, operations)
    }

    pub fn launch_graph(&mut self, executable: usize, stream: usize) -> Outcome {
        self.graph(executable)?.into_iter().try_for_each(|it| self.enqueue(stream, it))
    }

    pub fn destroy_graph(&mut self, handle: usize) -> Outcome {
        self.graph(handle).map(|_| _ = self.state.graphs.remove(&handle))
    }
}
