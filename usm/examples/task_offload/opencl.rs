//! The kernel on OpenCL. The loader is opened at run time, so that the example builds without it.

use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::Arc;

use libloading::Library;
use usmpool::providers::Backend;
use usmpool::providers::opencl::OpenCl;
use usmpool::{Stream, UsmPtr};

use super::offload::{Kernel, Result};

const SOURCE: &CStr = c"
kernel void multiply(global const uint *x, global const uint *y, global uint *z) {
    size_t i = get_global_id(0);
    z[i] = x[i] * y[i];
}";

/// Handles, and pointers that are always null here, are passed as `usize`.
type CreateProgram = unsafe extern "C" fn(usize, u32, &*const c_char, usize, &mut i32) -> usize;
type BuildProgram = unsafe extern "C" fn(usize, u32, usize, usize, usize, usize) -> i32;
type CreateKernel = unsafe extern "C" fn(usize, *const c_char, &mut i32) -> usize;
type Release = unsafe extern "C" fn(usize) -> i32;
type FindExtension = unsafe extern "C" fn(usize, *const c_char) -> Option<SetPointer>;
type SetPointer = unsafe extern "C" fn(usize, u32, usize) -> i32;
type Enqueue =
    unsafe extern "C" fn(usize, usize, u32, *const usize, &usize, usize, u32, usize, usize) -> i32;

pub(super) struct Multiply {
    kernel: usize,
    set_pointer: SetPointer,
    enqueue: Enqueue,
    release: Release,
    backend: Arc<OpenCl>,
    _loader: Library,
}

fn check(function: &str, status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("{function} failed with {status}").into()) }
}

impl Multiply {
    pub(super) fn build() -> Result<Self> {
        let backend = Arc::new(OpenCl::open()?);
        let (platform, context) = (backend.native_platform(), backend.native_context()?);
        // SAFETY: it is the library that the back end has loaded, these are its functions' types,
        // and each handle is checked before it is used.
        unsafe {
            let loader = Library::new("libOpenCL.so.1")?;
            let create_program: CreateProgram = *loader.get("clCreateProgramWithSource")?;
            let build_program: BuildProgram = *loader.get("clBuildProgram")?;
            let release_program: Release = *loader.get("clReleaseProgram")?;
            let create_kernel: CreateKernel = *loader.get("clCreateKernel")?;
            let release: Release = *loader.get("clReleaseKernel")?;
            let enqueue: Enqueue = *loader.get("clEnqueueNDRangeKernel")?;
            let find: FindExtension = *loader.get("clGetExtensionFunctionAddressForPlatform")?;
            let set_pointer = find(platform, c"clSetKernelArgMemPointerINTEL".as_ptr())
                .ok_or("the platform has no clSetKernelArgMemPointerINTEL")?;

            let mut status = 0;
            let program = create_program(context, 1, &SOURCE.as_ptr(), 0, &mut status);
            check("clCreateProgramWithSource", status)?;
            let built = build_program(program, 0, 0, 0, 0, 0);
            let kernel = create_kernel(program, c"multiply".as_ptr(), &mut status);
            release_program(program);
            check("clBuildProgram", built).and(check("clCreateKernel", status))?;
            Ok(Self { kernel, set_pointer, enqueue, release, backend, _loader: loader })
        }
    }
}

impl Kernel for Multiply {
    fn backend(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    unsafe fn launch(&mut self, stream: &Stream, arrays: [UsmPtr; 3], len: u32) -> Result<()> {
        let queue = stream.native_handle().ok_or("the driver has no queues")?;
        // SAFETY: the arguments have the kernel's types, and the caller vouches for the memory.
        unsafe {
            for (index, array) in (0..).zip(arrays) {
                let status = (self.set_pointer)(self.kernel, index, array.address());
                check("clSetKernelArgMemPointerINTEL", status)?;
            }
            let status = (self.enqueue)(queue, self.kernel, 1, null(), &(len as usize), 0, 0, 0, 0);
            check("clEnqueueNDRangeKernel", status)
        }
    }
}

impl Drop for Multiply {
    fn drop(&mut self) {
        // SAFETY: the reference is ours. Queued launches have their own.
        unsafe { (self.release)(self.kernel) };
    }
}
