//! The provider's allocations that one pool holds.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use usmpool_pools::{ForkDelay, Scope};
use usmpool_providers::sharing::BackingRange;

/// The built-in pools that can be found by address. Each one's tag is its handle.
pub(crate) static SCOPE: LazyLock<Scope> = LazyLock::new(|| Scope::default().child());

/// How many allocations of user-defined pools lie inside memory of [`SCOPE`].
static NESTED: AtomicUsize = AtomicUsize::new(0);

/// Whether an address that [`SCOPE`] knows may belong to a user-defined pool on top.
#[inline]
pub(crate) fn has_nested() -> bool {
    NESTED.load(Relaxed) != 0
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
            NESTED.fetch_sub(1, Relaxed);
        }
    }
}

pub(crate) struct Ledger {
    pool: usize,
    /// The pool can be found by address, but only through this ledger.
    is_outside_scope: bool,
    is_of_imports: bool,
    records: Mutex<BTreeMap<usize, Box<Record>>>,
}

impl Ledger {
    pub(crate) fn new(pool: usize, is_outside_scope: bool) -> Self {
        Self { pool, is_outside_scope, is_of_imports: false, records: Mutex::default() }
    }

    pub(crate) fn of_imports(pool: usize) -> Self {
        Self { is_of_imports: true, ..Self::new(pool, false) }
    }

    pub(crate) fn add(&self, base: usize, size: usize) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let is_nested = self.is_outside_scope && SCOPE.pool_at(base).is_some();
        if is_nested {
            NESTED.fetch_add(1, Relaxed);
        }
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let (pool, exported, is_imported) = (self.pool, OnceLock::new(), self.is_of_imports);
        self.restore(Box::new(Record { base, size, id, pool, exported, is_imported, is_nested }));
    }

    /// Removes a record, and makes its IPC handles stale.
    pub(crate) fn take(&self, base: usize) -> Option<Box<Record>> {
        let mut record = self.records.lock().remove(&base)?;
        record.exported.take().inspect(|range| range.retire());
        Some(record)
    }

    /// Makes an allocation's IPC handles stale.
    pub(crate) fn end_exports(&self, base: usize) {
        let range = self.records.lock().get_mut(&base).and_then(|record| record.exported.take());
        range.inspect(|range| range.retire());
    }

    pub(crate) fn restore(&self, record: Box<Record>) {
        self.records.lock().insert(record.base, record);
    }

    pub(crate) fn bases(&self) -> Vec<usize> {
        self.records.lock().keys().copied().collect()
    }

    /// Reads the record of the allocation that holds `address`.
    pub(crate) fn with_record<T>(
        &self,
        address: usize,
        read: impl FnOnce(&Record) -> T,
    ) -> Option<T> {
        let _delay = ForkDelay::begin();
        let records = self.records.lock();
        let (_, record) = records.range(..=address).next_back()?;
        (address - record.base < record.size).then(|| read(record))
    }
}
