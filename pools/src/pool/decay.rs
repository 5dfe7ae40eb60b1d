//! Giving back a burst's memory with no background thread.
//!
//! Time is cut into periods. The first slow-path call after a period's end gives back what stayed
//! idle through all of it, so memory goes after one to two periods of not being needed.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Core;
use crate::PoolParams;

const DEFAULT_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Decay {
    threshold: usize,
    period_nanos: u64,
    created: Instant,
    /// When this period began, since `created`.
    period_start: AtomicU64,
}

impl Decay {
    pub(super) fn new(params: &PoolParams) -> Option<Self> {
        (params.release_threshold.is_some() || params.decay.is_some()).then(|| Self {
            threshold: params.release_threshold.unwrap_or(0),
            period_nanos: nanos(params.decay.unwrap_or(DEFAULT_PERIOD)).max(1),
            created: Instant::now(),
            period_start: AtomicU64::new(0),
        })
    }

    /// How many periods have passed, for the one caller that gets to start the next.
    fn periods_passed(&self) -> Option<u64> {
        let (start, now) = (self.period_start.load(Relaxed), nanos(self.created.elapsed()));
        let elapsed = now.checked_sub(start).filter(|&elapsed| elapsed >= self.period_nanos)?;
        self.period_start.compare_exchange(start, now, Relaxed, Relaxed).ok()?;
        Some(elapsed / self.period_nanos)
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Core {
    #[inline]
    pub(super) fn tick(&self) {
        if let Some(decay) = &self.decay {
            self.decay_if_due(decay);
        }
    }

    #[cold]
    fn decay_if_due(&self, decay: &Decay) {
        let Some(periods) = self.source.may_give_back().then(|| decay.periods_passed()).flatten()
        else {
            return;
        };
        tracing::debug!(pool = %self, "decay");
        // A call in the second period would have ended the first, so nothing happened in it.
        let is_all_stale = periods > 1;
        // A lost device shows at the next allocation that needs it.
        let _ = self.collect(false);
        self.drain_caches();
        match self.slab_source() {
            Some(_) => self.evict_slabs(|slabs| is_all_stale || !slabs.emptied_recently),
            None => self.evict_slabs_above(decay.threshold, |slabs| {
                is_all_stale || !slabs.emptied_recently
            }),
        }
        self.classes.iter().for_each(|class| class.slabs.lock().emptied_recently = false);
        if let Some(large) = &self.large {
            if is_all_stale {
                large.start_period();
            }
            large.decay(decay.threshold, self.params.initial);
        }
        // What the provider refuses stays owed, and a trim reports it.
        let _ = self.source.settle();
    }
}
