//! Reading a C caller's arguments, and writing its results.
//!
//! The functions here need each pointer to be null, or valid for what its type and count say.

use std::ffi::{CStr, c_char, c_void};
use std::{mem, ptr, slice};

use usmpool::ffi::NoCancel;

use crate::handle::{self, Object};
use crate::result::{Failure, Result, USMPOOL_ERROR_UNSUPPORTED, boundary, catch, usmpool_result};

/// No struct will ever be this long, so a larger `struct_size` was never set.
const MAX_STRUCT_SIZE: usize = 4096;

/// A struct to which later versions may append fields.
///
/// # Safety
///
/// It starts with `struct_size: usize`, has no padding, and is valid with any fields zeroed.
pub(crate) unsafe trait Growable: Copy {}

/// A callback's argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct UserData(*mut c_void);

// SAFETY: it is only handed back to callbacks, which the header says may run on any thread.
unsafe impl Send for UserData {}
// SAFETY: as for `Send`.
unsafe impl Sync for UserData {}

impl UserData {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

#[cold]
pub(crate) fn is_null(name: &str) -> Failure {
    Failure::invalid(format_args!("`{name}` is NULL"))
}

/// An address or a driver's handle, as C takes it.
pub(crate) fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

pub(crate) unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    if text.is_null() {
        return Err(is_null(name));
    }
    // SAFETY: it is a string.
    let text = unsafe { CStr::from_ptr(text) }.to_str();
    text.map_err(|_| Failure::invalid(format_args!("`{name}` is not UTF-8")))
}

/// Checks an array without reading it. An empty one may be null.
pub(crate) fn raw_array<T>(items: *const T, count: usize, name: &str) -> Result<*const [T]> {
    match count {
        0 => Ok(&[]),
        _ if items.is_null() => Err(is_null(name)),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(Failure::invalid(format_args!("`{name}` cannot have a length of {count}")))
        }
        _ => Ok(ptr::slice_from_raw_parts(items, count)),
    }
}

pub(crate) unsafe fn array<'a, T>(items: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: it has `count` items.
    raw_array(items, count, name).map(|items| unsafe { &*items })
}

unsafe fn struct_size<T: Growable>(value: *const T, name: &str) -> Result<usize> {
    // SAFETY: every version of the struct starts with its size.
    let &size = unsafe { value.cast::<usize>().as_ref() }.ok_or_else(|| is_null(name))?;
    if !(1..=MAX_STRUCT_SIZE).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
        let message = format_args!("the struct_size of `{name}` is {size}: set it to its sizeof");
        return Err(Failure::invalid(message));
    }
    Ok(size)
}

/// Reads a struct of any version. Fields that it lacks are zero, and fields that this version does
/// not know have to be.
pub(crate) unsafe fn read_struct<T: Growable>(source: *const T, name: &str) -> Result<T> {
    // SAFETY: the struct is as long as it says, and has no padding.
    let bytes = unsafe { slice::from_raw_parts(source.cast::<u8>(), struct_size(source, name)?) };
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        let message = format_args!("`{name}` sets a field that this version does not know");
        return Err(Failure::new(USMPOOL_ERROR_UNSUPPORTED, message));
    }
    // SAFETY: zero is valid, and `known` is whole fields of a `T`.
    unsafe {
        let mut value: T = mem::zeroed();
        ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len());
        Ok(value)
    }
}

/// As [`read_struct`], with null standing for all zeros.
pub(crate) unsafe fn read_optional_struct<T: Growable>(source: *const T, name: &str) -> Result<T> {
    // SAFETY: zero is valid, and the caller's promise is the same.
    unsafe { if source.is_null() { Ok(mem::zeroed()) } else { read_struct(source, name) } }
}

/// The body of an exported function with one result, which is zero after an error.
pub(crate) unsafe fn output<T: Default>(
    out: *mut T,
    body: impl FnOnce() -> Result<T>,
) -> usmpool_result {
    let _no_cancel = NoCancel::enter();
    // SAFETY: the caller's promise is the same.
    unsafe { catch_output(out, body) }
}

/// To [`output`] what [`catch`] is to [`boundary`].
#[inline(always)]
pub(crate) unsafe fn catch_output<T: Default>(
    out: *mut T,
    body: impl FnOnce() -> Result<T>,
) -> usmpool_result {
    if out.is_null() {
        return is_null("out").report();
    }
    let mut value = T::default();
    let result = catch(|| body().map(|made| value = made));
    // SAFETY: it is valid, since it is not null.
    unsafe { out.write(value) };
    result
}

/// The body of an exported function that makes a handle.
pub(crate) unsafe fn output_handle<T: Object>(
    out: *mut *mut T,
    body: impl FnOnce() -> Result<T>,
) -> usmpool_result {
    // SAFETY: the caller's promise is the same.
    unsafe { output(out, || handle::create(body()?)) }
}

/// The body of an exported function that fills in a struct of any version. It zeroes the fields
/// that this version does not know, and sets `struct_size` to the length of the others.
pub(crate) unsafe fn output_struct<T: Growable>(
    out: *mut T,
    body: impl FnOnce() -> Result<T>,
) -> usmpool_result {
    // SAFETY: the struct is as long as it says, and starts with its size.
    boundary(|| unsafe {
        let (size, value) = (struct_size(out, "out")?, body()?);
        let known = size.min(size_of::<T>());
        ptr::write_bytes(out.cast::<u8>(), 0, size);
        ptr::copy_nonoverlapping((&raw const value).cast(), out.cast::<u8>(), known);
        out.cast::<usize>().write(known);
        Ok(())
    })
}
