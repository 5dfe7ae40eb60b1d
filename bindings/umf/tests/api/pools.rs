//! The built-in pools.

use std::ptr::null_mut;

use crate::c::*;
use crate::mock::{self, Mock};
use crate::{KIB, MIB};

fn scalable(provider: usize, params: usize) -> Pool {
    Pool::new(unsafe { umfScalablePoolOps() }, provider, params, 0).unwrap()
}

#[test]
fn a_table_is_read_only_as_far_as_its_version_goes() {
    let state = std::ptr::from_ref(Mock::new()) as usize;
    let create = |table: [usize; 22]| {
        get(|out| unsafe { umfMemoryProviderCreate(table.as_ptr(), state, out) })
    };
    for (minor, smallest) in [(0, 64), (1, 64), (2, 256)] {
        let pool = Pool::disjoint(create(mock::table(minor)).unwrap());
        let block = pool.alloc(1).unwrap();
        assert_eq!((pool.usable(block), property(block, POINTER_TYPE)), (Ok(smallest), Ok(0)));
    }
    assert_eq!(create(mock::table(3)), Err(NOT_SUPPORTED));
    for entry in 1..9 {
        let mut table = mock::table(0);
        table[entry] = 0;
        assert_eq!(create(table), Err(INVALID_ARGUMENT));
    }
}

#[test]
fn null_arguments_are_refused() {
    let (provider, mut value) = (Mock::new().provider(), 0);
    let pool = Pool::disjoint(provider);
    unsafe {
        let statuses = [
            umfPoolCreate(std::ptr::null(), provider, 0, 0, &mut value),
            umfPoolCreate(umfProxyPoolOps(), 0, 0, 0, &mut value),
            umfPoolCreate(umfProxyPoolOps(), provider, 0, 0, null_mut()),
            umfPoolDestroy(0),
            umfPoolFree(0, 8),
            umfPoolByPtr(pool.alloc(1).unwrap(), null_mut()),
            umfPoolGetTag(pool.0, null_mut()),
            umfMemoryProviderAlloc(provider, 1, 0, null_mut()),
            umfDisjointPoolParamsSetName(disjoint_params(c"a"), std::ptr::null()),
            umfDisjointPoolParamsSetMinBucketSize(disjoint_params(c"a"), 48),
            umfCtlGet(std::ptr::null(), (&raw mut value).cast(), 8),
        ];
        assert_eq!(statuses, [INVALID_ARGUMENT; 11]);
        assert_eq!(pool.outcome(umfPoolMalloc(0, 1)), Err(INVALID_ARGUMENT));
        assert_eq!(umfPoolGetIPCHandleSize(pool.0, &mut value), NOT_SUPPORTED);
    }
}

#[test]
fn bad_requests_set_the_error_and_size_0_does_not() {
    let mock = Mock::new();
    for pool in [
        Pool::disjoint(mock.provider()),
        Pool::proxy(mock.provider()),
        scalable(mock.provider(), 0),
    ] {
        pool.cycle(8);
        let allocations = mock.state().allocations;
        assert_eq!(pool.alloc(usize::MAX - 7), Err(OUT_OF_HOST_MEMORY));
        assert_eq!(pool.calloc(1 << 61, 8), Err(OUT_OF_HOST_MEMORY));
        assert_eq!([3, 48].map(|align| pool.aligned(64, align)), [Err(INVALID_ALIGNMENT); 2]);
        assert_eq!(mock.state().allocations, allocations);
        ok(pool.free(0));
    }
    let disjoint = Pool::disjoint(mock.provider());
    assert_eq!(disjoint.alloc(0), Err(INVALID_ALIGNMENT), "the last error stays");
    scalable(mock.provider(), 0).cycle(0);
}

#[test]
fn bad_frees_are_errors_and_change_nothing() {
    let mock = Mock::new();
    let (pool, other) = (Pool::disjoint(mock.provider()), Pool::disjoint(mock.provider()));
    for size in [100, MIB, 3 * MIB] {
        let block = pool.alloc(size).unwrap();
        let held = mock.held();
        let refused =
            [pool.free(block + 8), unsafe { umfFree(block + 8) }, other.free(block), pool.free(64)];
        assert_eq!((refused, mock.held()), ([INVALID_ARGUMENT; 4], held));
        ok(unsafe { umfFree(block) });
        assert_eq!([pool.free(block), unsafe { umfFree(block) }], [INVALID_ARGUMENT; 2]);
    }
    assert_eq!(owner(64), Err(INVALID_ARGUMENT));
}

#[test]
fn alignments_hold_on_a_provider_that_ignores_them() {
    let mock = Mock::new();
    mock.state().skew = 16;
    for pool in [
        Pool::disjoint(mock.provider()),
        Pool::proxy(mock.provider()),
        scalable(mock.provider(), 0),
    ] {
        for (size, align) in [(8, 64), (100, 4096), (MIB, 256), (3 * MIB, 64), (8, 2 * MIB)] {
            let block = pool.aligned(size, align).unwrap();
            let end = property(block, BASE_ADDRESS).unwrap() + property(block, BASE_SIZE).unwrap();
            assert!(block.is_multiple_of(align) && block + size <= end, "{size} {align}");
            ok(pool.free(block));
        }
        pool.destroy();
        assert_eq!(mock.held(), 0);
    }
}

#[test]
fn idle_memory_goes_back_before_the_providers_own_error_is_passed_on() {
    let mock = Mock::new();
    mock.state().capacity = Some(4 * MIB);
    let provider = mock.provider();
    let (pool, sibling) = (Pool::disjoint(provider), Pool::disjoint(provider));
    pool.cycle(2 * MIB);
    sibling.cycle(2 * MIB);
    let all = pool.alloc(4 * MIB).unwrap();
    assert_eq!(pool.alloc(100), Err(PROVIDER_SPECIFIC));
    assert_eq!(get(|out| unsafe { umfGetLastFailedMemoryProvider(out) }), Ok(provider));
    assert_eq!(native_error(), mock::NATIVE_CODE);

    mock.state().refuses_frees = true;
    assert_eq!(pool.free(all), PROVIDER_SPECIFIC);
    assert_eq!(property(all, BASE_SIZE), Ok(4 * MIB));
    mock.state().refuses_frees = false;
    ok(pool.free(all));
    pool.cycle(100);
}

#[test]
fn destroying_returns_everything_and_then_finalizes_an_owned_provider() {
    for (flags, is_finalized) in [(0, false), (OWN_PROVIDER, true)] {
        let mock = Mock::new();
        let pool = Pool::new(unsafe { umfDisjointPoolOps() }, mock.provider(), 0, flags).unwrap();
        let blocks = [100, MIB, 3 * MIB].map(|size| pool.alloc(size).unwrap());
        pool.destroy();
        assert_eq!((mock.held(), mock.state().is_finalized), (0, is_finalized));
        assert_eq!(blocks.map(owner), [Err(INVALID_ARGUMENT); 3]);
    }
}

#[test]
fn a_provider_destroyed_too_soon_lasts_until_its_pool_is_gone() {
    let mock = Mock::new();
    let provider = mock.provider();
    let pool = Pool::disjoint(provider);
    pool.cycle(100);
    ok(unsafe { umfMemoryProviderDestroy(provider) });
    assert!(!mock.state().is_finalized);
    pool.destroy();
    assert_eq!((mock.held(), mock.state().is_finalized), (0, true));
}

#[test]
fn shared_limits_cap_idle_bytes_and_pooling_carries_on_after_a_trim() {
    let (mock, params) = (Mock::new(), disjoint_params(c"limited"));
    let limits = get(|out| unsafe { umfDisjointPoolSharedLimitsCreate(MIB, out) }).unwrap();
    ok(unsafe { umfDisjointPoolParamsSetSharedLimits(params, limits) });
    let [a, b] = [(); 2]
        .map(|()| Pool::new(unsafe { umfDisjointPoolOps() }, mock.provider(), params, 0).unwrap());
    ok(unsafe { umfDisjointPoolSharedLimitsDestroy(limits) });
    for round in 1..10 {
        [a, a, b].into_iter().for_each(|pool| pool.cycle(MIB));
        assert_eq!((mock.held(), mock.state().allocations), (MIB, 2 * round));
        ok(unsafe { umfPoolTrimMemory(a.0, 0) });
        assert_eq!(mock.held(), 0);
    }
}

#[test]
fn an_address_leads_to_its_pool_tag_and_allocation() {
    let provider = Mock::new().provider();
    let pool = Pool::named(provider, &std::ffi::CString::new([b'n'; 70]).unwrap()).unwrap();
    let name = get(|out| unsafe { umfPoolGetName(pool.0, out) }).unwrap();
    assert_eq!(unsafe { std::ffi::CStr::from_ptr(name as _) }.count_bytes(), 63);
    assert_eq!(
        [7, 8].map(|tag| get(|old| unsafe { umfPoolSetTag(pool.0, tag, old) })),
        [Ok(0), Ok(7)]
    );
    assert_eq!(get(|out| unsafe { umfPoolGetTag(pool.0, out) }), Ok(8));
    assert_eq!(get(|out| unsafe { umfPoolGetMemoryProvider(pool.0, out) }), Ok(provider));

    let [first, second, large] = [100, 100, 3 * MIB + 1].map(|size| pool.alloc(size).unwrap());
    let slab = property(first, BASE_ADDRESS).unwrap();
    assert_eq!([slab, slab + 64 * KIB - 1, large + 3 * MIB].map(owner), [Ok(pool); 3]);
    assert_eq!(
        [0, 1, BASE_SIZE].map(|id| property(second, id)),
        [provider, pool.0, 64 * KIB].map(Ok)
    );
    assert_eq!(property(large + 5, BASE_SIZE), Ok(3 * MIB + 1));
    assert_eq!(property(first, BUFFER_ID), property(second, BUFFER_ID));
    assert_ne!(property(first, BUFFER_ID), property(large, BUFFER_ID));
    let handle = get(|out| unsafe { umfGetMemoryPropertiesHandle(first, out) }).unwrap();
    assert_eq!(
        get(|out| unsafe { umfGetMemoryProperty(handle, BASE_SIZE, out, 4) }),
        Err(INVALID_ARGUMENT)
    );

    let untracked =
        Pool::new(unsafe { umfDisjointPoolOps() }, provider, 0, DISABLE_TRACKING).unwrap();
    let block = untracked.alloc(100).unwrap();
    assert_eq!(
        (owner(block), unsafe { umfFree(block) }),
        (Err(INVALID_ARGUMENT), INVALID_ARGUMENT)
    );
    ok(untracked.free(block));
}

#[test]
fn calloc_and_realloc_work_where_the_cpu_is_known_to_reach() {
    for pool in
        [Pool::disjoint(os_provider()), Pool::proxy(os_provider()), scalable(os_provider(), 0)]
    {
        let realloc = |block, size| pool.outcome(unsafe { umfPoolRealloc(pool.0, block, size) });
        let dirty = pool.alloc(1000).unwrap();
        bytes(dirty, 1000).fill(0xff);
        ok(pool.free(dirty));
        let mut block = pool.calloc(10, 100).unwrap();
        assert_eq!(bytes(block, 1000), [0; 1000]);
        bytes(block, 1000).fill(5);
        assert_eq!(realloc(block, usize::MAX), Err(OUT_OF_HOST_MEMORY));
        assert_eq!(realloc(block + 8, 10), Err(INVALID_ARGUMENT));
        for size in [1001, 3 * MIB, 10] {
            block = realloc(block, size).unwrap();
            assert!(bytes(block, size.min(1000)).iter().all(|byte| *byte == 5));
        }
        assert_eq!(unsafe { umfPoolRealloc(pool.0, block, 0) }, 0);
        assert_eq!(pool.read("stats.alloc_count"), Ok(0));
    }
    assert_eq!(Pool::disjoint(Mock::new().provider()).calloc(1, 1), Err(NOT_SUPPORTED));
}

#[test]
fn the_scalable_pool_obeys_its_granularity_and_can_keep_all_memory() {
    let mock = Mock::new();
    let params = get(|out| unsafe { umfScalablePoolParamsCreate(out) }).unwrap();
    ok(unsafe { umfScalablePoolParamsSetGranularity(params, 8 * MIB) });
    ok(unsafe { umfScalablePoolParamsSetKeepAllMemory(params, true) });
    let pool = scalable(mock.provider(), params);
    for size in [100, 5 * MIB, 100] {
        pool.cycle(size);
        ok(unsafe { umfPoolTrimMemory(pool.0, 0) });
        assert_eq!((mock.held(), mock.state().allocations), (8 * MIB, 1));
    }
    pool.destroy();
    assert_eq!(mock.held(), 0);
}

#[test]
fn threads_share_a_pool_while_others_come_and_go() {
    let provider = os_provider();
    let pool = Pool::disjoint(provider);
    std::thread::scope(|scope| {
        for mark in 1..=4 {
            scope.spawn(move || {
                for round in 0..40 {
                    let own = Pool::disjoint(provider);
                    let size = 1 + round * 2500;
                    let blocks = [pool, own, pool].map(|it| (it, it.alloc(size).unwrap()));
                    blocks.iter().for_each(|(_, block)| bytes(*block, size).fill(mark));
                    for (holder, block) in blocks {
                        assert!(bytes(block, size).iter().all(|byte| *byte == mark));
                        assert_eq!(owner(block), Ok(holder));
                        ok(unsafe { umfFree(block) });
                    }
                    own.destroy();
                }
            });
        }
    });
    pool.destroy();
    assert_eq!(read("umf.provider.by_handle.{}.stats.allocated_memory", provider), Ok(0));
}

#[test]
fn misaligned_memory_that_the_provider_refuses_to_take_back_is_freed_later() {
    let mock = Mock::new();
    let pool = Pool::disjoint(mock.provider());
    mock.state().skew = 8;
    mock.state().refuses_frees = true;
    let block = pool.alloc(512).unwrap();
    assert!(mock.state().live.len() > 1);
    mock.state().refuses_frees = false;
    ok(pool.free(block));
    ok(unsafe { umfPoolTrimMemory(pool.0, 0) });
    assert_eq!(mock.held(), 0);
}
