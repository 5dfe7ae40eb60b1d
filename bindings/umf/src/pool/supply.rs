//! A UMF provider, as the pools see it.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use usmpool_providers::{
    AddressSpace, Allocation, ErrorKind, Leftover, MemoryKind, MemoryProvider, ProviderError,
    ProviderInfo, Result,
};

use super::{Design, Params};
use crate::abi::{self, Error};
use crate::provider::Provider;

/// Slabs are aligned to the provider's page, up to this. Drivers report larger pages than they
/// align their small allocations to.
const MAX_SLAB_ALIGNMENT: usize = 4096;
const MAX_UNIT: usize = 1 << 40;

/// The ways to get memory that is aligned as slabs are. The first is UMF's, and each next one is
/// for a provider on which the last gave less.
const ASK_NOTHING: u8 = 0;
const ASK: u8 = 1;
const PAD: u8 = 2;

pub(super) struct Supply {
    provider: NonNull<Provider>,
    info: ProviderInfo,
    way: AtomicU8,
    /// What the pool has given back, if the provider may not have it yet.
    kept: Option<Mutex<Vec<Allocation>>>,
}

// SAFETY: the pointer stands for a shared reference, and providers take calls from any thread.
unsafe impl Send for Supply {}
// SAFETY: likewise.
unsafe impl Sync for Supply {}

/// Carries the result code as it is. Any failure that is not the request's own fault may be
/// exhaustion, which providers report in many ways.
pub(crate) fn failure(status: Error) -> ProviderError {
    let kind = match status {
        abi::INVALID_ARGUMENT | abi::INVALID_ALIGNMENT => ErrorKind::InvalidArgument,
        abi::NOT_SUPPORTED => ErrorKind::Unsupported,
        _ => ErrorKind::OutOfMemory,
    };
    ProviderError::new(kind, "the provider failed").with_code(status.get())
}

pub(crate) fn status_of(error: &ProviderError) -> Error {
    match (error.code(), error.kind()) {
        (Some(code), _) => Error::new(code as i32).unwrap_or(abi::UNKNOWN),
        (None, ErrorKind::OutOfMemory) => abi::OUT_OF_HOST_MEMORY,
        (None, _) => abi::UNKNOWN,
    }
}

impl Supply {
    /// # Safety
    ///
    /// `provider` outlives the result.
    pub(super) unsafe fn new(provider: &Provider, design: Design, params: &Params) -> Self {
        let native = provider.native();
        let max_alignment = match (design, native) {
            (Design::Proxy, _) => MAX_UNIT,
            (_, Some(native)) => native.info().max_alignment,
            (_, None) => {
                provider.min_page_size(0).ok().filter(|it| it.is_power_of_two()).unwrap_or(1)
            }
        };
        let alignment =
            if design == Design::Proxy { 1 } else { max_alignment.min(MAX_SLAB_ALIGNMENT) };
        let mut info = ProviderInfo::new("umf", MemoryKind::Device, alignment);
        info.max_alignment = max_alignment;
        if let Some(native) = native {
            info.survives_fork = native.info().survives_fork;
            info.location = native.info().location;
            // A disjoint pool keeps the slabs that its parameters say, and no more.
            info.is_pageable = native.info().is_pageable && design == Design::Scalable;
            // The CPU may not touch shared memory while some devices run a kernel.
            if native.is_host_accessible() && native.info().kind == MemoryKind::Host {
                info.kind = MemoryKind::Host;
                // Under a sanitizer too, a proxy pool's blocks are exactly the provider's.
                if design != Design::Proxy {
                    info.address_space = AddressSpace::Host;
                }
            }
        }
        // UMF passes sizes on unrounded, and leaves cache lines to the smallest class.
        info.cache_line = 1;
        info.min_page_size = params.granularity.min(MAX_UNIT).next_power_of_two();
        info.recommended_page_size = info.min_page_size;
        let way = AtomicU8::new(if native.is_some() { ASK } else { ASK_NOTHING });
        Self { provider: provider.into(), info, way, kept: params.keep_all.then(Mutex::default) }
    }

    pub(super) fn provider(&self) -> &Provider {
        // SAFETY: the caller of `new` has promised that it is alive.
        unsafe { self.provider.as_ref() }
    }

    /// [`Allocation::handle`] is the provider's address, which comes before any padding.
    fn ask(&self, len: usize, align: usize) -> Result<Allocation> {
        match self.provider().alloc(len, align).map_err(failure)? {
            0 => Err(failure(abi::OUT_OF_HOST_MEMORY)),
            address => Ok(Allocation { address, len, handle: address }),
        }
    }

    fn ask_as_for_slabs(&self, len: usize) -> Result<Allocation> {
        let align = self.info.alignment;
        for way in self.way.load(Relaxed)..PAD {
            let allocation = self.ask(len, if way == ASK && align > 1 { align } else { 0 })?;
            if allocation.address.is_multiple_of(align) {
                return Ok(allocation);
            }
            self.way.fetch_max(way + 1, Relaxed);
            // SAFETY: nobody has seen it.
            unsafe {
                self.give_back(allocation).map_err(|it| it.with_leftover(self.leftover(allocation)))
            }?;
        }
        let padded = self.ask(len + align, 0)?;
        let address = padded.address.next_multiple_of(align);
        Ok(Allocation { address, len: padded.len - (address - padded.address), ..padded })
    }

    /// # Safety
    ///
    /// As for [`MemoryProvider::free`].
    unsafe fn give_back(&self, Allocation { address, len, handle }: Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.provider().free(handle, address - handle + len) }.map_err(failure)
    }

    /// # Safety
    ///
    /// As for [`give_back`](Self::give_back), and the allocation is not padded.
    unsafe fn leftover(&self, Allocation { address, len, .. }: Allocation) -> Leftover {
        let provider = self.provider.expose_provenance();
        // SAFETY: the pool takes the leftover, and drops it together with this supply.
        Leftover::new(move || unsafe {
            let provider = NonNull::<Provider>::with_exposed_provenance(provider).as_ref();
            provider.free(address, len).map_err(failure)
        })
    }

    fn take_kept(&self, len: usize, align: usize) -> Option<Allocation> {
        let mut kept = self.kept.as_ref()?.lock();
        let align = if align == 0 { self.info.alignment } else { align };
        let fits = |it: &Allocation| it.len >= len && it.address.is_multiple_of(align);
        let (at, _) =
            kept.iter().enumerate().filter(|(_, it)| fits(it)).min_by_key(|it| it.1.len)?;
        Some(kept.swap_remove(at))
    }
}

// SAFETY: a UMF provider's allocations are disjoint, and `info` lets the CPU touch only those
// of a built-in provider that says so.
unsafe impl MemoryProvider for Supply {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, len: usize, align: usize) -> Result<Allocation> {
        match (self.take_kept(len, align), align) {
            (Some(allocation), _) => Ok(allocation),
            (None, 1) => self.ask(len, 0),
            (None, _) if align == 0 || align == self.info.alignment => self.ask_as_for_slabs(len),
            (None, _) => self.ask(len, align),
        }
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        match &self.kept {
            Some(kept) => kept.lock().push(allocation),
            // SAFETY: the caller's promise is the same.
            None => unsafe { self.give_back(allocation) }?,
        }
        Ok(())
    }
}

impl Drop for Supply {
    fn drop(&mut self) {
        for allocation in self.kept.take().map(Mutex::into_inner).unwrap_or_default() {
            // SAFETY: the pool has given it back. What fails stays in the provider's ledger.
            let _ = unsafe { self.give_back(allocation) };
        }
    }
}
