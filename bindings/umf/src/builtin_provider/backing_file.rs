//! Which files the file provider may write.
//!
//! UMF takes any file, and has no parameter that gives one up. Its programs expect to find their
//! own file again on the next run, so those files are marked, and no other data is written over.

#![forbid(unsafe_code)]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{SeekFrom, XattrFlags, fgetxattr, fsetxattr, seek};
use rustix::io::Errno;
use usmpool_providers::file::Visibility;

/// An extended attribute, whose value does not count.
const MARK: &str = "user.usmpool";

pub(super) fn open(path: &Path, visibility: Visibility) -> io::Result<File> {
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    if visibility == Visibility::Private {
        return Ok(file);
    }
    if seek(&file, SeekFrom::Data(0)) == Err(Errno::NXIO) {
        // Where the file system has no attributes, the next run is refused and says why.
        let _ = fsetxattr(&file, MARK, &[], XattrFlags::empty());
    } else if fgetxattr(&file, MARK, &mut [0_u8; 0]).is_err() {
        let why = format!("it holds data: remove it, or give it up with `setfattr -n {MARK}`");
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, why));
    }
    Ok(file)
}
