//! A block that frees itself.

use std::mem::ManuallyDrop;

use crate::{Memory, Result, UsmPool, UsmPtr};

/// An untyped block that is freed on drop, and keeps its pool alive until then.
///
/// Its contents are unspecified, so it gives safe code no access to them.
#[derive(Debug)]
pub struct UsmBlock {
    pool: UsmPool,
    ptr: UsmPtr,
    len: usize,
    memory: Memory,
}

impl UsmBlock {
    /// Allocates as [`UsmPool::alloc`] does.
    #[inline]
    pub fn new(pool: &UsmPool, memory: Memory, size: usize, align: usize) -> Result<Self> {
        let ptr = pool.alloc(memory, size, align)?;
        Ok(Self { pool: pool.clone(), ptr, len: size, memory })
    }

    /// # Safety
    ///
    /// `ptr` starts a live block of `memory` from `pool`, at least `size` bytes long, that nothing
    /// else owns.
    pub(crate) unsafe fn from_ptr(
        pool: &UsmPool,
        memory: Memory,
        ptr: UsmPtr,
        size: usize,
    ) -> Self {
        Self { pool: pool.clone(), ptr, len: size, memory }
    }

    /// Its first byte.
    #[inline]
    pub fn ptr(&self) -> UsmPtr {
        self.ptr
    }

    /// The size that was asked for.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Its kind, device and flags.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The pool that it came from.
    pub fn pool(&self) -> &UsmPool {
        &self.pool
    }

    /// Gives up ownership, and the reference to the pool. The block stays allocated.
    pub fn into_ptr(self) -> UsmPtr {
        let block = ManuallyDrop::new(self);
        // SAFETY: `block` is never dropped or used again, so the pool is moved out once.
        drop(unsafe { std::ptr::read(&raw const block.pool) });
        block.ptr
    }
}

impl Drop for UsmBlock {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is this handle's alone. If the driver refuses it, it stays live, and
        // goes back with the pool.
        let _ = unsafe { self.pool.free(self.ptr) };
    }
}
