//! The monotonic clock, in nanoseconds.

use rustix::time::{ClockId, clock_gettime};

pub(crate) fn nanos() -> u64 {
    read(ClockId::Monotonic)
}

/// It moves only with the kernel's timer, and takes a quarter of the time to read.
pub(crate) fn coarse_nanos() -> u64 {
    read(ClockId::MonotonicCoarse)
}

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}
