//! Memory in a mapped file.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use usmpool_providers::conformance::{Outcome, check_provider};
use usmpool_providers::file::{FileProvider, Visibility};
use usmpool_providers::{Allocation, ErrorKind, MemoryProvider, PurgeMode, Result};
use usmpool_test_support::{Alone, alone, in_forked_child};

const MIB: usize = 1 << 20;
const VISIBILITIES: [Visibility; 2] = [Visibility::Private, Visibility::Shared];

fn open(path: &Path, visibility: Visibility) -> FileProvider {
    // SAFETY: each test has a file of its own.
    unsafe { FileProvider::open(path, visibility) }.unwrap()
}

fn fill(provider: &FileProvider, allocation: Allocation, byte: u8) {
    // SAFETY: the allocation is live.
    unsafe { provider.transfer().unwrap().fill(allocation.address, allocation.len, &[byte]) }
        .unwrap();
}

fn free(provider: &FileProvider, allocation: Allocation) {
    // SAFETY: the allocation is live and unused.
    unsafe { provider.free(allocation) }.unwrap();
}

/// Whether each MiB of a live allocation is filled with its byte.
fn holds(allocation: Allocation, bytes: &[u8]) -> bool {
    let start = std::ptr::with_exposed_provenance::<u8>(allocation.address);
    // SAFETY: the allocation is live, and nothing writes it.
    let found = unsafe { std::slice::from_raw_parts(start, allocation.len) };
    found.chunks(MIB).eq(bytes.iter().map(|byte| vec![*byte; MIB]))
}

fn megabytes_on_disk(path: &Path) -> usize {
    fs::metadata(path).unwrap().blocks() as usize * 512 / MIB
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, errno: i32) {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.code()), (kind, Some(errno.into())), "{error}");
}

#[test]
fn both_visibilities_conform() {
    for visibility in VISIBILITIES {
        let folder = tempfile::tempdir().unwrap();
        let checks = check_provider(&FileProvider::temporary(&folder, visibility).unwrap());
        let others = checks.iter().filter(|check| check.outcome != Outcome::Passed);
        let others: Vec<_> = others.map(|check| (check.name, check.outcome)).collect();
        let skipped = ["virtual_memory", "aliasing", "hints"].map(|name| (name, Outcome::Skipped));
        assert_eq!(others, skipped, "{checks:#?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}

#[test]
fn only_shared_writes_reach_the_file_whose_blocks_are_reserved() {
    for (visibility, len) in [(Visibility::Private, 0), (Visibility::Shared, MIB)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("staging");
        let provider = open(&path, visibility);
        let allocation = provider.alloc(MIB, 0).unwrap();
        assert_eq!(megabytes_on_disk(&path), len / MIB);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0);
        fill(&provider, allocation, 7);
        assert!(fs::read(&path).unwrap() == vec![7; len]);
    }
}

#[test]
fn a_file_with_data_is_refused_and_left_whole_unless_it_is_given_up() {
    for visibility in VISIBILITIES {
        let file = tempfile::NamedTempFile::new().unwrap();
        // The data comes after a hole.
        file.as_file().write_all_at(b"results", MIB as u64).unwrap();
        let before = fs::read(&file).unwrap();
        // SAFETY: the file is this test's own.
        let refusals = unsafe {
            let opened = file.reopen().unwrap();
            [FileProvider::open(&file, visibility), FileProvider::from_file(opened, visibility)]
        };
        for refusal in refusals {
            assert_refused(refusal, ErrorKind::InvalidArgument, libc::EEXIST);
        }
        assert!(fs::read(&file).unwrap() == before);
        // SAFETY: likewise.
        let provider = unsafe { FileProvider::overwrite(&file, visibility) }.unwrap();
        assert!(holds(provider.alloc(2 * MIB, 0).unwrap(), &[0, 0]));
    }
}

#[test]
fn what_is_no_regular_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    // SAFETY: the pipe is this test's own.
    let error = unsafe { FileProvider::overwrite(&path, Visibility::Shared) }.unwrap_err();
    assert!(error.message().ends_with("pipe is not a regular file"), "{error}");
}

#[test]
fn a_file_has_one_provider_at_a_time_under_any_name_and_in_any_process() {
    const CHILD: &str = "USMPOOL_TESTS_LOCKED_FILE";
    let assert_locked = |path: &Path| {
        for visibility in VISIBILITIES {
            let opened = File::options().read(true).write(true).open(path).unwrap();
            // SAFETY: the file is this test's own.
            let refusals = unsafe {
                [
                    FileProvider::open(path, visibility),
                    FileProvider::overwrite(path, visibility),
                    FileProvider::from_file(opened, visibility),
                ]
            };
            for refusal in refusals {
                assert_refused(refusal, ErrorKind::Unavailable, libc::EWOULDBLOCK);
            }
        }
    };
    if let Some(path) = std::env::var_os(CHILD) {
        return alone(|| assert_locked(path.as_ref()));
    }
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["staging", "link"].map(|name| folder.path().join(name));
    // Each provider leaves the file fit for the next.
    for visibility in [Visibility::Shared, Visibility::Private, Visibility::Shared] {
        let provider = open(&path, visibility);
        assert_locked(&path);
        let allocation = provider.alloc(MIB, 0).unwrap();
        fill(&provider, allocation, 7);
        fs::hard_link(&path, &link).unwrap();
        assert_locked(&link);
        fs::remove_file(&link).unwrap();
        Alone::new().env(CHILD, &path).at_first_call().run(|| assert_locked(&path));
        assert!(holds(allocation, &[7]));
        free(&provider, allocation);
    }
}

#[test]
fn a_freed_range_gives_its_blocks_back_and_comes_back_as_zeros() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let provider = open(file.path(), Visibility::Shared);
    let [low, middle, high] = [1, 4, 1].map(|count| provider.alloc(count * MIB, 0).unwrap());
    [low, middle, high].into_iter().for_each(|allocation| fill(&provider, allocation, 7));
    free(&provider, middle);
    assert_eq!(megabytes_on_disk(file.path()), 2);
    let again = provider.alloc(4 * MIB, 0).unwrap();
    assert_eq!(again.handle, middle.handle);
    assert!(holds(again, &[0; 4]) && holds(low, &[7]) && holds(high, &[7]));
}

#[test]
fn a_purge_zeroes_exactly_its_range_and_keeps_its_blocks() {
    for mode in [PurgeMode::Forced, PurgeMode::Lazy] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let provider = open(file.path(), Visibility::Shared);
        let [other, whole] = [1, 4].map(|count| provider.alloc(count * MIB, 0).unwrap());
        [other, whole].into_iter().for_each(|allocation| fill(&provider, allocation, 7));
        // SAFETY: the allocation is live and unused.
        unsafe {
            provider.split_merge().unwrap().split(whole, 2 * MIB).unwrap();
            provider.purge().unwrap().purge(whole.address + MIB, 2 * MIB, mode).unwrap();
        }
        assert_eq!(megabytes_on_disk(file.path()), 5);
        assert!(holds(whole, &[7, 0, 0, 7]) && holds(other, &[7]));
    }
}

#[test]
fn a_persistent_file_shows_its_contents_and_keeps_only_shared_writes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![5; MIB]).unwrap();
    for (visibility, after) in
        [(Visibility::Private, vec![5; MIB]), (Visibility::Shared, vec![7; 2 * MIB])]
    {
        // SAFETY: the file is this test's own.
        let open = |it| unsafe { FileProvider::persistent(file.reopen().unwrap(), it) }.unwrap();
        let (provider, writer) = (open(visibility), open(Visibility::Shared));
        let allocation = provider.alloc(2 * MIB, 0).unwrap();
        assert_refused(writer.alloc(MIB, 0), ErrorKind::Unavailable, libc::EWOULDBLOCK);
        assert!(holds(allocation, &[5, 0]));
        fill(&provider, allocation, 7);
        free(&provider, allocation);
        assert!(fs::read(&file).unwrap() == after);
    }
}

#[test]
fn a_forked_child_leaves_a_shared_file_and_its_lock_alone() {
    alone(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let provider = open(file.path(), Visibility::Shared);
        let allocation = provider.alloc(MIB, 0).unwrap();
        fill(&provider, allocation, 7);
        let mut provider = Some(provider);
        in_forked_child(|| {
            let provider = provider.take().unwrap();
            assert_eq!(provider.alloc(MIB, 0).unwrap_err().kind(), ErrorKind::Forked);
            free(&provider, allocation);
        });
        assert!(holds(allocation, &[7]));
        assert!(file.reopen().unwrap().try_lock().is_err());
    });
}

#[test]
fn freed_ranges_join_and_are_used_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("staging");
    let provider = open(&path, Visibility::Shared);
    let [a, b, c, d] = [(); 4].map(|()| provider.alloc(MIB, 0).unwrap());
    fill(&provider, d, 4);
    [a, c, b].into_iter().for_each(|allocation| free(&provider, allocation));
    let [two, one] = [2, 1].map(|count| provider.alloc(count * MIB, 0).unwrap());
    fill(&provider, two, 2);
    fill(&provider, one, 1);
    assert!(fs::read(&path).unwrap() == [2, 2, 1, 4].map(|byte| vec![byte; MIB]).concat());
    [one, d, two].into_iter().for_each(|allocation| free(&provider, allocation));
    assert_eq!(provider.alloc(5 * MIB, 0).unwrap().handle, 0);
}

#[test]
fn a_file_that_cannot_grow_is_an_error_and_loses_nothing() {
    // SAFETY: the descriptor is new, and this test's alone.
    let provider = unsafe {
        let file = File::from_raw_fd(libc::memfd_create(c"full".as_ptr(), libc::MFD_ALLOW_SEALING));
        file.set_len(MIB as u64).unwrap();
        assert_eq!(libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_GROW), 0);
        FileProvider::from_file(file, Visibility::Shared).unwrap()
    };
    assert!(provider.alloc(2 * MIB, 0).unwrap_err().message().starts_with("fallocate"));
    fill(&provider, provider.alloc(MIB, 0).unwrap(), 1);
}

/// The limit on a file's size stands in for a full disk. It is the whole process's.
#[test]
fn running_out_of_room_is_exhaustion_and_no_signal() {
    alone(|| {
        let limit = libc::rlimit { rlim_cur: 2 * MIB as u64, rlim_max: 2 * MIB as u64 };
        // SAFETY: the struct is valid.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        let provider = FileProvider::temporary(std::env::temp_dir(), Visibility::Shared).unwrap();
        fill(&provider, provider.alloc(MIB, 0).unwrap(), 1);
        let error = provider.alloc(2 * MIB, 0).unwrap_err();
        assert_eq!(
            (error.kind(), error.code()),
            (ErrorKind::OutOfMemory, Some(libc::EFBIG.into()))
        );
        fill(&provider, provider.alloc(MIB, 0).unwrap(), 2);
    });
}

#[test]
fn a_missing_folder_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = FileProvider::temporary(folder.path().join("absent"), Visibility::Shared);
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains("absent"), "{error}");
}
