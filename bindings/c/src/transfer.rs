//! Blocking copies and fills.

use std::ffi::c_void;

use crate::argument::{array, raw_array};
use crate::context::usmpool_context;
use crate::handle::get;
use crate::memory::address;
use crate::result::{boundary, usmpool_result};

/// Copies between blocks of any kinds and devices, and waits. Here and below, a range that is not
/// inside one live block of the context is an error. The ranges must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_copy(
    context: *mut usmpool_context,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe { Ok(get(context)?.inner.copy(dst.into(), address(src), size)?) })
}

/// Copies from any host memory into a block, and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_write(
    context: *mut usmpool_context,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        Ok(get(context)?.inner.write(dst.into(), array(src.cast(), size, "src")?)?)
    })
}

/// Copies from a block to any host memory, and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_read(
    context: *mut usmpool_context,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        let dst = raw_array(dst.cast::<u8>(), size, "dst")?.cast_mut();
        Ok(get(context)?.inner.read(&mut *dst, address(src))?)
    })
}

/// Repeats a pattern over `size` bytes of a block, a multiple of `pattern_size`, and waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_fill(
    context: *mut usmpool_context,
    dst: *mut c_void,
    size: usize,
    pattern: *const c_void,
    pattern_size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        let pattern = array(pattern.cast(), pattern_size, "pattern")?;
        Ok(get(context)?.inner.fill(dst.into(), size, pattern)?)
    })
}
