//! A record for each thread, and the protocol by which others reach the thread's caches.
//!
//! A thread marks itself busy with a plain store, and then reads its *key*, by which it finds its
//! caches. Another thread *stops* it: it takes the record's lock, replaces the key, puts a barrier on
//! all threads and waits until the first is not busy. The barrier stands in for the fence that the
//! first leaves out, so either that one finds no caches, or the other sees it busy. A stopped thread
//! takes the lock too. Where there is no such barrier, all threads stay stopped.
//!
//! Caches belong to their pools, so a thread's exit only passes its record on to a later thread.

#[cfg(not(loom))]
mod current;

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

#[cfg(loom)]
use crate::model::os::current;
use crate::os::barrier;
use crate::os::pthread::{ExitHook, NoCancel};
use crate::sync::{AtomicBool, AtomicU32, compiler_fence};
use crate::util::{Headroom, SpinGuard, SpinLock, wait_until};

/// The index of no thread.
pub(crate) const NOBODY: u32 = 0;
/// The key of a stopped thread.
const STOPPED: u32 = u32::MAX;

/// Aligned so that two threads' records share no pair of cache lines.
#[repr(C, align(128))]
pub(crate) struct Thread {
    is_busy: AtomicBool,
    /// Its index, unless it is stopped.
    key: AtomicU32,
    /// A small number that no other running thread has.
    pub(crate) index: u32,
    /// How many [`ForkDelay`](crate::ForkDelay)s it holds.
    pub(crate) fork_delays: std::sync::atomic::AtomicU32,
    /// Whether its thread has exited. This orders that one's use of a cache before the next holder's.
    is_vacant: std::sync::atomic::AtomicBool,
    /// Holds whether it has to stay stopped for a fork.
    lock: SpinLock<bool>,
}

/// Stands for each thread that has no record of its own yet.
pub(crate) static UNREGISTERED: Thread = Thread::new(NOBODY, STOPPED);

struct Registry {
    threads: Vec<&'static Thread>,
    on_exit: Option<ExitHook>,
}

static REGISTRY: SpinLock<Registry> =
    SpinLock::new(Registry { threads: Vec::new(), on_exit: None });

impl Thread {
    const fn new(index: u32, key: u32) -> Self {
        Self {
            is_busy: AtomicBool::new(false),
            key: AtomicU32::new(key),
            index,
            fork_delays: std::sync::atomic::AtomicU32::new(0),
            is_vacant: std::sync::atomic::AtomicBool::new(false),
            lock: SpinLock::new(false),
        }
    }

    pub(crate) fn is_current(&self) -> bool {
        ptr::eq(self, current())
    }

    /// Whether it is in the middle of a call of a pool.
    pub(crate) fn is_inside_pool(&self) -> bool {
        self.index != NOBODY && (self.is_busy.load(Relaxed) || self.fork_delays.load(Relaxed) > 0)
    }

    fn resume(&self) {
        if barrier::is_available() {
            self.key.store(self.index, Release);
        }
    }

    fn wait_until_idle(&self) {
        wait_until(|| !self.is_busy.load(Acquire));
    }
}

#[inline(always)]
pub(crate) fn current() -> &'static Thread {
    current::get()
}

/// This thread's own record, which it gets on first use.
#[inline]
pub(crate) fn registered() -> &'static Thread {
    Some(current()).filter(|it| it.index != NOBODY).unwrap_or_else(register)
}

#[cold]
fn register() -> &'static Thread {
    Headroom::insist(0);
    let mut registry = REGISTRY.lock();
    let Registry { threads, on_exit } = &mut *registry;
    let thread = threads
        .iter()
        .copied()
        .find(|it| it.is_vacant.load(Relaxed) && it.is_vacant.swap(false, Acquire));
    let thread = thread.unwrap_or_else(|| {
        let thread = &*Box::leak(Box::new(Thread::new(threads.len() as u32 + 1, STOPPED)));
        thread.resume();
        Headroom::push(threads, thread);
        thread
    });
    if on_exit.is_none() && cfg!(not(loom)) {
        *on_exit = ExitHook::new(unregister);
    }
    let arm = on_exit.as_ref().map(ExitHook::armer);
    drop(registry);
    current::set(thread);
    arm.into_iter().for_each(|arm| arm());
    thread
}

/// It takes no lock, since a fork's handler may be joining this thread.
extern "C" fn unregister(_: *mut c_void) {
    let thread = current();
    current::set(&UNREGISTERED);
    thread.is_vacant.store(true, Release);
}

/// A library that is unloaded must leave no exit hook behind.
#[cfg(not(loom))]
extern "C" fn remove_exit_hook() {
    REGISTRY.try_lock().into_iter().for_each(|mut registry| registry.on_exit = None);
}

#[cfg(not(loom))]
call_from!(".fini_array", remove_exit_hook);

/// Whether any thread but this one passes `test`.
pub(crate) fn any_other(test: impl Fn(&Thread) -> bool) -> bool {
    REGISTRY.lock().threads.iter().any(|it| !it.is_current() && test(it))
}

/// While this lives, the caches under `key` are the thread's alone. It does not nest.
pub(crate) struct Busy {
    thread: &'static Thread,
    /// The thread's index, or a number that no thread has.
    pub(crate) key: u32,
}

impl Busy {
    #[inline(always)]
    pub(crate) fn begin() -> Self {
        let thread = current();
        thread.is_busy.store(true, Relaxed);
        compiler_fence(SeqCst);
        Self { thread, key: thread.key.load(Acquire) }
    }
}

impl Drop for Busy {
    #[inline(always)]
    fn drop(&mut self) {
        self.thread.is_busy.store(false, Release);
    }
}

/// Runs `work` while no other thread can reach this one's caches. It does not nest.
#[inline]
pub(crate) fn exclusively<R>(work: impl FnOnce(&'static Thread) -> R) -> R {
    let thread = registered();
    let busy = Some(Busy::begin()).filter(|busy| busy.key != STOPPED);
    let _lock = busy.is_none().then(|| thread.lock.lock());
    work(thread)
}

/// While this lives, some threads stay out of their caches.
pub(crate) struct Stopped {
    locked: Vec<(&'static Thread, SpinGuard<'static, bool>)>,
    /// False if the barrier has been forbidden since start-up. Only this thread is then stopped.
    pub(crate) is_certain: bool,
}

impl Stopped {
    /// `threads` come in the order of their indexes, which keeps two callers from deadlocking.
    pub(crate) fn all(threads: impl ExactSizeIterator<Item = &'static Thread>) -> Self {
        Headroom::insist(threads.len() * size_of::<[usize; 2]>());
        let locked: Vec<_> = threads.map(|thread| (thread, thread.lock.lock())).collect();
        let others = || locked.iter().map(|it| it.0).filter(|it| !it.is_current());
        others().for_each(|thread| thread.key.store(STOPPED, SeqCst));
        let needs_barrier = others().next().is_some() && barrier::is_available();
        let is_certain = !needs_barrier || barrier::on_all_threads();
        others().for_each(Thread::wait_until_idle);
        Self { locked, is_certain }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.locked.iter().filter(|(_, is_paused)| !**is_paused).for_each(|it| it.0.resume());
    }
}

/// Stops the other threads, and keeps new ones from registering, until [`resume_after_fork`].
pub(crate) fn pause_for_fork() {
    let registry = REGISTRY.lock();
    let others = || registry.threads.iter().filter(|it| !it.is_current());
    for thread in others() {
        let mut is_paused = thread.lock.lock();
        *is_paused = true;
        thread.key.store(STOPPED, SeqCst);
    }
    barrier::on_all_threads();
    others().for_each(|thread| thread.wait_until_idle());
    std::mem::forget(registry);
}

/// # Safety
///
/// It follows a call of [`pause_for_fork`] on this thread.
pub(crate) unsafe fn resume_after_fork(is_child: bool) {
    // SAFETY: the guard was forgotten.
    let registry = unsafe { REGISTRY.make_guard_unchecked() };
    for thread in registry.threads.iter().filter(|it| !it.is_current()) {
        if is_child {
            thread.is_busy.store(false, Relaxed);
            thread.fork_delays.store(0, Relaxed);
            thread.is_vacant.store(true, Relaxed);
        }
        let mut is_paused = match is_child && thread.lock.is_locked() {
            // SAFETY: a child has no other thread, so a lock that is held there has no holder.
            true => unsafe { thread.lock.make_guard_unchecked() },
            false => thread.lock.lock(),
        };
        *is_paused = false;
        thread.resume();
    }
}

thread_local! {
    static IS_IN_PROVIDER: Cell<bool> = const { Cell::new(false) };
}

/// Marks a thread that is inside a pool's call of its provider.
///
/// The provider may use pools itself. The thread then holds things that other threads wait for, and
/// must not wait for theirs.
pub(crate) struct ProviderCall {
    was_under_way: bool,
    _no_cancel: NoCancel,
}

impl ProviderCall {
    pub(crate) fn begin() -> Self {
        Self { was_under_way: IS_IN_PROVIDER.replace(true), _no_cancel: NoCancel::begin() }
    }

    pub(crate) fn is_under_way() -> bool {
        IS_IN_PROVIDER.get()
    }
}

impl Drop for ProviderCall {
    fn drop(&mut self) {
        IS_IN_PROVIDER.set(self.was_under_way);
    }
}

/// Lets every execution of a model start alike.
#[cfg(loom)]
pub(crate) fn forget_everything() {
    REGISTRY.lock().threads.clear();
}
