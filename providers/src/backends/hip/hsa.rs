//! The dma-bufs of allocations, which come from the HSA runtime beneath HIP. HIP's own call is only
//! in ROCm 7, and does not tell the offset.

use crate::backends::driver::{Handle, c_constants, c_functions, copy_descriptor, optional};
use crate::traits::{DmaBuf, ErrorKind, ProviderError, Result};

c_constants! {
    const HSA_STATUS_SUCCESS: i32 = 0;
    const HSA_STATUS_ERROR_INVALID_AGENT: i32 = 0x1004;
    const HSA_STATUS_ERROR_OUT_OF_RESOURCES: i32 = 0x1008;
}

c_functions! {
    /// Looked up through HIP's library, which finds them in the HSA runtime that it uses itself.
    struct Hsa {
        required {}
        optional {
            fn hsa_amd_portable_export_dmabuf(
                address: Handle, len: usize, descriptor: *mut i32, offset: *mut u64,
            ) -> i32;
            fn hsa_amd_portable_close_dmabuf(descriptor: i32) -> i32;
        }
    }
}

/// Every HSA declaration.
#[cfg(feature = "abi")]
pub fn declarations() -> crate::backends::abi::Declarations {
    crate::backends::abi::Declarations {
        constants: constants(),
        layouts: vec![],
        functions: Hsa::functions(),
    }
}

impl Hsa {
    pub(super) fn has_dma_bufs(&self) -> bool {
        self.hsa_amd_portable_export_dmabuf.is_some()
            && self.hsa_amd_portable_close_dmabuf.is_some()
    }

    /// # Safety
    ///
    /// The range lies in one live allocation of device memory.
    pub(super) unsafe fn dma_buf(&self, address: usize, len: usize) -> Result<DmaBuf> {
        const NAME: &str = "hsa_amd_portable_export_dmabuf";
        let export = optional(self.hsa_amd_portable_export_dmabuf, NAME)?;
        let close = optional(self.hsa_amd_portable_close_dmabuf, "hsa_amd_portable_close_dmabuf")?;
        let (mut number, mut offset) = (-1, 0);
        // SAFETY: the caller vouches for the range.
        let status = unsafe { export(Handle(address), len, &raw mut number, &raw mut offset) };
        let (kind, text) = match status {
            HSA_STATUS_SUCCESS => {
                // SAFETY: the descriptor is new, and is given back as the runtime asks.
                let (copy, _) = unsafe { (copy_descriptor(number), close(number)) };
                return Ok(DmaBuf { descriptor: copy?, offset });
            }
            HSA_STATUS_ERROR_INVALID_AGENT => (ErrorKind::Unsupported, "the device cannot export"),
            HSA_STATUS_ERROR_OUT_OF_RESOURCES => (ErrorKind::Driver, "no descriptor could be made"),
            _ => (ErrorKind::Driver, "failed"),
        };
        Err(ProviderError::new(kind, format!("{NAME}: {text}")).with_code(status))
    }
}
