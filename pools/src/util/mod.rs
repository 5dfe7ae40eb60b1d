//! Small data structures and arithmetic that know nothing of the managed memory.

mod bit_set;
mod headroom;
mod lists;
mod log_bins;
mod spin;
mod static_ref;

pub(crate) use bit_set::BitSet;
pub(crate) use headroom::Headroom;
pub(crate) use lists::{Linked, Links, Lists};
pub(crate) use log_bins::LogBins;
pub(crate) use spin::{SpinGuard, SpinLock, wait_until};
pub(crate) use static_ref::{OptionalStaticRef, StaticRef};

/// The largest power of two that is at most `value`, or 1 for 0.
pub(crate) fn floor_pow2(value: usize) -> usize {
    1 << value.max(1).ilog2()
}

/// Rounds up to a power of two's multiple. Wraps at the top of the address space.
pub(crate) fn align_up(value: usize, align: usize) -> usize {
    value.wrapping_add(align - 1) & !(align - 1)
}
