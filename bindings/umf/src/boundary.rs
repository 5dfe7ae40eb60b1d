//! Crossing between C and Rust: null checks, result codes, and stopping panics.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use usmpool::ffi::NoCancel;

use crate::abi::{self, Error, INVALID_ARGUMENT, NOT_SUPPORTED, SUCCESS, Status, UNKNOWN};
use crate::log::{Level, log};

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

#[inline]
pub(crate) fn check(status: Status) -> Result {
    Error::new(status).map_or(Ok(()), Err)
}

pub(crate) fn require(is_valid: bool) -> Result {
    if is_valid { Ok(()) } else { Err(INVALID_ARGUMENT) }
}

/// Lets `call` fill in a value.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// Calls an entry of a table. One that is null is not supported.
macro_rules! call {
    ($entry:expr $(, $argument:expr)*) => {
        match $entry {
            Some(entry) => {
                let _no_cancel = usmpool::ffi::NoCancel::enter();
                $crate::boundary::check(entry($($argument),*))
            }
            None => Err($crate::abi::NOT_SUPPORTED),
        }
    };
}

/// Copies the part of a table that its minor version has. `lengths` gives that, by version.
///
/// # Safety
///
/// `table` is null or a table of the version in its first field, and `T` is that of the newest.
pub(crate) unsafe fn read_table<T>(table: *const T, mut empty: T, lengths: &[usize]) -> Result<T> {
    require(!table.is_null())?;
    // SAFETY: the caller's promise.
    unsafe {
        let minor = table.cast::<u32>().read() & 0xffff;
        let len = *lengths.get(minor as usize).ok_or(NOT_SUPPORTED)?;
        table.cast::<u8>().copy_to((&raw mut empty).cast(), len);
    }
    Ok(empty)
}

/// Gives a value to C, which passes it back as a `&T` or, once, as a `Box<T>`.
pub(crate) fn into_handle<T>(value: T) -> usize {
    Box::into_raw(Box::new(value)).expose_provenance()
}

/// A name as UMF keeps it: at most 63 bytes.
pub(crate) fn short_name(name: &CStr) -> CString {
    let bytes = name.to_bytes();
    CString::new(&bytes[..bytes.len().min(63)]).unwrap_or_default()
}

/// The text that `get_name` points at.
///
/// # Safety
///
/// What it writes is null or a C string.
pub(crate) unsafe fn read_name(
    get_name: impl FnOnce(*mut *const c_char) -> Result,
) -> Result<String> {
    // SAFETY: the caller's promise.
    Ok(unsafe { <&CStr>::from_c(output(get_name)?) }?.to_string_lossy().into_owned())
}

/// Where a result goes. What it holds may be uninitialised.
pub(crate) struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline]
    pub(crate) fn set(self, value: T) -> Result {
        // SAFETY: whoever made this vouched for the pointer.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// # Safety
    ///
    /// There is room for a `U`.
    pub(crate) unsafe fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

/// A checked argument. Null is an invalid argument, except in an `Option`.
pub(crate) trait Argument: Sized {
    type C;

    /// # Safety
    ///
    /// A pointer or handle is null, or valid as a `Self` while that is used.
    unsafe fn from_c(value: Self::C) -> Result<Self>;
}

macro_rules! plain_arguments {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            type C = Self;

            #[inline]
            unsafe fn from_c(value: Self) -> Result<Self> {
                Ok(value)
            }
        }
    )*};
}

plain_arguments!(bool, i32, i64, u32, usize);

impl<T> Argument for *const T {
    type C = Self;

    unsafe fn from_c(value: Self) -> Result<Self> {
        Ok(value)
    }
}

impl<T> Argument for &T {
    type C = usize;

    #[inline]
    unsafe fn from_c(handle: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { ptr::with_exposed_provenance::<T>(handle).as_ref() }.ok_or(INVALID_ARGUMENT)
    }
}

impl<T> Argument for &mut T {
    type C = usize;

    unsafe fn from_c(handle: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { ptr::with_exposed_provenance_mut::<T>(handle).as_mut() }.ok_or(INVALID_ARGUMENT)
    }
}

impl<T> Argument for Box<T> {
    type C = usize;

    unsafe fn from_c(handle: usize) -> Result<Self> {
        require(handle != 0)?;
        // SAFETY: the handle is a box's, and the caller gives it up.
        Ok(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut(handle)) })
    }
}

impl Argument for &CStr {
    type C = *const c_char;

    unsafe fn from_c(text: *const c_char) -> Result<Self> {
        require(!text.is_null())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { CStr::from_ptr(text) })
    }
}

impl<T> Argument for Out<T> {
    type C = *mut T;

    #[inline]
    unsafe fn from_c(pointer: *mut T) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or(INVALID_ARGUMENT)
    }
}

impl<T: Argument> Argument for Option<T> {
    type C = T::C;

    #[inline]
    unsafe fn from_c(value: T::C) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { T::from_c(value) }.ok())
    }
}

/// Copies a C array.
///
/// # Safety
///
/// `items` is null or has `count` of them.
pub(crate) unsafe fn read_array<T: Copy>(
    items: *const T,
    count: impl TryInto<u32>,
) -> Result<Vec<T>> {
    let count = count.try_into().map_err(|_| INVALID_ARGUMENT)?;
    require(count == 0 || !items.is_null())?;
    // SAFETY: the caller's promise.
    Ok((0..count as usize).map(|index| unsafe { items.add(index).read() }).collect())
}

thread_local! {
    static LAST_ALLOCATION_ERROR: Cell<Result> = const { Cell::new(Ok(())) };
}

pub(crate) fn last_allocation_error() -> Result {
    LAST_ALLOCATION_ERROR.get()
}

/// What a function returns to C.
pub(crate) trait Reply {
    type C;

    fn to_c(outcome: Result<Self>) -> Self::C
    where
        Self: Sized;
}

impl Reply for () {
    type C = Status;

    #[inline]
    fn to_c(outcome: Result) -> Status {
        outcome.err().map_or(SUCCESS, Error::get)
    }
}

/// An allocation's address. A failure is null, and sets the thread's last allocation error.
impl Reply for usize {
    type C = usize;

    #[inline]
    fn to_c(outcome: Result<usize>) -> usize {
        #[cold]
        #[inline(never)]
        fn fail(error: Error) -> usize {
            LAST_ALLOCATION_ERROR.set(Err(error));
            0
        }
        outcome.unwrap_or_else(fail)
    }
}

/// Turns a panic into an error. Inlined, it adds no instruction to a call that does not panic.
#[inline(always)]
pub(crate) fn catch<T: Reply>(body: impl FnOnce() -> Result<T>) -> T::C {
    T::to_c(catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(UNKNOWN)))
}

/// As [`catch`], and keeps the thread from being cancelled.
pub(crate) fn guard<T: Reply>(body: impl FnOnce() -> Result<T>) -> T::C {
    let _no_cancel = NoCancel::enter();
    catch(body)
}

/// Logs the failure of one of UMF's functions. The entries of tables would only repeat it.
pub(crate) fn logged<T>(function: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    body().inspect_err(|&error| {
        if !function.starts_with("umf") {
            return;
        }
        let name = abi::CONSTANTS.iter().find(|it| it.1 == error.get() && it.0.contains("_ERROR_"));
        let name = name.map_or("an unknown result", |it| it.0);
        log(Level::Error, &format_args!("{function}: {name}"));
    })
}

/// Defines C functions whose bodies get checked [`Argument`]s and return a [`Result`]: of `()` for
/// a result code, or of `usize` where the function says `-> usize`.
///
/// They run under [`guard`], and log a failure. That costs two atomic operations, so the frequent ones are listed after
/// `catch:`, and leave cancellation to the pools and to the calls of users' tables.
macro_rules! entries {
    ($guard:ident: $($(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        $(-> $reply:ty)? $body:block)*) => {$(
        $(#[$meta])*
        pub(crate) unsafe extern "C" fn $name(
            $($argument: <$type as $crate::boundary::Argument>::C),*
        ) -> $crate::boundary::entries!(@returns $($reply)?) {
            $crate::boundary::$guard::<$crate::boundary::entries!(@reply $($reply)?)>(
                $crate::boundary::entries!(@$guard $name || {
                // SAFETY: the caller's pointers and handles are null or as UMF's headers say.
                $(let $argument: $type = unsafe { $crate::boundary::Argument::from_c($argument) }?;)*
                $body
            }))
        }
    )*};
    (@catch $name:ident $body:expr) => { $body };
    (@guard $name:ident $body:expr) => { || $crate::boundary::logged(stringify!($name), $body) };
    (@returns) => { $crate::abi::Status };
    (@returns $reply:ty) => { $reply };
    (@reply) => { () };
    (@reply $reply:ty) => { $reply };
    ($($functions:tt)*) => { $crate::boundary::entries! { guard: $($functions)* } };
}

/// As [`entries`], exported under their names.
macro_rules! exports {
    ($($(#[$meta:meta])* fn $name:ident $arguments:tt $(-> $reply:ty)? $body:block)*) => {
        $crate::boundary::entries! {
            $($(#[$meta])* #[unsafe(no_mangle)] fn $name $arguments $(-> $reply)? $body)*
        }
    };
}

/// Exports the functions that return tables.
macro_rules! export_tables {
    ($type:ty: $($name:ident => $table:expr),* $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> *const $type {
            $table
        }
    )*};
}

/// Exports the functions that destroy a struct of parameters, and that set its `name`.
macro_rules! export_params {
    ($type:ty: $destroy:ident, $set_name:ident) => {
        $crate::boundary::exports! {
            fn $destroy(params: Option<Box<$type>>) {
                drop(params);
                Ok(())
            }

            fn $set_name(params: &mut $type, name: &std::ffi::CStr) {
                params.name = $crate::boundary::short_name(name);
                Ok(())
            }
        }
    };
}

/// Exports functions that store their argument in a field of a struct of parameters.
macro_rules! export_setters {
    ($type:ty: $($name:ident => $field:ident: $value:ty),* $(,)?) => {
        $crate::boundary::exports! {$(
            fn $name(params: &mut $type, value: $value) {
                params.$field = value;
                Ok(())
            }
        )*}
    };
}

pub(crate) use {call, entries, export_params, export_setters, export_tables, exports};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(guard::<()>(|| panic!("a fault")), UNKNOWN.get());
        assert_eq!(
            (guard::<usize>(|| panic!("a fault")), last_allocation_error()),
            (0, Err(UNKNOWN))
        );
    }
}
