//! The provider adaptor that knows every range of backing memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::range::{lacks, not_backed};
use super::{BackingRange, DmaBufSegment, Export, IpcError};
use crate::traits::{
    Allocation, DmaBufs, ErrorKind, Granule, Hints, Ipc, Lock, MemoryProvider, NoCancel, Piece,
    ProviderError, ProviderInfo, Result, StuckGranules, Transfer, VirtualMemory, contain_panic,
};

/// Is told of ranges, on the thread that calls the provider and with no lock of [`Tracked`] held.
pub trait Observer: Send + Sync {
    /// A range has appeared, and is not yet in use. An error or a panic undoes it, and fails
    /// the call.
    fn added(&self, range: &BackingRange) -> Result<()>;

    /// A range is about to go or move, and its memory is still there. This may also come for a
    /// range whose [`added`](Self::added) failed or never came.
    fn removing(&self, range: &BackingRange);
}

/// A provider that passes every call on, and keeps a [`BackingRange`] for each allocation and
/// each mapped granule.
///
/// It offers neither purging nor splitting, which would change a range behind its users' backs.
pub struct Tracked {
    inner: Arc<dyn MemoryProvider>,
    observers: Vec<Arc<dyn Observer>>,
    /// By their first address.
    ranges: Lock<BTreeMap<usize, Arc<BackingRange>>>,
    /// Their lengths, likewise.
    reservations: Lock<BTreeMap<usize, usize>>,
    /// Those that an observer has refused.
    stuck: StuckGranules,
}

impl Tracked {
    /// Stands in front of `inner`.
    pub fn new(inner: Arc<dyn MemoryProvider>, observers: Vec<Arc<dyn Observer>>) -> Self {
        let (ranges, reservations, stuck) = Default::default();
        Self { inner, observers, ranges, reservations, stuck }
    }

    /// Exports `bytes` to other processes.
    pub fn export(&self, bytes: Range<usize>) -> std::result::Result<Export, IpcError> {
        Export::new(&self.under(&bytes)?, bytes)
    }

    /// The dma-bufs that hold `bytes`, in order. There are several only for several granules, on
    /// a driver that cannot join them.
    ///
    /// # Safety
    ///
    /// None of that memory is freed or unmapped during the call.
    pub unsafe fn export_dma_buf(&self, bytes: Range<usize>) -> Result<Vec<DmaBufSegment>> {
        let driver = self.inner.dma_bufs().ok_or_else(|| lacks(self, "dma-buf"))?;
        let _no_cancel = NoCancel::enter();
        let ranges = self.under(&bytes)?;
        if let [first, .., last] = &ranges[..]
            && ranges.iter().all(|range| range.is_granule())
        {
            let addresses = first.addresses().start..last.addresses().end;
            // SAFETY: these are whole granules, which the caller keeps mapped.
            let joined = unsafe { driver.export_granules(addresses.start, addresses.len()) }?;
            if let Some(dma_buf) = joined {
                return Ok(vec![DmaBufSegment::new(dma_buf, addresses).within(&bytes)]);
            }
        }
        ranges.iter().map(|range| Ok(range.dma_buf()?.within(&bytes))).collect()
    }

    /// The ranges that hold `bytes` without a gap.
    fn under(&self, bytes: &Range<usize>) -> Result<Vec<Arc<BackingRange>>> {
        let (ranges, mut found, mut at) = (self.ranges.lock()?, Vec::new(), bytes.start);
        while at < bytes.end {
            let below = ranges.range(..=at).next_back().map(|(_, range)| range);
            let range = below.filter(|it| it.addresses().contains(&at)).ok_or_else(not_backed)?;
            at = range.addresses().end;
            found.push(Arc::clone(range));
        }
        Ok(found)
    }

    /// Enters a piece, even if an observer fails.
    ///
    /// # Safety
    ///
    /// The piece is `inner`'s, and stays as it is until [`remove`](Self::remove).
    unsafe fn add(&self, piece: Piece) -> Result<()> {
        let address = piece.range().start;
        let reservation = match (piece, self.reservations.lock()?.range(..=address).next_back()) {
            (Piece::Granule { .. }, Some((&start, &len))) => start..start + len,
            _ => 0..0,
        };
        // SAFETY: the caller's promise, and `remove` retires the range.
        let range = Arc::new(unsafe { BackingRange::new(self.inner.clone(), piece, reservation) });
        self.ranges.lock()?.insert(address, Arc::clone(&range));
        // Unwinding would leave a granule mapped that the caller then releases.
        let panicked = || Err(ProviderError::new(ErrorKind::Driver, "a subscriber panicked"));
        self.observers.iter().try_for_each(|it| {
            let mut outcome = None;
            self.inner.in_context(&mut || outcome = contain_panic(|| it.added(&range)));
            outcome.unwrap_or_else(panicked)
        })
    }

    fn remove(&self, address: usize) {
        let Some(range) = self.ranges.lock().ok().and_then(|mut it| it.remove(&address)) else {
            return;
        };
        for observer in self.observers.iter().rev() {
            self.inner.in_context(&mut || _ = contain_panic(|| observer.removing(&range)));
        }
        range.retire();
    }

    /// If the lock fails, so does every later [`add`](Self::add).
    fn note_reservation(&self, address: usize, len: usize) {
        let _ = self.reservations.lock().map(|mut all| all.insert(address, len));
    }

    fn memory(&self) -> Result<&dyn VirtualMemory> {
        self.inner.virtual_memory().ok_or_else(|| lacks(self, "virtual memory"))
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let left: Vec<_> = self.ranges.get_mut().keys().copied().collect();
        left.into_iter().for_each(|address| self.remove(address));
    }
}

// SAFETY: all memory and all capabilities are another provider's.
unsafe impl MemoryProvider for Tracked {
    fn info(&self) -> &ProviderInfo {
        self.inner.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let allocation = self.inner.alloc(size, align)?;
        // SAFETY: it is new, and is only freed after its removal.
        unsafe {
            self.add(Piece::Allocation(allocation)).map_err(|refusal| {
                self.remove(allocation.address);
                let inner = Arc::clone(&self.inner);
                refusal.after_freeing(move || inner.free(allocation))
            })?;
        }
        Ok(allocation)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        self.remove(allocation.address);
        // SAFETY: the caller's promise is the same. A failure leaves the memory, as a new range.
        unsafe {
            self.inner
                .free(allocation)
                .inspect_err(|_| drop(self.add(Piece::Allocation(allocation))))
        }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        self.inner.transfer()
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.inner.virtual_memory().map(|_| self as _)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        self.inner.hints()
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        self.inner.ipc()
    }

    fn in_context(&self, hook: &mut dyn FnMut()) {
        self.inner.in_context(hook);
    }

    fn dma_bufs(&self) -> Option<&dyn DmaBufs> {
        self.inner.dma_bufs()
    }
}

impl VirtualMemory for Tracked {
    fn granularity(&self) -> usize {
        self.inner.virtual_memory().map_or(1, VirtualMemory::granularity)
    }

    fn is_preferred(&self, is_registered: bool) -> bool {
        self.memory().is_ok_and(|it| it.is_preferred(is_registered || !self.observers.is_empty()))
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.memory()?.reserve(len).inspect(|&address| self.note_reservation(address, len))
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: they are `inner`'s.
        unsafe { self.stuck.clear(self.memory()?, address, len) }?;
        // It goes first, since the addresses may be reserved again at once.
        self.reservations.lock()?.remove(&address);
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { self.memory()?.unreserve(address, len) };
        outcome.inspect_err(|_| self.note_reservation(address, len))
    }

    fn create(&self, len: usize) -> Result<Granule> {
        self.memory()?.create(len)
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let memory = self.memory()?;
        // SAFETY: the caller's promise is the same, and nothing uses the mapping yet.
        unsafe {
            self.stuck.before_map(memory, granule, address)?;
            memory.map(granule, address)?;
            let piece = Piece::Granule { address, len: granule.len, handle: granule.handle };
            self.add(piece).inspect_err(|_| {
                self.remove(address);
                if memory.unmap(granule, address).is_err() {
                    self.stuck.add(granule, address);
                }
            })
        }
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let memory = self.memory()?;
        let piece = Piece::Granule { address, len: granule.len, handle: granule.handle };
        self.remove(address);
        // SAFETY: the caller's promise is the same. A failure leaves the memory, as a new range.
        unsafe {
            let unmapped = memory.unmap(granule, address);
            if unmapped.is_ok() || self.add(piece).is_ok() {
                return unmapped;
            }
        }
        // An error would let the caller put blocks in a range that an observer has just refused.
        self.remove(address);
        self.stuck.add(granule, address);
        Ok(())
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        let memory = self.memory()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.stuck.release(memory, granule, |granule| memory.release(granule)) }
    }
}
