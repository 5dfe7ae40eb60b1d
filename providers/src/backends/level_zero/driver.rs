//! Loading Level Zero, and asking a driver about itself and its devices.

use super::LevelZeroOptions;
use super::api::{self, Api, call, later, list};
use crate::backends::driver::{Deferred, ForkGuard, Handle, Library, if_supported, text_in};
use crate::traits::{DeviceInfo, ErrorKind, MemoryKind, ProviderError, Result};

pub(super) static FORK: ForkGuard = ForkGuard::new("Level Zero");
pub(super) static DEFERRED: Deferred = Deferred::new();

/// Comes before the driver calls of every operation.
pub(super) fn enter() -> Result<()> {
    FORK.check()?;
    DEFERRED.run_pending();
    Ok(())
}

/// The loader, which fronts every installed driver.
pub(super) struct Loader {
    library: Library,
    pub(super) api: Api,
    pub(super) later: later::Api,
}

impl Loader {
    pub(super) fn load(options: &LevelZeroOptions) -> Result<Self> {
        // SAFETY: the library is the Level Zero loader, or the user has vouched for it.
        let (api, later, library) = unsafe {
            let library = Library::load(&[&options.library])?;
            (Api::load(&library)?, later::Api::load(&library)?, library)
        };
        enter()?;
        Ok(Self { library, api, later })
    }

    /// Initialises the GPU drivers, and returns the `index`th, or else the first with a device.
    pub(super) fn find_driver(&self, index: Option<usize>) -> Result<Driver> {
        let name = self.library.name();
        let drivers = self.initialise().map_err(|error| {
            let message = format!("{name} found no GPU driver: {}", error.message());
            let unavailable = ProviderError::new(ErrorKind::Unavailable, message);
            error.code().into_iter().fold(unavailable, ProviderError::with_code)
        })?;
        for (_, &driver) in
            drivers.iter().enumerate().filter(|(i, _)| index.is_none_or(|n| n == *i))
        {
            // SAFETY: the loader has just named this driver and its devices.
            unsafe {
                let devices = list(Handle::NULL, |count, out| {
                    call!(self.api, zeDeviceGet(driver, count, out))
                })?;
                if !devices.is_empty() {
                    return Driver::describe(self, driver, &devices);
                }
            }
        }
        let place = index.map_or("any".to_owned(), |index| format!("number {index}"));
        let message = format!("{name} has no device in {place} of its {} drivers", drivers.len());
        Err(ProviderError::new(ErrorKind::Unavailable, message))
    }

    /// Prefers `zeInitDrivers`, as current runtimes do: the two ways should not be mixed.
    fn initialise(&self) -> Result<Vec<Handle>> {
        let mut desc = later::ze_init_driver_type_desc_t {
            stype: later::ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC,
            pNext: Handle::NULL,
            flags: later::ZE_INIT_DRIVER_TYPE_FLAG_GPU,
        };
        // SAFETY: the library is a loader, and `list` passes matching counts and buffers.
        unsafe {
            let drivers = list(Handle::NULL, |count, out| {
                call!(self.later, zeInitDrivers?(count, out, &raw mut desc))
            });
            // A new loader over an old driver answers with any of several errors, or with nothing.
            if drivers.as_ref().is_ok_and(|drivers| !drivers.is_empty()) {
                return drivers;
            }
            call!(self.api, zeInit(api::ZE_INIT_FLAG_GPU_ONLY))?;
            list(Handle::NULL, |count, out| call!(self.api, zeDriverGet(count, out)))
        }
    }
}

/// One driver, with the devices in use.
pub(super) struct Driver {
    pub(super) api: Api,
    pub(super) later: later::Api,
    pub(super) handle: Handle,
    /// The specification's version; 0 if the driver does not tell.
    pub(super) version: u32,
    extensions: Vec<String>,
    pub(super) devices: Vec<Device>,
}

impl Driver {
    /// # Safety
    ///
    /// The handles are a driver of `loader` and devices of that driver.
    pub(super) unsafe fn describe(
        loader: &Loader,
        handle: Handle,
        devices: &[Handle],
    ) -> Result<Self> {
        let (api, later, mut version) = (loader.api, loader.later, 0);
        // SAFETY: the caller vouches for the handles.
        unsafe {
            if_supported(call!(api, zeDriverGetApiVersion?(handle, &raw mut version)))?;
            let extensions = if_supported(list(Default::default(), |count, out| {
                call!(api, zeDriverGetExtensionProperties?(handle, count, out))
            }))?;
            let extensions = extensions.iter().flatten().map(|one| text_in(&one.name)).collect();
            let devices = devices.iter().map(|device| Device::describe(&api, *device));
            Ok(Self {
                api,
                later,
                handle,
                version,
                extensions,
                devices: devices.collect::<Result<_>>()?,
            })
        }
    }

    pub(super) fn has_extension(&self, name: &str) -> bool {
        self.extensions.iter().any(|extension| extension == name)
    }

    /// The `stype` of the descriptor that lifts the size limit, if the driver has one.
    pub(super) fn relaxed_limits_type(&self) -> Option<u32> {
        if self.has_extension("ZE_extension_relaxed_allocation_limits") {
            return Some(later::ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXT_DESC);
        }
        self.has_extension("ZE_experimental_relaxed_allocation_limits")
            .then_some(api::ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC)
    }

    pub(super) fn free_memory(&self, device: &Device) -> Result<Option<usize>> {
        if !self.has_extension("ZE_extension_device_usablemem_size_properties") {
            return Ok(None);
        }
        let mut usable = later::ze_device_usablemem_size_ext_properties_t {
            stype: later::ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES,
            ..Default::default()
        };
        // SAFETY: the device is this driver's, which knows the chained struct.
        unsafe { properties(&self.api, device.handle, Handle::of(&raw mut usable)) }?;
        Ok(Some(bytes(usable.currUsableMemSize)))
    }

    /// The outcome of giving something back, which has succeeded if the driver has shut down.
    pub(super) fn released(&self, outcome: Result<()>) -> Result<()> {
        let code = outcome.as_ref().err().and_then(ProviderError::code);
        let has_shut_down = match code.and_then(|code| u32::try_from(code).ok()) {
            Some(api::ZE_RESULT_ERROR_UNINITIALIZED) => true,
            // It stands for a shutdown only if even a plain query fails.
            Some(api::ZE_RESULT_ERROR_UNKNOWN) => self.devices.iter().all(|device| {
                // SAFETY: the device is this driver's.
                unsafe { properties(&self.api, device.handle, Handle::NULL) }.is_err()
            }),
            _ => false,
        };
        if has_shut_down { Ok(()) } else { outcome }
    }
}

pub(super) struct Device {
    pub(super) handle: Handle,
    pub(super) info: DeviceInfo,
    pub(super) kinds: Vec<MemoryKind>,
    pub(super) total_memory: Option<usize>,
    pub(super) max_allocation: usize,
    /// The group of queues that runs kernels, copies and fills.
    pub(super) queue_group: u32,
    pub(super) max_pattern: usize,
}

impl Device {
    /// # Safety
    ///
    /// `handle` is a device of `api`.
    unsafe fn describe(api: &Api, handle: Handle) -> Result<Self> {
        let blank_memory = api::ze_device_memory_properties_t {
            stype: api::ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES,
            ..Default::default()
        };
        let blank_group = api::ze_command_queue_group_properties_t {
            stype: api::ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES,
            ..Default::default()
        };
        let mut access = api::ze_device_memory_access_properties_t {
            stype: api::ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES,
            ..Default::default()
        };
        // SAFETY: the caller vouches for the device, and each struct names its type.
        let (properties, memories, groups, has_access) = unsafe {
            (
                properties(api, handle, Handle::NULL)?,
                if_supported(list(blank_memory, |count, out| {
                    call!(api, zeDeviceGetMemoryProperties?(handle, count, out))
                }))?,
                if_supported(list(blank_group, |count, out| {
                    call!(api, zeDeviceGetCommandQueueGroupProperties?(handle, count, out))
                }))?,
                if_supported(call!(
                    api,
                    zeDeviceGetMemoryAccessProperties?(handle, &raw mut access)
                ))?,
            )
        };
        let has_kind = |kind: &MemoryKind| {
            let capabilities = match kind {
                MemoryKind::Host => access.hostAllocCapabilities,
                MemoryKind::Device => access.deviceAllocCapabilities,
                MemoryKind::Shared => access.sharedSingleDeviceAllocCapabilities,
            };
            has_access.is_none() || capabilities & api::ZE_MEMORY_ACCESS_CAP_FLAG_RW != 0
        };
        let (queue_group, max_pattern) = (0..)
            .zip(groups.iter().flatten())
            .find(|(_, group)| group.flags & api::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0)
            .map_or((0, 1), |(ordinal, group)| (ordinal, group.maxMemoryFillPatternSize));
        let sizes = memories.iter().flatten().map(|memory| bytes(memory.totalSize));
        let is_accelerator = properties.r#type != api::ZE_DEVICE_TYPE_CPU;
        Ok(Self {
            handle,
            info: DeviceInfo::new(text_in(&properties.name), handle.0, is_accelerator),
            kinds: MemoryKind::ALL.into_iter().filter(has_kind).collect(),
            total_memory: sizes.reduce(usize::saturating_add).filter(|total| *total != 0),
            max_allocation: bytes(properties.maxMemAllocSize),
            queue_group,
            max_pattern,
        })
    }
}

/// # Safety
///
/// `device` is one of `api`, and `next` is null or a struct that may be chained.
pub(super) unsafe fn properties(
    api: &Api,
    device: Handle,
    next: Handle,
) -> Result<api::ze_device_properties_t> {
    let mut properties = api::ze_device_properties_t {
        stype: api::ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES,
        pNext: next,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe { call!(api, zeDeviceGetProperties(device, &raw mut properties)) }?;
    Ok(properties)
}

fn bytes(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}
