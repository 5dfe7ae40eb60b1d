//! Reading and writing a buffer. The borrow of the buffer is what keeps others off its bytes.

use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;
use std::slice;

use bytemuck::Pod;
use usmpool_providers::{Advice, ErrorKind, Placement, ProviderError};

use super::{Buffer, HostAccessible, Kind, Shared, Storage, fill_pattern};
use crate::context::BlockPtr;
use crate::{Error, Result};

impl<T: Pod, K: Kind> Buffer<T, K> {
    /// Copies `items` in, from item `offset` on.
    pub fn write(&mut self, offset: usize, items: &[T]) -> Result<()> {
        let Some((place, _)) = self.place(offset, items.len())? else { return Ok(()) };
        // SAFETY: the range is checked, and the buffer is borrowed exclusively.
        unsafe { place.after_its_work()?.write(bytemuck::cast_slice(items)) }
    }

    /// Copies out as many items as `items` holds, from item `offset` on.
    pub fn read(&self, offset: usize, items: &mut [T]) -> Result<()> {
        let Some((place, _)) = self.place(offset, items.len())? else { return Ok(()) };
        // SAFETY: the range is checked and written, and the buffer is borrowed.
        unsafe { place.after_its_work()?.read(bytemuck::cast_slice_mut(items)) }
    }

    /// Copies out all items.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        // Device memory may be larger than the heap can be.
        let mut items = bytemuck::try_zeroed_vec(self.len).map_err(|()| heap_is_full())?;
        self.read(0, &mut items)?;
        Ok(items)
    }

    /// Sets a range of items to `value`.
    pub fn fill(&mut self, range: impl RangeBounds<usize>, value: T) -> Result<()> {
        self.fill_with_bytes(range, fill_pattern(&value))
    }

    pub(super) fn fill_with_bytes(
        &mut self,
        range: impl RangeBounds<usize>,
        pattern: &[u8],
    ) -> Result<()> {
        let (offset, count) = self.resolve(range)?;
        let Some((place, bytes)) = self.place(offset, count)? else { return Ok(()) };
        // SAFETY: the range is checked, and the buffer is borrowed exclusively.
        unsafe { place.after_its_work()?.fill(bytes, pattern) }
    }

    /// Copies a range of `source` in, from item `offset` on. The source may be of any kind, device
    /// and back end; between two back ends the copy passes through host memory.
    pub fn copy_from<S: Kind>(
        &mut self,
        offset: usize,
        source: &Buffer<T, S>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        // SAFETY: the buffer is borrowed exclusively.
        unsafe { self.copy_unguarded(offset, source, range) }
    }

    /// Copies a range of items to those from `offset` on. The two must not overlap.
    pub fn copy_within(&mut self, range: impl RangeBounds<usize>, offset: usize) -> Result<()> {
        // SAFETY: the buffer is borrowed exclusively.
        unsafe { self.copy_unguarded(offset, self, range) }
    }

    /// # Safety
    ///
    /// Nothing else uses this buffer.
    unsafe fn copy_unguarded<S: Kind>(
        &self,
        offset: usize,
        source: &Buffer<T, S>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let (start, count) = source.resolve(range)?;
        match (source.place(start, count)?, self.place(offset, count)?) {
            // SAFETY: both ranges are checked, the source is borrowed, and an overlap is refused.
            (Some((src, bytes)), Some((dst, _))) => unsafe {
                dst.after_its_work()?.copy_from(src.after_its_work()?, bytes)
            },
            _ => Ok(()),
        }
    }

    /// The first item of `range` and how many there are. They may still reach past the end.
    pub(super) fn resolve(&self, range: impl RangeBounds<usize>) -> Result<(usize, usize)> {
        let after = |last: usize| last.checked_add(1).ok_or_else(|| self.out_of_range(last, 1));
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => after(before)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => after(last)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len.max(start),
        };
        let count = end.checked_sub(start);
        Ok((start, count.ok_or(Error::InvalidArgument("the range ends before it starts"))?))
    }

    /// Where `count` items at `offset` are and how many bytes they take, unless they take none.
    fn place(&self, offset: usize, count: usize) -> Result<Option<(BlockPtr<'_>, usize)>> {
        if offset.checked_add(count).is_none_or(|end| end > self.len) {
            return Err(self.out_of_range(offset, count));
        }
        match &self.storage {
            Storage::Block(block) if count > 0 => {
                let ptr = block.untracked_ptr().offset(offset * size_of::<T>());
                Ok(Some((
                    BlockPtr::new(block.pool(), block.memory(), ptr)?,
                    count * size_of::<T>(),
                )))
            }
            _ => Ok(None),
        }
    }

    #[cold]
    fn out_of_range(&self, offset: usize, count: usize) -> Error {
        let bytes = |items: usize| items.saturating_mul(size_of::<T>().max(1));
        Error::OutOfRange { offset: bytes(offset), len: bytes(count), size: bytes(self.len) }
    }
}

fn heap_is_full() -> Error {
    ProviderError::new(ErrorKind::OutOfMemory, "the heap has no room for the buffer's items").into()
}

impl<T: Pod> Buffer<T, Shared> {
    /// Migrates a range of items to the host, or to the buffer's device.
    pub fn prefetch(&self, range: impl RangeBounds<usize>, to: Placement) -> Result<()> {
        let (offset, count) = self.resolve(range)?;
        let Some((place, bytes)) = self.place(offset, count)? else { return Ok(()) };
        // SAFETY: the range is checked, and the borrow keeps it live.
        unsafe { place.prefetch(bytes, to) }
    }

    /// Tells the driver how a range of items will be used. Advice holds for whole pages, and
    /// outlasts the buffer if its memory is pooled.
    pub fn advise(&self, range: impl RangeBounds<usize>, advice: Advice) -> Result<()> {
        let (offset, count) = self.resolve(range)?;
        let Some((place, bytes)) = self.place(offset, count)? else { return Ok(()) };
        // SAFETY: the range is checked, and the borrow keeps it live.
        unsafe { place.advise(bytes, advice) }
    }
}

impl<T: Pod, K: HostAccessible> Buffer<T, K> {
    /// The items.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        // SAFETY: the items are aligned, written and within the CPU's reach, or take no bytes.
        unsafe { slice::from_raw_parts(self.first_item(), self.len) }
    }

    /// The items, to change.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: as in `as_slice`, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.first_item(), self.len) }
    }

    #[inline]
    fn first_item(&self) -> *mut T {
        self.end_loan();
        match &self.storage {
            Storage::Block(block) => block.untracked_ptr().as_ptr(),
            Storage::Empty(..) => NonNull::dangling().as_ptr(),
        }
    }
}

impl<T: Pod, K: HostAccessible> Deref for Buffer<T, K> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.as_slice()
    }
}

impl<T: Pod, K: HostAccessible> DerefMut for Buffer<T, K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.as_mut_slice()
    }
}
