//! A lock that is an error, and not a hang, in a child that was forked while it was held.

#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{ErrorKind, ProviderError, Result};

/// How many threads hold a lock or wait for it, in the low half, and their process in the high one.
#[derive(Debug, Default)]
pub(crate) struct LockUsers(AtomicU64);

/// Counts as one of the [`LockUsers`].
pub(crate) struct LockUser<'a>(&'a LockUsers);

impl LockUsers {
    /// Fails if the users are another process's threads, which a fork has not copied.
    pub(crate) fn enter(&self) -> Result<LockUser<'_>> {
        let process = u64::from(std::process::id());
        let join = |word: u64| {
            let count = u64::from(word as u32);
            (count == 0 || word >> 32 == process).then_some(process << 32 | (count + 1))
        };
        self.0.fetch_update(AcqRel, Acquire, join).map(|_| LockUser(self)).map_err(|word| {
            let message = format!("a thread of process {} was using this at the fork", word >> 32);
            ProviderError::new(ErrorKind::Forked, message)
        })
    }
}

impl Drop for LockUser<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Release);
    }
}

/// A mutex that a forked child can use, unless another thread was using it at the fork. A panic does
/// not poison it. It is not `parking_lot`'s, whose global table a fork can also leave locked.
#[derive(Debug, Default)]
pub(crate) struct Lock<T> {
    users: LockUsers,
    value: Mutex<T>,
}

pub(crate) struct LockGuard<'a, T> {
    // First, so that it is released while its thread still counts.
    value: MutexGuard<'a, T>,
    _user: LockUser<'a>,
}

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self { users: LockUsers(AtomicU64::new(0)), value: Mutex::new(value) }
    }

    /// The only error is [`ErrorKind::Forked`].
    pub(crate) fn lock(&self) -> Result<LockGuard<'_, T>> {
        let _user = self.users.enter()?;
        Ok(LockGuard { value: self.value.lock().unwrap_or_else(PoisonError::into_inner), _user })
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(test)]
mod tests {
    use usmpool_test_support::in_forked_child;

    use super::*;

    #[test]
    fn a_child_can_use_a_lock_unless_it_was_held_at_the_fork() {
        let lock = Lock::new(1);
        let held = lock.lock().unwrap();
        in_forked_child(|| assert_eq!(lock.lock().err().unwrap().kind(), ErrorKind::Forked));
        drop(held);
        in_forked_child(|| (0..2).for_each(|_| assert_eq!(*lock.lock().unwrap(), 1)));
    }
}
