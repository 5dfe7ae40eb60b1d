//! Providers written as a user would write them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use usmpool_pools::{Pool, PoolError, ProviderCalls};
use usmpool_providers::sim::Call;
use usmpool_providers::{
    Aliasing, Allocation, ErrorKind, Granule, MemoryProvider, ProviderError, ProviderInfo, Result,
    Transfer, VirtualMemory,
};

type Hook = Arc<dyn Fn(Call) -> Result<()> + Send + Sync>;

/// What a [`Spy`] has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seen {
    pub(crate) calls: ProviderCalls,
    pub(crate) bytes: usize,
    pub(crate) peak_bytes: usize,
    pub(crate) ranges: usize,
}

/// Passes calls on to any provider, keeps its own count of them, and runs a hook before each.
pub(crate) struct Spy {
    inner: Arc<dyn MemoryProvider>,
    info: ProviderInfo,
    is_bare: bool,
    /// With [`sharing_granules`](Self::sharing_granules), the handle of the first that was mapped.
    only_granule: Option<OnceLock<usize>>,
    seen: Mutex<Seen>,
    hook: Mutex<Option<Hook>>,
}

impl Spy {
    pub(crate) fn new(inner: Arc<dyn MemoryProvider>) -> Self {
        let mut info = inner.info().clone();
        // Otherwise one test's exhaustion would trim the pools of the tests that run beside it.
        info.location = None;
        Self {
            inner,
            info,
            is_bare: false,
            only_granule: None,
            seen: Mutex::default(),
            hook: Mutex::default(),
        }
    }

    /// Hides every capability.
    pub(crate) fn bare(self) -> Self {
        Self { is_bare: true, ..self }
    }

    /// Maps the first granule again wherever another belongs.
    pub(crate) fn sharing_granules(self) -> Self {
        Self { only_granule: Some(OnceLock::new()), ..self }
    }

    /// Claims to give any alignment, and gives no more than the inner provider.
    pub(crate) fn ignoring_alignment(mut self) -> Self {
        self.info.max_alignment = 1 << 40;
        self
    }

    pub(crate) fn seen(&self) -> Seen {
        *self.seen.lock().unwrap()
    }

    /// The hook's error is the call's.
    pub(crate) fn before_each_call(
        &self,
        hook: impl Fn(Call) -> Result<()> + Send + Sync + 'static,
    ) {
        *self.hook.lock().unwrap() = Some(Arc::new(hook));
    }

    /// Fails the calls that `is_due` picks by their number, from 1, with `code` 77.
    pub(crate) fn fail(
        &self,
        kind: ErrorKind,
        is_due: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) {
        let calls = AtomicU64::new(1);
        self.before_each_call(move |call| match is_due(calls.fetch_add(1, Relaxed)) {
            true => Err(ProviderError::new(kind, format!("{call}: injected")).with_code(77)),
            false => Ok(()),
        });
    }

    pub(crate) fn has_hook(&self) -> bool {
        self.hook.lock().unwrap().is_some()
    }

    pub(crate) fn remove_hook(&self) {
        *self.hook.lock().unwrap() = None;
    }

    fn enter(&self, call: Call, count: impl FnOnce(&mut ProviderCalls) -> &mut u64) -> Result<()> {
        *count(&mut self.seen.lock().unwrap().calls) += 1;
        let hook = self.hook.lock().unwrap().clone();
        hook.map_or(Ok(()), |hook| hook(call))
    }

    fn took(&self, bytes: usize) {
        let mut seen = self.seen.lock().unwrap();
        seen.bytes += bytes;
        seen.peak_bytes = seen.peak_bytes.max(seen.bytes);
    }

    fn memory(&self) -> &dyn VirtualMemory {
        self.inner.virtual_memory().unwrap()
    }
}

// SAFETY: all memory is the inner provider's.
unsafe impl MemoryProvider for Spy {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.enter(Call::Alloc, |calls| &mut calls.alloc)?;
        let is_ignored = (self.inner.info().max_alignment..=self.info.max_alignment)
            .contains(&align)
            && self.inner.info().max_alignment < self.info.max_alignment;
        self.inner.alloc(size, if is_ignored { 0 } else { align }).inspect(|it| self.took(it.len))
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        self.enter(Call::Free, |calls| &mut calls.free)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.free(allocation) }?;
        self.seen.lock().unwrap().bytes -= allocation.len;
        Ok(())
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        self.inner.transfer().filter(|_| !self.is_bare)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        (!self.is_bare && self.inner.virtual_memory().is_some()).then_some(self)
    }
}

impl VirtualMemory for Spy {
    fn granularity(&self) -> usize {
        self.memory().granularity()
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.enter(Call::Reserve, |calls| &mut calls.reserve)?;
        self.memory().reserve(len).inspect(|_| self.seen.lock().unwrap().ranges += 1)
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        self.enter(Call::Unreserve, |calls| &mut calls.unreserve)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().unreserve(address, len) }?;
        self.seen.lock().unwrap().ranges -= 1;
        Ok(())
    }

    fn create(&self, len: usize) -> Result<Granule> {
        self.enter(Call::Create, |calls| &mut calls.create)?;
        self.memory().create(len).inspect(|granule| self.took(granule.len))
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let first = self.only_granule.as_ref().map(|it| *it.get_or_init(|| granule.handle));
        if let Some(handle) = first.filter(|&it| it != granule.handle) {
            // SAFETY: this is done only to `sim`, which refuses what follows.
            return unsafe { self.map_alias(&Granule { handle, ..*granule }, address) };
        }
        self.enter(Call::Map, |calls| &mut calls.map)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().map(granule, address) }
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        self.enter(Call::Unmap, |calls| &mut calls.unmap)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().unmap(granule, address) }
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        self.enter(Call::Release, |calls| &mut calls.release)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().release(granule) }?;
        self.seen.lock().unwrap().bytes -= granule.len;
        Ok(())
    }

    fn aliasing(&self) -> Option<&dyn Aliasing> {
        self.memory().aliasing().and(Some(self))
    }
}

impl Aliasing for Spy {
    unsafe fn map_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        self.enter(Call::Map, |calls| &mut calls.map)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().aliasing().unwrap().map_alias(granule, address) }
    }

    unsafe fn unmap_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        self.enter(Call::Unmap, |calls| &mut calls.unmap)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.memory().aliasing().unwrap().unmap_alias(granule, address) }
    }
}

/// A provider whose allocations are the blocks of `pool`.
pub(crate) fn stacked_on(pool: Arc<Pool>) -> Arc<dyn MemoryProvider> {
    Arc::new(Stacked(pool))
}

struct Stacked(Arc<Pool>);

fn provider_error(error: PoolError) -> ProviderError {
    let is_exhaustion = matches!(error, PoolError::OutOfMemory(_));
    let kind = if is_exhaustion { ErrorKind::OutOfMemory } else { ErrorKind::Driver };
    ProviderError::new(kind, error.to_string())
}

// SAFETY: a pool's live blocks do not overlap, and are its provider's memory.
unsafe impl MemoryProvider for Stacked {
    fn info(&self) -> &ProviderInfo {
        self.0.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let address =
            self.0.alloc(size, align.max(self.info().alignment)).map_err(provider_error)?;
        Ok(Allocation { address, len: size, handle: 0 })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        super::try_free(&self.0, allocation.address).map_err(provider_error)
    }
}
