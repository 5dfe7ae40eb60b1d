//! Providers written in C.

mod adapter;

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use crate::argument::{Growable, array, output_handle};
use crate::context::{AnyBackend, usmpool_context};
use crate::memory::{usmpool_flags, usmpool_kind};
use crate::result::usmpool_result;

/// A source of one kind of memory on one device. Only `kind`, `alloc` and `free` are required.
///
/// The functions get `user_data` first, may run on several threads at once, and return a result
/// code. USMPOOL_ERROR_OUT_OF_MEMORY makes the pool give back idle memory and try again.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_provider_desc {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The CPU must be able to reach host and shared memory. It never touches device memory.
    pub kind: usmpool_kind,
    /// The device's number, or 0 for host memory.
    pub device: u32,
    /// Passed to the functions.
    pub user_data: *mut c_void,
    /// Allocates `size` bytes, a multiple of `page_size`, at a power-of-two `align` from
    /// `alignment` to `max_alignment`. `flags` are hints. It may store anything in `*cookie`.
    pub alloc: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            size: usize,
            align: usize,
            flags: usmpool_flags,
            ptr: *mut *mut c_void,
            cookie: *mut *mut c_void,
        ) -> usmpool_result,
    >,
    /// Takes back a whole allocation, with its size and cookie. After an error it stays allocated.
    pub free: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            ptr: *mut c_void,
            size: usize,
            cookie: *mut c_void,
        ) -> usmpool_result,
    >,
    /// Runs once, when the context and all that was made from it have gone.
    pub destroy: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
    /// A name for error messages, which is copied.
    pub name: *const c_char,
    /// The alignment that every allocation has: a power of two, by default 16.
    pub alignment: usize,
    /// The most that `alloc` can align to, by default `alignment`. The pool pads to get more.
    pub max_alignment: usize,
    /// The unit of allocations: a power of two, by default `alignment`.
    pub page_size: usize,
    /// No two blocks share a line of this size: a power of two, by default 64.
    pub cache_line: usize,
    /// The largest single allocation, if there is one.
    pub max_allocation: usize,
    /// The size of the memory, if it is known. A limit in percent needs it.
    pub total_memory: usize,
    /// Copies host bytes into any part of an allocation. Give both `write` and `read` or neither.
    /// Without them, device memory cannot be copied, filled or zeroed.
    pub write: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            dst: *mut c_void,
            src: *const c_void,
            size: usize,
        ) -> usmpool_result,
    >,
    /// Copies any part of an allocation to host bytes.
    pub read: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            dst: *mut c_void,
            src: *const c_void,
            size: usize,
        ) -> usmpool_result,
    >,
    /// Copies between this provider's memory and that of any provider of the context, either way.
    /// Without it, or after USMPOOL_ERROR_UNSUPPORTED, the copy goes through `read` and `write`.
    pub copy: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            dst: *mut c_void,
            src: *const c_void,
            size: usize,
        ) -> usmpool_result,
    >,
}

// SAFETY: it starts with its size, its two 32-bit fields are neighbours, and zero is valid in all.
unsafe impl Growable for usmpool_provider_desc {}

/// Makes a context whose back end is these providers: at most one for each kind and device, with
/// no gap in the devices' numbers. Their live allocations must never overlap. The structs are
/// copied. If this fails, no provider's function has been called, not even `destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_context_from_providers(
    providers: *const *const usmpool_provider_desc,
    count: usize,
    out: *mut *mut usmpool_context,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the providers.
    unsafe {
        output_handle(out, || {
            let backend = adapter::CustomBackend::new(array(providers, count, "providers")?)?;
            usmpool_context::new(AnyBackend::Other(Arc::new(backend)), &[])
        })
    }
}
