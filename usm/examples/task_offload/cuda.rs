//! The kernel on CUDA, through `cudarc`.

use std::ffi::c_void;
use std::sync::Arc;

use usmpool::providers::Backend;
use usmpool::providers::cuda::Cuda;
use usmpool::providers::cuda::cudarc::driver::{result, sys};
use usmpool::{Stream, UsmPtr};

use super::offload::{Kernel, Result};

const PTX: &str = concat!(include_str!("multiply.ptx"), "\0");
const THREADS: u32 = 128;

/// Its module stays loaded as long as the device's context.
pub(super) struct Multiply {
    backend: Arc<Cuda>,
    function: sys::CUfunction,
}

impl Multiply {
    /// Also makes the device's context current on this thread.
    pub(super) fn load() -> Result<Self> {
        // This comes first, since `cudarc` panics without a driver.
        let backend = Arc::new(Cuda::open()?);
        // SAFETY: the back end keeps its context alive, and the text ends with a NUL.
        let function = unsafe {
            result::ctx::set_current(backend.native_context(0)? as sys::CUcontext)?;
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            result::module::get_function(module, c"multiply".into())?
        };
        Ok(Self { backend, function })
    }
}

impl Kernel for Multiply {
    fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    unsafe fn launch(&mut self, stream: &Stream, arrays: [UsmPtr; 3], mut len: u32) -> Result<()> {
        let stream = stream.native_handle().ok_or("the driver has no streams")? as sys::CUstream;
        let (grid, block) = ((len.div_ceil(THREADS), 1, 1), (THREADS, 1, 1));
        let mut addresses = arrays.map(UsmPtr::address);
        let [x, y, z] = addresses.each_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
        let arguments = &mut [x, y, z, (&raw mut len).cast()];
        // SAFETY: the arguments have the kernel's types, and the caller vouches for the memory.
        Ok(unsafe { result::launch_kernel(self.function, grid, block, 0, stream, arguments) }?)
    }
}
