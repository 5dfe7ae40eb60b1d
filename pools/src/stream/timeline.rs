//! A stream's batches, and the events that end them. It outlives the stream.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use usmpool_providers::{DriverStream, ErrorKind, NoDriverCalls, ProviderError, StreamOrder};

use super::lane::Lanes;
use super::outcome::Outcome;
use super::{Captures, Event};
use crate::util::SpinLock;

/// The batch that a dropped stream's last event ends.
const LAST_BATCH: u64 = u64::MAX;
const LAST_EVENT_ATTEMPTS: usize = 8;

pub(crate) struct Timeline {
    pub(crate) is_in_order: bool,
    /// Never held across a driver call, so that a callback can take it.
    pub(crate) lanes: SpinLock<Lanes>,
    /// The work of every batch up to this one has finished.
    completed: AtomicU64,
    fences: Mutex<Fences>,
    pub(super) captures: Captures,
}

struct Fences {
    /// `None` once the last event is recorded.
    driver: Option<Arc<dyn DriverStream>>,
    /// Events that pools have recorded, oldest first.
    events: VecDeque<Event>,
}

/// A batch that takes no more blocks. It ends with the next thing queued on its stream.
#[derive(Clone, Default)]
pub(super) struct ClosedBatch(Weak<Timeline>, u64);

impl ClosedBatch {
    pub(super) fn complete(&self) {
        if let Some(timeline) = self.0.upgrade() {
            timeline.completed.fetch_max(self.1, AcqRel);
        }
    }
}

impl Timeline {
    pub(super) fn new(driver: Arc<dyn DriverStream>, captures: Captures) -> Self {
        Self {
            is_in_order: driver.order() == StreamOrder::InOrder,
            lanes: SpinLock::new(Lanes::new()),
            completed: AtomicU64::new(0),
            fences: Mutex::new(Fences { driver: Some(driver), events: VecDeque::new() }),
            captures,
        }
    }

    /// The batch that covers all work queued so far.
    pub(crate) fn batch(&self) -> u64 {
        self.lanes.lock().batch
    }

    pub(crate) fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    /// Whether the stream has been dropped, and all of its work has finished.
    pub(crate) fn has_ended(&self) -> bool {
        self.completed() == LAST_BATCH
    }

    pub(super) fn close_batch(self: &Arc<Self>) -> ClosedBatch {
        let mut lanes = self.lanes.lock();
        // What is queued in a capture runs at each launch, and says nothing of earlier work.
        if lanes.graph.is_some() {
            return ClosedBatch::default();
        }
        ClosedBatch(Arc::downgrade(self), lanes.next_batch())
    }

    /// An event that ends `batch` or a later one. It is recorded now if there is none. `None` while
    /// the stream is being captured, since the event would be captured too.
    pub(super) fn event(self: &Arc<Self>, batch: u64) -> Result<Option<Event>, ProviderError> {
        let mut fences = self.fences.lock();
        let earlier = fences.events.partition_point(|event| event.ends.1 < batch);
        if let Some(event) = fences.events.get(earlier) {
            return Ok(Some(event.clone()));
        }
        let Some(driver) = &fences.driver else { return Ok(None) };
        if driver.is_capturing()? {
            return Ok(None);
        }
        // Closed first: work that comes before a free of this batch is then before the event.
        let ends = ClosedBatch(Arc::downgrade(self), self.lanes.lock().next_batch());
        let event = Event { ends, ..Event::new(driver.record()?) };
        fences.events.push_back(event.clone());
        Ok(Some(event))
    }

    /// Asks the driver how far the stream is, and returns whether it is past `batch`. A new event
    /// is recorded only when the earlier ones are complete.
    pub(crate) fn poll(self: &Arc<Self>, batch: u64) -> Result<bool, ProviderError> {
        while self.completed() < batch {
            self.forget_completed();
            match self.event(self.completed().saturating_add(1))? {
                Some(event) if event.is_complete()? => {}
                _ => return Ok(self.completed() >= batch),
            }
        }
        self.forget_completed();
        Ok(true)
    }

    fn forget_completed(&self) {
        let mut fences = self.fences.lock();
        // The last event stays, for a caller of `event` that has not yet seen it complete.
        let done = self.completed().min(LAST_BATCH - 1);
        let count = fences.events.iter().take_while(|event| event.ends.1 <= done).count();
        fences.events.drain(..count);
    }

    /// Records the last event and lets go of the driver's stream, if that is possible now.
    pub(super) fn end(self: &Arc<Self>) {
        if !self.captures.allow_driver_calls() {
            return;
        }
        let Some(driver) = self.fences.lock().driver.clone() else { return };
        if driver.is_capturing() == Ok(true) {
            return;
        }
        // An adopted stream may be gone after this, and a failure then keeps its blocks for good.
        let waited = || driver.synchronize().map(|()| Arc::new(Outcome(Ok(()))) as _);
        let attempt = || driver.record().or_else(|_| waited());
        let last = (1..LAST_EVENT_ATTEMPTS).fold(attempt(), |last, _| last.or_else(|_| attempt()));
        let last = last.unwrap_or_else(|error| Arc::new(Outcome(Err(error))));
        let mut fences = self.fences.lock();
        fences.events.push_back(Event {
            ends: ClosedBatch(Arc::downgrade(self), LAST_BATCH),
            ..Event::new(last)
        });
        fences.driver = None;
    }

    pub(super) fn check_capture(&self, driver: &dyn DriverStream) -> Result<(), ProviderError> {
        let is_scoped = self.lanes.lock().graph.is_some();
        if is_scoped || NoDriverCalls::is_active() || !driver.is_capturing()? {
            return Ok(());
        }
        let why = "the stream is being captured: begin a graph scope before the capture";
        Err(ProviderError::new(ErrorKind::InvalidArgument, why))
    }
}
