//! Copies and fills that the CPU makes itself.

use std::ptr::{self, with_exposed_provenance, with_exposed_provenance_mut};

use crate::traits::{Result, Transfer, check_pattern};

/// Transfers between addresses that the CPU can reach.
#[derive(Debug)]
pub(crate) struct CpuTransfer;

impl Transfer for CpuTransfer {
    unsafe fn write(&self, dst: usize, src: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        unsafe { ptr::copy(src.as_ptr(), with_exposed_provenance_mut(dst), src.len()) };
        Ok(())
    }

    unsafe fn read(&self, dst: &mut [u8], src: usize) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { ptr::copy(with_exposed_provenance(src), dst.as_mut_ptr(), dst.len()) };
        Ok(())
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            ptr::copy::<u8>(with_exposed_provenance(src), with_exposed_provenance_mut(dst), len)
        };
        Ok(())
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        /// Doubling stops here, so that the source stays in cache.
        const MAX_STEP: usize = 16 << 10;
        check_pattern(len, pattern)?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: every piece lies inside the caller's range, and is copied from a filled one.
        unsafe {
            if pattern.iter().all(|byte| *byte == pattern[0]) {
                with_exposed_provenance_mut::<u8>(dst).write_bytes(pattern[0], len);
                return Ok(());
            }
            self.write(dst, pattern)?;
            let (mut done, mut step) = (pattern.len(), pattern.len());
            while done < len {
                self.copy(dst + done, dst, step.min(len - done))?;
                done += step;
                if step < MAX_STEP {
                    step = done;
                }
            }
        }
        Ok(())
    }
}
