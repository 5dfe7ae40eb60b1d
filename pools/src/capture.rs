//! The "a graph capture is under way" flag, which the heaps obey without knowing of streams.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use usmpool_providers::NoDriverCalls;

/// Devices past this many share counts.
const DEVICES: usize = 16;

/// How many streams of one context are being captured: on any device, or on one. Clones share the counts.
#[derive(Clone, Default)]
pub(crate) struct CaptureCount {
    /// The sum, and then each device's.
    counts: Arc<[AtomicUsize; 1 + DEVICES]>,
    read: usize,
}

impl CaptureCount {
    pub(crate) fn of_device(&self, device: usize) -> Self {
        Self { read: 1 + device % DEVICES, ..self.clone() }
    }

    #[inline]
    pub(crate) fn get(&self) -> usize {
        self.counts[self.read].load(SeqCst)
    }

    /// Counts a capture that begins or, with -1, ends.
    pub(crate) fn add(&self, device: usize, change: isize) {
        for at in [0, 1 + device % DEVICES] {
            self.counts[at].fetch_add(change.cast_unsigned(), SeqCst);
        }
    }

    /// Whether the driver may be called for more than an allocation, on this thread, now.
    #[inline]
    pub(crate) fn allows_driver_calls(&self) -> bool {
        !NoDriverCalls::is_active() && self.get() == 0
    }
}
