//! Loading OpenCL, and finding the devices that have unified shared memory.

use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};

use parking_lot::Mutex;

use super::OpenClOptions;
use super::api::{self, Api, Usm, check};
use crate::backends::driver::{Deferred, ForkGuard, Handle, Library, Symbols, text_in};
use crate::traits::{DeviceInfo, ErrorKind, MemoryKind, NoCancel, ProviderError, Result};

const EXTENSION: &str = "cl_intel_unified_shared_memory";

pub(super) static FORK: ForkGuard = ForkGuard::new("OpenCL");
pub(super) static DEFERRED: Deferred = Deferred::new();

/// Comes before the driver calls of every operation.
pub(super) fn enter() -> Result<()> {
    FORK.check()?;
    DEFERRED.run_pending();
    Ok(())
}

pub(super) fn load(options: &OpenClOptions) -> Result<Api> {
    // SAFETY: the library is the ICD loader, or the user has vouched for it.
    let api = unsafe { Api::load(&Library::load(&[&options.library])?) }?;
    enter().map(|()| api)
}

/// One platform, with the devices in use.
pub(super) struct Platform {
    pub(super) api: Api,
    pub(super) usm: Usm,
    pub(super) handle: Handle,
    pub(super) devices: Vec<Device>,
}

impl Platform {
    /// The `index`th platform, or else the first with an accelerator, or else with any device.
    pub(super) fn find(api: Api, index: Option<usize>) -> Result<Self> {
        // While one thread makes PoCL find its devices, it tells the others that it has none.
        static ENUMERATING: Mutex<()> = Mutex::new(());
        let (_alone, _no_cancel) = (ENUMERATING.lock(), NoCancel::enter());
        // SAFETY: `handles` passes matching capacities and buffers.
        let platforms = handles("clGetPlatformIDs", |capacity, out, count| unsafe {
            (api.clGetPlatformIDs)(capacity, out, count)
        })?;
        let (mut usable, mut reasons) = (Vec::new(), Vec::new());
        for (number, platform) in platforms.iter().enumerate() {
            if index.is_none_or(|index| index == number) {
                // SAFETY: the loader has just named the platform.
                match unsafe { Self::with_usm_devices(api, *platform) } {
                    Ok(platform) => usable.push(platform),
                    Err(error) => reasons.push(format!("; platform {number}: {}", error.message())),
                }
            }
        }
        let has_accelerator = |one: &Self| one.devices.iter().any(|one| one.info.is_accelerator);
        usable.into_iter().min_by_key(|platform| !has_accelerator(platform)).ok_or_else(|| {
            let place = index.map_or("any".to_owned(), |index| format!("number {index}"));
            let (count, reasons) = (platforms.len(), reasons.concat());
            let message = format!("no usable device in {place} of {count} platforms{reasons}");
            ProviderError::new(ErrorKind::Unavailable, message)
        })
    }

    /// # Safety
    ///
    /// `platform` is one of `api`.
    unsafe fn with_usm_devices(api: Api, platform: Handle) -> Result<Self> {
        // SAFETY: the caller's promise, and the platform names the devices.
        unsafe {
            let mut devices = handles("clGetDeviceIDs", |capacity, out, count| {
                (api.clGetDeviceIDs)(platform, api::CL_DEVICE_TYPE_ALL, capacity, out, count)
            })?;
            devices.retain(|device| Query { api: &api, device: *device }.has_usm() == Ok(true));
            Self::describe(api, &devices)
        }
    }

    /// # Safety
    ///
    /// The handles are devices of one platform of `api`.
    pub(super) unsafe fn describe(api: Api, devices: &[Handle]) -> Result<Self> {
        let _no_cancel = NoCancel::enter();
        let queries: Vec<_> = devices.iter().map(|&device| Query { api: &api, device }).collect();
        let first = queries.first().ok_or_else(no_extension)?;
        let handle = first.value(api::CL_DEVICE_PLATFORM)?;
        let devices = queries.iter().map(Query::describe).collect::<Result<_>>()?;
        // SAFETY: the platform has the extension, and is never unloaded.
        let usm = unsafe { Usm::load(&Extensions { api: &api, platform: handle }) }?;
        Ok(Self { api, usm, handle, devices })
    }
}

fn no_extension() -> ProviderError {
    ProviderError::new(ErrorKind::Unavailable, format!("no device has {EXTENSION}"))
}

fn handles(call: &str, list: impl Fn(u32, *mut Handle, *mut u32) -> i32) -> Result<Vec<Handle>> {
    let mut count = 0;
    check(call, list(0, null_mut(), &raw mut count))?;
    let mut handles = vec![Handle::NULL; count as usize];
    if count != 0 {
        check(call, list(count, handles.as_mut_ptr(), null_mut()))?;
    }
    Ok(handles)
}

/// The extension functions of a valid platform.
struct Extensions<'a> {
    api: &'a Api,
    platform: Handle,
}

impl Symbols for Extensions<'_> {
    fn find(&self, name: &str) -> Option<NonNull<c_void>> {
        let (name, find) =
            (CString::new(name).ok()?, self.api.clGetExtensionFunctionAddressForPlatform);
        // SAFETY: the platform is valid, and the name is a C string.
        NonNull::new(unsafe { find(self.platform, name.as_ptr()) })
    }

    fn missing(&self, name: &str) -> ProviderError {
        ProviderError::new(ErrorKind::Unavailable, format!("the platform has no {name}"))
    }
}

pub(super) struct Device {
    pub(super) handle: Handle,
    pub(super) info: DeviceInfo,
    pub(super) driver_version: Option<String>,
    pub(super) kinds: Vec<MemoryKind>,
    pub(super) total_memory: usize,
    pub(super) max_allocation: usize,
    pub(super) cache_line: usize,
    /// The size of the largest data type, which bounds alignments and fill patterns.
    pub(super) largest_type: usize,
    pub(super) has_out_of_order_queues: bool,
}

/// The properties of a valid device.
struct Query<'a> {
    api: &'a Api,
    device: Handle,
}

impl Query<'_> {
    /// # Safety
    ///
    /// `value` is null or has room for `capacity` bytes, and `size` is null or writable.
    unsafe fn get(
        &self,
        name: u32,
        capacity: usize,
        value: *mut c_void,
        size: *mut usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let status =
            unsafe { (self.api.clGetDeviceInfo)(self.device, name, capacity, value, size) };
        check("clGetDeviceInfo", status)
    }

    fn value<T: Default>(&self, name: u32) -> Result<T> {
        // SAFETY: `query` passes a matching capacity and buffer.
        api::query(|capacity, value| unsafe { self.get(name, capacity, value, null_mut()) })
    }

    fn bytes(&self, name: u32) -> Result<usize> {
        Ok(usize::try_from(self.value::<u64>(name)?).unwrap_or(usize::MAX))
    }

    fn text(&self, name: u32) -> Result<String> {
        let mut size = 0;
        // SAFETY: the buffer has the size that is passed with it.
        unsafe {
            self.get(name, 0, null_mut(), &raw mut size)?;
            let mut text = vec![0_u8; size];
            self.get(name, size, text.as_mut_ptr().cast(), null_mut())?;
            Ok(text_in(&text))
        }
    }

    fn has_usm(&self) -> Result<bool> {
        Ok(self.text(api::CL_DEVICE_EXTENSIONS)?.split_whitespace().any(|name| name == EXTENSION))
    }

    fn describe(&self) -> Result<Device> {
        if !self.has_usm()? {
            return Err(no_extension());
        }
        let mut kinds = Vec::new();
        for (kind, name) in [
            (MemoryKind::Host, api::CL_DEVICE_HOST_MEM_CAPABILITIES_INTEL),
            (MemoryKind::Device, api::CL_DEVICE_DEVICE_MEM_CAPABILITIES_INTEL),
            (MemoryKind::Shared, api::CL_DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL),
        ] {
            if self.value::<u64>(name)? & api::CL_UNIFIED_SHARED_MEMORY_ACCESS_INTEL != 0 {
                kinds.push(kind);
            }
        }
        let is_accelerator = self.value::<u64>(api::CL_DEVICE_TYPE)? & api::CL_DEVICE_TYPE_CPU == 0;
        let cache_line: u32 = self.value(api::CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE)?;
        let queues: u64 = self.value(api::CL_DEVICE_QUEUE_PROPERTIES)?;
        Ok(Device {
            handle: self.device,
            info: DeviceInfo::new(self.text(api::CL_DEVICE_NAME)?, self.device.0, is_accelerator),
            driver_version: self.text(api::CL_DRIVER_VERSION).ok(),
            kinds,
            total_memory: self.bytes(api::CL_DEVICE_GLOBAL_MEM_SIZE)?,
            max_allocation: self.bytes(api::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
            cache_line: (cache_line as usize).clamp(64, 4096).next_power_of_two(),
            // `long16`, or `int16` in the embedded profile.
            largest_type: if self.text(api::CL_DEVICE_PROFILE)? == "FULL_PROFILE" {
                128
            } else {
                64
            },
            has_out_of_order_queues: queues & api::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0,
        })
    }
}
