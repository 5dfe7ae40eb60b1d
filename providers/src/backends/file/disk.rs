//! The calls on the file itself: its lock, its data and its disk blocks.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{self, FileType, FlockOperation, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use crate::backends::os;
use crate::traits::{ErrorKind, NoCancel, ProviderError, Result, no_cancel};

pub(super) fn open(options: &mut OpenOptions, path: &Path) -> Result<File> {
    let opened = no_cancel(|| options.read(true).write(true).mode(0o600).open(path));
    opened.map_err(|error| failed(&format!("opening {}", path.display()), error))
}

/// Takes a lock that belongs to this opening of the file, so it holds inside one process too.
pub(super) fn lock(file: impl AsFd, operation: FlockOperation, name: &str) -> Result<()> {
    match retry_on_intr(|| fs::flock(&file, operation)) {
        Err(Errno::WOULDBLOCK) => {
            let message = format!("{name} is locked by another provider or program");
            Err(ProviderError::new(ErrorKind::Unavailable, message).with_code(libc::EWOULDBLOCK))
        }
        outcome => outcome.map_err(|errno| failed(&format!("locking {name}"), errno)),
    }
}

/// The length of a regular file. Any other kind is an error.
pub(super) fn len(file: impl AsFd, name: &str) -> Result<usize> {
    let status = fs::fstat(file).map_err(|errno| failed("fstat", errno))?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
        let message = format!("{name} is not a regular file");
        return Err(ProviderError::new(ErrorKind::InvalidArgument, message));
    }
    Ok(status.st_size as usize)
}

/// Fails unless the file is empty or all holes, as a provider leaves it.
pub(super) fn check_no_data(file: impl AsFd, name: &str) -> Result<()> {
    if fs::seek(file, SeekFrom::Data(0)) == Err(Errno::NXIO) {
        return Ok(());
    }
    let message = format!("{name} holds data: remove it, or use FileProvider::overwrite");
    Err(ProviderError::new(ErrorKind::InvalidArgument, message).with_code(libc::EEXIST))
}

/// Whether a write to a hole can find the file system full. That of a `memfd` has no size.
pub(super) fn can_fill_up(file: impl AsFd) -> bool {
    !fs::fstatfs(file)
        .is_ok_and(|it| it.f_blocks == 0 && it.f_type == libc::TMPFS_MAGIC as fs::FsWord)
}

pub(super) fn reserve(file: impl AsFd, offset: usize, len: usize) -> Result<()> {
    // Growing past the process's limit would raise `SIGXFSZ`.
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(i64::MAX as u64);
    let mut errno = if (offset + len) as u64 > limit { libc::EFBIG } else { libc::EINTR };
    // Where the file system cannot reserve, the C library writes instead.
    let _no_cancel = NoCancel::enter();
    while errno == libc::EINTR {
        // SAFETY: the descriptor is open, and the call changes no contents.
        errno = unsafe { libc::posix_fallocate(file.as_fd().as_raw_fd(), offset as _, len as _) };
    }
    match errno {
        0 => Ok(()),
        _ => Err(failed("fallocate", io::Error::from_raw_os_error(errno))),
    }
}

/// Makes a range read as zeros, and gives its blocks back if the file system has holes.
pub(super) fn discard(file: impl AsFd, offset: usize, len: usize) -> Result<()> {
    match os::punch_hole(&file, offset, len) {
        Err(error) if error.code() == Some(libc::EOPNOTSUPP.into()) => zero(file, offset, len),
        outcome => outcome,
    }
}

fn zero(file: impl AsFd, mut offset: usize, len: usize) -> Result<()> {
    let (end, zeros) = (offset + len, vec![0; len.min(1 << 20)]);
    while offset < end {
        let piece = &zeros[..zeros.len().min(end - offset)];
        offset += match retry_on_intr(|| rustix::io::pwrite(&file, piece, offset as u64)) {
            Ok(0) => Err(failed("pwrite", Errno::IO)),
            outcome => outcome.map_err(|errno| failed("pwrite", errno)),
        }?;
    }
    Ok(())
}

pub(super) fn failed(call: &str, error: impl Into<io::Error>) -> ProviderError {
    use io::ErrorKind::*;
    let error = error.into();
    let kind = match error.kind() {
        StorageFull | QuotaExceeded | FileTooLarge | OutOfMemory => ErrorKind::OutOfMemory,
        NotFound | PermissionDenied | ReadOnlyFilesystem => ErrorKind::Unavailable,
        InvalidInput | InvalidFilename | IsADirectory | NotADirectory => ErrorKind::InvalidArgument,
        Unsupported => ErrorKind::Unsupported,
        _ => ErrorKind::Driver,
    };
    let failure = ProviderError::new(kind, format!("{call}: {}", os::describe(&error)));
    error.raw_os_error().into_iter().fold(failure, ProviderError::with_code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_are_written_over_exactly_the_range() {
        const LEN: usize = (2 << 20) + 5;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![7; LEN + 6]).unwrap();
        zero(&file, 3, LEN).unwrap();
        assert!(std::fs::read(&file).unwrap() == [vec![7; 3], vec![0; LEN], vec![7; 3]].concat());
    }
}
