//! Finding the HIP runtime, and the calls that CUDA does not share. A device's ordinal stands in
//! for its context.

use std::ffi::{CStr, c_char};

use crate::Result;
use crate::driver::{Handle, Library, Symbols, c_constants, c_functions, optional};
use crate::gpu::api::{Status, output};
use crate::gpu::{Dialect, Driver, Feature, Loader, Vendor};

const SONAMES: [&CStr; 3] = [c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so.5"];
/// Some Python packages ship the runtime under this name alone.
const BARE_NAME: &CStr = c"libamdhip64.so";
/// As `hipRuntimeGetVersion` counts.
const ROCM_6: i32 = 60_000_000;

c_constants! {
    const hipMemcpyDefault: i32 = 4;
    const hipDeviceAttributeManagedMemory: i32 = 24;
    const hipDeviceAttributeMemoryPoolsSupported: i32 = 88;
    const hipDeviceAttributeVirtualMemoryManagementSupported: i32 = 89;
}

c_functions! {
    struct Functions {
        required {
            fn hipGetDevice(device: *mut i32) -> Status;
            fn hipSetDevice(device: i32) -> Status;
        }
        optional {
            fn hipRuntimeGetVersion(version: *mut i32) -> Status;
            fn hipGetErrorString(status: Status) -> *const c_char;
            fn hipGetLastError() -> Status;
            fn hipMemcpyAsync(
                dst: Handle, src: Handle, len: usize, kind: i32, on: Handle,
            ) -> Status;
            fn hipMemAdvise(address: Handle, len: usize, advice: i32, device: i32) -> Status;
            fn hipMemPrefetchAsync(address: Handle, len: usize, device: i32, on: Handle) -> Status;
        }
    }
}

/// Every HIP declaration, as of ROCm 6.
#[cfg(feature = "abi")]
pub fn declarations() -> crate::abi::Declarations {
    let mut all = crate::gpu::api::declarations(Dialect::Hip, constants(), Functions::functions());
    for layout in &mut all.layouts {
        layout.name = layout.name.replace("CUmem", "hipMem").leak();
        for field in &mut layout.fields {
            match field.name {
                "requestedHandleTypes" => field.name = "requestedHandleType",
                // HIP has padding where CUDA has four reserved bytes.
                "allocFlags" => field.size -= 4,
                _ => {}
            }
        }
    }
    all
}

pub(super) fn load() -> Result<&'static Driver> {
    static LOADER: Loader = Loader::new(Dialect::Hip);
    // SAFETY: a `Library` is never unloaded.
    unsafe { LOADER.load(find_library, Functions::load) }
}

/// The runtime that the process has loaded already, since two would not know each other's memory.
/// Otherwise the newest.
fn find_library() -> Result<Box<dyn Symbols>> {
    let is_loaded = |name: &&CStr| {
        // SAFETY: with this flag nothing is loaded. The handle is kept, as the library's would be.
        !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
    };
    let all = SONAMES.into_iter().chain([BARE_NAME]);
    let names = all.clone().find(is_loaded).into_iter().chain(all);
    let names: Vec<&str> = names.filter_map(|name| name.to_str().ok()).collect();
    // SAFETY: these are the runtime's names.
    Ok(Box::new(unsafe { Library::load(&names) }?))
}

impl Functions {
    fn version(&self) -> i32 {
        let mut version = 0;
        // SAFETY: it only writes the version.
        self.hipRuntimeGetVersion.map(|get| unsafe { get(&raw mut version) });
        version
    }
}

impl Vendor for Functions {
    fn explain_failure(&self, status: Status) -> *const c_char {
        // SAFETY: neither call has a precondition.
        unsafe {
            // The pool may recover, and the user's next check of a launch should not see this.
            self.hipGetLastError.map(|clear| clear());
            self.hipGetErrorString.map_or(std::ptr::null(), |explain| explain(status))
        }
    }

    fn attribute(&self, feature: Feature) -> Option<i32> {
        match feature {
            Feature::ManagedMemory => Some(hipDeviceAttributeManagedMemory),
            Feature::Hints => self.hipMemAdvise.map(|_| hipDeviceAttributeManagedMemory),
            // ROCm 5.2 has the functions, but another layout of `hipMemAllocationProp`.
            Feature::VirtualMemory if self.version() < ROCM_6 => None,
            Feature::VirtualMemory => Some(hipDeviceAttributeVirtualMemoryManagementSupported),
            Feature::AsyncAllocation => Some(hipDeviceAttributeMemoryPoolsSupported),
        }
    }

    fn retain_context(&self, device: i32) -> Result<Handle> {
        Ok(Handle(device as usize))
    }

    unsafe fn enter(&self, context: Handle) -> Result<Option<Handle>> {
        let previous = Handle(self.current_device()? as usize);
        if previous == context {
            return Ok(None);
        }
        // SAFETY: the runtime checks the ordinal.
        self.check("hipSetDevice", unsafe { (self.hipSetDevice)(context.0 as i32) })?;
        Ok(Some(previous))
    }

    fn leave(&self, previous: Handle) {
        // SAFETY: the runtime checks the ordinal.
        unsafe { (self.hipSetDevice)(previous.0 as i32) };
    }

    fn current_device(&self) -> Result<i32> {
        // SAFETY: it only writes the ordinal.
        output(|device| self.check("hipGetDevice", unsafe { (self.hipGetDevice)(device) }))
    }

    fn can_copy(&self) -> bool {
        self.hipMemcpyAsync.is_some()
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize, stream: Handle) -> Result<()> {
        let copy = optional(self.hipMemcpyAsync, "hipMemcpyAsync")?;
        // SAFETY: the caller's promise is the same.
        let status = unsafe { copy(Handle(dst), Handle(src), len, hipMemcpyDefault, stream) };
        self.check("hipMemcpyAsync", status)
    }

    unsafe fn prefetch(&self, at: usize, len: usize, place: i32, stream: Handle) -> Result<()> {
        let prefetch = optional(self.hipMemPrefetchAsync, "hipMemPrefetchAsync")?;
        // SAFETY: the caller's promise is the same.
        self.check("hipMemPrefetchAsync", unsafe { prefetch(Handle(at), len, place, stream) })
    }

    unsafe fn advise(&self, at: usize, len: usize, advice: i32, place: i32) -> Result<()> {
        let advise = optional(self.hipMemAdvise, "hipMemAdvise")?;
        // SAFETY: the caller's promise is the same.
        self.check("hipMemAdvise", unsafe { advise(Handle(at), len, advice, place) })
    }
}
