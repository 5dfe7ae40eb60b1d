//! Collections in pooled memory.

use std::alloc::Layout;

use allocator_api2::alloc::Allocator;
use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;
use usmpool::{Error, UsmAllocator};

use crate::*;

#[test]
fn a_vector_grows_and_shrinks_in_host_and_shared_memory() {
    on_both(config("1"), |pool| {
        for memory in [HOST, SHARED] {
            let mut squares = Vec::new_in(UsmAllocator::new(pool, memory).unwrap());
            (0..100_000_u64).for_each(|number| squares.push(number * number));
            let last = UsmPtr::from(&raw mut squares[99_999]);
            assert_eq!(pool.context().pointer_info(last).unwrap().memory, memory);
            squares.truncate(4);
            squares.shrink_to_fit();
            assert_eq!((&squares[..], pool.stats().of(memory).live_blocks), (&[0, 1, 4, 9][..], 1));
        }
        assert_eq!(pool.stats().used(), 0);
    });
}

#[test]
fn every_layout_is_honoured() {
    on_both(config("1"), |pool| {
        let allocator = UsmAllocator::new(pool, HOST).unwrap();
        for (size, align) in [(0, 1), (0, MIB), (1, 1), (100, 4 * MIB), (3 * MIB, 8 * KIB)] {
            let layout = Layout::from_size_align(size, align).unwrap();
            let block = allocator.allocate_zeroed(layout).unwrap();
            assert!(block.len() == size && block.addr().get().is_multiple_of(align));
            assert!(unsafe { block.as_ref() }.iter().all(|&byte| byte == 0));
            assert_eq!(pool.stats().of(HOST).live_blocks, usize::from(size > 0));
            unsafe { allocator.deallocate(block.cast(), layout) };
        }
        assert_eq!(pool.stats().used(), 0);
    });
}

#[test]
fn device_memory_and_exhaustion_are_errors() {
    on_both(config("limit=4M"), |pool| {
        assert!(matches!(UsmAllocator::new(pool, DEVICE), Err(Error::InvalidArgument(_))));
        let mut bytes = Vec::<u8, _>::new_in(UsmAllocator::new(pool, HOST).unwrap());
        assert!(bytes.try_reserve(5 * MIB).is_err());
    });
}

#[test]
fn a_collection_keeps_its_pool_alive() {
    let sim = Sim::new();
    let allocator = UsmAllocator::new(context_on(sim.clone(), config("1")).default_pool(), HOST);
    let boxed = Box::new_in(7, allocator.unwrap());
    assert_eq!((*boxed, sim.outstanding().allocations), (7, 1));
    drop(boxed);
    assert_all_returned(&sim);
}
