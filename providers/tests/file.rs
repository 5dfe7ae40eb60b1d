//! Memory in a mapped file.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use usmpool_providers::conformance::{Outcome, check_provider};
use usmpool_providers::file::{FileProvider, Visibility};
use usmpool_providers::{Allocation, ErrorKind, MemoryProvider};

const MIB: usize = 1 << 20;

fn open(path: &std::path::Path, visibility: Visibility) -> FileProvider {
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

#[test]
fn both_visibilities_conform() {
    for visibility in [Visibility::Private, Visibility::Shared] {
        let folder = tempfile::tempdir().unwrap();
        let checks = check_provider(&FileProvider::temporary(&folder, visibility).unwrap());
        let others = checks.iter().filter(|check| check.outcome != Outcome::Passed);
        let others: Vec<_> = others.map(|check| (check.name, check.outcome)).collect();
        let skipped = ["virtual_memory", "hints"].map(|name| (name, Outcome::Skipped));
        assert_eq!(others, skipped, "{checks:#?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }
}

#[test]
fn only_shared_writes_reach_the_file_whose_blocks_are_reserved() {
    for (visibility, expected) in [(Visibility::Private, 0), (Visibility::Shared, 7)] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("staging");
        let provider = open(&path, visibility);
        let allocation = provider.alloc(MIB, 0).unwrap();
        let metadata = fs::metadata(&path).unwrap();
        assert!(metadata.blocks() * 512 >= MIB as u64);
        assert_eq!(metadata.permissions().mode() & 0o077, 0);
        fill(&provider, allocation, 7);
        free(&provider, allocation);
        assert!(fs::read(&path).unwrap() == vec![expected; MIB]);
    }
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
        FileProvider::from_file(file, Visibility::Shared)
    };
    assert!(provider.alloc(2 * MIB, 0).unwrap_err().message().starts_with("fallocate"));
    fill(&provider, provider.alloc(MIB, 0).unwrap(), 1);
}

/// The limit on a file's size stands in for a full disk. It is the whole process's.
#[test]
fn running_out_of_room_is_exhaustion_and_no_signal() {
    const CHILD: &str = "USMPOOL_TESTS_FILE_LIMIT";
    if std::env::var_os(CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("running_out_of_room").env(CHILD, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let limit = libc::rlimit { rlim_cur: 2 * MIB as u64, rlim_max: 2 * MIB as u64 };
    // SAFETY: the struct is valid.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
    let provider = FileProvider::temporary(std::env::temp_dir(), Visibility::Shared).unwrap();
    fill(&provider, provider.alloc(MIB, 0).unwrap(), 1);
    let error = provider.alloc(2 * MIB, 0).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(libc::EFBIG.into())));
    fill(&provider, provider.alloc(MIB, 0).unwrap(), 2);
}

#[test]
fn a_missing_folder_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = FileProvider::temporary(folder.path().join("absent"), Visibility::Shared);
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains("absent"), "{error}");
}
