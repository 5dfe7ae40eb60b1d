//! Opens what `USMPOOL_TRACE` names, without losing what is there.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process;

/// The first line of a recording, by which an earlier one is known.
pub(super) const HEADER: &str = "op,id,size,stream,kind,device,alignment,time_ns\n";

pub(super) struct Destination {
    pub(super) file: File,
    pub(super) path: PathBuf,
    /// Whether it is an empty file that only this process writes to. If not, it is a pipe, a device
    /// or a descriptor that the process was given.
    pub(super) is_own: bool,
}

impl Destination {
    pub(super) fn open(name: &OsStr) -> io::Result<Self> {
        let id = process::id().to_string();
        let mut path: PathBuf =
            name.to_str().map_or(name.into(), |text| text.replace("%p", &id).into());
        loop {
            let file = File::options().append(true).create(true).open(&path)?;
            let kind = file.metadata()?.file_type();
            if kind.is_fifo() || kind.is_char_device() {
                return Ok(Self { file, path, is_own: false });
            }
            // Child processes inherit the variable.
            if !lock(&file) {
                path.as_mut_os_string().push(format!(".{id}"));
                continue;
            }
            if is_descriptor(&path) {
                return Ok(Self { file, path, is_own: false });
            }
            // Another process may have set the file aside before this one had the lock.
            let metadata = file.metadata()?;
            if !is_at(&metadata, &path)? {
                continue;
            }
            if !is_recording_or_empty(&metadata, &path)? {
                return Err(left_alone(&path));
            }
            // A run that allocated nothing does not displace the recording before it.
            if metadata.len() <= HEADER.len() as u64 {
                file.set_len(0)?;
                return Ok(Self { file, path, is_own: true });
            }
            set_aside(&path)?;
        }
    }
}

/// Returns `false` if another process records to `file`. A file system may have no locks.
fn lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// Whether `path` is a name such as /dev/stdout, for a file that others write to as well.
fn is_descriptor(path: &Path) -> bool {
    let is_numbered = (path.starts_with("/dev") || path.starts_with("/proc"))
        && path.parent().is_some_and(|folder| folder.ends_with("fd"));
    is_numbered || ["/dev/stdout", "/dev/stderr"].map(Path::new).contains(&path)
}

fn is_at(file: &Metadata, path: &Path) -> io::Result<bool> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        found => found.map(|it| (it.dev(), it.ino()) == (file.dev(), file.ino())),
    }
}

fn is_recording_or_empty(file: &Metadata, path: &Path) -> io::Result<bool> {
    if !file.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(HEADER.len() as u64).read_to_end(&mut start)?;
    Ok(start.is_empty() || start == HEADER.as_bytes())
}

/// Renames the recording that `path` leads to, so that a symbolic link leads to the next one.
fn set_aside(path: &Path) -> io::Result<()> {
    let recording = fs::canonicalize(path)?;
    let old = recording.with_added_extension("old");
    match fs::symlink_metadata(&old) {
        Ok(it) if is_recording_or_empty(&it, &old)? && lock(&File::open(&old)?) => {}
        Ok(_) => return Err(left_alone(&old)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    fs::rename(recording, old)
}

fn left_alone(path: &Path) -> io::Error {
    let message = format!(
        "{path:?} is not a finished recording, so it is left alone; move it or choose another name"
    );
    io::Error::new(io::ErrorKind::AlreadyExists, message)
}
