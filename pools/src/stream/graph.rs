//! Graph capture: a graph replays addresses, so its blocks must stay what they were.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use parking_lot::Mutex;
use usmpool_providers::{ErrorKind, NoDriverCalls, ProviderError};

use super::Stream;
use crate::Hold;

/// Counts the graph captures under way among the streams and pools that share it. During one, those
/// pools only grow: they give nothing back, move nothing and poll no event.
#[derive(Clone, Default)]
pub struct Captures(Arc<CaptureState>);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct CaptureState {
    count: AtomicUsize,
    /// What waits for `count` to reach 0.
    tasks: Mutex<Vec<Task>>,
}

impl Captures {
    /// Whether the driver may be called for more than an allocation, on this thread, now.
    #[inline]
    pub(crate) fn allow_driver_calls(&self) -> bool {
        !NoDriverCalls::is_active() && self.0.count.load(Acquire) == 0
    }

    /// Runs a task that calls the driver, as soon as that is allowed.
    #[doc(hidden)]
    pub fn run_when_allowed(&self, task: Task) {
        let mut tasks = self.0.tasks.lock();
        if self.0.count.load(Acquire) > 0 {
            return tasks.push(task);
        }
        drop(tasks);
        if NoDriverCalls::is_active() {
            // With no later call to wait for, another thread has to make these.
            drop(std::thread::Builder::new().name("usmpool-close".into()).spawn(task));
        } else {
            task();
        }
    }

    fn end_one(&self) {
        if self.0.count.fetch_sub(1, AcqRel) == 1 {
            let tasks = std::mem::take(&mut *self.0.tasks.lock());
            tasks.into_iter().for_each(|task| self.run_when_allowed(task));
        }
    }
}

impl fmt::Debug for Captures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Captures").field(&self.0.count).finish()
    }
}

/// Keeps the blocks of a graph out of reuse.
///
/// Begin it before the driver's capture, and call [`end_capture`](Self::end_capture) after. A block
/// that is allocated, freed or used on one of its streams in between can be freed at any time, but
/// nothing else gets its memory until the scope is dropped. Drop it when the graph's last launch
/// has finished.
#[derive(Debug)]
pub struct GraphScope {
    hold: Hold,
    capturing: Vec<Stream>,
}

impl GraphScope {
    /// Begins a scope on the stream to be captured, and on any that will join its capture.
    pub fn begin<'a>(streams: impl IntoIterator<Item = &'a Stream>) -> Result<Self, ProviderError> {
        let mut scope = Self { hold: Hold::new(), capturing: Vec::new() };
        for stream in streams {
            let mut lanes = stream.timeline().lanes.lock();
            if lanes.graph.is_none() {
                lanes.graph = Some(scope.hold.0.clone());
                stream.timeline().captures.0.count.fetch_add(1, AcqRel);
                scope.capturing.push(stream.clone());
            } else if !scope.capturing.contains(stream) {
                let why = "the stream is already in a graph scope that is capturing";
                return Err(ProviderError::new(ErrorKind::InvalidArgument, why));
            }
        }
        Ok(scope)
    }

    /// Says that the driver's capture has ended. The streams and the pools work as usual again.
    pub fn end_capture(&mut self) {
        for stream in &self.capturing {
            stream.timeline().lanes.lock().end_capture();
            stream.timeline().captures.end_one();
        }
        self.capturing.clear();
    }
}

impl Drop for GraphScope {
    fn drop(&mut self) {
        self.end_capture();
    }
}
