//! Giving memory back: on request, and before an allocation fails.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use usmpool_providers::{ErrorKind, ProviderError};

use super::Core;
use crate::error::Refusal;
use crate::nesting::Nesting;
use crate::{ForkDelay, Limit, OutOfMemory, PoolError, PoolGroup};

/// Waits for something that may itself be waiting for a fork. A pool on top of this one may hold
/// its lock, and the fork then has to wait.
fn outside<T>(wait: impl FnOnce() -> T) -> T {
    if Nesting::depth() > 1 { wait() } else { ForkDelay::suspended(wait) }
}

impl Core {
    /// Runs `attempt`, and on exhaustion runs it again after each step that may make room. Its
    /// argument says whether the pool is under that pressure.
    #[cold]
    pub(super) fn recover<T>(
        &self,
        requested: usize,
        attempt: impl Fn(bool) -> Result<T, Refusal>,
    ) -> Result<T, PoolError> {
        let _nesting = Nesting::enter();
        let steps: [fn(&Self); 3] =
            [Self::release_unused_slabs, Self::trim_self, Self::trim_siblings];
        let (mut outcome, mut retries) = (attempt(false), 0);
        loop {
            if outcome.as_ref().is_err_and(Refusal::is_exhaustion) {
                tracing::info!(pool = %self, requested, "exhausted, giving back idle memory");
            }
            for step in steps {
                if outcome.as_ref().is_err_and(Refusal::is_exhaustion) {
                    step(self);
                    outcome = attempt(true);
                }
            }
            if outcome.as_ref().is_err_and(Refusal::is_exhaustion) {
                outcome = self.wait_for_pending(outcome, || attempt(true));
            }
            let failure = match outcome {
                Ok(value) => return Ok(value),
                Err(Refusal::Limit) => self.out_of_memory(requested, None, retries),
                Err(Refusal::Provider(error)) if error.kind() != ErrorKind::OutOfMemory => {
                    return Err(error.into());
                }
                Err(Refusal::Provider(cause)) => {
                    self.out_of_memory(requested, Some(cause), retries)
                }
            };
            if !self.on_out_of_memory.as_ref().is_some_and(|handler| outside(|| handler(&failure)))
            {
                tracing::warn!(pool = %self, "{failure}");
                return Err(PoolError::OutOfMemory(Box::new(failure)));
            }
            retries += 1;
            outcome = attempt(true);
        }
    }

    /// Tries again each time that some pending work ends, here or in a sibling. Polling keeps one
    /// stalled stream from holding up what the others free.
    fn wait_for_pending<T>(
        &self,
        mut outcome: Result<T, Refusal>,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        const PAUSE: Duration = Duration::from_micros(50);
        let is_used =
            self.pending.is_used() || self.siblings().iter().any(|it| it.pending.is_used());
        if !is_used || !self.source.may_give_back() {
            return outcome;
        }
        let retry = || {
            self.trim_self();
            self.trim_siblings();
            attempt()
        };
        let mut gates = self.closed_gates();
        gates.extend(self.siblings().iter().flat_map(|pool| pool.closed_gates()));
        // What another thread has collected since the last attempt has no gate.
        outcome = retry();
        if !outcome.as_ref().is_err_and(Refusal::is_exhaustion) {
            return outcome;
        }
        // A stream that is being captured gives no event, and would never be seen to finish.
        let mut events: Vec<_> =
            gates.iter().filter_map(|it| it.event().transpose()).collect::<Result<_, _>>()?;
        while !events.is_empty() && outcome.as_ref().is_err_and(Refusal::is_exhaustion) {
            if let [only] = &events[..] {
                outside(|| only.synchronize())?;
            }
            let mut unfinished = Vec::new();
            for event in &events {
                unfinished.extend((!event.is_complete()?).then(|| event.clone()));
            }
            if unfinished.len() == events.len() {
                outside(|| std::thread::sleep(PAUSE));
            } else {
                outcome = retry();
            }
            events = unfinished;
        }
        outcome
    }

    fn trim_self(&self) {
        // If the provider takes nothing back, the next attempt says what that leaves.
        let _ = self.trim(0);
    }

    fn trim_siblings(&self) {
        self.siblings().iter().for_each(|pool| pool.trim_self());
    }

    fn siblings(&self) -> Vec<Arc<Self>> {
        let mut pools: Vec<_> = self.groups.iter().flat_map(PoolGroup::members).collect();
        pools.retain(|pool| !std::ptr::eq(&**pool, self));
        pools.sort_unstable_by_key(Arc::as_ptr);
        pools.dedup_by_key(|pool| Arc::as_ptr(pool));
        pools
    }

    pub(super) fn trim(&self, keep: usize) -> Result<(), ProviderError> {
        tracing::debug!(pool = %self, keep, "trim");
        let mut outcome = self.collect(true).map(drop);
        self.shrink_quarantine(0);
        self.drain_caches();
        if self.slab_source().is_some() {
            // One empty slab can keep a whole granule, and a new one costs no provider call.
            self.evict_slabs(|_| true);
        }
        if let Some(large) = &self.large {
            outcome = outcome.and(large.trim(keep.saturating_sub(self.idle_slab_bytes())));
        }
        self.evict_slabs_above(keep, |_| true);
        outcome.and(self.source.settle())
    }

    fn out_of_memory(
        &self,
        requested: usize,
        cause: Option<ProviderError>,
        retries: usize,
    ) -> OutOfMemory {
        let with_room = self.classes.iter().filter(|it| it.slabs.lock().free_chunks(it) > 0);
        let large = self.large.as_ref().map(|large| large.largest_free_block());
        OutOfMemory {
            requested,
            used: self.stats().used,
            reserved: self.source.reserved(),
            largest_free_block: with_room.map(|class| class.size).chain(large).max().unwrap_or(0),
            limit: self.source.limits.iter().map(Limit::bytes).min(),
            cause,
            retries,
        }
    }
}
