//! User-defined pools, and pools on pools.

use std::ffi::c_char;

use crate::c::*;
use crate::mock::Mock;
use crate::{KIB, MIB};

/// A pool of version 1.0 that passes requests on. Its state is its provider.
fn forwarding_table() -> [usize; 13] {
    extern "C" fn initialize(provider: usize, _params: usize, out: &mut usize) -> i32 {
        *out = provider;
        0
    }
    extern "C" fn nothing() -> usize {
        0
    }
    extern "C" fn malloc(provider: usize, size: usize) -> usize {
        provider_alloc(provider, size).unwrap_or(0)
    }
    extern "C" fn free(provider: usize, address: usize) -> i32 {
        unsafe { umfMemoryProviderFree(provider, address, 0) }
    }
    extern "C" fn provider_as_size(provider: usize, _address: usize, out: &mut usize) -> i32 {
        *out = provider;
        0
    }
    extern "C" fn name(_: usize, out: &mut *const c_char) -> i32 {
        *out = c"forwarding".as_ptr();
        0
    }
    let entries: [*const (); 13] = [
        (1 << 16) as _,
        initialize as _,
        nothing as _,
        malloc as _,
        nothing as _,
        nothing as _,
        malloc as _,
        provider_as_size as _,
        free as _,
        nothing as _,
        name as _,
        std::ptr::null(),
        usize::MAX as _,
    ];
    entries.map(|entry| entry as usize)
}

fn forwarding(provider: usize) -> Pool {
    Pool::new(forwarding_table().as_ptr(), provider, 0, 0).unwrap()
}

fn provider_over(pool: Pool) -> usize {
    let mock = Mock::new();
    mock.state().upstream = Some(pool);
    mock.provider()
}

#[test]
fn a_users_pool_is_tracked_counted_and_emptied() {
    let mock = Mock::new();
    let pool = forwarding(mock.provider());
    let [freed, leaked] = [100, MIB].map(|size| pool.alloc(size).unwrap());
    assert_eq!((owner(freed + 99), owner(freed + 100)), (Ok(pool), Err(INVALID_ARGUMENT)));
    assert_eq!(property(leaked + 1, BASE_ADDRESS), Ok(leaked));
    ok(unsafe { umfFree(freed) });
    assert_eq!(pool.free(freed), INVALID_ARGUMENT);
    assert_eq!((pool.read("stats.alloc_count"), mock.held()), (Ok(1), MIB));
    assert_eq!(unsafe { umfPoolTrimMemory(pool.0, 0) }, NOT_SUPPORTED);
    pool.destroy();
    assert_eq!((mock.held(), owner(leaked)), (0, Err(INVALID_ARGUMENT)));

    let mut incomplete = forwarding_table();
    incomplete[3] = 0;
    assert_eq!(Pool::new(incomplete.as_ptr(), mock.provider(), 0, 0), Err(INVALID_ARGUMENT));
}

#[test]
fn tracking_follows_a_users_splits_and_merges() {
    let pool = forwarding(os_provider());
    let (low, view) = (pool.alloc(MIB).unwrap(), pool.usable(0).unwrap());
    let high = low + 256 * KIB;
    let sizes = || [low, high].map(|address| property(address, BASE_SIZE));
    assert_eq!(
        unsafe { umfMemoryProviderAllocationSplit(view, low, 2 * MIB, MIB) },
        INVALID_ARGUMENT
    );
    ok(unsafe { umfMemoryProviderAllocationSplit(view, low, MIB, 256 * KIB) });
    assert_eq!(sizes(), [Ok(256 * KIB), Ok(768 * KIB)]);
    ok(unsafe { umfMemoryProviderAllocationMerge(view, low, high, MIB) });
    assert_eq!(sizes(), [Ok(MIB); 2]);
    assert_eq!(unsafe { umfMemoryProviderDestroy(view) }, INVALID_ARGUMENT);
    ok(pool.free(low));
}

#[test]
fn a_copy_of_a_built_in_table_works() {
    let mock = Mock::new();
    let table = unsafe { umfDisjointPoolOps().cast::<[usize; 13]>().read() };
    let pool = Pool::new(table.as_ptr(), mock.provider(), disjoint_params(c"copy"), 0).unwrap();
    let block = pool.alloc(100).unwrap();
    assert_eq!((owner(block), pool.usable(block)), (Ok(pool), Ok(128)));
    assert_eq!(pool.aligned(1, 3), Err(INVALID_ALIGNMENT));
    let path = c"umf.pool.by_handle.{}.buckets.{}.size";
    assert_eq!(
        get(|out| unsafe { umfCtlGet(path.as_ptr(), out.cast(), 8, pool.0, 2_usize) }),
        Ok(192)
    );
    ok(unsafe { umfFree(block) });
    pool.destroy();
    assert_eq!(mock.held(), 0);
}

#[test]
fn in_any_stack_an_address_belongs_to_the_pool_on_top() {
    let designs = [Pool::disjoint, Pool::proxy, forwarding];
    for choice in 0..27 {
        let mock = Mock::new();
        let bottom = designs[choice % 3](mock.provider());
        let middle = designs[choice / 3 % 3](provider_over(bottom));
        let top = designs[choice / 9](provider_over(middle));
        let pools = [top, middle, bottom];
        for size in [100, 100 * KIB, 3 * MIB] {
            let blocks = pools.map(|pool| pool.alloc(size).unwrap());
            assert_eq!(blocks.map(|block| owner(block + size - 1)), pools.map(Ok), "{choice}");
            assert_eq!(blocks.map(|block| unsafe { umfFree(block) }), [0; 3], "{choice}");
        }
        for pool in pools {
            assert_eq!(pool.read("stats.alloc_count"), Ok(0), "{choice}");
            pool.destroy();
        }
        assert_eq!(mock.held(), 0);
    }
}

#[test]
fn a_pool_can_live_in_a_block_of_another() {
    let outer = Pool::disjoint(os_provider());
    let range = outer.alloc(MIB).unwrap();
    let inner =
        Pool::new(unsafe { umfDisjointPoolOps() }, fixed_provider(range, MIB), 0, OWN_PROVIDER);
    let inner = inner.unwrap();
    let block = inner.calloc(1, 100).unwrap();
    assert!((range..range + MIB).contains(&block));
    let rest =
        (range..range + MIB).step_by(64 * KIB).filter(|address| owner(*address) == Ok(outer));
    assert_eq!((owner(block), rest.count()), (Ok(inner), 15));
    ok(unsafe { umfFree(block) });
    inner.destroy();
    ok(unsafe { umfFree(range) });
}
