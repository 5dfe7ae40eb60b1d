//! The "a graph capture is under way" flag, which the heaps obey without knowing of streams.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use usmpool_providers::NoDriverCalls;

/// How many streams of one context are being captured. Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct CaptureCount(Arc<AtomicUsize>);

impl CaptureCount {
    #[inline]
    pub(crate) fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub(crate) fn begin(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub(crate) fn end(&self) {
        self.0.fetch_sub(1, SeqCst);
    }

    /// Whether the driver may be called for more than an allocation, on this thread, now.
    #[inline]
    pub(crate) fn allows_driver_calls(&self) -> bool {
        !NoDriverCalls::is_active() && self.get() == 0
    }
}
