//! Which of the provider's allocations each pool holds, and finding them from an address.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, OnceLock};

use usmpool_pools::{ForkSafeLock, Scope};
use usmpool_providers::sharing::BackingRange;

use crate::abi::INVALID_ARGUMENT;
use crate::boundary::Result;

/// Set only while `NESTED` is locked, so that a fork never copies it half made.
static SCOPE: OnceLock<Scope> = OnceLock::new();
/// How many allocations of user-defined pools lie inside memory of the scope.
static NESTED: ForkSafeLock<usize> = ForkSafeLock::new(0);
/// The scope while there are none of those, and otherwise null: one load for the hot path.
static UNNESTED_SCOPE: AtomicPtr<Scope> = AtomicPtr::new(ptr::null_mut());
/// The trackers of the pools that are complete.
static LISTED: ForkSafeLock<Vec<Arc<Tracker>>> = ForkSafeLock::new(Vec::new());

/// The built-in pools that can be found by address. Each one's tag is its handle.
pub(crate) fn scope() -> Scope {
    SCOPE.get().copied().unwrap_or_else(|| add_nested(0))
}

/// The [`scope`], unless an address in it may belong to a user-defined pool on top.
#[inline(always)]
pub(crate) fn unnested_scope() -> Option<&'static Scope> {
    // SAFETY: it is null, or points at the value in `SCOPE`, which never changes.
    unsafe { UNNESTED_SCOPE.load(Acquire).as_ref() }
}

fn add_nested(change: isize) -> Scope {
    let mut nested = NESTED.write();
    *nested = nested.wrapping_add_signed(change);
    let scope = SCOPE.get_or_init(|| Scope::default().child());
    let unnested = if *nested == 0 { ptr::from_ref(scope) } else { ptr::null() };
    UNNESTED_SCOPE.store(unnested.cast_mut(), Release);
    *scope
}

/// One allocation. Its address is a memory properties handle.
pub(crate) struct Record {
    pub(crate) base: usize,
    pub(crate) size: usize,
    /// Rises with time, so of two nested allocations the inner one has the larger.
    pub(crate) id: u64,
    /// The pool's handle.
    pub(crate) pool: usize,
    /// Set when it is first exported.
    pub(crate) exported: OnceLock<Arc<BackingRange>>,
    /// Another process's memory, which the pool has opened and does not own.
    pub(crate) is_imported: bool,
    is_nested: bool,
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.is_nested {
            add_nested(-1);
        }
    }
}

/// Whose allocations a tracker has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// A built-in pool, which the scope finds too.
    Builtin,
    /// A user-defined pool.
    User,
    /// A pool that is not to be found by address.
    Untracked,
    /// Other processes.
    Peers,
}

/// The allocations of one pool, or those that it has opened.
pub(crate) struct Tracker {
    pool: usize,
    owner: Owner,
    /// The provider is known to keep the CPU out of the memory.
    is_device_only: bool,
    records: ForkSafeLock<BTreeMap<usize, Box<Record>>>,
}

impl Tracker {
    pub(crate) fn new(pool: usize, owner: Owner, is_device_only: bool) -> Arc<Self> {
        Arc::new(Self { pool, owner, is_device_only, records: ForkSafeLock::default() })
    }

    /// Lets searches by address find its allocations, until [`unlist`].
    pub(crate) fn list(self: &Arc<Self>) {
        LISTED.write().push(Arc::clone(self));
    }

    pub(crate) fn add(&self, base: usize, size: usize) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let is_nested = self.owner == Owner::User && scope().pool_at(base).is_some();
        if is_nested {
            add_nested(1);
        }
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let (pool, exported, is_imported) =
            (self.pool, OnceLock::new(), self.owner == Owner::Peers);
        self.restore(Box::new(Record { base, size, id, pool, exported, is_imported, is_nested }));
    }

    /// Removes a record, and makes its IPC handles stale.
    pub(crate) fn take(&self, base: usize) -> Option<Box<Record>> {
        let mut record = self.records.write().remove(&base)?;
        record.exported.take().inspect(|range| range.retire());
        Some(record)
    }

    /// Makes an allocation's IPC handles stale.
    pub(crate) fn end_exports(&self, base: usize) {
        let range = self.records.write().get_mut(&base).and_then(|record| record.exported.take());
        range.inspect(|range| range.retire());
    }

    pub(crate) fn restore(&self, record: Box<Record>) {
        self.records.write().insert(record.base, record);
    }

    pub(crate) fn bases(&self) -> Vec<usize> {
        self.records.read().keys().copied().collect()
    }

    /// Reads the record of the allocation that holds `address`.
    pub(crate) fn with_record<T>(
        &self,
        address: usize,
        read: impl FnOnce(&Record) -> T,
    ) -> Option<T> {
        let records = self.records.read();
        let (_, record) = records.range(..=address).next_back()?;
        (address - record.base < record.size.max(1)).then(|| read(record))
    }
}

pub(crate) fn unlist(pool: usize) {
    LISTED.write().retain(|tracker| tracker.pool != pool);
}

/// Reads the newest record around `address` in the listed trackers that are `wanted`.
fn innermost<T>(
    address: usize,
    wanted: impl Fn(&Tracker) -> bool,
    read: impl Fn(&Record) -> T,
) -> Option<T> {
    let listed = LISTED.read();
    let found = listed.iter().filter(|tracker| wanted(tracker));
    let found = found.filter_map(|tracker| tracker.with_record(address, |it| (it.id, read(it))));
    found.max_by_key(|(id, _)| *id).map(|(_, value)| value)
}

/// The handle of the innermost pool that holds `address`.
///
/// # Safety
///
/// That pool is not being destroyed.
#[inline(always)]
pub(crate) unsafe fn pool_at(address: usize) -> Result<usize> {
    // SAFETY: the caller's promise is the same.
    unsafe {
        unnested_scope().and_then(|it| it.tag_at(address)).map_or_else(|| search(address), Ok)
    }
}

/// As [`pool_at`], starting with the trackers.
#[cold]
#[inline(never)]
pub(crate) unsafe fn search(address: usize) -> Result<usize> {
    let (scope, has_nested) = (scope(), unnested_scope().is_none());
    let may_hold =
        |it: &Tracker| it.owner == Owner::User || has_nested && it.owner == Owner::Builtin;
    // The last nested allocation may have gone since the caller looked.
    // SAFETY: the caller's promise is the same.
    let in_scope = || unsafe { scope.tag_at(address) };
    innermost(address, may_hold, |record| record.pool).or_else(in_scope).ok_or(INVALID_ARGUMENT)
}

/// Reads the record of another process's allocation that some pool has open around `address`.
pub(crate) fn with_import<T>(address: usize, read: impl Fn(&Record) -> T) -> Option<T> {
    innermost(address, |tracker| tracker.owner == Owner::Peers, read)
}

/// Whether a range starts in the allocation of some pool, and ends outside it.
pub(crate) fn overruns(address: usize, size: usize) -> bool {
    let end = innermost(address, |it| it.owner != Owner::Untracked, |it| it.base + it.size);
    end.is_some_and(|end| size > end - address)
}

/// Whether `address` is in a pool whose built-in provider keeps the CPU out of its memory.
pub(crate) fn is_device_only(address: usize) -> bool {
    innermost(address, |tracker| tracker.is_device_only, |_| ()).is_some()
}
