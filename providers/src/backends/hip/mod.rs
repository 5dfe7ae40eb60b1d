//! AMD GPUs, through the HIP runtime.

mod driver;
mod hsa;

#[cfg(feature = "abi")]
#[doc(hidden)]
pub use {driver::declarations, hsa::declarations as hsa_declarations};

use crate::backends::gpu::{self, Dialect, Gpu};
use crate::traits::{DriverStream, Result};

/// The `hip` back end: device, managed and pinned host memory, on ROCm 5, 6 and 7.
///
/// Every call makes its device current and then restores the caller's. HIP has no contexts to own:
/// whoever uses a device's ordinal shares its memory and streams.
pub struct Hip(Gpu);

gpu::forward_backend!(Hip);

impl Hip {
    /// Lists every device.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) without a runtime or a device.
    pub fn open() -> Result<Self> {
        Gpu::open(driver::load()?).map(Self)
    }

    /// Like [`open`](Self::open), for the devices with these ordinals. This is how to adopt the
    /// devices of another user of HIP.
    pub fn with_devices(ordinals: &[usize]) -> Result<Self> {
        Gpu::with_devices(driver::load()?, ordinals).map(Self)
    }

    /// The ordinal of a device, as `hipSetDevice` takes it.
    pub fn native_device(&self, device: usize) -> Result<usize> {
        self.0.context(device)
    }

    /// Allocates with `hipMallocAsync`, the runtime's own pool, to compare with.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for another back end's stream, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no such pool.
    pub fn alloc_async(stream: &dyn DriverStream, size: usize) -> Result<usize> {
        gpu::alloc_async(Dialect::Hip, stream, size)
    }

    /// Frees with `hipFreeAsync`.
    ///
    /// # Safety
    ///
    /// `address` is from [`alloc_async`](Self::alloc_async) on the same back end and device, and
    /// is not freed yet. Only work that `stream` orders before this call uses it.
    pub unsafe fn free_async(stream: &dyn DriverStream, address: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { gpu::free_async(Dialect::Hip, stream, address) }
    }
}
