//! The streams of one context, and waiting for work on all of them.
//!
//! A block whose address was lent may be in use on any stream. When it is freed, it goes under the
//! group's *device fence*. One synchronisation of the devices releases all blocks under that.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use usmpool_providers::{Backend, DeviceWait, NoDriverCalls, ProviderError};

use super::Timeline;
use super::captures::Captures;
use super::exposed::ExposedStreams;
use super::gate::{cannot_wait, leaves_no_work};
use crate::PoolGroup;
use crate::fork::{ForkDelay, while_blocked};
use crate::hold::{HoldState, Holder};
use crate::util::SpinLock;

/// The groups that can wait for whole devices, by driver and address. Such a wait would ruin a graph
/// capture in any group of the same driver.
static BY_DRIVER: SpinLock<BTreeMap<(usize, usize), Weak<State>>> = SpinLock::new(BTreeMap::new());

/// The streams of one context, as its pools know them. Clones are the same group.
///
/// While one of them is being captured into a graph, the pools only grow: they give nothing back,
/// move nothing and poll no event.
#[derive(Clone, Default)]
pub struct StreamGroup(Arc<State>);

#[derive(Default)]
struct State {
    captures: Captures,
    pools: PoolGroup,
    exposed: ExposedStreams,
    fences: Mutex<Fences>,
    /// How many threads are in [`StreamGroup::synchronize`], and in which process they last were.
    synchronizing: (AtomicU32, AtomicU32),
    /// Only one that can wait for whole devices.
    backend: Option<Arc<dyn Backend>>,
}

#[derive(Default)]
struct Fences {
    /// The one that frees go under now.
    open: Weak<HoldState>,
    /// Those that a synchronisation has set out to release.
    closed: Vec<Weak<HoldState>>,
}

impl StreamGroup {
    /// The group of a context on `backend`.
    pub fn new(backend: &Arc<dyn Backend>) -> Self {
        let (mut state, _delay) = (State::default(), ForkDelay::begin());
        state.backend = backend.streams().and_then(|it| it.device_wait()).map(|_| backend.clone());
        let state = Arc::new(state);
        if let Some(key) = state.key() {
            BY_DRIVER.lock().insert(key, Arc::downgrade(&state));
        }
        Self(state)
    }

    /// Runs a task that calls the driver: now, or later if this is a callback or a graph capture.
    pub fn when_driver_calls_allowed(&self, task: impl FnOnce() + Send + 'static) {
        let _delay = ForkDelay::begin();
        self.notice_ended_captures();
        self.captures().run_when_allowed(Box::new(task));
    }

    /// Runs `task` once all work queued so far on the group's devices has finished: now, or later
    /// if this is a callback or a graph capture. It is told whether that wait succeeded.
    pub fn after_all_work(&self, task: impl FnOnce(bool) + Send + 'static) {
        let _delay = ForkDelay::begin();
        let (group, capturing) = (self.clone(), self.capturing_peer());
        let task = move || {
            let _delay = ForkDelay::begin();
            task(group.wait() || group.wait());
        };
        capturing.as_ref().unwrap_or(self).captures().run_when_allowed(Box::new(task));
    }

    /// Notes that an address has been lent, to work on streams that are not known.
    pub fn note_loan(&self) {
        if self.0.backend.is_none() {
            self.exposed().keep_dropped_streams();
        }
    }

    pub(super) fn exposed(&self) -> &ExposedStreams {
        &self.0.exposed
    }

    #[inline]
    pub(crate) fn captures(&self) -> &Captures {
        &self.0.captures
    }

    pub(crate) fn pools(&self) -> &PoolGroup {
        &self.0.pools
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether the driver may be called for more than an allocation, on this thread, now.
    #[inline]
    pub(crate) fn allows_driver_calls(&self) -> bool {
        !NoDriverCalls::is_active() && !self.captures().are_under_way()
    }

    pub(super) fn end_capture(&self, graph: &Arc<HoldState>, is_scoped: bool) {
        self.captures().end(graph, is_scoped);
        // A program may call its pools in captures alone, and what they owe would then only grow.
        if self.allows_driver_calls() {
            self.pools().members().iter().for_each(|pool| pool.settle_debts());
        }
    }

    /// Asks each stream that others can capture whether they do.
    pub(crate) fn notice_captures(&self) {
        // A stream that cannot answer has lost its device, and runs no graph.
        self.exposed().live().iter().for_each(|timeline| drop(timeline.notice_capture()));
    }

    /// Finds out whether the captures that have no scope are still under way.
    #[inline]
    pub(crate) fn notice_ended_captures(&self) {
        if self.captures().has_unscoped() {
            self.exposed().live().iter().for_each(Timeline::notice_end_of_capture);
        }
    }

    /// The hold that lasts until all work queued so far on the group's devices has finished.
    pub(crate) fn device_fence(&self) -> Arc<HoldState> {
        let mut fences = self.0.fences.lock();
        fences.open.upgrade().unwrap_or_else(|| {
            let fence = HoldState::new(Holder::Devices(self.clone()));
            fences.open = Arc::downgrade(&fence);
            fence
        })
    }

    /// Blocks until all work queued so far on the devices has finished, and releases the fence.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](usmpool_providers::ErrorKind::Unsupported) in a callback or a graph capture.
    pub fn synchronize(&self) -> Result<(), ProviderError> {
        let ((threads, process), _delay) = (&self.0.synchronizing, ForkDelay::begin());
        process.store(std::process::id(), SeqCst);
        threads.fetch_add(1, SeqCst);
        let outcome = self.check_can_wait().and_then(|()| self.release_fences());
        threads.fetch_sub(1, SeqCst);
        outcome
    }

    /// As [`synchronize`](Self::synchronize), and returns whether the work is known to have ended.
    pub(crate) fn wait(&self) -> bool {
        self.synchronize().map_or_else(|error| leaves_no_work(&error), |()| true)
    }

    /// Whether a synchronisation is allowed now, and would wait for no long work of a known stream.
    pub(crate) fn is_nearly_idle(&self) -> bool {
        self.check_can_wait().is_ok() && self.exposed().are_nearly_idle()
    }

    /// For a scope that has been counted: lets the synchronisations that have not seen it end.
    pub(super) fn outwait_synchronizations(&self) {
        for peer in self.peers() {
            let (threads, process) = &peer.0.synchronizing;
            while threads.load(SeqCst) > 0 && process.load(SeqCst) == std::process::id() {
                while_blocked(|| std::thread::sleep(Duration::from_micros(50)));
            }
        }
    }

    fn check_can_wait(&self) -> Result<(), ProviderError> {
        if NoDriverCalls::is_active() || self.capturing_peer().is_some() {
            return Err(cannot_wait());
        }
        Ok(())
    }

    fn release_fences(&self) -> Result<(), ProviderError> {
        let mut fences = self.0.fences.lock();
        let open = std::mem::take(&mut fences.open);
        fences.closed.push(open);
        let mut closed: Vec<_> = fences.closed.iter().filter_map(Weak::upgrade).collect();
        closed.retain(|fence| !fence.is_released());
        fences.closed = closed.iter().map(Arc::downgrade).collect();
        drop(fences);
        let outcome = match self.0.device_wait() {
            Some(devices) => while_blocked(|| devices.synchronize_devices()),
            None => self.exposed().synchronize(),
        };
        if outcome.as_ref().map_or_else(leaves_no_work, |()| true) {
            closed.iter().for_each(|fence| fence.release());
        }
        outcome
    }

    /// The groups that share its devices, with itself among them.
    fn peers(&self) -> Vec<Self> {
        let Some((driver, _)) = self.0.key() else { return vec![self.clone()] };
        let all = BY_DRIVER.lock();
        all.range((driver, 0)..=(driver, usize::MAX))
            .filter_map(|it| it.1.upgrade())
            .map(Self)
            .collect()
    }

    fn capturing_peer(&self) -> Option<Self> {
        self.peers().into_iter().find(|peer| {
            peer.notice_captures();
            peer.captures().are_under_way()
        })
    }
}

impl State {
    fn device_wait(&self) -> Option<&dyn DeviceWait> {
        self.backend.as_ref()?.streams()?.device_wait()
    }

    fn key(&self) -> Option<(usize, usize)> {
        Some((self.device_wait()?.driver_id(), std::ptr::from_ref(self).addr()))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(key) = self.key() {
            let _delay = ForkDelay::begin();
            BY_DRIVER.lock().remove(&key);
        }
    }
}

impl fmt::Debug for StreamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamGroup")
            .field("is_capturing", &self.captures().are_under_way())
            .finish()
    }
}
