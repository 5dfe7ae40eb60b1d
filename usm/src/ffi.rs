//! What a library needs to live in a C program, which may fork, cancel threads and replace `malloc`.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::RwLockReadGuard;

use usmpool_pools::{ForkSafeGuard, ForkSafeLock};

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

/// While this lives, a `pthread_cancel` of the thread stays pending. Acting on it would unwind
/// through Rust's frames, which aborts the process.
#[derive(Debug)]
#[must_use]
pub struct NoCancel(c_int, PhantomData<*const ()>);

impl NoCancel {
    #[inline]
    pub fn enter() -> Self {
        const PTHREAD_CANCEL_DISABLE: c_int = 1;
        let mut old = 0;
        // SAFETY: it changes only this thread's state.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
        Self(old, PhantomData)
    }
}

impl Drop for NoCancel {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it restores this thread's state.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

/// Covers a call into a provider from outside a pool. Providers know nothing of forks or
/// cancellation, so both wait until this is dropped. These nest.
#[derive(Debug)]
#[must_use]
pub struct ProviderCall {
    _lock: ForkSafeGuard<RwLockReadGuard<'static, ()>>,
    _no_cancel: NoCancel,
}

impl ProviderCall {
    pub fn enter() -> Self {
        /// Only ever read, so it excludes nothing but a fork.
        static CALLS: ForkSafeLock<()> = ForkSafeLock::new(());
        Self { _no_cancel: NoCancel::enter(), _lock: CALLS.read() }
    }
}

#[cfg(target_env = "gnu")]
pub use glibc::LibcAllocator;

#[cfg(target_env = "gnu")]
mod glibc {
    use std::alloc::{GlobalAlloc, Layout};

    unsafe extern "C" {
        fn __libc_malloc(size: usize) -> *mut u8;
        fn __libc_calloc(count: usize, size: usize) -> *mut u8;
        fn __libc_realloc(block: *mut u8, size: usize) -> *mut u8;
        fn __libc_free(block: *mut u8);
    }

    const MALLOC_ALIGNMENT: usize = 16;

    /// glibc's own heap. A program may send its `malloc` to a pool, whose bookkeeping then must
    /// not come back to it.
    #[derive(Debug)]
    pub struct LibcAllocator;

    /// Aligns by hand, because the sanitizers replace `__libc_memalign` but not `__libc_free`. The
    /// word before an over-aligned block holds its start.
    #[inline]
    fn aligned(layout: Layout, alloc: impl FnOnce(usize) -> *mut u8) -> *mut u8 {
        if layout.align() <= MALLOC_ALIGNMENT {
            return alloc(layout.size());
        }
        let start = alloc(layout.size().saturating_add(layout.align()));
        if start.is_null() {
            return start;
        }
        // SAFETY: the padding is at least a word, and at most the alignment that was added.
        unsafe {
            let block = start.add(layout.align() - start.addr() % layout.align());
            block.cast::<*mut u8>().sub(1).write(start);
            block
        }
    }

    // SAFETY: glibc's blocks are disjoint and aligned to `MALLOC_ALIGNMENT`, and each goes back by
    // the address that glibc gave.
    unsafe impl GlobalAlloc for LibcAllocator {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            // SAFETY: any size will do.
            aligned(layout, |size| unsafe { __libc_malloc(size) })
        }

        unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
            // SAFETY: any size will do.
            aligned(layout, |size| unsafe { __libc_calloc(1, size) })
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            let is_padded = layout.align() > MALLOC_ALIGNMENT;
            // SAFETY: `aligned` made the block for this layout.
            unsafe { __libc_free(if is_padded { *block.cast::<*mut u8>().sub(1) } else { block }) }
        }

        unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
            // SAFETY: the block is live with this layout, and the caller vouches for the new size.
            unsafe {
                if layout.align() <= MALLOC_ALIGNMENT {
                    return __libc_realloc(block, size);
                }
                let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                if !new.is_null() {
                    new.copy_from_nonoverlapping(block, size.min(layout.size()));
                    self.dealloc(block, layout);
                }
                new
            }
        }
    }

    #[test]
    fn blocks_keep_their_alignment_and_contents() {
        for align in [1, 16, 32, 128, 4096] {
            let layout = |size| Layout::from_size_align(size, align).unwrap();
            // SAFETY: each block is used within its layout, and freed once.
            unsafe {
                let old = LibcAllocator.alloc_zeroed(layout(100));
                old.write(7);
                let new = LibcAllocator.realloc(old, layout(100), 1 << 20);
                assert_eq!((old.addr() % align, new.addr() % align), (0, 0));
                assert_eq!((*new, *new.add(99)), (7, 0));
                assert!(LibcAllocator.realloc(new, layout(1 << 20), 1 << 62).is_null());
                LibcAllocator.dealloc(new, layout(1 << 20));
            }
        }
    }
}
