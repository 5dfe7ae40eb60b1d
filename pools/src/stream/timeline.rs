//! A stream's batches, and the events that end them. It outlives the stream.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use usmpool_providers::{
    DriverEvent, DriverStream, ErrorKind, NoDriverCalls, ProviderError, StreamOrder,
};

use super::exposed::DroppedStream;
use super::lane::Lanes;
use super::outcome::Outcome;
use super::{Event, StreamGroup};
use crate::ForkDelay;
use crate::hold::{HoldState, Holder};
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
    /// Whether others can queue work on it, and begin a capture.
    is_exposed: AtomicBool,
    /// Whether it can be captured with no scope, once it is exposed.
    allows_unscoped: AtomicBool,
    /// Whether it runs in order, and an allocation need not ask about a capture.
    reuses_unasked: AtomicBool,
    pub(crate) group: StreamGroup,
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
    pub(super) fn new(driver: Arc<dyn DriverStream>, group: StreamGroup) -> Self {
        let is_in_order = driver.order() == StreamOrder::InOrder;
        Self {
            is_in_order,
            lanes: SpinLock::new(Lanes::new()),
            completed: AtomicU64::new(0),
            is_exposed: AtomicBool::new(false),
            allows_unscoped: AtomicBool::new(driver.graph_capture().is_some()),
            reuses_unasked: AtomicBool::new(is_in_order),
            fences: Mutex::new(Fences { driver: Some(driver), events: VecDeque::new() }),
            group,
        }
    }

    #[inline(always)]
    pub(crate) fn reuses_unasked(&self) -> bool {
        self.reuses_unasked.load(Relaxed)
    }

    #[inline]
    pub(super) fn expose(self: &Arc<Self>) {
        if !self.is_exposed.load(Acquire) {
            let (_delay, _lanes) = (ForkDelay::begin(), self.lanes.lock());
            self.group.exposed().add(self);
            self.reuses_unasked.fetch_and(!self.allows_unscoped.load(Relaxed), Relaxed);
            self.is_exposed.store(true, Release);
        }
    }

    pub(super) fn rule_out_unscoped_captures(&self) {
        let (_delay, _lanes) = (ForkDelay::begin(), self.lanes.lock());
        self.allows_unscoped.store(false, Relaxed);
        self.reuses_unasked.store(self.is_in_order, Relaxed);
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

    /// For a stream that is being dropped: lets go of the driver's, if that is possible now.
    pub(super) fn end(self: &Arc<Self>, driver: &Arc<dyn DriverStream>) {
        let (exposed, _delay) = (self.group.exposed(), ForkDelay::begin());
        self.notice_end_of_capture();
        if self.lanes.lock().graph.is_some() {
            return;
        }
        let is_kept = self.is_exposed.load(Acquire) && exposed.keeps_dropped_streams();
        if is_kept {
            let last = self.record_last_event(&**driver);
            exposed.add_dropped(
                last.map_or(DroppedStream::Whole(driver.clone()), DroppedStream::LastEvent),
            );
        }
        // After this, nobody who has no reference to it gets one.
        exposed.remove(self);
        if !is_kept && Arc::strong_count(self) > 1 {
            self.record_last_event(&**driver);
        }
    }

    fn record_last_event(
        self: &Arc<Self>,
        driver: &dyn DriverStream,
    ) -> Option<Arc<dyn DriverEvent>> {
        if NoDriverCalls::is_active()
            || self.group.captures().has_scoped()
            || driver.is_capturing() == Ok(true)
        {
            return None;
        }
        // An adopted stream may be gone after this, and a failure then keeps its blocks for good.
        let waited = || driver.synchronize().map(|()| Arc::new(Outcome(Ok(()))) as _);
        let attempt = || driver.record().or_else(|_| waited());
        let last = (1..LAST_EVENT_ATTEMPTS).fold(attempt(), |last, _| last.or_else(|_| attempt()));
        let last = last.unwrap_or_else(|error| Arc::new(Outcome(Err(error))));
        let mut fences = self.fences.lock();
        fences.events.push_back(Event {
            ends: ClosedBatch(Arc::downgrade(self), LAST_BATCH),
            ..Event::new(last.clone())
        });
        fences.driver = None;
        Some(last)
    }

    /// Returns whether the stream was in no other scope. It takes over from a capture that has none.
    pub(super) fn begin_scope(&self, graph: Arc<HoldState>) -> bool {
        let mut lanes = self.lanes.lock();
        if lanes.is_in_scope() {
            return false;
        }
        let ended = lanes.end_capture();
        lanes.graph = Some(graph.clone());
        self.group.captures().begin(graph, true);
        drop(lanes);
        ended.inspect(|graph| self.group.end_capture(graph, false));
        true
    }

    pub(super) fn end_scope(&self) {
        let ended = self.lanes.lock().end_capture();
        ended.inspect(|graph| self.group.end_capture(graph, true));
    }

    /// If others can capture the stream, asks the driver whether they do. Such a capture gets a hold
    /// of its own, which ends with its graph.
    #[inline]
    pub(crate) fn notice_capture(self: &Arc<Self>) -> Result<(), ProviderError> {
        let can_be_captured = self.is_exposed.load(Relaxed) && self.allows_unscoped.load(Relaxed);
        if can_be_captured { self.ask_about_capture() } else { Ok(()) }
    }

    pub(super) fn notice_end_of_capture(self: &Arc<Self>) {
        if self.lanes.lock().unscoped.is_some() {
            // After an error, the capture counts as under way.
            let _ = self.ask_about_capture();
        }
    }

    #[inline(never)]
    fn ask_about_capture(&self) -> Result<(), ProviderError> {
        let _delay = ForkDelay::begin();
        if NoDriverCalls::is_active() || self.lanes.lock().is_in_scope() {
            return Ok(());
        }
        // It orders the answers, and keeps an adopted handle from being given up meanwhile.
        let fences = self.fences.lock();
        let Some(driver) = fences.driver.as_ref().and_then(|it| it.graph_capture()) else {
            return Ok(());
        };
        let current = match driver.current() {
            Err(error) if error.kind() == ErrorKind::DeviceLost => None,
            answer => answer?,
        };
        let mut lanes = self.lanes.lock();
        if lanes.is_in_scope() || lanes.unscoped == current {
            return Ok(());
        }
        let ended = lanes.end_capture();
        let begun = current.map(|_| HoldState::new(Holder::Graph));
        (lanes.graph, lanes.unscoped) = (begun.clone(), current);
        begun.iter().for_each(|graph| self.group.captures().begin(graph.clone(), false));
        drop(lanes);
        if let Some((capture, graph)) = current.zip(begun) {
            // Where the driver cannot tell, the hold lasts as long as the pools.
            let _ = driver.on_graph_end(capture, Box::new(move |_| graph.release()));
        }
        drop(fences);
        ended.inspect(|graph| self.group.end_capture(graph, false));
        Ok(())
    }
}

impl Drop for Timeline {
    /// Only a stream that was dropped in a capture with no scope has anything left to do.
    fn drop(&mut self) {
        if *self.is_exposed.get_mut() {
            let _delay = ForkDelay::begin();
            self.group.exposed().remove(self);
            self.lanes.get_mut().end_capture().inspect(|it| self.group.end_capture(it, false));
        }
    }
}
