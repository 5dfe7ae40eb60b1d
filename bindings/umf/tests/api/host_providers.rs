//! The OS, file and fixed providers.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use usmpool_tests::Sandbox;

use crate::c::*;
use crate::{KIB, MIB};

const PRIVATE: i32 = 1;
const SHARED: i32 = 2;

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
    let purge = |address, len| unsafe { umfMemoryProviderPurgeForce(provider, address, len) };
    assert_eq!([purge(address + 1, KIB), purge(address, MIB + 1)], [PROVIDER_SPECIFIC; 2]);
    ok(purge(address, MIB / 2 - 1));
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
fn the_shared_os_provider_gives_back_what_is_purged_or_freed() {
    // Alone in its process, so that it has the only such file.
    Sandbox::new([]).run(|| {
        let provider =
            os_with(|it| unsafe { umfOsMemoryProviderParamsSetVisibility(it, SHARED) }).unwrap();
        let is_ours = |it: &PathBuf| {
            fs::read_link(it).is_ok_and(|it| it.to_string_lossy().contains("memfd:umf"))
        };
        let file = fs::read_dir("/proc/self/fd")
            .unwrap()
            .map(|it| it.unwrap().path())
            .find(is_ours)
            .unwrap();
        let held = || fs::metadata(&file).unwrap().blocks() as usize * 512;
        for purge in [umfMemoryProviderPurgeForce, umfMemoryProviderPurgeLazy] {
            let address = provider_alloc(provider, 8 * MIB).unwrap();
            assert!(bytes(address, 8 * MIB) == vec![0; 8 * MIB]);
            bytes(address, 8 * MIB).fill(1);
            ok(unsafe { purge(provider, address, 4 * MIB) });
            assert_eq!(held(), 4 * MIB);
            assert!(bytes(address, 8 * MIB) == [vec![0; 4 * MIB], vec![1; 4 * MIB]].concat());
            ok(unsafe { umfMemoryProviderFree(provider, address, 8 * MIB) });
            assert_eq!(held(), 0);
        }
    });
}

fn file_provider(path: &Path, visibility: i32) -> Result<usize, i32> {
    let path = CString::new(path.to_str().unwrap()).unwrap();
    unsafe {
        let params = get(|out| umfFileMemoryProviderParamsCreate(path.as_ptr(), out)).unwrap();
        ok(umfFileMemoryProviderParamsSetVisibility(params, visibility));
        get(|out| umfMemoryProviderCreate(umfFileMemoryProviderOps(), params, out))
    }
}

fn proxy_pool(provider: usize) -> Pool {
    Pool::new(unsafe { umfProxyPoolOps() }, provider, 0, OWN_PROVIDER).unwrap()
}

#[test]
fn a_shared_file_keeps_what_was_written_for_the_next_run_and_has_one_writer() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("file");
    assert_eq!(file_provider(&path.join("absent"), SHARED), Err(INVALID_ARGUMENT));
    for run in 0..2 {
        let [pool, second] = [0; 2].map(|_| proxy_pool(file_provider(&path, SHARED).unwrap()));
        let block = bytes(pool.alloc(MIB).unwrap(), MIB);
        assert!(block == vec![run; MIB]);
        block.fill(run + 1);
        assert_eq!(second.alloc(MIB), Err(PROVIDER_SPECIFIC));
        [pool, second].into_iter().for_each(Pool::destroy);
        assert!(fs::read(&path).unwrap() == vec![run + 1; MIB]);
    }
}

#[test]
fn a_file_provider_that_is_destroyed_with_live_memory_unlocks_its_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let provider = file_provider(file.path(), SHARED).unwrap();
    provider_alloc(provider, MIB).unwrap();
    assert!(file.as_file().try_lock().is_err());
    ok(unsafe { umfMemoryProviderDestroy(provider) });
    file.as_file().try_lock().unwrap();
}

#[test]
fn another_programs_file_is_read_privately_and_written_only_once_it_is_given_up() {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::write(&file, "results").unwrap();
    assert_eq!(file_provider(file.path(), SHARED), Err(INVALID_ARGUMENT));
    let overwrite = |visibility| {
        let pool = proxy_pool(file_provider(file.path(), visibility).unwrap());
        let block = bytes(pool.alloc(MIB).unwrap(), MIB);
        assert_eq!(&block[..8], b"results\0");
        block.fill(9);
        pool
    };
    [PRIVATE; 2].map(overwrite).into_iter().for_each(Pool::destroy);
    assert_eq!(fs::read(&file).unwrap(), b"results");
    rustix::fs::fsetxattr(&file, "user.usmpool", &[], rustix::fs::XattrFlags::empty()).unwrap();
    overwrite(SHARED).destroy();
    assert!(fs::read(&file).unwrap() == vec![9; MIB]);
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
    assert_eq!(provider_alloc(provider, 8), Ok(range + 4 * KIB));
    free(range + 4 * KIB, 8);
    free(range, 100);
    assert_eq!(provider_alloc(provider, MIB), Ok(range));
}

#[test]
fn a_purge_spares_a_neighbour_on_its_last_page() {
    let page = rustix::param::page_size();
    let range = provider_alloc(os_provider(), 2 * page).unwrap();
    let provider = fixed_provider(range, 2 * page);
    let pieces = [page + 8, 8].map(|size| provider_alloc(provider, size).unwrap());
    assert_eq!(pieces, [range, range + page + 8]);
    bytes(range, 2 * page).fill(1);
    ok(unsafe { umfMemoryProviderPurgeForce(provider, range, page + 8) });
    assert!(bytes(range, 2 * page) == [vec![0; page], vec![1; page]].concat());
}

#[test]
fn the_predefined_memspaces_leave_out_nodes_without_memory() {
    Sandbox::new([]).run(|| {
        let root = tempfile::tempdir().unwrap();
        for (node, kib) in [(0, 1024), (1, 0), (2, 2048)] {
            let folder = root.path().join(format!("sys/devices/system/node/node{node}"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("meminfo"), format!("Node {node} MemTotal: {kib} kB")).unwrap();
        }
        unsafe {
            std::env::set_var("HWLOC_FSROOT", root.path());
            let memspaces = [umfMemspaceHostAllGet(), umfMemspaceHighestCapacityGet()];
            assert_eq!(memspaces.map(|it| umfMemspaceMemtargetNum(it)), [2, 2]);
        }
    });
}
