//! Lets the CPU guess which pool a free by address belongs to.
//!
//! The pool comes out of the pointer map, several loads deep. The thread's next allocation would wait
//! for those, to learn which cache the free writes to. A predicted branch does not wait.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::per_thread::{NEAR, OwnIndex};

#[repr(align(64))]
struct Slot(AtomicUsize);

/// By thread index.
static LAST: [Slot; NEAR] = [const { Slot(AtomicUsize::new(0)) }; NEAR];

/// Returns `pool`, by way of the thread's own slot.
#[inline(always)]
pub(crate) fn predicted(pool: usize, thread: OwnIndex) -> usize {
    let Some(Slot(last)) = LAST.get(thread.get()) else { return pool };
    if last.load(Relaxed) != pool {
        std::hint::cold_path();
        last.store(pool, Relaxed);
    }
    last.load(Relaxed)
}
