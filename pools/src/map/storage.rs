//! Where descriptors live: each in one cache line, with its state words in the lines right behind.
//!
//! A free then knows where the words are before it has read the descriptor, and both loads overlap.
//! The memory is never given back, since a lookup may still be reading a retired descriptor.

use std::{ptr, slice};

use super::Span;
use crate::os::pages;
use crate::sync::AtomicU16;
use crate::util::SpinLock;

const LINE: usize = 64;
const STATES_PER_LINE: usize = LINE / size_of::<AtomicU16>();
/// Lines are taken from the host this many at a time.
const BATCH: usize = 256;
/// After this many batches they come in huge pages. A free of one among a million blocks would
/// otherwise spend most of its time on page tables.
const SMALL_BATCHES: usize = 16;

/// State words get whole cache lines, so that threads on different slabs share none.
#[derive(Default)]
#[repr(C, align(64))]
struct Line([AtomicU16; STATES_PER_LINE]);

const _: () = assert!(size_of::<Span>() == LINE && align_of::<Span>() == LINE);

pub(super) struct Storage {
    unused: &'static mut [Line],
    batches: usize,
    /// Retired descriptors, by [`order`].
    spare: [Vec<&'static Span>; 32],
}

pub(super) static STORAGE: SpinLock<Storage> = SpinLock::new(Storage::new());

/// The logarithm of the number of lines that hold this many state words.
fn order(states: u32) -> usize {
    (states as usize).div_ceil(STATES_PER_LINE).next_power_of_two().ilog2() as usize
}

/// The host memory of a descriptor with this many state words.
pub(super) fn bytes(states: u32) -> usize {
    LINE + (LINE << order(states))
}

impl Storage {
    pub(super) const fn new() -> Self {
        Self { unused: &mut [], batches: 0, spare: [const { Vec::new() }; 32] }
    }

    /// A descriptor with room for `states` words, or `None` if the host has no memory.
    pub(super) fn take(&mut self, states: u32) -> Option<&'static Span> {
        if let Some(span) = self.spare[order(states)].pop() {
            return Some(span);
        }
        let count = bytes(states) / LINE;
        let lines = if count > BATCH / 8 {
            new_lines(count)?
        } else {
            if self.unused.len() < count {
                let huge = (self.batches >= SMALL_BATCHES).then(huge_lines).flatten();
                self.unused = huge.or_else(|| new_lines(BATCH))?;
                self.batches += 1;
            }
            self.unused.split_off_mut(..count)?
        };
        let span = ptr::with_exposed_provenance_mut::<Span>(lines.as_mut_ptr().expose_provenance());
        // SAFETY: the first line has a descriptor's size and alignment, and is ours for ever.
        unsafe {
            span.write(Span::empty());
            Some(&*span)
        }
    }

    /// `states` is what the descriptor was taken with.
    pub(super) fn put(&mut self, span: &'static Span, states: u32) {
        let spare = &mut self.spare[order(states)];
        // Without host memory, losing a descriptor is better than aborting.
        if spare.try_reserve(1).is_ok() {
            spare.push(span);
        }
    }
}

fn new_lines(count: usize) -> Option<&'static mut [Line]> {
    let mut lines = Vec::new();
    lines.try_reserve_exact(count).ok()?;
    lines.resize_with(count, Line::default);
    Some(lines.leak())
}

fn huge_lines() -> Option<&'static mut [Line]> {
    // SAFETY: the page is aligned, zeroed and ours for ever, and zero is a valid state word.
    pages::huge().map(|page| unsafe { slice::from_raw_parts_mut(page.cast(), pages::HUGE / LINE) })
}

/// The state word with this index.
///
/// # Safety
///
/// `span` has at some time been taken with more than `index` words.
#[inline(always)]
pub(super) unsafe fn state(span: &Span, index: usize) -> &'static AtomicU16 {
    // SAFETY: `take` exposed the lines, and a descriptor is reused only for the same order.
    unsafe { &*first_state(span).add(index) }
}

/// Starts to load the first state words. Any descriptor will do, since nothing is read.
#[inline(always)]
pub(super) fn prefetch_states(span: &Span) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and every x86-64 CPU has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch(first_state(span).cast(), _MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = span;
}

#[inline(always)]
fn first_state(span: &Span) -> *const AtomicU16 {
    ptr::with_exposed_provenance(ptr::from_ref(span).addr() + LINE)
}
