//! The C entry points of CuPy's `CFunctionAllocator`. They need no GIL.
//!
//! CuPy passes no stream, but hands the same `param` to both. So each stream has a `param` of its
//! own, and a block is freed on the stream that it was allocated for, as in CuPy's own pool.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use usmpool::{Error, Memory, Stream, StreamOrder};

use crate::error::{exception, from_c, from_python};
use crate::pool::Pool;
use crate::source::{DEFAULT_STREAM, GPU_ALIGNMENT, LEGACY_STREAM, PER_THREAD_STREAM};

/// Each live block holds a reference, because CuPy's memory does not hold its allocator.
struct Param {
    stream: Stream,
    /// Keeps the driver's stream until the pool has recorded its last event, so it is dropped second.
    _owner: Py<PyAny>,
    /// CuPy does not check for null, so the package does, and asks why.
    last_error: Mutex<Option<Error>>,
}

/// A pool's view of one of CuPy's streams, for one thread.
#[pyclass(frozen, module = "usmpool._native")]
pub(crate) struct CupyStream(Arc<Param>);

#[pymethods]
impl CupyStream {
    /// `owner` is a CuPy stream of `device`.
    #[new]
    fn new(py: Python<'_>, pool: &Pool, device: usize, owner: Bound<'_, PyAny>) -> PyResult<Self> {
        let (source, handle) = (&pool.0, owner.getattr("ptr")?.extract()?);
        if !source.is_cuda_or_hip() {
            return Err(PyValueError::new_err("CuPy needs a cuda or hip pool"));
        }
        // SAFETY: `owner` keeps the stream, and the default one lasts.
        let adopt = |it| unsafe { source.context.adopt_stream(device, it, StreamOrder::InOrder) };
        let stream = from_python(py, || match handle {
            DEFAULT_STREAM | LEGACY_STREAM => source.default_stream(device),
            // Events and waits on the default stream order every thread's stream. With a wrapper
            // of its own, only this thread reuses its blocks without them.
            PER_THREAD_STREAM => adopt(DEFAULT_STREAM),
            _ => adopt(handle),
        })?;
        let (stream, last_error) = (stream, Mutex::default());
        Ok(Self(Arc::new(Param { stream, _owner: owner.unbind(), last_error })))
    }

    /// The first argument of the entry points.
    #[getter]
    fn param(&self) -> usize {
        Arc::as_ptr(&self.0).expose_provenance()
    }

    /// Raises the reason why the last allocation gave null.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let error = self.0.last_error.lock().unwrap_or_else(PoisonError::into_inner).take();
        error.map_or(Ok(()), |error| Err(exception(py, &error)))
    }
}

/// Allocates for the work queued on the stream from now on, or gives null.
///
/// # Safety
///
/// `param` is that of a live [`CupyStream`].
#[unsafe(no_mangle)]
unsafe extern "C" fn usmpool_cupy_alloc(
    param: *const Param,
    size: usize,
    device: c_int,
) -> *mut c_void {
    // SAFETY: the caller's promise is the same.
    let Param { stream, last_error, .. } = unsafe { &*param };
    let outcome = from_c(|| {
        if usize::try_from(device) != Ok(stream.device()) {
            return Err(Error::InvalidArgument("the stream is another device's"));
        }
        let (pool, memory) = (stream.context().default_pool(), Memory::device(stream.device()));
        pool.alloc_on(stream, memory, size, GPU_ALIGNMENT)
    });
    match outcome {
        Ok(ptr) => {
            // SAFETY: `param` is from a live `Arc`.
            unsafe { Arc::increment_strong_count(param) };
            ptr.as_ptr()
        }
        Err(error) => {
            *last_error.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
            ptr::null_mut()
        }
    }
}

/// Frees after the work queued on the stream so far.
///
/// # Safety
///
/// `ptr` was allocated with `param`, and only that work still uses it.
#[unsafe(no_mangle)]
unsafe extern "C" fn usmpool_cupy_free(param: *const Param, ptr: *mut c_void, _device: c_int) {
    // SAFETY: the block holds a reference to `param`, which ends with it.
    unsafe {
        if from_c(|| (*param).stream.free(ptr.into())).is_ok() {
            Arc::decrement_strong_count(param);
        }
    }
}
