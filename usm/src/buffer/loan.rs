//! Lending a buffer's address to kernels, and waiting for them.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use usmpool_providers::NoDriverCalls;

use super::{Buffer, Storage};
use crate::{Result, Stream, UsmPtr};

/// Who has had the address since a slice last waited for the devices.
#[derive(Default)]
pub(super) struct Loan(AtomicU8);

const NOBODY: u8 = 0;
/// The caller of [`Buffer::ptr`], who launches on the stream of their choice.
const CALLER: u8 = 1;
/// A launch on a stream that the context need not know.
const LIBRARY: u8 = 2;

impl<T, K> Buffer<T, K> {
    /// Lends the first item's address, to pass to a kernel on any stream. It is 0 if the buffer holds
    /// no bytes.
    ///
    /// From now on, each blocking copy or fill and the reuse of its memory wait for all work on the
    /// devices. So does the next slice, which is why each launch should call this again. A
    /// [`StreamBuffer`](crate::StreamBuffer) that takes it over follows the context's other streams.
    #[inline]
    pub fn ptr(&self) -> UsmPtr {
        self.lend(CALLER);
        self.ptr
    }

    /// The same address with no loan, as from [`UsmBlock::untracked_ptr`](crate::UsmBlock::untracked_ptr).
    #[inline]
    pub fn untracked_ptr(&self) -> UsmPtr {
        self.ptr
    }

    #[cfg(feature = "cuda")]
    #[inline]
    pub(super) fn lend_to_launch(&self) -> &UsmPtr {
        self.lend(LIBRARY);
        &self.ptr
    }

    #[inline]
    fn lend(&self, borrower: u8) {
        if let Storage::Block(block) = &self.storage
            && self.loan.0.load(Acquire) < borrower
        {
            block.ptr();
            self.loan.0.fetch_max(borrower, AcqRel);
        }
    }

    /// Waits for the work that the address was last lent to, for a use that cannot fail.
    #[inline]
    pub(super) fn end_loan(&self) {
        if self.loan.0.load(Acquire) != NOBODY {
            // A lost device runs nothing, and in a capture the next use tries again.
            let _ = self.wait_for_loan();
        }
    }

    /// Orders the later work of `stream` after the work that the address was last lent to.
    pub(crate) fn pass_loan_to(&self, stream: &Stream) -> Result<()> {
        match self.loan.0.load(Acquire) {
            NOBODY => Ok(()),
            LIBRARY if self.wait_for_loan().is_ok() => Ok(()),
            _ => stream.wait_for_exposed_streams(),
        }
    }

    #[cold]
    fn wait_for_loan(&self) -> Result<()> {
        // In a callback, nothing is waited for.
        if let (Storage::Block(block), false) = (&self.storage, NoDriverCalls::is_active()) {
            block.synchronize()?;
            self.loan.0.store(NOBODY, Release);
        }
        Ok(())
    }
}
