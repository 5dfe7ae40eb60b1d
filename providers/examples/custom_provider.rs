//! A provider written outside the crate, checked by the conformance suite.

use std::alloc::{self, Layout};
use std::ptr;

use usmpool_providers::conformance::{Outcome, check_provider};
use usmpool_providers::{
    Allocation, ErrorKind, MemoryKind, MemoryProvider, ProviderError, ProviderInfo, Result,
};

/// Host memory from Rust's global allocator.
struct Heap(ProviderInfo);

// SAFETY: the global allocator's blocks are disjoint, writable, and valid until they are freed.
unsafe impl MemoryProvider for Heap {
    fn info(&self) -> &ProviderInfo {
        &self.0
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        let layout = Layout::from_size_align(size, align.max(1))
            .and_then(|layout| layout.align_to(self.0.alignment))
            .ok()
            .filter(|_| size != 0)
            .ok_or_else(|| ProviderError::new(ErrorKind::InvalidArgument, "bad size or alignment"))?
            .pad_to_align();
        // SAFETY: the size is not 0.
        match unsafe { alloc::alloc(layout) }.expose_provenance() {
            0 => Err(ProviderError::new(ErrorKind::OutOfMemory, "the heap is full")),
            address => Ok(Allocation { address, len: layout.size(), handle: layout.align() }),
        }
    }

    unsafe fn free(&self, Allocation { address, len, handle }: Allocation) -> Result<()> {
        // SAFETY: `alloc` made this block with this layout.
        unsafe {
            let layout = Layout::from_size_align_unchecked(len, handle);
            alloc::dealloc(ptr::with_exposed_provenance_mut(address), layout);
        }
        Ok(())
    }
}

fn main() {
    let heap = Heap(ProviderInfo::new("heap", MemoryKind::Host, 64));
    let checks = check_provider(&heap);
    checks.iter().for_each(|check| println!("{check}"));
    assert_eq!(checks[0].outcome, Outcome::Passed);
    assert!(checks.iter().all(|check| check.outcome != Outcome::Failed));
}

#[test]
fn the_custom_provider_conforms() {
    main();
}
