//! The part of `nrt.h`, API 2.0, that the back end uses.

use std::ffi::{c_char, c_void};

use crate::backends::driver::{Handle, c_constants, c_functions, c_structs};
use crate::traits::{ErrorKind, ProviderError, Result};

c_constants! {
    const NRT_SUCCESS: i32 = 0;
    const NRT_INVALID: i32 = 2;
    const NRT_RESOURCE: i32 = 4;
    const NRT_HW_ERROR: i32 = 6;
    const NRT_FAIL_HOST_MEM_ALLOC: i32 = 11;
    const NRT_UNINITIALIZED: i32 = 13;
    const NRT_CLOSED: i32 = 14;
    const NRT_EXEC_UNIT_UNRECOVERABLE: i32 = 101;
    const NRT_FRAMEWORK_TYPE_NO_FW: i32 = 1;
    const NRT_TENSOR_PLACEMENT_DEVICE: i32 = 0;
}

c_structs! {
    struct nrt_vnc_memory_stats_t { bytes_used: usize, bytes_limit: usize }
}

c_functions! {
    struct Api {
        required {
            fn nrt_init(framework: i32, version: *const c_char, fal_version: *const c_char) -> i32;
            fn nrt_tensor_allocate(
                placement: i32, core: i32, size: usize, name: *const c_char, tensor: *mut Handle,
            ) -> i32;
            fn nrt_tensor_free(tensor: *mut Handle);
            fn nrt_tensor_get_va(tensor: Handle) -> Handle;
        }
        optional {
            fn nrt_get_visible_vnc_count(count: *mut u32) -> i32;
            fn nrt_get_visible_nc_count(count: *mut u32) -> i32;
            fn nrt_get_vnc_memory_stats(
                core: u32, stats: *mut nrt_vnc_memory_stats_t, size_in: usize, size_out: *mut usize,
            ) -> i32;
            fn nrt_tensor_read(tensor: Handle, dst: *mut c_void, offset: usize, size: usize) -> i32;
            fn nrt_tensor_write(
                tensor: Handle, src: *const c_void, offset: usize, size: usize,
            ) -> i32;
            fn nrt_tensor_memset(tensor: Handle, offset: u64, value: i32, size: usize) -> i32;
            fn nrt_tensor_copy(
                src: Handle, src_offset: usize, dst: Handle, dst_offset: usize, size: usize,
            ) -> i32;
            fn nrt_get_dmabuf_fd(address: u64, size: u64, descriptor: *mut i32) -> i32;
        }
    }
}

pub(crate) fn check(call: &str, status: i32) -> Result<()> {
    let (kind, text) = match status {
        NRT_SUCCESS => return Ok(()),
        NRT_INVALID => (ErrorKind::InvalidArgument, "an argument is refused"),
        NRT_RESOURCE => (ErrorKind::OutOfMemory, "the allocation failed"),
        NRT_FAIL_HOST_MEM_ALLOC => (ErrorKind::OutOfMemory, "host memory is full"),
        NRT_HW_ERROR => (ErrorKind::DeviceLost, "hardware error"),
        NRT_EXEC_UNIT_UNRECOVERABLE => (ErrorKind::DeviceLost, "an execution unit has failed"),
        NRT_UNINITIALIZED => (ErrorKind::Unavailable, "the runtime is not initialised"),
        NRT_CLOSED => (ErrorKind::Unavailable, "the runtime is closed"),
        _ => (ErrorKind::Driver, "failed"),
    };
    Err(ProviderError::new(kind, format!("{call}: {text}")).with_code(status))
}

/// What the back end declares.
#[cfg(feature = "abi")]
pub fn declarations() -> crate::backends::abi::Declarations {
    crate::backends::abi::Declarations {
        constants: constants(),
        layouts: layouts(),
        functions: Api::functions(),
    }
}
