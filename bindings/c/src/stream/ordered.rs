//! Allocating, freeing and copying in the order of a stream.

use std::ffi::c_void;

use usmpool::Memory;

use super::usmpool_stream;
use crate::argument::{array, catch_output, raw_array};
use crate::handle::get;
use crate::memory::{
    USMPOOL_FLAG_ZERO, address, flags_from_c, kind_from_c, usmpool_flags, usmpool_kind,
};
use crate::pool::usmpool_pool;
use crate::result::{boundary, catch, usmpool_result};

/// Allocates a block, on the stream's device, for the work queued on it from now on. Any other use,
/// or a free elsewhere, must be ordered after this point of the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_alloc(
    stream: *mut usmpool_stream,
    pool: *mut usmpool_pool,
    kind: usmpool_kind,
    size: usize,
    align: usize,
    flags: usmpool_flags,
    out: *mut *mut c_void,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        catch_output(out, || {
            let (stream, pool) = (&get(stream)?.0, &get(pool)?.inner);
            let memory = Memory::of_kind(kind_from_c(kind)?, stream.device());
            let memory = memory.with_flags(flags_from_c(flags)?);
            Ok(match flags & USMPOOL_FLAG_ZERO {
                0 => pool.alloc_on(stream, memory, size, align)?.as_ptr(),
                _ => pool.alloc_zeroed_on(stream, memory, size, align)?.as_ptr(),
            })
        })
    }
}

/// Frees a block of any of the context's pools after the work queued so far. It neither waits nor
/// calls the driver. The last reference to that pool must not be released during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_free(
    stream: *mut usmpool_stream,
    ptr: *mut c_void,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    catch(|| unsafe { Ok(get(stream)?.0.free(ptr.into())?) })
}

/// Notes that work on this stream, such as a kernel, uses the block that `ptr` points into. However
/// the block is freed, its memory then waits for that work. The copies below need no such note.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_record_use(
    stream: *mut usmpool_stream,
    ptr: *const c_void,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    catch(|| Ok(unsafe { get(stream) }?.0.record_use(address(ptr))?))
}

/// Queues a usmpool_copy. The blocks may be freed at any time afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_copy(
    stream: *mut usmpool_stream,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe { Ok(get(stream)?.0.copy(dst.into(), address(src), size)?) })
}

/// Queues a usmpool_write. `src` must stay valid until it has finished, unless it is a pool's block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_write(
    stream: *mut usmpool_stream,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        Ok(get(stream)?.0.write(dst.into(), raw_array(src.cast(), size, "src")?)?)
    })
}

/// Queues a usmpool_read. `dst` must stay valid until it has finished, unless it is a pool's block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_read(
    stream: *mut usmpool_stream,
    dst: *mut c_void,
    src: *const c_void,
    size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        let dst = raw_array(dst.cast::<u8>(), size, "dst")?.cast_mut();
        Ok(get(stream)?.0.read(dst, address(src))?)
    })
}

/// Queues a usmpool_fill. The pattern is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_stream_fill(
    stream: *mut usmpool_stream,
    dst: *mut c_void,
    size: usize,
    pattern: *const c_void,
    pattern_size: usize,
) -> usmpool_result {
    // SAFETY: the crate's contract, and the caller vouches for the use of the memory.
    boundary(|| unsafe {
        let pattern = array(pattern.cast(), pattern_size, "pattern")?;
        Ok(get(stream)?.0.fill(dst.into(), size, pattern)?)
    })
}
