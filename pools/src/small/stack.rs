//! A bounded stack that pushes and pops by moving one pointer.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::{ptr, slice};

/// Its buffer has room for its limit's next power of two. It leaks that unless the limit is set to 0.
pub(super) struct Stack<T> {
    top: Cell<*mut T>,
    bottom: Cell<*mut T>,
    end: Cell<*mut T>,
}

impl<T: Copy> Stack<T> {
    pub(super) const fn new() -> Self {
        let null = ptr::null_mut();
        Self { top: Cell::new(null), bottom: Cell::new(null), end: Cell::new(null) }
    }

    pub(super) fn len(&self) -> usize {
        (self.top.get().addr() - self.bottom.get().addr()) / size_of::<T>()
    }

    pub(super) fn limit(&self) -> usize {
        (self.end.get().addr() - self.bottom.get().addr()) / size_of::<T>()
    }

    /// Pushes `item` if there is room, and `admit` then agrees. Returns whether it did.
    ///
    /// # Safety
    ///
    /// `admit` does not use the stack.
    #[inline(always)]
    pub(super) unsafe fn push_if(&self, item: T, admit: impl FnOnce() -> bool) -> bool {
        let top = self.top.get();
        let is_pushed = top != self.end.get() && admit();
        if is_pushed {
            // SAFETY: `top` is below the end of the buffer.
            unsafe { (top.write(item), self.top.set(top.add(1))) };
        }
        is_pushed
    }

    /// Pops an item if there is one, and `admit` then agrees.
    ///
    /// # Safety
    ///
    /// `admit` does not use the stack.
    #[inline(always)]
    pub(super) unsafe fn pop_if(&self, admit: impl FnOnce() -> bool) -> Option<T> {
        let top = self.top.get();
        // SAFETY: the places from the bottom to `top` have been written.
        (top != self.bottom.get() && admit()).then(|| unsafe {
            self.top.set(top.sub(1));
            top.sub(1).read()
        })
    }

    #[inline]
    pub(super) fn push(&self, item: T) -> bool {
        // SAFETY: the closure does nothing.
        unsafe { self.push_if(item, || true) }
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<T> {
        // SAFETY: the closure does nothing.
        unsafe { self.pop_if(|| true) }
    }

    /// Shows the items to `visit`, oldest first, and removes as many of those as it returns.
    pub(super) fn remove_oldest(&self, visit: impl FnOnce(&[T]) -> usize) {
        let len @ 1.. = self.len() else { return };
        // Meanwhile the stack has no buffer, so that `visit` cannot change this one.
        let [top, bottom, end] = [&self.top, &self.bottom, &self.end].map(Cell::take);
        // SAFETY: the first `len` places have been written.
        unsafe {
            let removed = visit(slice::from_raw_parts(bottom, len)).min(len);
            bottom.copy_from(bottom.add(removed), len - removed);
            self.top.set(top.sub(removed));
        }
        self.bottom.set(bottom);
        self.end.set(end);
    }

    /// Changes the limit, to no less than the length. Without host memory, it stays as it is.
    pub(super) fn set_limit(&self, limit: usize) {
        let (len, mut bottom) = (self.len(), self.bottom.get());
        let limit = limit.max(len);
        let (Some(old), Some(new)) = (Self::layout(self.limit()), Self::layout(limit)) else {
            return;
        };
        // SAFETY: the buffer has the old layout, and the new one has room for the items.
        unsafe {
            if new != old {
                let moved = if limit > 0 { alloc::alloc(new).cast() } else { ptr::null_mut::<T>() };
                match (moved.is_null(), bottom.is_null()) {
                    (true, _) if limit > 0 => return,
                    (false, false) => moved.copy_from_nonoverlapping(bottom, len),
                    _ => {}
                }
                if !bottom.is_null() {
                    alloc::dealloc(bottom.cast(), old);
                }
                bottom = moved;
            }
            self.bottom.set(bottom);
            self.top.set(bottom.add(len));
            self.end.set(bottom.add(limit));
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        Self::layout(self.limit()).map_or(0, |layout| layout.size())
    }

    fn layout(limit: usize) -> Option<Layout> {
        Layout::array::<T>(if limit == 0 { 0 } else { limit.checked_next_power_of_two()? }).ok()
    }
}
