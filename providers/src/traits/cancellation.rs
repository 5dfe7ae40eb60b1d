//! Keeping `pthread_cancel` from acting inside our calls.
//!
//! A cancelled thread unwinds from the next cancellation point, which aborts the process if Rust
//! frames are in the way. A driver's functions may be such points, and so are the C library's
//! `open`, `read`, `close` and `getrandom`. `rustix` goes to the kernel directly.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

// The `libc` crate does not declare it for Linux.
unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

/// While this lives, a request to cancel the current thread stays pending.
#[must_use]
pub(crate) struct NoCancel(c_int, PhantomData<*const ()>);

impl NoCancel {
    pub(crate) fn enter() -> Self {
        let mut previous = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut previous);
        Self(previous, PhantomData)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        pthread_setcancelstate(self.0, &mut 0);
    }
}

/// Runs `body` under a [`NoCancel`].
pub(crate) fn no_cancel<T>(body: impl FnOnce() -> T) -> T {
    let _no_cancel = NoCancel::enter();
    body()
}

/// A value that may close descriptors when it is dropped, and so is dropped under a [`NoCancel`].
#[derive(Clone, Debug, Default)]
pub(crate) struct NoCancelDrop<T>(ManuallyDrop<T>);

impl<T> From<T> for NoCancelDrop<T> {
    fn from(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for NoCancelDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for NoCancelDrop<T> {
    fn drop(&mut self) {
        // SAFETY: the value is not used again.
        no_cancel(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}
