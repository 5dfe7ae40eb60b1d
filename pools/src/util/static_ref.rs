//! An atomic `&'static T`.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::AtomicPtr;

/// A reference that threads can swap. A load sees everything written before the store.
pub(crate) struct StaticRef<T: Sync + 'static>(AtomicPtr<T>);

impl<T: Sync> StaticRef<T> {
    pub(crate) const fn new(value: &'static T) -> Self {
        Self(AtomicPtr::new(ptr::from_ref(value).cast_mut()))
    }

    #[inline]
    pub(crate) fn load(&self) -> &'static T {
        // SAFETY: only `&'static T` is ever stored.
        unsafe { self.0.load(Acquire).as_ref().unwrap_unchecked() }
    }

    pub(crate) fn store(&self, value: &'static T) {
        self.0.store(ptr::from_ref(value).cast_mut(), Release);
    }
}

/// A [`StaticRef`] that starts out empty, so that a table of them takes no room in the binary.
pub(crate) struct OptionalStaticRef<T: Sync + 'static>(AtomicPtr<T>);

impl<T: Sync> OptionalStaticRef<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn load(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null, or was stored as a `&'static T`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub(crate) fn store(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null(), ptr::from_ref).cast_mut(), Release);
    }
}
