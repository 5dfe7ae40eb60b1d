//! Keeps `fork` from copying a pool while another thread is changing it.
//!
//! Every slow path runs under a [`ForkDelay`]. The thread that forks closes a gate to new ones, waits
//! for the others to end, and stops the thread caches, which leaves no lock held in the child. A
//! delay costs two plain stores: as in the caches, a barrier on all threads stands in for its fence.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, compiler_fence};
use std::time::{Duration, Instant};

use crate::group::EVERY_POOL;
use crate::os::pthread::NoCancel;
use crate::os::{barrier, process};
use crate::thread::{self, NOBODY, ProviderCall};
use crate::util::wait_until;

/// A thread that stays inside a provider for longer than this may be waiting for the forking one.
const PATIENCE: Duration = Duration::from_secs(10);

/// The bits of [`GATE`]. Any of them sends a delay down its slow path.
const CLOSED: u8 = 1;
const NEEDS_FENCE: u8 = 2;
const UNUSED: u8 = 4;

static GATE: AtomicU8 = AtomicU8::new(NEEDS_FENCE | UNUSED);

thread_local! {
    /// How many copies of the handlers this thread's fork is inside.
    static HANDLERS: Cell<u32> = const { Cell::new(0) };
}

/// While this lives, `fork` on another thread waits. Delays nest, and should be short.
#[derive(Debug)]
#[must_use]
pub(crate) struct ForkDelay(&'static AtomicU32, PhantomData<*const ()>);

impl ForkDelay {
    /// Waits for a fork that is under way, and delays the next one.
    #[inline]
    pub(crate) fn begin() -> Self {
        let thread = thread::current();
        if thread.index != NOBODY {
            let (delays, outer) = (&thread.fork_delays, thread.fork_delays.load(Relaxed));
            delays.store(outer + 1, Relaxed);
            compiler_fence(SeqCst);
            if GATE.load(Acquire) == 0 {
                return Self(delays, PhantomData);
            }
            delays.store(outer, Relaxed);
        }
        Self::begin_slowly()
    }

    #[cold]
    fn begin_slowly() -> Self {
        if GATE.load(Relaxed) & UNUSED != 0 && GATE.fetch_and(!UNUSED, SeqCst) & UNUSED != 0 {
            // The newest handlers run first, and so before any that lock what a provider needs.
            install_handlers();
            if barrier::is_available() {
                GATE.fetch_and(!NEEDS_FENCE, SeqCst);
            }
        }
        let delays = &thread::registered().fork_delays;
        pass_gate(delays, delays.load(Relaxed) + 1);
        Self(delays, PhantomData)
    }
}

impl Drop for ForkDelay {
    #[inline]
    fn drop(&mut self) {
        self.0.store(self.0.load(Relaxed).wrapping_sub(1), Release);
    }
}

/// Sets a thread's count of delays. If it held none, it first waits for a fork that is under way.
fn pass_gate(delays: &AtomicU32, count: u32) {
    let was_inside = delays.swap(count, SeqCst) > 0;
    while !was_inside && count > 0 && GATE.load(SeqCst) & CLOSED != 0 {
        delays.store(0, SeqCst);
        wait_until(|| GATE.load(Relaxed) & CLOSED == 0);
        delays.store(count, SeqCst);
    }
}

/// Waits, with no lock held, for something that may itself be waiting for a fork. Inside a provider,
/// the pool on top may hold a lock, and the fork then has to wait.
pub(crate) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    struct Resume(&'static AtomicU32, u32);
    impl Drop for Resume {
        fn drop(&mut self) {
            pass_gate(self.0, self.1);
        }
    }
    let (delays, _no_cancel) = (&thread::registered().fork_delays, NoCancel::begin());
    let _resume = (!ProviderCall::is_under_way()).then(|| Resume(delays, delays.swap(0, SeqCst)));
    wait()
}

// Without this, a fork could miss the thread that is making the process's first call.
call_from!(".init_array", install_handlers);

extern "C" fn install_handlers() {
    process::on_fork(before_fork, after_fork::<false>, after_fork::<true>);
}

extern "C" fn before_fork() {
    if HANDLERS.replace(HANDLERS.get() + 1) > 0 {
        return;
    }
    let delays = &thread::registered().fork_delays;
    wait_until(|| GATE.fetch_or(CLOSED, SeqCst) & CLOSED == 0);
    // Other handlers of this fork may use the pools.
    let was_inside = delays.fetch_add(1, SeqCst) > 0;
    if thread::any_other(|_| true) {
        // A provider may fork to run a program, while other threads wait for its call to end.
        let deadline = Instant::now() + if was_inside { Duration::ZERO } else { PATIENCE };
        barrier::on_all_threads();
        let is_delayed = || thread::any_other(|it| it.fork_delays.load(SeqCst) > 0);
        wait_until(|| !is_delayed() || Instant::now() >= deadline);
    }
    thread::pause_for_fork();
}

extern "C" fn after_fork<const IS_CHILD: bool>() {
    if HANDLERS.replace(HANDLERS.get().saturating_sub(1)) != 1 {
        return;
    }
    // SAFETY: `before_fork` has paused them on this thread.
    unsafe { thread::resume_after_fork(IS_CHILD) };
    if IS_CHILD {
        EVERY_POOL.iter().for_each(|(_, pool)| pool.note_fork());
    }
    thread::current().fork_delays.fetch_sub(1, SeqCst);
    GATE.fetch_and(!CLOSED, SeqCst);
}
