//! The lock for the layers above a pool, which a fork never copies while it is held.

#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::ForkDelay;

/// A reader-writer lock that makes `fork` on another thread wait while it is held. A panic does not
/// poison it.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct ForkSafeLock<T>(RwLock<T>);

/// Holds a [`ForkSafeLock`].
#[derive(Debug)]
#[doc(hidden)]
pub struct ForkSafeGuard<G> {
    guard: G,
    _delay: ForkDelay,
}

impl<T> ForkSafeLock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self(RwLock::new(value))
    }

    /// Waits for shared access.
    pub fn read(&self) -> ForkSafeGuard<RwLockReadGuard<'_, T>> {
        ForkSafeGuard::new(|| self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits for exclusive access.
    pub fn write(&self) -> ForkSafeGuard<RwLockWriteGuard<'_, T>> {
        ForkSafeGuard::new(|| self.0.write().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<G> ForkSafeGuard<G> {
    /// Holds any lock, which `lock` takes once forks are delayed.
    #[inline]
    pub(crate) fn new(lock: impl FnOnce() -> G) -> Self {
        let _delay = ForkDelay::begin();
        Self { guard: lock(), _delay }
    }
}

impl<G: Deref> Deref for ForkSafeGuard<G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for ForkSafeGuard<G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}
