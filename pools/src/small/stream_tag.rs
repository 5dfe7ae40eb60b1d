//! The little that thread caches know of a stream.

#![forbid(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// Neither a stream's id, nor the 0 of a magazine that has no stream.
const CLOSED: usize = 1;

/// A magazine keeps the chunks that its thread has freed on one stream. The fast paths compare that
/// stream's id with a copy in here, which is [`CLOSED`] while they may not be taken.
pub(crate) struct StreamTag {
    for_alloc: AtomicUsize,
    for_free: AtomicUsize,
    /// The batch that frees join now.
    batch: AtomicU64,
}

impl StreamTag {
    pub(crate) fn new() -> Self {
        Self { for_alloc: CLOSED.into(), for_free: CLOSED.into(), batch: 1.into() }
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Says whether the stream may reuse what it frees, and whether it may do so with no further check.
    pub(crate) fn allow(&self, reuse: bool, unchecked: bool) {
        let id_if = |is_open| if is_open { self.id() } else { CLOSED };
        self.for_free.store(id_if(reuse), SeqCst);
        self.for_alloc.store(id_if(reuse && unchecked), SeqCst);
    }

    #[inline(always)]
    pub(crate) fn allows_reuse(&self) -> bool {
        self.for_free() != CLOSED
    }

    #[inline(always)]
    pub(super) fn for_alloc(&self) -> usize {
        self.for_alloc.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn for_free(&self) -> usize {
        self.for_free.load(Relaxed)
    }

    /// This needs no lock. The driver orders a stream's work, so a thread whose work comes after a
    /// batch's event sees that the batch has ended.
    #[inline(always)]
    pub(crate) fn batch(&self) -> u64 {
        self.batch.load(Relaxed)
    }

    /// Opens a new batch, and returns the one that it closes.
    pub(crate) fn next_batch(&self) -> u64 {
        self.batch.fetch_add(1, SeqCst)
    }
}
