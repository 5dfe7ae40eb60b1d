//! The CUDA provider: usmpool's back end, in the caller's context.

use std::ffi::{CStr, CString};

use usmpool_providers::cuda::Cuda;
use usmpool_providers::{AllocFlags, Backend, ErrorKind, MemoryKind, ProviderError};

use super::driver::Driver;
use super::{BuiltinProvider, Gpu, IpcState, ProviderParams, memory_kind};
use crate::abi::{self, Error};
use crate::boundary::{Out, Result, export_params, export_setters, exports, into_handle, require};

const CU_MEMHOSTALLOC_WRITECOMBINED: u32 = 4;

pub(super) struct CudaParams {
    name: CString,
    context: usize,
    device: i32,
    memory_type: i32,
    flags: u32,
}

export_params!(CudaParams: umfCUDAMemoryProviderParamsDestroy, umfCUDAMemoryProviderParamsSetName);

export_setters! {
    CudaParams:
    umfCUDAMemoryProviderParamsSetContext => context: usize,
    umfCUDAMemoryProviderParamsSetDevice => device: i32,
    umfCUDAMemoryProviderParamsSetMemoryType => memory_type: i32,
    umfCUDAMemoryProviderParamsSetAllocFlags => flags: u32,
}

exports! {
    fn umfCUDAMemoryProviderParamsCreate(out: Out<usize>) {
        type Get<T> = unsafe extern "C" fn(*mut T) -> i32;
        let driver = Driver::load("libcuda.so.1")?;
        let (mut context, mut device) = (0, -1);
        // SAFETY: these are the functions' types. Without a current context they write nothing.
        unsafe {
            if driver.function::<Get<usize>>("cuCtxGetCurrent")?(&mut context) == 0 && context != 0 {
                driver.function::<Get<i32>>("cuCtxGetDevice")?(&mut device);
            }
        }
        let (name, memory_type) = (CudaParams::NAME.into(), abi::MEMORY_UNKNOWN);
        out.set(into_handle(CudaParams { name, context, device, memory_type, flags: 0 }))
    }
}

impl ProviderParams for CudaParams {
    const NAME: &CStr = c"CUDA";

    fn open(&self) -> Result<BuiltinProvider> {
        let kind = memory_kind(self.memory_type)?;
        require(self.context != 0 && self.device >= 0)?;
        let mut flags = AllocFlags::NONE;
        flags.write_combined =
            kind == MemoryKind::Host && self.flags & CU_MEMHOSTALLOC_WRITECOMBINED != 0;
        // SAFETY: the C caller keeps its context alive as long as the provider. It asks for managed
        // memory, and so keeps the driver's rules for that.
        let backend =
            unsafe { Cuda::adopt(&[self.context]).map(|it| it.always_managed(self.flags)) };
        let memory =
            backend.and_then(|it| it.provider(kind, 0, flags)).map_err(|it| status(&it))?;
        let (context, device) = (self.context, self.device as usize);
        let gpu = Some(Gpu { kind, context, device, device_size: size_of::<i32>() });
        let translate =
            |error: &ProviderError, _| (status(error), error.code().unwrap_or(0) as i32);
        let ipc = IpcState::new(memory.clone(), false);
        Ok(BuiltinProvider { gpu, ipc, ..BuiltinProvider::new(&self.name, memory, translate) })
    }
}

fn status(error: &ProviderError) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => abi::OUT_OF_HOST_MEMORY,
        ErrorKind::InvalidArgument => abi::INVALID_ARGUMENT,
        ErrorKind::Unavailable => abi::DEPENDENCY_UNAVAILABLE,
        ErrorKind::Unsupported => abi::NOT_SUPPORTED,
        _ => abi::PROVIDER_SPECIFIC,
    }
}
