//! One value per thread, which its thread uses with no atomic instruction and others can still reach.
//!
//! The owner sets `busy`, then checks `stop`. Another thread takes the value's lock, sets `stop`,
//! puts a barrier on all threads and waits for `busy` to clear. The barrier stands in for the fence
//! that the owner leaves out: either the owner sees `stop`, or the other thread sees `busy`. An
//! owner that sees `stop` takes the lock. Where there is no such barrier, `stop` stays set.

use std::cell::UnsafeCell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};

use parking_lot::Mutex;

use super::{barrier, thread_index};

/// The threads whose values take one load to find.
const NEAR: usize = 64;

type Place<T> = OnceLock<Box<Guarded<T>>>;

/// Aligned so that neighbouring threads' values share no pair of cache lines.
#[repr(C, align(128))]
struct Guarded<T> {
    busy: AtomicBool,
    stop: AtomicBool,
    lock: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol above gives `value` to one thread at a time.
unsafe impl<T: Send> Sync for Guarded<T> {}

pub(crate) struct PerThread<T> {
    near: [Place<T>; NEAR],
    /// Entry `n` holds the indexes from `NEAR << n` up to twice that.
    far: [OnceLock<Box<[Place<T>]>>; 20],
}

impl<T: Send> PerThread<T> {
    pub(crate) fn new() -> Self {
        Self { near: [const { OnceLock::new() }; NEAR], far: [const { OnceLock::new() }; 20] }
    }

    /// Runs `work` on this thread's value, unless that would take a lock or an allocation.
    ///
    /// # Safety
    ///
    /// `work` does not use `self`, and does not unwind.
    #[inline]
    pub(super) unsafe fn try_with<R>(&self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let own = self.existing(thread_index::current())?;
        own.busy.store(true, Relaxed);
        compiler_fence(SeqCst);
        let result = if own.stop.load(Acquire) {
            std::hint::cold_path();
            None
        } else {
            // SAFETY: only this thread has the index. Others wait for `busy` to clear, and this
            // one is neither inside `work` nor holding the lock, since `stop` would then be set.
            work(unsafe { &mut *own.value.get() })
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
                lock: Mutex::new(()),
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
            while guarded.busy.load(Acquire) {
                std::thread::yield_now();
            }
            // SAFETY: the owner is outside `try_with`, will see `stop`, and cannot get the lock.
            values.push(unsafe { &mut *guarded.value.get() });
        }
        let result = work(&mut values);
        all().for_each(|guarded| guarded.stop.store(!barrier::is_available(), Release));
        result
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let far = self.far.iter_mut().filter_map(OnceLock::get_mut).flatten();
        self.near.iter_mut().chain(far).filter_map(OnceLock::get_mut).map(|it| it.value.get_mut())
    }

    #[inline]
    fn existing(&self, index: usize) -> Option<&Guarded<T>> {
        match self.near.get(index) {
            Some(place) => place.get().map(|guarded| &**guarded),
            None => self.existing_far(index),
        }
    }

    #[cold]
    fn existing_far(&self, index: usize) -> Option<&Guarded<T>> {
        let (block, first) = far_block(index);
        self.far.get(block)?.get()?.get(index - first)?.get().map(|guarded| &**guarded)
    }

    fn place(&self, index: usize) -> Option<&Place<T>> {
        self.near.get(index).or_else(|| {
            let (block, first) = far_block(index);
            let places = || (0..first).map(|_| OnceLock::new()).collect();
            self.far.get(block)?.get_or_init(places).get(index - first)
        })
    }

    fn all(&self) -> impl Iterator<Item = &Guarded<T>> {
        let far = self.far.iter().filter_map(OnceLock::get).flatten();
        self.near.iter().chain(far).filter_map(OnceLock::get).map(|guarded| &**guarded)
    }
}

/// The entry of `far` that holds `index`, and that entry's first index.
fn far_block(index: usize) -> (usize, usize) {
    let block = (index / NEAR).ilog2() as usize;
    (block, NEAR << block)
}
