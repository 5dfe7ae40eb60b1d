//! Allocating and freeing.

use std::sync::Arc;

use super::api::{self, call};
use super::context::Context;
use super::driver::{Device, enter};
use super::export::{DmaBufExporter, Handles};
use super::transfer::Commands;
use super::virtual_memory::Mapper;
use super::{FreePolicy, LevelZeroOptions, RELAXED_LIMITS_VARIABLE};
use crate::backends::driver::{Handle, alloc_aligned, if_supported};
use crate::traits::{
    Advice, AllocFlags, Allocation, DmaBufs, ErrorKind, Hints, Ipc, MemoryKind, MemoryProvider,
    Placement, ProviderError, ProviderInfo, Result, Transfer, VirtualMemory,
};

const CACHE_LINE: usize = 64;
/// Drivers accept larger alignments, but may ignore them.
const MAX_ALIGNMENT: usize = 64 << 10;

/// One device of a context.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) context: Arc<Context>,
    /// A valid index of the driver's devices.
    pub(super) index: usize,
}

impl Target {
    pub(super) fn device(&self) -> &Device {
        &self.context.native.driver.devices[self.index]
    }
}

/// The devices on which one device's memory is kept resident.
#[derive(Clone)]
pub(super) struct Residency {
    owner: Target,
    peers: Vec<Handle>,
}

impl Residency {
    fn new(owner: &Target, peers: &[usize]) -> Self {
        let devices = &owner.context.native.driver.devices;
        let mut peers: Vec<_> =
            peers.iter().filter_map(|peer| Some(devices.get(*peer)?.handle)).collect();
        peers.retain(|peer| *peer != owner.device().handle);
        peers.sort_by_key(|peer| peer.0);
        peers.dedup();
        Self { owner: owner.clone(), peers }
    }

    /// Drivers commit memory lazily, so this is also where a full device shows.
    ///
    /// # Safety
    ///
    /// The range is live device memory of the owner.
    pub(super) unsafe fn apply(&self, address: usize, len: usize) -> Result<()> {
        let context = &self.owner.context;
        // SAFETY: the caller's promise, and each device is the context's.
        let make_resident = |device| unsafe {
            call!(
                context.api(),
                zeContextMakeMemoryResident?(context.native.handle, device, Handle(address), len)
            )
        };
        if_supported(make_resident(self.owner.device().handle))?;
        self.peers.iter().copied().try_for_each(make_resident)
    }
}

pub(super) struct Provider {
    target: Target,
    info: ProviderInfo,
    flags: AllocFlags,
    free_policy: FreePolicy,
    relaxed_limits_type: Option<u32>,
    residency: Residency,
    commands: Option<Commands>,
    mapper: Option<Mapper>,
    handles: Option<Handles>,
    dma_bufs: Option<DmaBufExporter>,
}

impl Provider {
    pub(super) fn new(
        target: Target,
        kind: MemoryKind,
        flags: AllocFlags,
        options: &LevelZeroOptions,
    ) -> Result<Self> {
        let device = target.device();
        let is_relaxed = options.relaxed_limits == Some(true);
        let relaxed_limits_type =
            target.context.native.driver.relaxed_limits_type().filter(|_| is_relaxed);
        let mut info = ProviderInfo::new(format!("level-zero-{kind}"), kind, CACHE_LINE);
        info.location =
            Some(crate::traits::Location::of(kind, "level-zero", device.info.native_id));
        info.survives_fork = false;
        info.max_alignment = MAX_ALIGNMENT;
        info.recommended_page_size = 64 << 10;
        info.total_memory = match kind {
            MemoryKind::Host => Some(crate::backends::os::total_memory()),
            MemoryKind::Device | MemoryKind::Shared => device.total_memory,
        };
        info.max_allocation = match relaxed_limits_type {
            Some(_) => info.total_memory.unwrap_or(usize::MAX).max(device.max_allocation),
            None => device.max_allocation,
        };
        if !is_relaxed {
            info.max_block = device.max_allocation;
        }
        let residency = Residency::new(&target, &options.peers);
        let commands = if_supported(Commands::new(&target))?;
        let (mut mapper, mut handles, mut dma_bufs) = (None, None, None);
        if kind == MemoryKind::Device && flags.exportable {
            let (driver, context) = (&target.context.native.driver, target.context.native.handle);
            // SAFETY: the provider keeps the context.
            let found = unsafe { Handles::new(driver.api, driver.later, context, device.handle) };
            (handles, dma_bufs) = (if_supported(found)?, DmaBufExporter::new(&target)?);
        } else if kind == MemoryKind::Device {
            mapper = if_supported(Mapper::new(&target, &residency))?;
        }
        let free_policy = options.free_policy;
        Ok(Self {
            target,
            info,
            flags,
            free_policy,
            relaxed_limits_type,
            residency,
            commands,
            mapper,
            handles,
            dma_bufs,
        })
    }

    /// The flags of the device's and the host's descriptor.
    fn native_flags(&self) -> (u32, u32) {
        let has_placement = self.target.context.native.driver.version >= api::ZE_API_VERSION_1_2;
        match (self.info.kind, self.flags.initial_placement.filter(|_| has_placement)) {
            (MemoryKind::Host, _) if self.flags.write_combined => {
                (0, api::ZE_HOST_MEM_ALLOC_FLAG_BIAS_WRITE_COMBINED)
            }
            (MemoryKind::Shared, Some(Placement::Device)) => {
                (api::ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_INITIAL_PLACEMENT, 0)
            }
            (MemoryKind::Shared, Some(Placement::Host)) => {
                (0, api::ZE_HOST_MEM_ALLOC_FLAG_BIAS_INITIAL_PLACEMENT)
            }
            _ => (0, 0),
        }
    }

    /// The driver's own refusal reads as exhaustion, which is true only of what could never fit.
    fn check_size(&self, len: usize) -> Result<()> {
        let ProviderInfo { max_block, total_memory, .. } = self.info;
        if len <= max_block || total_memory.is_some_and(|total| len > total) {
            return Ok(());
        }
        let message = format!(
            "{len} bytes are more than the device's largest allocation of {max_block}; if your \
             kernels are built for larger buffers, set {RELAXED_LIMITS_VARIABLE}=1 or the option \
             `relaxed_limits`"
        );
        Err(ProviderError::new(ErrorKind::InvalidArgument, message))
    }

    fn alloc_native(&self, len: usize, align: usize) -> Result<usize> {
        self.check_size(len)?;
        let (api, context) = (self.target.context.api(), self.target.context.native.handle);
        let device = self.target.device();
        let relaxed =
            self.relaxed_limits_type.filter(|_| len > device.max_allocation).map(|stype| {
                api::ze_relaxed_allocation_limits_exp_desc_t {
                    stype,
                    pNext: Handle::NULL,
                    flags: api::ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE,
                }
            });
        let next = relaxed.as_ref().map_or(Handle::NULL, |desc| Handle::of(desc));
        let export = self.dma_bufs.as_ref().map(|dma_bufs| dma_bufs.request(next));
        let next = export.as_ref().map_or(next, |desc| Handle::of(desc));
        let (device_flags, host_flags) = self.native_flags();
        let on_device = api::ze_device_mem_alloc_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
            pNext: next,
            flags: device_flags,
            ordinal: 0,
        };
        let on_host = api::ze_host_mem_alloc_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC,
            pNext: if self.info.kind == MemoryKind::Host { next } else { Handle::NULL },
            flags: host_flags,
        };
        let (device, mut address) = (device.handle, Handle::NULL);
        let out = &raw mut address;
        // SAFETY: the handles are live, and the descriptors outlive the call.
        unsafe {
            match self.info.kind {
                MemoryKind::Host => call!(api, zeMemAllocHost(context, &on_host, len, align, out)),
                MemoryKind::Device => {
                    call!(api, zeMemAllocDevice(context, &on_device, len, align, device, out))
                }
                MemoryKind::Shared => call!(
                    api,
                    zeMemAllocShared(context, &on_device, &on_host, len, align, device, out)
                ),
            }
        }?;
        Ok(address.0)
    }

    /// # Safety
    ///
    /// `allocation` is a live one of this provider.
    unsafe fn prepare(&self, Allocation { address, len, .. }: Allocation) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.info.kind, self.hints()) {
                (MemoryKind::Device, _) => self.residency.apply(address, len),
                (_, Some(hints)) if self.flags.read_only => {
                    if_supported(hints.advise(address, len, Advice::ReadMostly)).map(drop)
                }
                _ => Ok(()),
            }
        }
    }
}

/// # Safety
///
/// `base` is a live pointer from [`Provider::alloc_native`] in this context.
unsafe fn free_native(context: &Context, policy: FreePolicy, base: usize) -> Result<()> {
    enter()?;
    let (api, handle) = (context.api(), context.native.handle);
    let policy = match policy {
        FreePolicy::Immediate => None,
        FreePolicy::Blocking => Some(api::ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE),
        FreePolicy::Deferred => Some(api::ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_DEFER_FREE),
    };
    let desc = policy.map(|policy| api::ze_memory_free_ext_desc_t {
        stype: api::ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC,
        pNext: Handle::NULL,
        freePolicy: policy,
    });
    // SAFETY: the caller's promise.
    context.native.driver.released(unsafe {
        match desc {
            None => call!(api, zeMemFree(handle, Handle(base))),
            Some(desc) => call!(api, zeMemFreeExt?(handle, &desc, Handle(base))),
        }
    })
}

// SAFETY: the driver's allocations are disjoint, and the CPU can reach its host and shared memory.
unsafe impl MemoryProvider for Provider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        enter()?;
        let (context, policy) = (Arc::clone(&self.target.context), self.free_policy);
        // SAFETY: it is only passed an allocation that nobody has seen.
        let free = move |base| unsafe { free_native(&context, policy, base) };
        let alloc = |len, align| self.alloc_native(len, align);
        let allocation = alloc_aligned(&self.info, size, align, alloc, free.clone())?;
        // SAFETY: it was allocated just now.
        unsafe { self.prepare(allocation) }
            .map_err(|error| error.after_freeing(move || free(allocation.handle)))?;
        Ok(allocation)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the handle of a live allocation is the driver's pointer.
        unsafe { free_native(&self.target.context, self.free_policy, allocation.handle) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self.commands.as_ref()?)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self.mapper.as_ref()?)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        let commands = self.commands.as_ref().filter(|commands| commands.has_hints())?;
        (self.info.kind == MemoryKind::Shared).then_some(commands)
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(self.handles.as_ref()?)
    }

    fn dma_bufs(&self) -> Option<&dyn DmaBufs> {
        Some(self.dma_bufs.as_ref()?)
    }
}
