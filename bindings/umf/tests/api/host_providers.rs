//! The OS, file and fixed providers.

use std::ffi::CString;

use crate::c::*;
use crate::{KIB, MIB};

fn os_with(set: impl FnOnce(usize) -> i32) -> Result<usize, i32> {
    let params = get(|out| unsafe { umfOsMemoryProviderParamsCreate(out) }).unwrap();
    ok(set(params));
    get(|out| unsafe { umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, out) })
}

/// The kernel's permissions of a new allocation, such as `rw-p`.
fn permissions(provider: usize) -> String {
    let address = provider_alloc(provider, MIB).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let found = maps.lines().find_map(|line| {
        let words: Vec<_> = line.split([' ', '-']).take(2).collect();
        let [start, end] = [0, 1].map(|at| usize::from_str_radix(words[at], 16).unwrap());
        (start..end).contains(&address).then(|| line.split(' ').nth(1).unwrap().to_owned())
    });
    found.unwrap()
}

#[test]
fn the_os_provider_maps_as_it_is_told() {
    let protected =
        |flags| os_with(|it| unsafe { umfOsMemoryProviderParamsSetProtection(it, flags) });
    let visible = |mode| os_with(|it| unsafe { umfOsMemoryProviderParamsSetVisibility(it, mode) });
    let providers = [Ok(os_provider()), protected(1), protected(2), visible(2)];
    assert_eq!(providers.map(|it| permissions(it.unwrap())), ["rw-p", "---p", "r--p", "rw-s"]);
    assert_eq!([protected(16), visible(3)], [Err(INVALID_ARGUMENT); 2]);
    assert_eq!(Pool::disjoint(protected(2).unwrap()).calloc(1, 1), Err(NOT_SUPPORTED));
}

#[test]
fn the_os_provider_checks_frees_and_reports_native_errors() {
    let provider = os_provider();
    let address = provider_alloc(provider, MIB).unwrap();
    bytes(address, MIB).fill(1);
    assert_eq!(
        unsafe { umfMemoryProviderPurgeForce(provider, address + 1, MIB / 2) },
        INVALID_ALIGNMENT
    );
    ok(unsafe { umfMemoryProviderPurgeForce(provider, address, MIB / 2) });
    assert_eq!(bytes(address, MIB)[MIB / 2 - 1..][..2], [0, 1]);
    let free = |address, size| unsafe { umfMemoryProviderFree(provider, address, size) };
    assert_eq!([free(address, MIB / 2), free(address + 64 * KIB, 0)], [INVALID_ARGUMENT; 2]);
    assert_eq!([free(address, MIB), free(address, MIB)], [0, INVALID_ARGUMENT]);
    assert_eq!((provider_alloc(provider, 1 << 60), native_error()), (Err(PROVIDER_SPECIFIC), 1001));
}

#[test]
fn numa_settings_are_checked_and_reach_the_kernel() {
    let (default, bind) = (0, 1);
    let on_nodes = |mode, nodes: &[u32]| {
        os_with(|params| unsafe {
            ok(umfOsMemoryProviderParamsSetNumaMode(params, mode));
            umfOsMemoryProviderParamsSetNumaList(params, nodes.as_ptr(), nodes.len() as u32)
        })
    };
    let invalid =
        [on_nodes(default, &[0]), on_nodes(bind, &[]), on_nodes(bind, &[1024]), on_nodes(6, &[0])];
    assert_eq!(invalid, [Err(INVALID_ARGUMENT); 4]);
    let absent_node = on_nodes(bind, &[1023]).unwrap();
    assert_eq!((provider_alloc(absent_node, MIB), native_error()), (Err(PROVIDER_SPECIFIC), 1003));
}

#[test]
fn a_pool_on_a_shared_file_writes_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let create = |name: &str| unsafe {
        let path = CString::new(folder.path().join(name).to_str().unwrap()).unwrap();
        let params = get(|out| umfFileMemoryProviderParamsCreate(path.as_ptr(), out)).unwrap();
        ok(umfFileMemoryProviderParamsSetVisibility(params, 2));
        get(|out| umfMemoryProviderCreate(umfFileMemoryProviderOps(), params, out))
    };
    assert_eq!(create("absent/file"), Err(INVALID_ARGUMENT));
    let pool = Pool::disjoint(create("file").unwrap());
    bytes(pool.alloc(MIB).unwrap(), MIB).fill(9);
    pool.destroy();
    assert!(std::fs::read(folder.path().join("file")).unwrap() == vec![9; MIB]);
}

#[test]
fn the_fixed_provider_hands_out_all_of_its_range_again_and_again() {
    let range = provider_alloc(os_provider(), MIB).unwrap();
    let provider = fixed_provider(range, MIB);
    let free = |address, size| ok(unsafe { umfMemoryProviderFree(provider, address, size) });
    for size in [MIB, 4 * KIB, MIB / 2, 512, MIB] {
        let mut pieces: Vec<_> =
            (0..MIB / size).map(|_| provider_alloc(provider, size).unwrap()).collect();
        assert_eq!(provider_alloc(provider, 1), Err(OUT_OF_HOST_MEMORY));
        pieces.sort_unstable();
        assert!(pieces.iter().copied().eq((range..range + MIB).step_by(size)));
        pieces.into_iter().for_each(|piece| free(piece, size));
    }

    let mut halves = [(); 2].map(|()| provider_alloc(provider, MIB / 2).unwrap());
    halves.sort_unstable();
    ok(unsafe { umfMemoryProviderAllocationMerge(provider, halves[0], halves[1], MIB) });
    ok(unsafe { umfMemoryProviderAllocationSplit(provider, range, MIB, 100) });
    free(range + 100, MIB - 100);
    assert_eq!(provider_alloc(provider, MIB), Err(OUT_OF_HOST_MEMORY));
    free(range, 100);
    assert_eq!(provider_alloc(provider, MIB), Ok(range));
}
