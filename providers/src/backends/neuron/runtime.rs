//! The Neuron runtime, and the tensors allocated from it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parking_lot::{Mutex, RwLock};

use super::TensorLocation;
use super::api::{self, Api, check};
use crate::backends::driver::{Deferred, ForkGuard, Handle, Library, Symbols};
use crate::traits::{ErrorKind, MemoryUsage, NoCancel, ProviderError, Result, no_cancel};

pub(super) static FORK: ForkGuard = ForkGuard::new("the Neuron runtime");
pub(super) static DEFERRED: Deferred = Deferred::new();
/// The libraries that are initialised. None is ever closed.
static INITIALISED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Comes before the driver calls of every operation.
pub(super) fn enter() -> Result<()> {
    FORK.check()?;
    DEFERRED.run_pending();
    Ok(())
}

/// Tells apart the providers that share a runtime.
pub(super) type ProviderId = u64;

struct Tensor {
    handle: Handle,
    len: usize,
    core: usize,
    owner: ProviderId,
}

pub(super) struct Runtime {
    pub(super) api: Api,
    pub(super) core_count: usize,
    /// By their first address.
    tensors: RwLock<BTreeMap<usize, Tensor>>,
}

impl Runtime {
    /// Counts the cores, which does not claim them.
    pub(super) fn load(paths: &[PathBuf]) -> Result<Self> {
        // SAFETY: the library is the Neuron runtime, or the user has vouched for it.
        let (api, library) = unsafe {
            let library = Library::load(paths)?;
            (Api::load(&library)?, library)
        };
        enter()?;
        const COUNT: &str = "nrt_get_visible_vnc_count";
        let count_cores = api.nrt_get_visible_vnc_count.or(api.nrt_get_visible_nc_count);
        let (count_cores, mut count) = (count_cores.ok_or_else(|| library.missing(COUNT))?, 0);
        // SAFETY: it may be called before `nrt_init`.
        let status = no_cancel(|| unsafe { count_cores(&raw mut count) });
        if status != api::NRT_SUCCESS || count == 0 {
            let message = format!("{COUNT} of {} found no NeuronCore", library.name());
            let error = ProviderError::new(ErrorKind::Unavailable, message);
            return Err(if status == api::NRT_SUCCESS { error } else { error.with_code(status) });
        }
        Ok(Self { api, core_count: count as usize, tensors: RwLock::default() })
    }

    /// Tells this library from another that the process has loaded.
    fn identity(&self) -> usize {
        self.api.nrt_init as usize
    }

    /// Claims the visible cores, unless this process has done so already.
    pub(super) fn initialise(&self) -> Result<()> {
        enter()?;
        let mut initialised = INITIALISED.lock();
        if !initialised.contains(&self.identity()) {
            let (framework, none) = (api::NRT_FRAMEWORK_TYPE_NO_FW, c"".as_ptr());
            // SAFETY: the versions are C strings.
            check("nrt_init", no_cancel(|| unsafe { (self.api.nrt_init)(framework, none, none) }))?;
            initialised.insert(self.identity());
        }
        Ok(())
    }

    pub(super) fn mark_initialised(&self) {
        INITIALISED.lock().insert(self.identity());
    }

    /// Nothing is known before the runtime is initialised.
    pub(super) fn memory_usage(&self, core: usize) -> Result<MemoryUsage> {
        enter()?;
        let is_initialised = INITIALISED.lock().contains(&self.identity());
        let Some(get) = self.api.nrt_get_vnc_memory_stats.filter(|_| is_initialised) else {
            return Ok(MemoryUsage::default());
        };
        let (mut stats, mut written) = (api::nrt_vnc_memory_stats_t::default(), 0);
        // SAFETY: the size is that of `stats`.
        let status = no_cancel(|| unsafe {
            get(core as u32, &raw mut stats, size_of_val(&stats), &raw mut written)
        });
        check("nrt_get_vnc_memory_stats", status)?;
        let free = stats.bytes_limit.saturating_sub(stats.bytes_used);
        Ok(MemoryUsage { total: Some(stats.bytes_limit), free: Some(free) })
    }

    /// Allocates a tensor on a core of the initialised runtime, and returns its address.
    pub(super) fn allocate(&self, owner: ProviderId, core: usize, len: usize) -> Result<usize> {
        let (placement, name) = (api::NRT_TENSOR_PLACEMENT_DEVICE, c"usmpool".as_ptr());
        let mut handle = Handle::NULL;
        let _no_cancel = NoCancel::enter();
        // SAFETY: the name is a C string, and only the fresh tensor is passed back.
        let address = unsafe {
            let allocate = self.api.nrt_tensor_allocate;
            check(
                "nrt_tensor_allocate",
                allocate(placement, core as i32, len, name, &raw mut handle),
            )?;
            let address = (self.api.nrt_tensor_get_va)(handle);
            if address.is_null() {
                (self.api.nrt_tensor_free)(&raw mut handle);
                return Err(ProviderError::new(ErrorKind::Driver, "nrt_tensor_get_va: no address"));
            }
            address.0
        };
        self.tensors.write().insert(address, Tensor { handle, len, core, owner });
        Ok(address)
    }

    /// Frees the tensor of `owner` that holds `address`.
    pub(super) fn free(&self, owner: ProviderId, address: usize) -> Result<()> {
        let start = address - self.locate(address).map_or(0, |location| location.offset);
        let mut tensors = self.tensors.write();
        let tensor = tensors.extract_if(start..=start, |_, tensor| tensor.owner == owner).next();
        drop(tensors);
        tensor.map(|(_, tensor)| self.destroy(tensor)).ok_or_else(|| not_allocated(address))
    }

    pub(super) fn free_all(&self, owner: ProviderId) {
        let tensors: Vec<_> =
            self.tensors.write().extract_if(.., |_, tensor| tensor.owner == owner).collect();
        tensors.into_iter().for_each(|(_, tensor)| self.destroy(tensor));
    }

    fn destroy(&self, mut tensor: Tensor) {
        // SAFETY: the tensor has left the map, so nothing else frees it.
        no_cancel(|| unsafe { (self.api.nrt_tensor_free)(&raw mut tensor.handle) });
    }

    pub(super) fn locate(&self, address: usize) -> Option<TensorLocation> {
        let tensors = self.tensors.read();
        let (start, tensor) = tensors.range(..=address).next_back()?;
        let offset = address - start;
        let (device, tensor_len) = (tensor.core, tensor.len);
        (offset < tensor_len).then_some(TensorLocation {
            tensor: tensor.handle.0,
            offset,
            tensor_len,
            device,
        })
    }
}

pub(super) fn not_allocated(address: usize) -> ProviderError {
    let message = format!("{address:#x} is in no tensor of this provider");
    ProviderError::new(ErrorKind::InvalidArgument, message)
}
