//! Keeps `fork` from copying a pool while another thread is inside it.
//!
//! The GIL is not enough: long calls release it, and C callers may never have had it. So every call
//! into a pool shares a gate that `fork` takes for itself. The forking thread may hold the GIL
//! meanwhile, so code inside the gate never waits for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

/// The standard library's lock is one futex word, which a child can release.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    // With no destructor, so that it is there during a thread's exit too.
    static CLOSED: RefCell<ManuallyDrop<Option<RwLockWriteGuard<'static, ()>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

struct Leave;

impl Drop for Leave {
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}

/// Runs `body` while no other thread forks.
pub(crate) fn gated<T>(body: impl FnOnce() -> T) -> T {
    if IS_INSIDE.replace(true) {
        return body();
    }
    let _inside = (GATE.read().unwrap_or_else(PoisonError::into_inner), Leave);
    body()
}

extern "C" fn close() {
    // A driver may fork to run a helper program. It would wait for itself.
    if !IS_INSIDE.get() {
        let guard = GATE.write().unwrap_or_else(PoisonError::into_inner);
        CLOSED.with_borrow_mut(|closed| **closed = Some(guard));
    }
}

extern "C" fn open() {
    CLOSED.with_borrow_mut(|closed| **closed = None);
}

/// Call it once.
pub(crate) fn register_handlers() -> io::Result<()> {
    // SAFETY: Python never unloads an extension module.
    match unsafe { libc::pthread_atfork(Some(close), Some(open), Some(open)) } {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

/// A value that is dropped inside the gate.
pub(crate) struct Gated<T>(ManuallyDrop<T>);

impl<T> Gated<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Gated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Gated<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        gated(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}
