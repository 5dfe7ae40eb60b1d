//! `USMPOOL_CONFIG`.

use crate::c::*;
use crate::mock::Mock;
use crate::{MIB, with_environment};

/// How often the provider is asked while a block too large for UMF's defaults comes and goes.
fn allocations(make: impl FnOnce(usize) -> Pool) -> usize {
    let mock = Mock::new();
    let pool = make(mock.provider());
    (0..5).for_each(|_| pool.cycle(10 * MIB));
    pool.destroy();
    assert_eq!(mock.held(), 0);
    mock.state().allocations
}

#[test]
fn it_gives_pools_of_a_known_kind_the_tuned_defaults() {
    let names = [c"Device", c"Host", c"Shared", c"other"];
    let counts = || names.map(|name| allocations(|provider| Pool::named(provider, name).unwrap()));
    with_environment(&[("USMPOOL_CONFIG", " "), ("UR_L0_USM_ALLOCATOR", "1;;64M,4,64K")], || {
        assert_eq!(counts(), [5; 4]);
    });
    with_environment(&[("USMPOOL_CONFIG", "1")], || {
        assert_eq!((counts(), allocations(Pool::proxy)), ([1, 1, 5, 5], 5));
    });
}

#[test]
fn it_can_turn_pooling_off() {
    with_environment(&[("USMPOOL_CONFIG", "0")], || {
        let mock = Mock::new();
        Pool::named(mock.provider(), c"Device").unwrap().cycle(100);
        assert_eq!(mock.held(), 0);
    });
}

#[test]
fn its_limit_is_shared_by_the_pools_of_a_device() {
    with_environment(&[("USMPOOL_CONFIG", "device:limit=16M")], || {
        let [device, shared, host] = [c"Device", c"Shared", c"Host"]
            .map(|name| Pool::named(Mock::new().provider(), name).unwrap());
        let block = device.alloc(10 * MIB).unwrap();
        assert_eq!(shared.alloc(10 * MIB), Err(OUT_OF_HOST_MEMORY));
        host.cycle(32 * MIB);
        ok(device.free(block));
        shared.cycle(10 * MIB);
    });
}

#[test]
fn a_config_that_cannot_work_stops_the_pools_that_it_is_for() {
    for config in ["1;hots:8M", "limit=50%"] {
        with_environment(&[("USMPOOL_CONFIG", config)], || {
            let provider = Mock::new().provider();
            assert_eq!(Pool::named(provider, c"Device"), Err(INVALID_ARGUMENT));
            Pool::disjoint(provider).cycle(100);
        });
    }
}

#[test]
fn realloc_moves_the_guard_zones_and_keeps_the_contents_of_an_overrun_block() {
    with_environment(&[("USMPOOL_CONFIG", "debug=on")], || {
        let pool = Pool::named(os_provider(), c"Host").unwrap();
        let old = pool.alloc(100).unwrap();
        bytes(old, 101).fill(7);
        let new = pool.outcome(unsafe { umfPoolRealloc(pool.0, old, 60) }).unwrap();
        assert_eq!((pool.usable(new), &*bytes(new, 60)), (Ok(60), &[7; 60][..]));
        assert_eq!([pool.free(old), pool.free(new)], [INVALID_ARGUMENT, 0]);
    });
}
