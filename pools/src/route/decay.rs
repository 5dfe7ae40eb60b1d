//! Giving back a burst's memory with no background thread.
//!
//! Time is cut into periods. The first slow-path call after a period's end gives back what stayed
//! idle through all of it, so memory goes after one to two periods of not being needed.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use usmpool_providers::ProviderInfo;

use crate::PoolParams;
use crate::os::clock;

/// For a pool that has only a threshold.
const THRESHOLD_PERIOD: Duration = Duration::from_secs(10);
/// For pageable memory with no setting, which therefore goes back within 10 s.
const PAGEABLE_PERIOD: Duration = Duration::from_secs(5);
/// From here on, a clock that is right to some milliseconds will do.
const COARSE_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Decay {
    pub(super) threshold: usize,
    period_nanos: u64,
    now: fn() -> u64,
    period_start: AtomicU64,
}

impl Decay {
    pub(crate) fn new(params: &PoolParams, info: &ProviderInfo) -> Option<Self> {
        let pools_pageable = info.is_pageable && params.max_poolable_size > 0;
        let period = (params.decay)
            .or(params.release_threshold.map(|_| THRESHOLD_PERIOD))
            .or((pools_pageable && params.decays_pageable).then_some(PAGEABLE_PERIOD))?;
        let now = if period < COARSE_PERIOD { clock::nanos } else { clock::coarse_nanos };
        Some(Self {
            threshold: params.release_threshold.unwrap_or(0),
            period_nanos: u64::try_from(period.as_nanos()).unwrap_or(u64::MAX).max(1),
            now,
            period_start: AtomicU64::new(now()),
        })
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        (self.now)().saturating_sub(self.period_start.load(Relaxed)) >= self.period_nanos
    }

    /// How many periods have passed, for the one caller that gets to start the next.
    pub(super) fn periods_passed(&self) -> Option<u64> {
        let (start, now) = (self.period_start.load(Relaxed), (self.now)());
        let elapsed = now.checked_sub(start).filter(|&elapsed| elapsed >= self.period_nanos)?;
        self.period_start.compare_exchange(start, now, Relaxed, Relaxed).ok()?;
        Some(elapsed / self.period_nanos)
    }
}
