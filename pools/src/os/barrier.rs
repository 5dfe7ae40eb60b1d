//! A memory barrier on every thread of the process at once.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// Whether [`on_all_threads`] can be expected to work. It takes no lock, which a fork could copy.
pub(crate) fn is_available() -> bool {
    const UNKNOWN: u8 = 2;
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        let _ = ANSWER.compare_exchange(UNKNOWN, on_all_threads().into(), Relaxed, Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// Makes every running thread of the process pass a full barrier. Returns whether it did.
pub(crate) fn on_all_threads() -> bool {
    use rustix::thread::{MembarrierCommand, membarrier};
    let barrier = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    barrier() || (membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() && barrier())
}
