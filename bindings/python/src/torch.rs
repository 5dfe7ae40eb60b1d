//! The C entry points of PyTorch's pluggable allocator. They need no GIL, and let go of it.
//!
//! PyTorch does not check an allocation for null, and would launch kernels on it. So a failure is
//! thrown as a C++ exception, by a function of PyTorch's own C++ runtime.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::sync::OnceLock;
use std::{mem, ptr};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use usmpool::{Error, Memory, Result, Stream, StreamOrder, UsmPtr};

use crate::error::{from_c, is_exhaustion};
use crate::gil::{note_allocation, on_any_thread, without_gil};
use crate::pool::Pool;
use crate::source::{DEFAULT_STREAM, GPU_ALIGNMENT, LEGACY_STREAM, SharedSource, Source};

type Throw = unsafe extern "C-unwind" fn(message: *const c_char);

/// It is never dropped, since tensors are freed until the process ends.
static BINDING: OnceLock<(SharedSource, Throw)> = OnceLock::new();

/// Makes the entry points serve `pool`, for the life of the process. `throw` is the address of a
/// function that throws its C string as a C++ exception.
#[pyfunction]
pub(crate) fn bind_torch(pool: &Pool, throw: usize) -> PyResult<()> {
    // SAFETY: the package's own caller passes such an address.
    let throw = unsafe { mem::transmute::<usize, Option<Throw>>(throw) };
    let throw = throw.ok_or_else(|| PyRuntimeError::new_err("the function that throws is null"))?;
    let bound = BINDING.set((pool.0.clone(), throw));
    bound.map_err(|_| PyRuntimeError::new_err("PyTorch already allocates from a pool"))
}

fn with_source<T>(body: impl FnOnce(&Source) -> Result<T>) -> Result<T> {
    let (source, _) = BINDING.get().ok_or(Error::InvalidArgument("no pool is installed"))?;
    without_gil(|| from_c(|| body(source)))
}

/// Returns only if no pool is installed.
#[cold]
fn throw(message: impl Display) {
    if let Some((_, throw)) = BINDING.get() {
        let message = CString::new(message.to_string()).unwrap_or_default();
        // SAFETY: it copies the string, and the frames up to PyTorch's let it unwind.
        unsafe { throw(message.as_ptr()) };
    }
}

fn number_of(source: &Source, ordinal: c_int) -> Result<usize> {
    source.number_of(
        ordinal.try_into().map_err(|_| Error::InvalidArgument("the device is negative"))?,
    )
}

/// Allocates for the work queued on `stream` from now on. A size of 0 gives null.
///
/// # Safety
///
/// `stream` is a stream of `device` that is never destroyed, as PyTorch's are not.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn usmpool_torch_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    if size == 0 {
        return ptr::null_mut();
    }
    note_allocation();
    let outcome = with_source(|source| {
        let device = number_of(source, device)?;
        // SAFETY: the caller's promise is the same.
        let stream = unsafe { source.lasting_stream(device, stream.addr()) }?;
        source.pool().alloc_on(&stream, Memory::device(device), size, GPU_ALIGNMENT)
    });
    match outcome {
        Ok(ptr) => return ptr.as_ptr(),
        // Training loops that retry with a smaller batch look for these words.
        Err(error) if is_exhaustion(&error) => {
            throw(format!("CUDA out of memory. usmpool: {error}"))
        }
        Err(error) => throw(format!("usmpool: {error}")),
    }
    ptr::null_mut()
}

/// Frees after the work queued on `stream` and on the recorded streams. It runs in destructors, so
/// it never throws: a bad pointer changes nothing.
///
/// # Safety
///
/// As for [`usmpool_torch_alloc`], and only that work still uses the block.
#[unsafe(no_mangle)]
unsafe extern "C" fn usmpool_torch_free(
    ptr: *mut c_void,
    _size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    // SAFETY: the caller's promise is the same.
    let free = |source: &Source| unsafe {
        let stream = source.lasting_stream(number_of(source, device)?, stream.addr())?;
        // A stream that cannot answer runs no graph.
        let _ = stream.notice_capture();
        source.pool().free_on(&stream, ptr.into())
    };
    let _ = on_any_thread(|| with_source(free));
}

/// Notes that `stream` uses the block that `ptr` points into. Another allocator's is ignored.
///
/// # Safety
///
/// `stream` is a stream of some device, and is never destroyed.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn usmpool_torch_record_stream(ptr: *mut c_void, stream: *mut c_void) {
    let ptr = UsmPtr::from(ptr);
    let outcome = with_source(|source| {
        let Ok(block) = source.context.pointer_info(ptr) else { return Ok(()) };
        let device = block.memory.device_number().unwrap_or(0);
        // SAFETY: the caller's promise is the same.
        let streams = unsafe { streams_meant_by(source, stream.addr(), device) }?;
        streams.iter().try_for_each(|stream| stream.record_use(ptr))
    });
    if let Err(error) = outcome {
        throw(format!("usmpool: {error}"));
    }
}

/// PyTorch does not say whose stream it records, and it need not be the block's device's.
///
/// # Safety
///
/// As for [`usmpool_torch_record_stream`].
unsafe fn streams_meant_by(source: &Source, handle: usize, likely: usize) -> Result<Vec<Stream>> {
    if matches!(handle, DEFAULT_STREAM | LEGACY_STREAM) {
        source.default_stream(likely)?;
        return Ok(source.known_streams(DEFAULT_STREAM));
    }
    let known = source.known_streams(handle);
    if !known.is_empty() {
        return Ok(known);
    }
    // The driver refuses one device's event on another's stream. Asking about an unused device
    // creates a context on it, so those come last.
    let owns = |&device: &usize| {
        // SAFETY: the stream is live, and the wrapper only asks the driver.
        let trial = unsafe { source.context.adopt_stream(device, handle, StreamOrder::InOrder) };
        trial.is_ok_and(|stream| stream.record().is_ok())
    };
    let all = 0..source.context.devices().len();
    let device = [likely].into_iter().chain(source.devices_in_use()).chain(all).find(owns);
    let device = device.ok_or(Error::InvalidArgument("no device takes the recorded stream"))?;
    // SAFETY: the stream is that device's, and lasts by the caller's promise.
    Ok(vec![unsafe { source.lasting_stream(device, handle) }?])
}

/// Gives idle memory back, for `torch.cuda.empty_cache`.
#[unsafe(no_mangle)]
extern "C-unwind" fn usmpool_torch_empty_cache() {
    if let Err(error) = with_source(|source| source.trim(0)) {
        throw(format!("usmpool: {error}"));
    }
}

/// Stops a graph capture before it begins: a replay would use blocks that have new owners. It
/// ignores its arguments, which differ between versions of PyTorch and are the caller's to destroy.
#[unsafe(no_mangle)]
extern "C-unwind" fn usmpool_torch_refuse_capture() {
    throw("usmpool does not support PyTorch's CUDA graphs and private memory pools");
}
