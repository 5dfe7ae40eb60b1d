//! Counting a pool's used bytes and their peak.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::small::Tally;

/// The bytes of live chunks and direct blocks, less what threads have tallied since their last slow
/// path. The large-block pool counts its own. Aligned to keep writes away from what the fast path reads.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Usage {
    used: AtomicIsize,
    peak: AtomicIsize,
}

impl Usage {
    /// Adds a thread's tally, and then its `change`, while large blocks take `large` bytes.
    #[inline]
    pub(super) fn add(&self, tally: Tally, change: isize, large: isize) {
        let net = tally.net().wrapping_add(change);
        self.reach(net, tally.high.max(net).wrapping_add(large));
    }

    /// Adds a thread's tally, after which large blocks have changed by `change` to `large` bytes.
    #[inline]
    pub(super) fn add_before_large(&self, tally: Tally, change: isize, large: isize) {
        let high = tally.high.wrapping_sub(change).max(tally.net());
        self.reach(tally.net(), high.wrapping_add(large));
    }

    #[inline]
    fn reach(&self, net: isize, high: isize) {
        let before = match net {
            0 => self.used.load(Relaxed),
            net => self.used.fetch_add(net, Relaxed),
        };
        let high = before.wrapping_add(high);
        if high > self.peak.load(Relaxed) {
            self.peak.fetch_max(high, Relaxed);
        }
    }

    /// The used bytes and their peak.
    pub(super) fn read(&self, large: isize) -> [usize; 2] {
        [self.used.load(Relaxed) + large, self.peak.load(Relaxed)]
            .map(|it| it.try_into().unwrap_or(0))
    }
}
