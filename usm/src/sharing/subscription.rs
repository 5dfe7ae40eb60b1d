//! Telling a network stack, or anything else that registers memory, what backs the blocks.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use usmpool_pools::ForkSafeLock;
use usmpool_providers::ProviderError;
use usmpool_providers::sharing::{BackingRange, Observer};

use super::{DmaBufSegment, Observe};
use crate::{Memory, UsmPtr};

/// Is told when memory comes to a pool, and before it leaves or moves.
///
/// Both methods run on whichever thread grows, trims or drops the pool, perhaps on several at
/// once. They must not allocate from that pool, free to it or trim it. A panic in `added` counts
/// as an error, and one in `removing` ends there.
pub trait Subscriber: Send + Sync + 'static {
    /// What is kept for each range, such as a memory region's key.
    type Value: Clone + Send + Sync;

    /// A range has appeared, and no block is in it yet.
    ///
    /// # Errors
    ///
    /// An error gives the range back, and is that of the allocation that needed it. After
    /// [`OutOfMemory`](usmpool_providers::ErrorKind::OutOfMemory), the pool first gives back idle
    /// ranges and tries again.
    fn added(&self, range: &Backing<'_>) -> Result<Self::Value, ProviderError>;

    /// A range is about to go or move. Its memory is still there, but can no longer be found.
    fn removing(&self, range: &Backing<'_>, value: Self::Value) {
        let _ = (range, value);
    }
}

/// One allocation of the driver, or one granule.
#[derive(Clone, Copy, Debug)]
pub struct Backing<'a> {
    range: &'a BackingRange,
    memory: Memory,
}

impl Backing<'_> {
    /// A number that no other range of this process ever has, whatever its address.
    pub fn id(&self) -> u64 {
        self.range.id()
    }

    /// Its addresses.
    pub fn addresses(&self) -> Range<usize> {
        self.range.addresses()
    }

    /// Its kind, device and flags.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// A dma-buf that holds all of it, where the memory has those.
    pub fn dma_buf(&self) -> Result<DmaBufSegment, ProviderError> {
        self.range.dma_buf()
    }
}

/// A range, and its subscriber's value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registration<T> {
    /// The whole range.
    pub addresses: Range<usize>,
    /// What [`Subscriber::added`] returned for it.
    pub value: T,
}

/// A [`Subscriber`] with its values, for [any number of pools](crate::PoolDescriptor::subscribe).
/// Clones are the same subscription.
pub struct Subscription<S: Subscriber>(Arc<Table<S>>);

struct Table<S: Subscriber> {
    subscriber: S,
    ranges: ForkSafeLock<Ranges<S::Value>>,
}

/// With each range's identity, by its first address.
type Ranges<T> = BTreeMap<usize, (u64, Registration<T>)>;

impl<S: Subscriber> Subscription<S> {
    /// A subscription to no pool yet.
    pub fn new(subscriber: S) -> Self {
        Self(Arc::new(Table { subscriber, ranges: ForkSafeLock::default() }))
    }

    /// The subscriber.
    pub fn subscriber(&self) -> &S {
        &self.0.subscriber
    }

    /// The range that holds `ptr`. It stays for at least as long as a block in it is live.
    ///
    /// A block may go on in the next range, unless its pool has `vmm=off`.
    pub fn find(&self, ptr: UsmPtr) -> Option<Registration<S::Value>> {
        let ranges = self.0.ranges.read();
        let (_, (_, below)) = ranges.range(..=ptr.address()).next_back()?;
        below.addresses.contains(&ptr.address()).then(|| below.clone())
    }

    /// The ranges that hold `len` bytes at `ptr`, in order, or `None` if any byte is in none.
    pub fn find_all(&self, ptr: UsmPtr, len: usize) -> Option<Vec<Registration<S::Value>>> {
        let (end, mut at, mut all) = (ptr.address().checked_add(len)?, ptr.address(), Vec::new());
        while at < end {
            let next = self.find(UsmPtr::from_address(at))?;
            at = next.addresses.end;
            all.push(next);
        }
        Some(all)
    }

    pub(crate) fn observe(&self) -> Observe {
        let table = Arc::clone(&self.0);
        Arc::new(move |memory| Arc::new(TableObserver { table: Arc::clone(&table), memory }))
    }
}

impl<S: Subscriber> Clone for Subscription<S> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<S: Subscriber> fmt::Debug for Subscription<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("ranges", &self.0.ranges.read().len()).finish()
    }
}

struct TableObserver<S: Subscriber> {
    table: Arc<Table<S>>,
    memory: Memory,
}

impl<S: Subscriber> Observer for TableObserver<S> {
    fn added(&self, range: &BackingRange) -> Result<(), ProviderError> {
        let (addresses, ranges) = (range.addresses(), &self.table.ranges);
        // A descriptor may name a subscription twice.
        if ranges.read().get(&addresses.start).is_some_and(|(id, _)| *id == range.id()) {
            return Ok(());
        }
        let value = self.table.subscriber.added(&Backing { range, memory: self.memory })?;
        ranges.write().insert(addresses.start, (range.id(), Registration { addresses, value }));
        Ok(())
    }

    fn removing(&self, range: &BackingRange) {
        let known = self.table.ranges.write().remove(&range.addresses().start);
        if let Some((_, Registration { value, .. })) = known {
            self.table.subscriber.removing(&Backing { range, memory: self.memory }, value);
        }
    }
}
