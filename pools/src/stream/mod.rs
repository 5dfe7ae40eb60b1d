//! Streams and events as pools see them.
//!
//! Recording an event is costly, so a free records none. It notes the stream's current *batch*. An
//! event is recorded only when the memory is wanted elsewhere, and then closes the batch for every
//! block in it.

mod gate;
mod graph;
mod lane;
mod outcome;
mod timeline;

use std::fmt;
use std::sync::Arc;

use usmpool_providers::{Callback, DriverEvent, DriverStream, ProviderError};

use crate::hold::HoldState;

pub(crate) use gate::Gate;
pub use graph::{Captures, GraphScope};
pub(crate) use timeline::Timeline;

/// A driver's stream, with what pools need to order reuse by it. Clones are the same stream.
///
/// Dropping the last clone does not wait. It records one last event, by which the blocks freed on
/// the stream outlive it, and the driver's stream is not used again. Only inside a callback or a
/// capture, where no event can be recorded, do pools keep the driver's stream until they can.
#[derive(Clone)]
pub struct Stream(Arc<Handle>);

struct Handle {
    driver: Arc<dyn DriverStream>,
    timeline: Arc<Timeline>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if Arc::strong_count(&self.timeline) > 1 {
            self.timeline.end();
        }
    }
}

impl Stream {
    /// Wraps a driver's stream. `captures` is the one that its pools were created with.
    pub fn new(driver: Arc<dyn DriverStream>, captures: &Captures) -> Self {
        let timeline = Arc::new(Timeline::new(driver.clone(), captures.clone()));
        Self(Arc::new(Handle { driver, timeline }))
    }

    /// The driver's stream, for queueing work.
    pub fn driver(&self) -> &dyn DriverStream {
        &*self.0.driver
    }

    /// Returns an event that completes when all work queued so far has.
    pub fn record(&self) -> Result<Event, ProviderError> {
        let timeline = self.timeline();
        let captured = timeline.lanes.lock().graph.clone().map(|graph| (timeline.clone(), graph));
        let ends = timeline.close_batch();
        Ok(Event { driver: self.driver().record()?, ends, captured })
    }

    /// Makes all work queued from now on wait for `event`.
    pub fn wait(&self, event: &Event) -> Result<(), ProviderError> {
        self.driver().wait(&event.driver)
    }

    /// Blocks until all work queued so far has finished.
    pub fn synchronize(&self) -> Result<(), ProviderError> {
        let batch = self.timeline().close_batch();
        self.driver().synchronize().map(|()| batch.complete())
    }

    /// Runs `callback` after all work queued so far. Frees inside it make no driver call.
    pub fn on_completion(&self, callback: Callback) -> Result<(), ProviderError> {
        let batch = self.timeline().close_batch();
        self.driver().on_completion(Box::new(move |outcome| {
            callback(outcome.map(|()| batch.complete()));
        }))
    }

    /// Fails if the stream's work is being captured with no [`GraphScope`] to keep its blocks.
    pub fn check_capture(&self) -> Result<(), ProviderError> {
        self.timeline().check_capture(self.driver())
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x}, {:?})", self.driver().native_handle(), self.driver().order())
    }
}

/// A point in a stream. Seeing it complete also tells the pools that the frees before it are done.
#[derive(Clone)]
pub struct Event {
    driver: Arc<dyn DriverEvent>,
    ends: timeline::ClosedBatch,
    /// The stream and the graph, if it was recorded in a capture. It can then not be polled.
    captured: Option<(Arc<Timeline>, Arc<HoldState>)>,
}

impl Event {
    /// Wraps a driver's event.
    pub fn new(driver: Arc<dyn DriverEvent>) -> Self {
        Self { driver, ends: timeline::ClosedBatch::default(), captured: None }
    }

    /// What a block that is freed after it has to wait for.
    pub(crate) fn gate(&self) -> (Gate, Option<Arc<HoldState>>) {
        match &self.captured {
            Some((timeline, graph)) => {
                (Gate::Batch(timeline.clone(), timeline.batch()), Some(graph.clone()))
            }
            None => (Gate::Event(self.clone()), None),
        }
    }

    /// The driver's handle.
    pub fn native_handle(&self) -> usize {
        self.driver.native_handle()
    }

    /// Whether the work before it has finished.
    pub fn is_complete(&self) -> Result<bool, ProviderError> {
        let is_complete = self.driver.is_complete()?;
        if is_complete {
            self.ends.complete();
        }
        Ok(is_complete)
    }

    /// Blocks until the work before it has finished.
    pub fn synchronize(&self) -> Result<(), ProviderError> {
        self.driver.synchronize().map(|()| self.ends.complete())
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({:#x})", self.native_handle())
    }
}
