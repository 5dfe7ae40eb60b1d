//! One query: what to do, its value, and the arguments that stand for the path's wildcards.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use crate::abi::{self, CtlEntry, INVALID_ARGUMENT, INVALID_CTL_PATH, Status};
use crate::boundary::{Argument, Out, Result, check, require};

pub(super) const WILDCARD: &str = "{}";

/// A path's first node, and the rest.
pub(crate) fn split(path: &str) -> (&str, &str) {
    path.split_once('.').unwrap_or((path, ""))
}

/// The `struct query` of `variadic.c`. Whoever makes one vouches that `value` is null or has
/// `size` bytes, and that the arguments fit the wildcards.
#[repr(C)]
pub(crate) struct Query {
    source: i32,
    kind: i32,
    value: *mut u8,
    size: usize,
    /// A `va_list *`, or null.
    wildcards: *mut c_void,
}

unsafe extern "C" {
    fn usmpool_umf_next_pointer(wildcards: *mut c_void) -> *const c_char;
    fn usmpool_umf_peek_pointer(wildcards: *mut c_void, skipped: usize) -> *const c_char;
    fn usmpool_umf_next_size(wildcards: *mut c_void) -> usize;
    fn usmpool_umf_forward(
        entry: CtlEntry,
        state: usize,
        path: *const c_char,
        query: &Query,
        ...
    ) -> Status;
}

impl Query {
    /// # Safety
    ///
    /// `value` outlives the query.
    pub(super) unsafe fn new(source: i32, kind: i32, value: Option<&mut [u8]>) -> Self {
        let (value, size) = value.map_or((ptr::null_mut(), 0), |it| (it.as_mut_ptr(), it.len()));
        Self { source, kind, value, size, wildcards: ptr::null_mut() }
    }

    pub(crate) fn kind(&self) -> i32 {
        self.kind
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn has_value(&self) -> bool {
        !self.value.is_null()
    }

    /// Answers a read. Callers of UMF may give the size as 0.
    pub(crate) fn answer<T>(&self, value: T) -> Result {
        require(self.kind == abi::QUERY_READ && [0, size_of::<T>()].contains(&self.size))?;
        // SAFETY: the caller has room for the path's type.
        unsafe { Out::from_c(self.value.cast()) }?.set(value)
    }

    pub(super) fn answer_bytes(&self, bytes: &[u8]) -> Result {
        require(self.has_value() && self.size >= bytes.len())?;
        // SAFETY: there is room for them.
        unsafe { self.value.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Ends the text with a NUL if there is room for one.
    pub(super) fn answer_text(&self, text: &str) -> Result {
        let end: &[u8] = if self.size > text.len() { &[0] } else { &[] };
        self.answer_bytes(&[text.as_bytes(), end].concat())
    }

    /// The value of a write.
    pub(super) fn bytes(&self) -> Result<&[u8]> {
        require(self.has_value() && self.size > 0)?;
        // SAFETY: the value has that size.
        Ok(unsafe { std::slice::from_raw_parts(self.value, self.size) })
    }

    pub(crate) fn int(&self) -> Result<i32> {
        self.bytes()?.first_chunk().map(|it| i32::from_ne_bytes(*it)).ok_or(INVALID_ARGUMENT)
    }

    pub(super) fn text(&self) -> Result<String> {
        require(self.has_value())?;
        // SAFETY: it reads no further than the size or the first NUL, whichever comes first.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.value, libc::strnlen(self.value.cast(), self.size))
        };
        String::from_utf8(bytes.into()).map_err(|_| INVALID_ARGUMENT)
    }

    /// Fills in a path whose wildcards all stand for names, and leaves their arguments in place.
    pub(crate) fn spelled_out(&self, path: &str) -> Result<String> {
        let mut nodes: Vec<Cow<str>> = path.split('.').map(Cow::from).collect();
        for (skipped, node) in nodes.iter_mut().filter(|it| *it == WILDCARD).enumerate() {
            require(!self.wildcards.is_null())?;
            // SAFETY: the argument for a name is a C string.
            let name =
                unsafe { <&CStr>::from_c(usmpool_umf_peek_pointer(self.wildcards, skipped)) };
            *node = name?.to_string_lossy();
        }
        Ok(nodes.join("."))
    }

    fn next_pointer(&self) -> Result<*const c_char> {
        require(!self.wildcards.is_null())?;
        // SAFETY: the next argument fits its wildcard.
        Ok(unsafe { usmpool_umf_next_pointer(self.wildcards) })
    }

    /// The handle that a node stands for.
    pub(super) fn handle(&self, node: &str) -> Result<usize> {
        require(node == WILDCARD)?;
        Ok(self.next_pointer()?.expose_provenance())
    }

    /// A node, or the text that it stands for.
    pub(crate) fn name(&self, node: &str) -> Result<String> {
        if node != WILDCARD {
            return Ok(node.to_owned());
        }
        // SAFETY: the argument for a name is a C string.
        Ok(unsafe { <&CStr>::from_c(self.next_pointer()?) }?.to_string_lossy().into_owned())
    }

    /// The index that a node is or stands for.
    pub(crate) fn index(&self, node: &str) -> Option<usize> {
        if node != WILDCARD || self.wildcards.is_null() {
            return node.parse().ok();
        }
        // SAFETY: the next argument fits its wildcard.
        Some(unsafe { usmpool_umf_next_size(self.wildcards) })
    }

    /// Passes the query on to a table's `ext_ctl`.
    ///
    /// # Safety
    ///
    /// The entry takes that state.
    pub(crate) unsafe fn forward(
        &self,
        entry: Option<CtlEntry>,
        state: usize,
        path: &str,
    ) -> Result {
        let entry = entry.ok_or(INVALID_CTL_PATH)?;
        let path = CString::new(path).map_err(|_| INVALID_ARGUMENT)?;
        // SAFETY: the caller's promise.
        check(unsafe { usmpool_umf_forward(entry, state, path.as_ptr(), self) })
    }
}
