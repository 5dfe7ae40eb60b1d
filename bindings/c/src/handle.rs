//! Counted handles that can be checked.
//!
//! A handle is not an address but a type, a generation and an index into a table that never
//! shrinks. So a null, stale, made-up or wrong-type handle is an error, for a few loads.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use usmpool::pools::ForkDelay;

use crate::result::{
    Failure, Result, USMPOOL_ERROR_INVALID_HANDLE, USMPOOL_ERROR_OUT_OF_MEMORY, boundary,
    usmpool_result,
};

/// The low half of a handle is its index, and that of a slot's state counts its references. The
/// high half of both is a stamp: the table's tag in the top byte, then the generation.
const LOW_HALF: u64 = u32::MAX as u64;
const GENERATION: u64 = 0x00ff_ffff << 32;
const FIRST_INDEX: u32 = 16;

/// What a handle can name. Implement it with [`object!`].
pub(crate) trait Object: Sized + Send + Sync + 'static {
    fn table() -> &'static Table<Self>;
}

/// Gives a type its table. No two types have the same tag.
macro_rules! object {
    ($type:ident, $tag:literal) => {
        impl $crate::handle::Object for $type {
            #[inline]
            fn table() -> &'static $crate::handle::Table<Self> {
                static TABLE: $crate::handle::Table<$type> =
                    $crate::handle::Table::new(stringify!($type), $tag);
                &TABLE
            }
        }
    };
}
pub(crate) use object;

pub(crate) struct Table<T> {
    name: &'static str,
    tag: u8,
    /// Chunk `n` has the indices from 2^n up to 2^(n+1).
    chunks: [OnceLock<Box<[Slot<T>]>>; 32],
    vacancies: Mutex<Vacancies>,
}

struct Vacancies {
    released: Vec<u32>,
    first_unused: u32,
}

struct Slot<T> {
    state: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: the value is written only while it has no references, by the one thread that holds the
// index, and read only while it has some.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

impl<T> Table<T> {
    pub(crate) const fn new(name: &'static str, tag: u8) -> Self {
        let vacancies = Mutex::new(Vacancies { released: Vec::new(), first_unused: FIRST_INDEX });
        Self { name, tag, chunks: [const { OnceLock::new() }; 32], vacancies }
    }

    #[inline]
    fn slot(&self, index: u32) -> Option<&Slot<T>> {
        let chunk = (index | 1).ilog2();
        self.chunks[chunk as usize].get()?.get((index ^ (1 << chunk)) as usize)
    }

    fn vacancies(&self) -> MutexGuard<'_, Vacancies> {
        self.vacancies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_vacancy(&self) -> Option<(u32, &Slot<T>)> {
        let _delay = ForkDelay::begin();
        let mut vacancies = self.vacancies();
        let index = vacancies.released.pop().or_else(|| {
            let index = vacancies.first_unused;
            vacancies.first_unused = index.checked_add(1)?;
            Some(index)
        })?;
        let empty = |_| Slot { state: AtomicU64::new(0), value: UnsafeCell::new(None) };
        self.chunks[index.ilog2() as usize]
            .get_or_init(|| (0..1u32 << index.ilog2()).map(empty).collect());
        Some((index, self.slot(index)?))
    }

    #[cold]
    fn invalid(&self, handle: *mut T) -> Failure {
        let (name, code) = (self.name, USMPOOL_ERROR_INVALID_HANDLE);
        match handle.addr() {
            0 => Failure::new(code, format_args!("the {name} is NULL")),
            bits if bits >> 56 == usize::from(self.tag) => {
                Failure::new(code, format_args!("the {name} {handle:p} has been released"))
            }
            _ => Failure::new(code, format_args!("{handle:p} is not a {name}")),
        }
    }
}

#[inline]
fn is_live<T>(state: u64, handle: *mut T) -> bool {
    state >> 32 == handle.addr() as u64 >> 32 && state & LOW_HALF != 0
}

/// Makes a handle with one reference.
pub(crate) fn create<T: Object>(value: T) -> Result<*mut T> {
    let table = T::table();
    let full = || Failure::new(USMPOOL_ERROR_OUT_OF_MEMORY, "there are too many handles");
    let (index, slot) = table.take_vacancy().ok_or_else(full)?;
    let generation = slot.state.load(Acquire).wrapping_add(1 << 32) & GENERATION;
    let stamp = u64::from(table.tag) << 56 | generation;
    // SAFETY: the slot has no references, and this thread holds its index.
    unsafe { *slot.value.get() = Some(value) };
    slot.state.store(stamp | 1, Release);
    Ok(ptr::without_provenance_mut((stamp | u64::from(index)) as usize))
}

/// # Safety
///
/// If the handle is live, its last reference is not released while the result is used.
#[inline]
pub(crate) unsafe fn get<'a, T: Object>(handle: *mut T) -> Result<&'a T> {
    let slot = T::table().slot(handle.addr() as u32);
    slot.filter(|slot| is_live(slot.state.load(Acquire), handle))
        // SAFETY: the value has a reference, and keeps it by the caller's promise.
        .and_then(|slot| unsafe { &*slot.value.get() }.as_ref())
        .ok_or_else(|| T::table().invalid(handle))
}

/// Changes the state of a live handle's slot, and returns the slot and its earlier count.
fn recount<T: Object>(handle: *mut T, change: fn(u64) -> u64) -> Result<(&'static Slot<T>, u64)> {
    let update = |state| is_live(state, handle).then(|| change(state));
    let slot = T::table().slot(handle.addr() as u32);
    slot.and_then(|it| Some((it, it.state.fetch_update(AcqRel, Acquire, update).ok()? & LOW_HALF)))
        .ok_or_else(|| T::table().invalid(handle))
}

fn add_reference<T: Object>(handle: *mut T) -> Result<()> {
    match recount(handle, |state| state + u64::from(state & LOW_HALF != LOW_HALF))? {
        (_, LOW_HALF) => Err(Failure::invalid("the handle has too many references")),
        _ => Ok(()),
    }
}

fn drop_reference<T: Object>(handle: *mut T) -> Result<()> {
    if let (slot, 1) = recount(handle, |state| state - 1)? {
        // SAFETY: the last reference has gone, and the index is not yet offered again.
        let value = unsafe { &mut *slot.value.get() }.take();
        let _delay = ForkDelay::begin();
        T::table().vacancies().released.push(handle.addr() as u32);
        drop(value);
    }
    Ok(())
}

/// The body of an exported `retain`.
pub(crate) fn retain<T: Object>(handle: *mut T) -> usmpool_result {
    boundary(|| add_reference(handle))
}

/// The body of an exported `release`.
pub(crate) fn release<T: Object>(handle: *mut T) -> usmpool_result {
    boundary(|| drop_reference(handle))
}

/// A reference that one object holds to another's handle.
pub(crate) struct Retained<T: Object>(*mut T);

// SAFETY: a handle is only a number, and an object is `Send` and `Sync`.
unsafe impl<T: Object> Send for Retained<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Object> Sync for Retained<T> {}

impl<T: Object> Retained<T> {
    pub(crate) fn new(handle: *mut T) -> Result<Self> {
        add_reference(handle).map(|()| Self(handle))
    }

    pub(crate) fn handle(&self) -> *mut T {
        self.0
    }

    /// Fails if the user has released the handle too often.
    pub(crate) fn get(&self) -> Result<&T> {
        // SAFETY: `self` holds a reference.
        unsafe { get(self.0) }
    }
}

impl<T: Object> Drop for Retained<T> {
    fn drop(&mut self) {
        let _ = drop_reference(self.0);
    }
}
