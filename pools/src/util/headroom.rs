//! Making sure of host memory before bookkeeping grows, since Rust aborts when there is none.
//!
//! An allocation can fail instead. A free has to succeed, and so draws on a reserve.

use std::hint::black_box;

use parking_lot::Mutex;
use usmpool_providers::{ErrorKind, ProviderError};

/// Enough for one step's small records, a leaf of the pointer map, and then for recovering and
/// reporting the error. Freeing more than this makes glibc look for pages to give back.
const MARGIN: usize = 60 << 10;
/// Enough for the small records of one free.
const FREE_MARGIN: usize = 4 << 10;
/// It is never touched, and so takes only addresses.
const RESERVE_BYTES: usize = 2 << 20;

/// Nobody waits for its lock, which a fork may copy.
static RESERVE: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Host memory that is free again once this is dropped.
pub(crate) struct Headroom(#[expect(dead_code, reason = "held for its allocation")] Vec<u8>);

fn probe(bytes: usize) -> Option<Headroom> {
    let mut room = Vec::new();
    if room.try_reserve_exact(bytes).is_ok() {
        return Some(Headroom(black_box(room)));
    }
    RESERVE.try_lock().into_iter().for_each(|mut reserve| *reserve = Vec::new());
    None
}

impl Headroom {
    /// The margin, and `extra` bytes, with the reserve in place.
    pub(crate) fn take(extra: usize) -> Result<Self, ProviderError> {
        let has_reserve =
            RESERVE.try_lock().is_none_or(|mut it| it.try_reserve_exact(RESERVE_BYTES).is_ok());
        has_reserve.then(|| probe(MARGIN.saturating_add(extra))).flatten().ok_or_else(|| {
            ProviderError::new(ErrorKind::OutOfMemory, "no host memory for bookkeeping")
        })
    }

    /// For a step that cannot fail: gives up the reserve, unless the heap has `extra` bytes and more.
    /// Returns whether it then has.
    pub(crate) fn insist(extra: usize) -> bool {
        let bytes = FREE_MARGIN.saturating_add(extra);
        probe(bytes).or_else(|| probe(bytes)).is_some()
    }

    /// Adds an entry to `table`, in a step that cannot fail.
    #[inline]
    pub(crate) fn push<T>(table: &mut Vec<T>, entry: T) {
        if table.len() == table.capacity() {
            Self::insist(2 * size_of_val(&**table));
        }
        table.push(entry);
    }

    /// Gives `table` room for `len` entries, if that leaves the margin.
    #[cold]
    pub(crate) fn grow<T>(table: &mut Vec<T>, len: usize) -> Result<(), ProviderError> {
        Self::take(len.max(2 * table.capacity()).saturating_mul(size_of::<T>()))?;
        table.reserve(len.saturating_sub(table.len()));
        Ok(())
    }

    /// Checks that one more entry in `table` leaves the margin, if it makes the table grow.
    pub(crate) fn check_for<T>(table: &slab::Slab<T>) -> Result<(), ProviderError> {
        if table.len() < table.capacity() {
            return Ok(());
        }
        Self::take(2 * table.len() * (size_of::<T>() + 8)).map(drop)
    }
}
