//! A memory barrier on every thread of the process at once.

use std::sync::OnceLock;

/// Whether [`on_all_threads`] can be expected to work.
pub(crate) fn is_available() -> bool {
    static AVAILABLE: OnceLock<bool> = OnceLock::new();
    *AVAILABLE.get_or_init(on_all_threads)
}

/// Makes every running thread of the process pass a full barrier. Returns whether it did.
pub(crate) fn on_all_threads() -> bool {
    use rustix::thread::{MembarrierCommand, membarrier};
    let barrier = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    barrier() || (membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() && barrier())
}
