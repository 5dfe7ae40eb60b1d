//! The rule for `realloc`.

use crate::{Block, Pool, PoolError};

impl Pool {
    /// Makes `old` a block of `size` bytes, and returns its address. It stays where it is if it is
    /// aligned, long enough and at most twice too long; with guard zones, only for the same size.
    /// Otherwise it moves to the block that `alloc` takes from this pool, by `copy(new, len)`.
    /// After an error it is live and unchanged.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), and `alloc` gives a block that nobody else has.
    #[doc(hidden)]
    pub unsafe fn realloc<E>(
        &self,
        old: Block,
        (size, align): (usize, usize),
        alloc: impl FnOnce() -> Result<usize, E>,
        copy: impl FnOnce(usize, usize) -> Result<(), E>,
        convert: fn(PoolError) -> E,
    ) -> Result<usize, E> {
        let is_aligned = align == 0 || (align.is_power_of_two() && old.base.is_multiple_of(align));
        let least = if self.has_guard_zones() { old.size } else { old.size.div_ceil(2) };
        if is_aligned && (least..=old.size).contains(&size) {
            return Ok(old.base);
        }
        let new = alloc()?;
        // SAFETY: the caller gives the old block up.
        let moved =
            copy(new, size.min(old.size)).and_then(|()| match unsafe { self.free(old.base) } {
                // Debug mode has reported that, and has freed the block all the same.
                Ok(()) | Err(PoolError::Corrupted(_)) => Ok(()),
                Err(error) => Err(convert(error)),
            });
        // SAFETY: nobody else has the new block. The first error is the one to report.
        moved.map(|()| new).inspect_err(|_| drop(unsafe { self.free(new) }))
    }
}
