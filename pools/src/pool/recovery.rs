//! Giving memory back: on request, and before an allocation fails.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use usmpool_providers::{ErrorKind, ProviderError};

use super::Core;
use crate::error::Refusal;
use crate::fork::while_blocked;
use crate::nesting::Nesting;
use crate::{Limit, OutOfMemory, PoolError, PoolGroup};

fn is_exhausted<T>(outcome: &Result<T, Refusal>) -> bool {
    outcome.as_ref().is_err_and(Refusal::is_exhaustion)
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
        let (mut outcome, mut retries) = (attempt(false), 0);
        loop {
            if is_exhausted(&outcome) {
                tracing::info!(pool = %self, requested, "exhausted, giving back idle memory");
                outcome = self.make_room(outcome, || attempt(true));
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
            if !self
                .on_out_of_memory
                .as_ref()
                .is_some_and(|handler| while_blocked(|| handler(&failure)))
            {
                tracing::warn!(pool = %self, "{failure}");
                return Err(PoolError::OutOfMemory(Box::new(failure)));
            }
            retries += 1;
            outcome = attempt(true);
        }
    }

    /// Tries again after each step, from the cheapest to the dearest, for as long as that fails.
    fn make_room<T>(
        &self,
        mut outcome: Result<T, Refusal>,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        for step in [Self::release_unused_slabs, Self::trim_all] {
            if is_exhausted(&outcome) {
                step(self);
                outcome = attempt();
            }
        }
        // The device may refuse what the limit then allows, and other pools matter to it.
        let mut siblings = Vec::new();
        for is_for_device in [false, true] {
            if is_exhausted(&outcome) && (!is_for_device || !matches!(outcome, Err(Refusal::Limit)))
            {
                siblings = self.siblings(is_for_device);
                siblings.iter().for_each(|pool| pool.trim_all());
                outcome = attempt();
            }
        }
        let pools: Vec<_> = siblings.iter().map(|it| &**it).chain([self]).collect();
        if !is_exhausted(&outcome)
            || !self.source.may_give_back()
            || !pools.iter().any(|it| it.pending.is_used())
        {
            return outcome;
        }
        let retry = || {
            pools.iter().for_each(|pool| pool.trim_all());
            attempt()
        };
        outcome = Self::wait_for_pending(&pools, retry);
        // This waits for every stream at once, so it comes last.
        for pool in &pools {
            if is_exhausted(&outcome) && pool.release_gathered(|_| true)? {
                outcome = retry();
            }
        }
        // What another thread has released meanwhile was not there to wait for.
        if is_exhausted(&outcome) { retry() } else { outcome }
    }

    /// Tries again each time that some pending work of `pools` ends. Polling keeps one stalled stream
    /// from holding up what the others free.
    fn wait_for_pending<T>(
        pools: &[&Self],
        retry: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        const PAUSE: Duration = Duration::from_micros(50);
        let pollable = pools.iter().filter(|pool| pool.source.may_give_back());
        let gates: Vec<_> = pollable.flat_map(|pool| pool.closed_gates()).collect();
        // What another thread has collected since the last attempt has no gate.
        let mut outcome = retry();
        if !is_exhausted(&outcome) {
            return outcome;
        }
        // A stream that is being captured gives no event, and would never be seen to finish.
        let mut events: Vec<_> =
            gates.iter().filter_map(|it| it.event().transpose()).collect::<Result<_, _>>()?;
        while !events.is_empty() && is_exhausted(&outcome) {
            if let [only] = &events[..] {
                while_blocked(|| only.synchronize())?;
            }
            let mut unfinished = Vec::new();
            for event in &events {
                unfinished.extend((!event.is_complete()?).then(|| event.clone()));
            }
            if unfinished.len() == events.len() {
                while_blocked(|| std::thread::sleep(PAUSE));
            } else {
                outcome = retry();
            }
            events = unfinished;
        }
        outcome
    }

    fn trim_all(&self) {
        // If the provider takes nothing back, the next attempt says what that leaves.
        let _ = self.trim(0);
    }

    /// Gives back what the pool owes its provider, if it may.
    pub(crate) fn settle_debts(&self) {
        if self.check_not_forked().is_ok() {
            // Its errors belong to earlier calls, and a trim reports them.
            let _ = self.source.settle();
        }
    }

    /// The other pools under its limits and, with `is_for_device`, all on its device in the process.
    fn siblings(&self, is_for_device: bool) -> Vec<Arc<Self>> {
        let mut pools: Vec<_> =
            self.source.limits.iter().flat_map(|it| it.pools.members()).collect();
        if is_for_device {
            pools.extend(self.device_group.iter().flat_map(PoolGroup::members));
            if let location @ Some(_) = self.source.info.location {
                let all = PoolGroup::everyone().members().into_iter();
                pools.extend(all.filter(|pool| pool.source.info.location == location));
            }
        }
        pools.retain(|pool| !std::ptr::eq(&**pool, self) && pool.check_not_forked().is_ok());
        pools.sort_unstable_by_key(Arc::as_ptr);
        pools.dedup_by_key(|pool| Arc::as_ptr(pool));
        pools
    }

    pub(super) fn trim(&self, keep: usize) -> Result<(), ProviderError> {
        tracing::debug!(pool = %self, keep, "trim");
        self.source.streams.notice_ended_captures();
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
