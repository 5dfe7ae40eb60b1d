//! A lock for sections that only do arithmetic. It takes one atomic exchange, where a lock that
//! parks its waiters takes two.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::lock_api::{self, GuardSend, RawMutex};

use crate::sync::{AtomicBool, spin_loop, yield_now};

pub(crate) type SpinLock<T> = lock_api::Mutex<RawSpinLock, T>;
pub(crate) type SpinGuard<'a, T> = lock_api::MutexGuard<'a, RawSpinLock, T>;

pub(crate) struct RawSpinLock(AtomicBool);

impl RawSpinLock {
    /// It ends up sleeping, so that a holder of lower priority gets to run.
    #[cold]
    fn lock_contended(&self) {
        for round in 0_u64.. {
            match round {
                _ if !self.0.load(Relaxed) && self.try_lock() => return,
                0..64 => spin_loop(),
                64..128 => yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

// SAFETY: only the thread that turns the flag on holds the lock, and it sees the last holder's writes.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self(AtomicBool::new(false));

    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}
