//! Collections in pooled memory.

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator};
use usmpool_providers::{AddressSpace, MemoryKind};

use crate::{Error, Memory, Result, UsmPool, UsmPtr};

/// The host or shared memory of a pool as an [`Allocator`], for the collections of
/// `allocator-api2`, `hashbrown` and others. It keeps the pool alive.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use usmpool::{Context, Memory, UsmAllocator};
///
/// let context = Context::open("sim")?;
/// let mut pinned = Vec::new_in(UsmAllocator::new(context.default_pool(), Memory::host())?);
/// pinned.extend(0..1000_u32);
/// assert_eq!(context.pointer_info(pinned.as_mut_ptr().into())?.memory, Memory::host());
///
/// assert!(UsmAllocator::new(context.default_pool(), Memory::device(0)).is_err());
/// # Ok::<(), usmpool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct UsmAllocator {
    pool: UsmPool,
    memory: Memory,
}

/// Fails unless safe code may touch `memory`. Device memory never passes, even where the CPU could
/// reach it, so that a program behaves the same on every back end.
pub(crate) fn check_host_accessible(pool: &UsmPool, memory: Memory) -> Result<()> {
    if memory.kind == MemoryKind::Device
        || pool.pool_for(memory)?.info().address_space != AddressSpace::Host
    {
        return Err(Error::InvalidArgument("the CPU cannot reach this memory"));
    }
    Ok(())
}

impl UsmAllocator {
    /// Allocates `memory` from `pool`. Device memory is an error.
    pub fn new(pool: &UsmPool, memory: Memory) -> Result<Self> {
        check_host_accessible(pool, memory)?;
        Ok(Self { pool: pool.clone(), memory })
    }
}

// SAFETY: the CPU can reach the blocks, and they stay live until they are freed or the pool goes,
// which every clone prevents.
unsafe impl Allocator for UsmAllocator {
    #[inline]
    fn allocate(&self, layout: Layout) -> std::result::Result<NonNull<[u8]>, AllocError> {
        let first = match layout.size() {
            0 => ptr::without_provenance_mut(layout.align()),
            size => {
                self.pool.alloc(self.memory, size, layout.align()).map_err(|_| AllocError)?.as_ptr()
            }
        };
        NonNull::new(ptr::slice_from_raw_parts_mut(first, layout.size())).ok_or(AllocError)
    }

    #[inline]
    unsafe fn deallocate(&self, first: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: the block is the caller's, and no longer used. If the driver refuses it, it
            // goes back with the pool.
            let _ = unsafe { self.pool.free(UsmPtr::from(first.as_ptr())) };
        }
    }
}
