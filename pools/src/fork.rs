//! Keeps `fork` from copying a pool while another thread is changing it.
//!
//! Every slow path runs under a [`ForkDelay`]. The thread that forks closes a gate to new ones, waits
//! for the others to end, and stops the thread caches, which leaves no lock held in the child. A
//! delay costs two plain stores: as in the caches, a barrier on all threads stands in for its fence.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, compiler_fence};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use crate::PoolGroup;
use crate::cache::thread_index;
use crate::nesting::Nesting;
use crate::os::{barrier, process};
use crate::pool::Core;

/// A thread that stays inside a provider for longer than this may be waiting for the forking one.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_micros(50);

/// The bits of [`GATE`]. Any of them sends a delay down its slow path.
const CLOSED: u8 = 1;
const NEEDS_FENCE: u8 = 2;

static GATE: AtomicU8 = AtomicU8::new(NEEDS_FENCE);

#[repr(align(128))]
struct Depth(AtomicU32);

/// How many delays each of the first threads holds, by thread index.
static DEPTHS: [Depth; 256] = [const { Depth(AtomicU32::new(0)) }; 256];
/// How many other threads hold one.
static OTHERS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static OTHER_DEPTH: Cell<u32> = const { Cell::new(0) };
    /// With no destructor, so that a thread can fork while it exits.
    static PAUSED: Cell<ManuallyDrop<Vec<Arc<Core>>>> = const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

/// While this lives, `fork` on another thread waits. Pools use it for themselves, and a layer above
/// them holds one around its own locks. Delays nest, and should be short.
#[derive(Debug)]
#[doc(hidden)]
#[must_use]
pub struct ForkDelay(Option<&'static AtomicU32>, PhantomData<*const ()>);

impl ForkDelay {
    /// Waits for a fork that is under way, and delays the next one.
    #[inline]
    pub fn begin() -> Self {
        if let Some(depth) = own_depth() {
            let outer = depth.load(Relaxed);
            depth.store(outer + 1, Relaxed);
            compiler_fence(SeqCst);
            if GATE.load(Acquire) == 0 {
                return Self(Some(depth), PhantomData);
            }
            depth.store(outer, Relaxed);
        }
        Self::begin_slowly()
    }

    #[cold]
    fn begin_slowly() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            process::on_fork(before_fork, in_parent, in_child);
            if barrier::is_available() {
                GATE.fetch_and(!NEEDS_FENCE, SeqCst);
            }
        });
        thread_index::assign();
        enter_to(depth() + 1);
        Self(own_depth(), PhantomData)
    }

    /// Runs `wait` with this thread's delays suspended. The thread holds no lock.
    fn suspended<T>(wait: impl FnOnce() -> T) -> T {
        struct Resume(u32);
        impl Drop for Resume {
            fn drop(&mut self) {
                enter_to(self.0);
            }
        }
        let _resume = Resume(depth());
        set_depth(0);
        wait()
    }
}

/// Waits for something that may itself be waiting for a fork. A pool on top of this one may hold
/// its lock, and the fork then has to wait.
pub(crate) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    if Nesting::depth() > 1 || depth() == 0 { wait() } else { ForkDelay::suspended(wait) }
}

impl Drop for ForkDelay {
    #[inline]
    fn drop(&mut self) {
        match self.0 {
            Some(depth) => depth.store(depth.load(Relaxed).wrapping_sub(1), Release),
            None => set_depth(depth().saturating_sub(1)),
        }
    }
}

#[inline]
fn own_depth() -> Option<&'static AtomicU32> {
    DEPTHS.get(thread_index::current()).map(|depth| &depth.0)
}

fn depth() -> u32 {
    own_depth().map_or_else(|| OTHER_DEPTH.get(), |depth| depth.load(Relaxed))
}

#[inline(never)]
fn set_depth(new: u32) {
    match own_depth() {
        Some(depth) => depth.store(new, SeqCst),
        None => match (OTHER_DEPTH.replace(new), new) {
            (0, 1..) => _ = OTHERS.fetch_add(1, SeqCst),
            (1.., 0) => _ = OTHERS.fetch_sub(1, SeqCst),
            _ => {}
        },
    }
}

fn enter_to(new: u32) {
    let was_inside = depth() > 0;
    set_depth(new);
    while !was_inside && GATE.load(SeqCst) & CLOSED != 0 {
        set_depth(0);
        thread::sleep(PAUSE);
        set_depth(new);
    }
}

fn other_depths() -> impl Iterator<Item = &'static AtomicU32> {
    let own = thread_index::current();
    DEPTHS.iter().enumerate().filter(move |&(index, _)| index != own).map(|(_, depth)| &depth.0)
}

extern "C" fn before_fork() {
    thread_index::assign();
    while GATE.fetch_or(CLOSED, SeqCst) & CLOSED != 0 {
        thread::sleep(PAUSE);
    }
    // A provider may fork to run a program, while other threads wait for its pool's lock.
    let deadline = Instant::now() + if depth() == 0 { PATIENCE } else { Duration::ZERO };
    // Other handlers of this fork may use the pools.
    set_depth(depth() + 1);
    barrier::on_all_threads();
    let is_busy = || {
        OTHERS.load(SeqCst) > u32::from(own_depth().is_none())
            || other_depths().any(|depth| depth.load(SeqCst) > 0)
    };
    while is_busy() && Instant::now() < deadline {
        thread::sleep(PAUSE);
    }
    let pools = PoolGroup::everyone().members();
    pools.iter().for_each(|pool| pool.caches().pause());
    barrier::on_all_threads();
    pools.iter().for_each(|pool| pool.caches().wait_until_idle());
    PAUSED.set(ManuallyDrop::new(pools));
    thread_index::lock_for_fork();
}

extern "C" fn in_parent() {
    reopen(|pool| pool.caches().resume());
}

extern "C" fn in_child() {
    other_depths().filter(|it| it.load(Relaxed) > 0).for_each(|it| it.store(0, Relaxed));
    OTHERS.store(u32::from(own_depth().is_none()), Relaxed);
    reopen(Core::resume_in_child);
}

fn reopen(resume: fn(&Core)) {
    // SAFETY: `before_fork` has locked it on this thread.
    unsafe { thread_index::unlock_after_fork() };
    ManuallyDrop::into_inner(PAUSED.take()).into_iter().for_each(|pool| resume(&pool));
    set_depth(depth().saturating_sub(1));
    GATE.fetch_and(!CLOSED, SeqCst);
}
