//! Copies and fills, which name device memory by tensor and offset.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use super::TensorLocation;
use super::api::check;
use super::runtime::{Runtime, enter, not_allocated};
use crate::backends::cpu_transfer::CpuTransfer;
use crate::backends::driver::{Handle, native_pattern, optional};
use crate::traits::{
    ErrorKind, NoCancel, ProviderError, Result, Transfer, check_pattern, fill_by_writing,
};

impl Runtime {
    /// Where a range is, or `None` if it starts in no tensor.
    fn find_range(&self, address: usize, len: usize) -> Result<Option<TensorLocation>> {
        enter()?;
        match self.locate(address) {
            Some(at) if len > at.tensor_len - at.offset => {
                let message = format!("{len} bytes at {address:#x} run past the tensor's end");
                Err(ProviderError::new(ErrorKind::InvalidArgument, message))
            }
            location => Ok(location),
        }
    }

    fn device_range(&self, address: usize, len: usize) -> Result<TensorLocation> {
        self.find_range(address, len)?.ok_or_else(|| not_allocated(address))
    }

    /// # Safety
    ///
    /// The range at `dst` stays allocated, and `len` bytes at `src` are readable.
    unsafe fn upload(&self, dst: TensorLocation, src: usize, len: usize) -> Result<()> {
        let write = optional(self.api.nrt_tensor_write, "nrt_tensor_write")?;
        let src = with_exposed_provenance(src);
        let _no_cancel = NoCancel::enter();
        // SAFETY: the caller's promise.
        check("nrt_tensor_write", unsafe { write(Handle(dst.tensor), src, dst.offset, len) })
    }

    /// # Safety
    ///
    /// The range at `src` stays allocated, and `len` bytes at `dst` are writable.
    unsafe fn download(&self, dst: usize, src: TensorLocation, len: usize) -> Result<()> {
        let read = optional(self.api.nrt_tensor_read, "nrt_tensor_read")?;
        let dst = with_exposed_provenance_mut(dst);
        let _no_cancel = NoCancel::enter();
        // SAFETY: the caller's promise.
        check("nrt_tensor_read", unsafe { read(Handle(src.tensor), dst, src.offset, len) })
    }
}

impl Transfer for Runtime {
    unsafe fn write(&self, dst: usize, src: &[u8]) -> Result<()> {
        if src.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's range is live.
        unsafe { self.upload(self.device_range(dst, src.len())?, Handle::of(src).0, src.len()) }
    }

    unsafe fn read(&self, dst: &mut [u8], src: usize) -> Result<()> {
        if dst.is_empty() {
            return Ok(());
        }
        let src = self.device_range(src, dst.len())?;
        // SAFETY: the caller's range is live.
        unsafe { self.download(dst.as_mut_ptr().expose_provenance(), src, dst.len()) }
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let _no_cancel = NoCancel::enter();
        // SAFETY: both ranges are live, so one that is in no tensor is host memory.
        unsafe {
            match (self.find_range(dst, len)?, self.find_range(src, len)?) {
                (None, None) => CpuTransfer.copy(dst, src, len),
                (Some(dst), None) => self.upload(dst, src, len),
                (None, Some(src)) => self.download(dst, src, len),
                (Some(dst), Some(src)) if dst.device == src.device => {
                    let copy = optional(self.api.nrt_tensor_copy, "nrt_tensor_copy")?;
                    let (from, to) = (Handle(src.tensor), Handle(dst.tensor));
                    check("nrt_tensor_copy", copy(from, src.offset, to, dst.offset, len))
                }
                (Some(_), Some(_)) => {
                    Err(ProviderError::new(ErrorKind::Unsupported, "no copy between two cores"))
                }
            }
        }
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        check_pattern(len, pattern)?;
        if len == 0 {
            return Ok(());
        }
        let at = self.device_range(dst, len)?;
        let _no_cancel = NoCancel::enter();
        // SAFETY: the caller's range is live.
        unsafe {
            match (self.api.nrt_tensor_memset, native_pattern(dst, pattern, 1)) {
                (Some(memset), Some(&[byte])) => check(
                    "nrt_tensor_memset",
                    memset(Handle(at.tensor), at.offset as u64, byte.into(), len),
                ),
                _ => fill_by_writing(self, dst, len, pattern),
            }
        }
    }
}
