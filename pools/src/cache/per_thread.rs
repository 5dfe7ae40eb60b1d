//! One value per thread, which its thread uses with no atomic instruction and others can still reach.
//!
//! The owner sets `busy`, then checks `stop`. Another thread takes the value's lock, sets `stop`,
//! puts a barrier on all threads and waits for `busy` to clear. The barrier stands in for the fence
//! that the owner leaves out: either the owner sees `stop`, or the other thread sees `busy`. An
//! owner that sees `stop` takes the lock. Where there is no such barrier, `stop` stays set.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use once_cell::race::OnceBox;

use super::thread_index;
use crate::os::barrier;
use crate::sync::{AtomicBool, compiler_fence, yield_now};
use crate::util::{SpinGuard, SpinLock};

/// The threads whose values take one load to find.
const NEAR: usize = 128;

type Place<T> = OnceBox<Guarded<T>>;

/// Aligned so that neighbouring threads' values share no pair of cache lines.
#[repr(C, align(128))]
struct Guarded<T> {
    busy: AtomicBool,
    stop: AtomicBool,
    lock: SpinLock<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives `value` to one thread at a time.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    fn wait_until_idle(&self) {
        while self.busy.load(Acquire) {
            yield_now();
        }
    }
}

pub(crate) struct PerThread<T> {
    near: [Place<T>; NEAR],
    /// Entry `n` holds the indexes from `NEAR << n` up to twice that.
    far: [OnceBox<Box<[Place<T>]>>; 20],
}

impl<T: Send> PerThread<T> {
    pub(crate) fn new() -> Self {
        Self { near: [const { OnceBox::new() }; NEAR], far: [const { OnceBox::new() }; 20] }
    }

    /// Runs `work` on this thread's value and index, unless that would take a lock or an allocation.
    ///
    /// # Safety
    ///
    /// `work` does not use `self`, and does not unwind.
    #[inline(always)]
    pub(crate) unsafe fn try_with<R>(
        &self,
        work: impl FnOnce(&mut T, usize) -> Option<R>,
    ) -> Option<R> {
        let index = thread_index::current();
        let own = self.existing(index)?;
        own.busy.store(true, Relaxed);
        compiler_fence(SeqCst);
        let result = if own.stop.load(Acquire) {
            std::hint::cold_path();
            None
        } else {
            // SAFETY: only this thread has the index. Others wait for `busy` to clear, and this
            // one is neither inside `work` nor holding the lock, since `stop` would then be set.
            work(unsafe { &mut *own.value.get() }, index)
        };
        own.busy.store(false, Release);
        result
    }

    /// Runs `work` on this thread's value, which `create` makes from the thread's index on first
    /// use. Returns `None` on a thread that is exiting. Deadlocks if `work` locks the value again.
    pub(crate) fn with<R>(
        &self,
        create: impl FnOnce(usize) -> T,
        work: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        let index = thread_index::assign()?;
        let own = self.place(index)?.get_or_init(|| {
            Box::new(Guarded {
                busy: AtomicBool::new(false),
                stop: AtomicBool::new(!barrier::is_available()),
                lock: SpinLock::new(()),
                value: UnsafeCell::new(create(index)),
            })
        });
        let _lock = own.lock.lock();
        let was_stopped = own.stop.load(Relaxed);
        own.stop.store(true, Relaxed);
        // SAFETY: the lock keeps other threads out, and `stop` this one's `try_with`.
        let result = work(unsafe { &mut *own.value.get() });
        own.stop.store(was_stopped, Relaxed);
        Some(result)
    }

    /// Stops every thread's use of its value, idle and exited threads included, and runs `work` on
    /// the values. If the barrier has been forbidden since start-up, it gets only this thread's.
    pub(crate) fn with_all<R>(&self, work: impl FnOnce(&mut [&mut T]) -> R) -> R {
        let own = self.existing(thread_index::current());
        let is_own = |guarded: &Guarded<T>| own.is_some_and(|own| std::ptr::eq(own, guarded));
        // Locking in index order keeps two callers from deadlocking.
        let locked: Vec<_> = self.all().map(|guarded| (guarded, guarded.lock.lock())).collect();
        let all = || locked.iter().map(|(guarded, _)| *guarded);
        all().for_each(|guarded| guarded.stop.store(true, SeqCst));
        let is_stopped = all().all(is_own) || !barrier::is_available() || barrier::on_all_threads();
        let mut values = Vec::with_capacity(locked.len());
        for guarded in all().filter(|guarded| is_stopped || is_own(guarded)) {
            guarded.wait_until_idle();
            // SAFETY: the owner is outside `try_with`, will see `stop`, and cannot get the lock.
            values.push(unsafe { &mut *guarded.value.get() });
        }
        let result = work(&mut values);
        all().for_each(|guarded| guarded.stop.store(!barrier::is_available(), Release));
        result
    }

    /// As [`with_all`](Self::with_all), for the value of the thread with this index.
    pub(crate) fn with_other(&self, index: usize, work: impl FnOnce(Option<&mut T>)) {
        let Some(other) = self.existing(index) else { return work(None) };
        let _lock = other.lock.lock();
        other.stop.store(true, SeqCst);
        let is_stopped = !barrier::is_available() || barrier::on_all_threads();
        other.wait_until_idle();
        // SAFETY: as in `with_all`.
        work(is_stopped.then(|| unsafe { &mut *other.value.get() }));
        other.stop.store(!barrier::is_available(), Release);
    }

    /// Sends the threads to their slow paths, for a fork. One that holds its lock is there already.
    pub(crate) fn pause(&self) {
        self.unlocked().for_each(|(guarded, _lock)| guarded.stop.store(true, SeqCst));
    }

    pub(crate) fn wait_until_idle(&self) {
        self.all().for_each(Guarded::wait_until_idle);
    }

    /// Undoes [`pause`](Self::pause).
    pub(crate) fn resume(&self) {
        for guarded in self.all() {
            let _lock = guarded.lock.lock();
            guarded.stop.store(!barrier::is_available(), Release);
        }
    }

    /// Resumes in a forked child, after `visit` has seen each value.
    pub(crate) fn resume_in_child(&self, mut visit: impl FnMut(&mut T)) {
        self.all().for_each(|guarded| guarded.busy.store(false, Relaxed));
        for (guarded, _lock) in self.unlocked() {
            // SAFETY: this is the only thread, and it is not inside `try_with`.
            visit(unsafe { &mut *guarded.value.get() });
            guarded.stop.store(!barrier::is_available(), Release);
        }
    }

    fn unlocked(&self) -> impl Iterator<Item = (&Guarded<T>, SpinGuard<'_, ()>)> {
        self.all().filter_map(|guarded| Some((guarded, guarded.lock.try_lock()?)))
    }

    /// Whether this thread has a value.
    pub(crate) fn has_own(&self) -> bool {
        self.existing(thread_index::current()).is_some()
    }

    /// Visits every value, while no other thread can use one.
    pub(crate) fn for_each_mut(&mut self, mut visit: impl FnMut(&mut T)) {
        // SAFETY: `self` is borrowed exclusively.
        self.all().for_each(|guarded| visit(unsafe { &mut *guarded.value.get() }));
    }

    /// With no call in it, so that the fast path saves no registers.
    #[inline(always)]
    fn existing(&self, index: usize) -> Option<&Guarded<T>> {
        if let Some(place) = self.near.get(index) {
            return place.get();
        }
        std::hint::cold_path();
        let (block, first) = far_block(index);
        self.far.get(block)?.get()?.get(index - first)?.get()
    }

    fn place(&self, index: usize) -> Option<&Place<T>> {
        self.near.get(index).or_else(|| {
            let (block, first) = far_block(index);
            let places = || Box::new((0..first).map(|_| OnceBox::new()).collect());
            self.far.get(block)?.get_or_init(places).get(index - first)
        })
    }

    fn all(&self) -> impl Iterator<Item = &Guarded<T>> {
        let far = self.far.iter().filter_map(OnceBox::get).flatten();
        self.near.iter().chain(far).filter_map(OnceBox::get)
    }
}

/// The entry of `far` that holds `index`, and that entry's first index.
#[inline(always)]
fn far_block(index: usize) -> (usize, usize) {
    let block = (index / NEAR).ilog2() as usize;
    (block, NEAR << block)
}
