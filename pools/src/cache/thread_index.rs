//! A small number for each thread, recycled when the thread exits.
//!
//! This is all the thread-local state there is. Caches belong to their pools, so destroying a pool
//! leaves nothing dangling, and a thread's exit touches no pool and calls no driver.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::os::thread_word;
use crate::util::SpinLock;

/// What the thread's word starts as.
const UNASSIGNED: usize = usize::MAX;

struct Indexes {
    issued: usize,
    returned: BinaryHeap<Reverse<usize>>,
}

/// Its lock also orders a thread's use of a cache before the use by the index's next holder.
static INDEXES: SpinLock<Indexes> =
    SpinLock::new(Indexes { issued: 0, returned: BinaryHeap::new() });

struct ReturnOnExit;

impl Drop for ReturnOnExit {
    fn drop(&mut self) {
        let index = current();
        thread_word::set(UNASSIGNED);
        if index != UNASSIGNED {
            INDEXES.lock().returned.push(Reverse(index));
        }
    }
}

thread_local! {
    // Apart from the index, so that reading that needs no check of the thread's state.
    static RETURN_ON_EXIT: ReturnOnExit = const { ReturnOnExit };
}

/// The index that no other running thread has, or `usize::MAX` if this thread has none.
#[inline(always)]
pub(crate) fn current() -> usize {
    thread_word::get()
}

/// Gives the thread an index if it has none. `None` once it is exiting.
#[inline]
pub(crate) fn assign() -> Option<usize> {
    Some(current()).filter(|&index| index != UNASSIGNED).or_else(take_index)
}

#[cold]
fn take_index() -> Option<usize> {
    RETURN_ON_EXIT.try_with(|_| ()).ok()?;
    let mut indexes = INDEXES.lock();
    let index = indexes.returned.pop().map_or(indexes.issued, |Reverse(index)| index);
    indexes.issued = indexes.issued.max(index + 1);
    thread_word::set(index);
    Some(index)
}

/// Keeps threads from starting and ending here until [`unlock_after_fork`].
pub(crate) fn lock_for_fork() {
    std::mem::forget(INDEXES.lock());
}

/// # Safety
///
/// It follows a call of [`lock_for_fork`].
pub(crate) unsafe fn unlock_after_fork() {
    // SAFETY: the guard was forgotten.
    unsafe { INDEXES.force_unlock() };
}
