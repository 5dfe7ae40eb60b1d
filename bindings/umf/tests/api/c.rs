//! The functions under test, and shorter ways to call the commonest.

use std::ffi::{CStr, CString, c_char, c_void};

pub(crate) const OUT_OF_HOST_MEMORY: i32 = 1;
pub(crate) const PROVIDER_SPECIFIC: i32 = 2;
pub(crate) const INVALID_ARGUMENT: i32 = 3;
pub(crate) const INVALID_ALIGNMENT: i32 = 4;
pub(crate) const NOT_SUPPORTED: i32 = 5;
pub(crate) const INVALID_CTL_PATH: i32 = 9;

pub(crate) const OWN_PROVIDER: u32 = 1;
pub(crate) const DISABLE_TRACKING: u32 = 2;

pub(crate) const POOL: i32 = 1;
pub(crate) const BASE_ADDRESS: i32 = 10;
pub(crate) const BASE_SIZE: i32 = 11;
pub(crate) const BUFFER_ID: i32 = 12;
pub(crate) const POINTER_TYPE: i32 = 20;
pub(crate) const CONTEXT: i32 = 21;
pub(crate) const DEVICE: i32 = 22;

/// A version, and then the functions.
pub(crate) type Table = *const usize;

unsafe extern "C" {
    pub(crate) fn umfPoolCreate(
        ops: Table,
        provider: usize,
        params: usize,
        flags: u32,
        out: *mut usize,
    ) -> i32;
    pub(crate) fn umfPoolDestroy(pool: usize) -> i32;
    pub(crate) fn umfPoolMalloc(pool: usize, size: usize) -> usize;
    pub(crate) fn umfPoolAlignedMalloc(pool: usize, size: usize, align: usize) -> usize;
    pub(crate) fn umfPoolCalloc(pool: usize, count: usize, size: usize) -> usize;
    pub(crate) fn umfPoolRealloc(pool: usize, address: usize, size: usize) -> usize;
    pub(crate) fn umfPoolMallocUsableSize(pool: usize, address: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolFree(pool: usize, address: usize) -> i32;
    pub(crate) fn umfFree(address: usize) -> i32;
    pub(crate) fn umfPoolByPtr(address: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolGetLastAllocationError(pool: usize) -> i32;
    pub(crate) fn umfPoolGetMemoryProvider(pool: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolGetName(pool: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolSetTag(pool: usize, tag: usize, old: *mut usize) -> i32;
    pub(crate) fn umfPoolGetTag(pool: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolTrimMemory(pool: usize, keep: usize) -> i32;
    pub(crate) fn umfPoolGetIPCHandleSize(pool: usize, out: *mut usize) -> i32;
    pub(crate) fn umfPoolGetIPCHandler(pool: usize, out: *mut usize) -> i32;
    pub(crate) fn umfGetIPCHandle(address: usize, out: *mut usize, size: *mut usize) -> i32;
    pub(crate) fn umfPutIPCHandle(handle: usize) -> i32;
    pub(crate) fn umfOpenIPCHandle(handler: usize, handle: *const u8, out: *mut usize) -> i32;
    pub(crate) fn umfCloseIPCHandle(address: usize) -> i32;
    pub(crate) fn umfMemoryProviderGetIPCHandleSize(provider: usize, out: *mut usize) -> i32;
    pub(crate) fn umfMemoryProviderGetIPCHandle(
        provider: usize,
        address: usize,
        size: usize,
        out: *mut u8,
    ) -> i32;
    pub(crate) fn umfMemoryProviderPutIPCHandle(provider: usize, handle: *const u8) -> i32;
    pub(crate) fn umfMemoryProviderOpenIPCHandle(
        provider: usize,
        handle: *const u8,
        out: *mut usize,
    ) -> i32;
    pub(crate) fn umfMemoryProviderCloseIPCHandle(
        provider: usize,
        address: usize,
        size: usize,
    ) -> i32;
    pub(crate) fn umfGetMemoryPropertiesHandle(address: usize, out: *mut usize) -> i32;
    pub(crate) fn umfGetMemoryProperty(handle: usize, id: i32, out: *mut usize, room: usize)
    -> i32;
    pub(crate) fn umfMemoryProviderCreate(ops: Table, params: usize, out: *mut usize) -> i32;
    pub(crate) fn umfMemoryProviderDestroy(provider: usize) -> i32;
    pub(crate) fn umfMemoryProviderAlloc(
        provider: usize,
        size: usize,
        align: usize,
        out: *mut usize,
    ) -> i32;
    pub(crate) fn umfMemoryProviderFree(provider: usize, address: usize, size: usize) -> i32;
    pub(crate) fn umfMemoryProviderAllocationSplit(
        provider: usize,
        base: usize,
        total: usize,
        first: usize,
    ) -> i32;
    pub(crate) fn umfMemoryProviderAllocationMerge(
        provider: usize,
        low: usize,
        high: usize,
        total: usize,
    ) -> i32;
    pub(crate) fn umfMemoryProviderPurgeLazy(provider: usize, address: usize, size: usize) -> i32;
    pub(crate) fn umfMemoryProviderPurgeForce(provider: usize, address: usize, size: usize) -> i32;
    pub(crate) fn umfMemoryProviderGetLastNativeError(
        provider: usize,
        text: *mut usize,
        code: *mut i32,
    ) -> i32;
    pub(crate) fn umfGetLastFailedMemoryProvider(out: *mut usize) -> i32;
    pub(crate) fn umfDisjointPoolOps() -> Table;
    pub(crate) fn umfProxyPoolOps() -> Table;
    pub(crate) fn umfScalablePoolOps() -> Table;
    pub(crate) fn umfDisjointPoolParamsCreate(out: *mut usize) -> i32;
    pub(crate) fn umfDisjointPoolParamsDestroy(params: usize) -> i32;
    pub(crate) fn umfDisjointPoolParamsSetName(params: usize, name: *const c_char) -> i32;
    pub(crate) fn umfDisjointPoolParamsSetTrace(params: usize, level: i32) -> i32;
    pub(crate) fn umfDisjointPoolParamsSetMinBucketSize(params: usize, size: usize) -> i32;
    pub(crate) fn umfDisjointPoolParamsSetSharedLimits(params: usize, limits: usize) -> i32;
    pub(crate) fn umfDisjointPoolSharedLimitsCreate(bytes: usize, out: *mut usize) -> i32;
    pub(crate) fn umfDisjointPoolSharedLimitsDestroy(limits: usize) -> i32;
    pub(crate) fn umfScalablePoolParamsCreate(out: *mut usize) -> i32;
    pub(crate) fn umfScalablePoolParamsSetGranularity(params: usize, size: usize) -> i32;
    pub(crate) fn umfScalablePoolParamsSetKeepAllMemory(params: usize, keep: bool) -> i32;
    pub(crate) fn umfOsMemoryProviderOps() -> Table;
    pub(crate) fn umfOsMemoryProviderParamsCreate(out: *mut usize) -> i32;
    pub(crate) fn umfOsMemoryProviderParamsSetProtection(params: usize, flags: u32) -> i32;
    pub(crate) fn umfOsMemoryProviderParamsSetVisibility(params: usize, visibility: i32) -> i32;
    pub(crate) fn umfOsMemoryProviderParamsSetNumaMode(params: usize, mode: i32) -> i32;
    pub(crate) fn umfOsMemoryProviderParamsSetNumaList(
        params: usize,
        nodes: *const u32,
        count: u32,
    ) -> i32;
    pub(crate) fn umfFileMemoryProviderOps() -> Table;
    pub(crate) fn umfFileMemoryProviderParamsCreate(path: *const c_char, out: *mut usize) -> i32;
    pub(crate) fn umfFileMemoryProviderParamsSetVisibility(params: usize, visibility: i32) -> i32;
    pub(crate) fn umfFixedMemoryProviderOps() -> Table;
    pub(crate) fn umfFixedMemoryProviderParamsCreate(
        address: usize,
        size: usize,
        out: *mut usize,
    ) -> i32;
    pub(crate) fn umfCUDAMemoryProviderOps() -> Table;
    pub(crate) fn umfCUDAMemoryProviderParamsCreate(out: *mut usize) -> i32;
    pub(crate) fn umfCUDAMemoryProviderParamsSetContext(params: usize, context: usize) -> i32;
    pub(crate) fn umfCUDAMemoryProviderParamsSetDevice(params: usize, device: i32) -> i32;
    pub(crate) fn umfCUDAMemoryProviderParamsSetMemoryType(params: usize, kind: i32) -> i32;
    pub(crate) fn umfCUDAMemoryProviderParamsSetAllocFlags(params: usize, flags: u32) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderOps() -> Table;
    pub(crate) fn umfLevelZeroMemoryProviderParamsCreate(out: *mut usize) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderParamsSetContext(params: usize, context: usize) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderParamsSetDevice(params: usize, device: usize) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderParamsSetMemoryType(params: usize, kind: i32) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderParamsSetFreePolicy(params: usize, policy: i32) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderParamsSetResidentDevices(
        params: usize,
        devices: *const usize,
        count: u32,
    ) -> i32;
    pub(crate) fn umfLevelZeroMemoryProviderResidentDeviceChange(
        provider: usize,
        device: usize,
        add: bool,
    ) -> i32;
    pub(crate) fn umfMemspaceHostAllGet() -> usize;
    pub(crate) fn umfMemspaceHighestCapacityGet() -> usize;
    pub(crate) fn umfMemspaceMemtargetNum(memspace: usize) -> usize;
    pub(crate) fn umfCtlGet(path: *const c_char, value: *mut c_void, size: usize, ...) -> i32;
    pub(crate) fn umfCtlSet(path: *const c_char, value: *const c_void, size: usize, ...) -> i32;
    pub(crate) fn umfCtlExec(path: *const c_char, value: *mut c_void, size: usize, ...) -> i32;
}

#[track_caller]
pub(crate) fn ok(status: i32) {
    assert_eq!(status, 0);
}

/// What a call writes to its last argument, or its error.
pub(crate) fn get(call: impl FnOnce(*mut usize) -> i32) -> Result<usize, i32> {
    let mut value = 0;
    match call(&raw mut value) {
        0 => Ok(value),
        status => Err(status),
    }
}

#[track_caller]
pub(crate) fn new_provider(ops: Table, params: usize) -> usize {
    get(|out| unsafe { umfMemoryProviderCreate(ops, params, out) }).unwrap()
}

pub(crate) fn os_provider() -> usize {
    let params = get(|out| unsafe { umfOsMemoryProviderParamsCreate(out) }).unwrap();
    new_provider(unsafe { umfOsMemoryProviderOps() }, params)
}

pub(crate) fn fixed_provider(address: usize, len: usize) -> usize {
    let params = get(|out| unsafe { umfFixedMemoryProviderParamsCreate(address, len, out) });
    new_provider(unsafe { umfFixedMemoryProviderOps() }, params.unwrap())
}

pub(crate) fn provider_alloc(provider: usize, size: usize) -> Result<usize, i32> {
    get(|out| unsafe { umfMemoryProviderAlloc(provider, size, 0, out) })
}

/// The native error code of the provider that failed last.
pub(crate) fn native_error() -> i32 {
    let (mut text, mut code) = (0, 0);
    let provider = get(|out| unsafe { umfGetLastFailedMemoryProvider(out) }).unwrap();
    ok(unsafe { umfMemoryProviderGetLastNativeError(provider, &mut text, &mut code) });
    assert!(!unsafe { CStr::from_ptr(text as *const c_char) }.is_empty());
    code
}

pub(crate) fn disjoint_params(name: &CStr) -> usize {
    let params = get(|out| unsafe { umfDisjointPoolParamsCreate(out) }).unwrap();
    ok(unsafe { umfDisjointPoolParamsSetName(params, name.as_ptr()) });
    params
}

pub(crate) fn owner(address: usize) -> Result<Pool, i32> {
    get(|out| unsafe { umfPoolByPtr(address, out) }).map(Pool)
}

pub(crate) fn property(address: usize, id: i32) -> Result<usize, i32> {
    let handle = get(|out| unsafe { umfGetMemoryPropertiesHandle(address, out) })?;
    get(|out| unsafe { umfGetMemoryProperty(handle, id, out, 8) })
}

/// Reads a `size_t`. The path has at most one wildcard.
pub(crate) fn read(path: &str, wildcard: usize) -> Result<usize, i32> {
    let path = CString::new(path).unwrap();
    get(|out| unsafe { umfCtlGet(path.as_ptr(), out.cast(), 8, wildcard) })
}

pub(crate) fn bytes<'a>(address: usize, len: usize) -> &'a mut [u8] {
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pool(pub(crate) usize);

impl Pool {
    pub(crate) fn new(ops: Table, provider: usize, params: usize, flags: u32) -> Result<Self, i32> {
        get(|out| unsafe { umfPoolCreate(ops, provider, params, flags, out) }).map(Self)
    }

    pub(crate) fn named(provider: usize, name: &CStr) -> Result<Self, i32> {
        let params = disjoint_params(name);
        let pool = Self::new(unsafe { umfDisjointPoolOps() }, provider, params, 0);
        ok(unsafe { umfDisjointPoolParamsDestroy(params) });
        pool
    }

    pub(crate) fn disjoint(provider: usize) -> Self {
        Self::new(unsafe { umfDisjointPoolOps() }, provider, 0, 0).unwrap()
    }

    pub(crate) fn proxy(provider: usize) -> Self {
        Self::new(unsafe { umfProxyPoolOps() }, provider, 0, 0).unwrap()
    }

    /// An allocation's address, or the last error.
    pub(crate) fn outcome(self, address: usize) -> Result<usize, i32> {
        if address == 0 {
            Err(unsafe { umfPoolGetLastAllocationError(self.0) })
        } else {
            Ok(address)
        }
    }

    pub(crate) fn alloc(self, size: usize) -> Result<usize, i32> {
        self.outcome(unsafe { umfPoolMalloc(self.0, size) })
    }

    pub(crate) fn aligned(self, size: usize, align: usize) -> Result<usize, i32> {
        self.outcome(unsafe { umfPoolAlignedMalloc(self.0, size, align) })
    }

    pub(crate) fn calloc(self, count: usize, size: usize) -> Result<usize, i32> {
        self.outcome(unsafe { umfPoolCalloc(self.0, count, size) })
    }

    pub(crate) fn usable(self, address: usize) -> Result<usize, i32> {
        get(|out| unsafe { umfPoolMallocUsableSize(self.0, address, out) })
    }

    pub(crate) fn free(self, address: usize) -> i32 {
        unsafe { umfPoolFree(self.0, address) }
    }

    /// Allocates a block and frees it.
    #[track_caller]
    pub(crate) fn cycle(self, size: usize) {
        ok(self.free(self.alloc(size).unwrap()));
    }

    pub(crate) fn read(self, node: &str) -> Result<usize, i32> {
        read(&format!("umf.pool.by_handle.{{}}.{node}"), self.0)
    }

    #[track_caller]
    pub(crate) fn destroy(self) {
        ok(unsafe { umfPoolDestroy(self.0) });
    }
}
