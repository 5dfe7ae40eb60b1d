//! UMF's constants and tables, which a test compares with its headers. Not a stable interface.
//!
//! Handles, and addresses that are only passed along, are integers here.

use std::ffi::c_char;

/// A `umf_result_t`.
pub(crate) type Status = i32;

/// Any but success. A `Result<(), Error>` is then a [`Status`] as it stands.
pub(crate) type Error = std::num::NonZeroI32;

macro_rules! constants {
    (
        errors { $($error:ident = $code:expr => $c_error:ident;)* }
        $($name:ident = $value:expr => $c_name:ident;)*
    ) => {
        $(pub(crate) const $error: Error = Error::new($code).unwrap();)*
        $(pub(crate) const $name: i32 = $value;)*

        /// Each constant's C name and value.
        pub const CONSTANTS: &[(&str, i32)] =
            &[$((stringify!($c_error), $code),)* $((stringify!($c_name), $name)),*];
    };
}

constants! {
    errors {
        OUT_OF_HOST_MEMORY = 1 => UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY;
        PROVIDER_SPECIFIC = 2 => UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC;
        INVALID_ARGUMENT = 3 => UMF_RESULT_ERROR_INVALID_ARGUMENT;
        INVALID_ALIGNMENT = 4 => UMF_RESULT_ERROR_INVALID_ALIGNMENT;
        NOT_SUPPORTED = 5 => UMF_RESULT_ERROR_NOT_SUPPORTED;
        USER_SPECIFIC = 6 => UMF_RESULT_ERROR_USER_SPECIFIC;
        DEPENDENCY_UNAVAILABLE = 7 => UMF_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
        INVALID_CTL_PATH = 9 => UMF_RESULT_ERROR_INVALID_CTL_PATH;
        UNKNOWN = 0x7fff_fffe => UMF_RESULT_ERROR_UNKNOWN;
    }

    VERSION = 0x1_0000 => UMF_VERSION_CURRENT;
    POOL_OPS_VERSION = 0x1_0001 => UMF_POOL_OPS_VERSION_CURRENT;
    PROVIDER_OPS_VERSION = 0x1_0002 => UMF_PROVIDER_OPS_VERSION_CURRENT;

    SUCCESS = 0 => UMF_RESULT_SUCCESS;

    OWN_PROVIDER = 1 => UMF_POOL_CREATE_FLAG_OWN_PROVIDER;
    DISABLE_TRACKING = 2 => UMF_POOL_CREATE_FLAG_DISABLE_TRACKING;

    PROPERTY_PROVIDER = 0 => UMF_MEMORY_PROPERTY_PROVIDER_HANDLE;
    PROPERTY_POOL = 1 => UMF_MEMORY_PROPERTY_POOL_HANDLE;
    PROPERTY_BASE_ADDRESS = 10 => UMF_MEMORY_PROPERTY_BASE_ADDRESS;
    PROPERTY_BASE_SIZE = 11 => UMF_MEMORY_PROPERTY_BASE_SIZE;
    PROPERTY_BUFFER_ID = 12 => UMF_MEMORY_PROPERTY_BUFFER_ID;
    PROPERTY_POINTER_TYPE = 20 => UMF_MEMORY_PROPERTY_POINTER_TYPE;
    PROPERTY_CONTEXT = 21 => UMF_MEMORY_PROPERTY_CONTEXT;
    PROPERTY_DEVICE = 22 => UMF_MEMORY_PROPERTY_DEVICE;
    PROPERTY_INVALID = -1 => UMF_MEMORY_PROPERTY_INVALID;

    MEMORY_UNKNOWN = 0 => UMF_MEMORY_TYPE_UNKNOWN;
    MEMORY_HOST = 1 => UMF_MEMORY_TYPE_HOST;
    MEMORY_DEVICE = 2 => UMF_MEMORY_TYPE_DEVICE;
    MEMORY_SHARED = 3 => UMF_MEMORY_TYPE_SHARED;

    QUERY_READ = 0 => CTL_QUERY_READ;
    QUERY_WRITE = 1 => CTL_QUERY_WRITE;
    QUERY_RUN = 2 => CTL_QUERY_RUNNABLE;
    FROM_PROGRAM = 1 => CTL_QUERY_PROGRAMMATIC;
    FROM_TEXT = 2 => CTL_QUERY_CONFIG_INPUT;

    MAP_PRIVATE = 1 => UMF_MEM_MAP_PRIVATE;
    MAP_SHARED = 2 => UMF_MEM_MAP_SHARED;
    PROTECTION_NONE = 1 => UMF_PROTECTION_NONE;
    PROTECTION_READ = 2 => UMF_PROTECTION_READ;
    PROTECTION_WRITE = 4 => UMF_PROTECTION_WRITE;
    PROTECTION_EXEC = 8 => UMF_PROTECTION_EXEC;

    NUMA_DEFAULT = 0 => UMF_NUMA_MODE_DEFAULT;
    NUMA_BIND = 1 => UMF_NUMA_MODE_BIND;
    NUMA_INTERLEAVE = 2 => UMF_NUMA_MODE_INTERLEAVE;
    NUMA_PREFERRED = 3 => UMF_NUMA_MODE_PREFERRED;
    NUMA_SPLIT = 4 => UMF_NUMA_MODE_SPLIT;
    NUMA_LOCAL = 5 => UMF_NUMA_MODE_LOCAL;

    POLICY_INTERLEAVE = 0 => UMF_MEMPOLICY_INTERLEAVE;
    POLICY_BIND = 1 => UMF_MEMPOLICY_BIND;
    POLICY_PREFERRED = 2 => UMF_MEMPOLICY_PREFERRED;
    POLICY_SPLIT = 3 => UMF_MEMPOLICY_SPLIT;
    TARGET_NUMA = 1 => UMF_MEMTARGET_TYPE_NUMA;

    FREE_AT_ONCE = 0 => UMF_LEVEL_ZERO_MEMORY_PROVIDER_FREE_POLICY_DEFAULT;
    FREE_BLOCKING = 1 => UMF_LEVEL_ZERO_MEMORY_PROVIDER_FREE_POLICY_BLOCKING_FREE;
    FREE_DEFERRED = 2 => UMF_LEVEL_ZERO_MEMORY_PROVIDER_FREE_POLICY_DEFER_FREE;

    OS_ALLOC_FAILED = 1001 => UMF_OS_RESULT_ERROR_ALLOC_FAILED;
    OS_BIND_FAILED = 1003 => UMF_OS_RESULT_ERROR_BIND_FAILED;
    OS_FREE_FAILED = 1004 => UMF_OS_RESULT_ERROR_FREE_FAILED;
    OS_PURGE_LAZY_FAILED = 1005 => UMF_OS_RESULT_ERROR_PURGE_LAZY_FAILED;
    OS_PURGE_FORCE_FAILED = 1006 => UMF_OS_RESULT_ERROR_PURGE_FORCE_FAILED;
    DEVDAX_PURGE_FAILED = 2004 => UMF_DEVDAX_RESULT_ERROR_PURGE_FORCE_FAILED;
    FILE_ALLOC_FAILED = 3001 => UMF_FILE_RESULT_ERROR_ALLOC_FAILED;
    FILE_FREE_FAILED = 3002 => UMF_FILE_RESULT_ERROR_FREE_FAILED;
    FILE_PURGE_FAILED = 3003 => UMF_FILE_RESULT_ERROR_PURGE_FORCE_FAILED;
    FIXED_PURGE_FAILED = 4001 => UMF_FIXED_RESULT_ERROR_PURGE_FORCE_FAILED;
}

/// An `ext_ctl` entry. Its last argument is a `va_list`, so only C calls it.
pub(crate) type CtlEntry = unsafe extern "C" fn();

/// A struct's C name and size, and the name and offset of each field.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize)]);

macro_rules! tables {
    ($($name:ident => $c_name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) struct $name {
                pub(crate) version: i32,
                $(pub(crate) $field: Option<$type>,)*
            }

            impl $name {
                pub(crate) const EMPTY: Self = Self { version: 0, $($field: None,)* };
            }
        )*

        /// The tables of functions.
        pub const LAYOUTS: &[Layout] = &[$((
            stringify!($c_name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field))),*],
        )),*];
    };
}

tables! {
    ProviderOps => umf_memory_provider_ops_t {
        initialize: unsafe extern "C" fn(usize, *mut usize) -> Status,
        finalize: unsafe extern "C" fn(usize) -> Status,
        alloc: unsafe extern "C" fn(usize, usize, usize, *mut usize) -> Status,
        free: unsafe extern "C" fn(usize, usize, usize) -> Status,
        get_last_native_error: unsafe extern "C" fn(usize, *mut *const c_char, *mut i32) -> Status,
        get_recommended_page_size: unsafe extern "C" fn(usize, usize, *mut usize) -> Status,
        get_min_page_size: unsafe extern "C" fn(usize, usize, *mut usize) -> Status,
        get_name: unsafe extern "C" fn(usize, *mut *const c_char) -> Status,
        ext_purge_lazy: unsafe extern "C" fn(usize, usize, usize) -> Status,
        ext_purge_force: unsafe extern "C" fn(usize, usize, usize) -> Status,
        ext_allocation_merge: unsafe extern "C" fn(usize, usize, usize, usize) -> Status,
        ext_allocation_split: unsafe extern "C" fn(usize, usize, usize, usize) -> Status,
        ext_get_ipc_handle_size: unsafe extern "C" fn(usize, *mut usize) -> Status,
        ext_get_ipc_handle: unsafe extern "C" fn(usize, usize, usize, *mut u8) -> Status,
        ext_put_ipc_handle: unsafe extern "C" fn(usize, *mut u8) -> Status,
        ext_open_ipc_handle: unsafe extern "C" fn(usize, *mut u8, *mut usize) -> Status,
        ext_close_ipc_handle: unsafe extern "C" fn(usize, usize, usize) -> Status,
        ext_ctl: CtlEntry,
        ext_get_allocation_properties: unsafe extern "C" fn(usize, usize, i32, *mut u8) -> Status,
        ext_get_allocation_properties_size: unsafe extern "C" fn(usize, i32, *mut usize) -> Status,
        get_cache_line_size: unsafe extern "C" fn(usize, *mut usize) -> Status,
    }

    PoolOps => umf_memory_pool_ops_t {
        initialize: unsafe extern "C" fn(usize, usize, *mut usize) -> Status,
        finalize: unsafe extern "C" fn(usize) -> Status,
        malloc: unsafe extern "C" fn(usize, usize) -> usize,
        calloc: unsafe extern "C" fn(usize, usize, usize) -> usize,
        realloc: unsafe extern "C" fn(usize, usize, usize) -> usize,
        aligned_malloc: unsafe extern "C" fn(usize, usize, usize) -> usize,
        malloc_usable_size: unsafe extern "C" fn(usize, usize, *mut usize) -> Status,
        free: unsafe extern "C" fn(usize, usize) -> Status,
        get_last_allocation_error: unsafe extern "C" fn(usize) -> Status,
        get_name: unsafe extern "C" fn(usize, *mut *const c_char) -> Status,
        ext_ctl: CtlEntry,
        ext_trim_memory: unsafe extern "C" fn(usize, usize) -> Status,
    }
}
