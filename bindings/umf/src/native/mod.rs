//! The built-in providers: one table of functions over any [`MemoryProvider`].

mod backing_file;
mod cuda;
mod fixed;
mod ipc;
mod level_zero;
mod mapped;
mod numa;
mod table;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Arc;

use parking_lot::Mutex;
use usmpool_providers::{
    AddressSpace, Allocation, ErrorKind, Leftover, MemoryKind, MemoryProvider, ProviderError,
    ProviderInfo, PurgeMode,
};

use crate::abi::{self, Error, INVALID_ALIGNMENT, INVALID_ARGUMENT, NOT_SUPPORTED, ProviderOps};
use crate::boundary::{Argument, Result, export_tables, require};
use ipc::Sharing;

static OS: ProviderOps = table::of::<mapped::OsParams>();
static FILE: ProviderOps = table::of::<mapped::FileParams>();
static FIXED: ProviderOps = table::of::<fixed::Params>();
static CUDA: ProviderOps = table::of::<cuda::Params>();
static LEVEL_ZERO: ProviderOps = table::of::<level_zero::Params>();

export_tables! {
    ProviderOps:
    umfOsMemoryProviderOps => &OS,
    umfFileMemoryProviderOps => &FILE,
    umfFixedMemoryProviderOps => &FIXED,
    umfCUDAMemoryProviderOps => &CUDA,
    umfLevelZeroMemoryProviderOps => &LEVEL_ZERO,
}

/// The parameters of one built-in provider.
trait Flavor {
    const NAME: &CStr;

    fn open(&self) -> Result<Native>;
}

/// The call that failed.
#[derive(Clone, Copy)]
enum Call {
    Alloc,
    Free,
    Purge(PurgeMode),
}

/// The result code and the native error code of a failure.
type Translate = fn(&ProviderError, Call) -> (Error, i32);

thread_local! {
    static LAST_ERROR: RefCell<(CString, i32)> = RefCell::default();
}

/// Where a GPU provider's memory lives.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub(crate) kind: MemoryKind,
    context: usize,
    pub(crate) device: usize,
    /// CUDA's devices are integers, and Level Zero's pointers.
    device_size: usize,
}

/// The state of a built-in provider.
pub(crate) struct Native {
    name: CString,
    memory: Arc<dyn MemoryProvider>,
    /// The same, if it is Level Zero's.
    level_zero: Option<Arc<level_zero::Memory>>,
    translate: Translate,
    gpu: Option<Gpu>,
    /// C frees by address, so the rest of each allocation is kept here.
    live: Mutex<BTreeMap<usize, Allocation>>,
    /// What failed allocations have left with the driver. Each later allocation tries to free it.
    leftovers: Mutex<Vec<Leftover>>,
    sharing: Sharing,
    /// Whether what is still allocated goes with the provider.
    frees_all: bool,
}

impl Native {
    fn new(name: &CStr, memory: Arc<dyn MemoryProvider>, translate: Translate) -> Self {
        let (name, live) = (name.into(), Mutex::default());
        let sharing = Sharing::new(memory.clone(), true);
        Self {
            name,
            memory,
            level_zero: None,
            translate,
            gpu: None,
            live,
            leftovers: Mutex::default(),
            sharing,
            frees_all: false,
        }
    }

    /// The state, if the table is a built-in one or a copy that initializes in the same way.
    ///
    /// # Safety
    ///
    /// `state` is what `ops` has initialized, and outlives the result.
    pub(crate) unsafe fn of<'a>(ops: &ProviderOps, state: usize) -> Option<&'a Self> {
        let initializer = |ops: &ProviderOps| ops.initialize.map(|it| it as usize);
        let tables = [&OS, &FILE, &FIXED, &CUDA, &LEVEL_ZERO];
        tables.into_iter().find(|table| initializer(table) == initializer(ops))?;
        // SAFETY: those tables' state is a `Native`.
        unsafe { <&Self>::from_c(state) }.ok()
    }

    pub(crate) fn info(&self) -> &ProviderInfo {
        self.memory.info()
    }

    pub(crate) fn is_host_accessible(&self) -> bool {
        self.info().address_space == AddressSpace::Host
    }

    pub(crate) fn gpu(&self) -> Option<Gpu> {
        self.gpu
    }

    fn fail(&self, error: &ProviderError, call: Call) -> Error {
        let (status, code) = (self.translate)(error, call);
        let message = CString::new(error.to_string()).unwrap_or_default();
        // A thread that is exiting has nowhere to keep it.
        let _ = LAST_ERROR.try_with(|last| last.replace((message, code)));
        status
    }

    fn alloc(&self, size: usize, align: usize) -> Result<usize> {
        if !align.max(1).is_power_of_two() {
            return Err(INVALID_ALIGNMENT);
        }
        self.leftovers.lock().retain(|leftover| leftover.free().is_err());
        let allocation = self.memory.alloc(size, align).map_err(|mut error| {
            self.leftovers.lock().extend(error.take_leftover());
            self.fail(&error, Call::Alloc)
        })?;
        self.live.lock().insert(allocation.address, allocation);
        Ok(allocation.address)
    }

    /// # Safety
    ///
    /// With `frees_all`, nothing uses the provider's memory.
    unsafe fn finalize(mut self) -> Result {
        let left = Vec::from_iter(self.live.get_mut().keys().copied().filter(|_| self.frees_all));
        // SAFETY: the caller's promise.
        left.into_iter().map(|address| unsafe { self.free(address, 0) }).fold(Ok(()), Result::and)
    }

    /// Whether `size` is what was asked for, give or take the rounding.
    fn is_whole(&self, allocation: &Allocation, size: usize) -> bool {
        size.checked_next_multiple_of(self.info().min_page_size) == Some(allocation.len)
    }

    /// # Safety
    ///
    /// Nothing uses the allocation at `address`, if there is one.
    unsafe fn free(&self, address: usize, size: usize) -> Result {
        if address == 0 {
            return Ok(());
        }
        let mut live = self.live.lock();
        let allocation = *live.get(&address).ok_or(INVALID_ARGUMENT)?;
        require(size == 0 || self.gpu.is_some() || self.is_whole(&allocation, size))?;
        live.remove(&address);
        drop(live);
        self.sharing.end_exports(address);
        // SAFETY: it is live, and the caller vouches for the rest.
        unsafe { self.memory.free(allocation) }.map_err(|error| {
            self.live.lock().insert(address, allocation);
            self.fail(&error, Call::Free)
        })
    }

    /// # Safety
    ///
    /// The range is live, and nothing is using it.
    unsafe fn purge(&self, address: usize, len: usize, mode: PurgeMode) -> Result {
        let purge = self.memory.purge().ok_or(NOT_SUPPORTED)?;
        if !(address | len).is_multiple_of(rustix::param::page_size()) {
            return Err(INVALID_ALIGNMENT);
        }
        // SAFETY: the caller's promise.
        unsafe { purge.purge(address, len, mode) }.map_err(|it| self.fail(&it, Call::Purge(mode)))
    }

    fn split(&self, address: usize, total: usize, first: usize) -> Result {
        let cutter = self.memory.split_merge().ok_or(NOT_SUPPORTED)?;
        let mut live = self.live.lock();
        let whole = live.get(&address).filter(|whole| self.is_whole(whole, total));
        // SAFETY: it is a live allocation of this provider.
        let parts = unsafe { cutter.split(*whole.ok_or(INVALID_ARGUMENT)?, first) };
        let (low, high) = parts.map_err(|_| INVALID_ARGUMENT)?;
        self.sharing.end_exports(address);
        live.extend([(low.address, low), (high.address, high)]);
        Ok(())
    }

    fn merge(&self, low: usize, high: usize, total: usize) -> Result {
        let cutter = self.memory.split_merge().ok_or(NOT_SUPPORTED)?;
        let mut live = self.live.lock();
        let (&low, &high) = live.get(&low).zip(live.get(&high)).ok_or(INVALID_ARGUMENT)?;
        require(self.is_whole(&high, total.saturating_sub(low.len)))?;
        // SAFETY: both are live allocations of this provider.
        let whole = unsafe { cutter.merge(low, high) }.map_err(|_| INVALID_ARGUMENT)?;
        [low, high].iter().for_each(|part| self.sharing.end_exports(part.address));
        live.remove(&high.address);
        live.insert(whole.address, whole);
        Ok(())
    }

    /// A property's value and its size in bytes.
    fn property(&self, id: i32) -> Result<(usize, usize)> {
        let gpu = self.gpu.ok_or(NOT_SUPPORTED)?;
        let pointer_type = MEMORY_TYPES.iter().find(|(_, kind)| *kind == gpu.kind);
        match (id, pointer_type) {
            (abi::PROPERTY_POINTER_TYPE, Some(&(value, _))) => Ok((value as usize, 4)),
            (abi::PROPERTY_CONTEXT, _) => Ok((gpu.context, size_of::<usize>())),
            (abi::PROPERTY_DEVICE, _) => Ok((gpu.device, gpu.device_size)),
            _ => Err(INVALID_ARGUMENT),
        }
    }
}

const MEMORY_TYPES: [(i32, MemoryKind); 3] = [
    (abi::MEMORY_HOST, MemoryKind::Host),
    (abi::MEMORY_DEVICE, MemoryKind::Device),
    (abi::MEMORY_SHARED, MemoryKind::Shared),
];

fn memory_kind(memory_type: i32) -> Result<MemoryKind> {
    let known = MEMORY_TYPES.iter().find(|(value, _)| *value == memory_type);
    known.map(|(_, kind)| *kind).ok_or(INVALID_ARGUMENT)
}

fn invalid(message: &str) -> ProviderError {
    ProviderError::new(ErrorKind::InvalidArgument, message)
}

/// A driver's library, which stays loaded.
struct Driver(std::mem::ManuallyDrop<libloading::Library>);

impl Driver {
    fn load(soname: &str) -> Result<Self> {
        // SAFETY: the names are those of vendors' drivers, which the caller already uses.
        let library = unsafe { libloading::Library::new(soname) };
        Ok(Self(std::mem::ManuallyDrop::new(library.map_err(|_| abi::DEPENDENCY_UNAVAILABLE)?)))
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise, and the library is never unloaded.
        unsafe { self.0.get(name) }.map(|it| *it).map_err(|_| abi::DEPENDENCY_UNAVAILABLE)
    }
}
