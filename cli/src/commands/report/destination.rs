//! Writes a page where `-o` says, and replaces nothing but an earlier report.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// What a path leads to.
enum Destination {
    /// A pipe, a device such as a terminal, or a descriptor's file that has no name to rename to.
    Stream,
    /// A report or an empty file, with its permissions, or else nothing yet.
    File(Option<Permissions>),
}

/// Fails if [`write`] would refuse `path`, which is better known before a long replay.
pub(super) fn check(path: &Path) -> io::Result<()> {
    examine(path).map(drop)
}

/// A file gets all of `page` or stays as it was.
pub(super) fn write(path: &Path, page: &str) -> io::Result<()> {
    let Destination::File(earlier) = examine(path)? else { return fs::write(path, page) };
    let path = follow_links(path);
    let mut temporary = tempfile::Builder::new()
        .prefix(".usmpool-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))?;
    if let Some(permissions) = earlier {
        temporary.as_file().set_permissions(permissions)?;
    }
    temporary.as_file_mut().write_all(page.as_bytes())?;
    // Some file systems report a full disk only here.
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    Ok(())
}

fn examine(path: &Path) -> io::Result<Destination> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Destination::File(None));
        }
        found => found?,
    };
    if metadata.file_type().is_fifo() || metadata.file_type().is_char_device() {
        return Ok(Destination::Stream);
    }
    // It is opened for writing too, since a rename would ignore that it is read-only.
    if metadata.is_file() && is_report_or_empty(File::options().read(true).write(true).open(path)?)?
    {
        return Ok(match metadata.nlink() {
            0 => Destination::Stream,
            _ => Destination::File(Some(metadata.permissions())),
        });
    }
    let message = "it exists and is not a report; remove it or choose another name";
    Err(io::Error::new(io::ErrorKind::AlreadyExists, message))
}

/// Every version's page has this title in its head.
fn is_report_or_empty(file: File) -> io::Result<bool> {
    let mut head = Vec::new();
    file.take(1024).read_to_end(&mut head)?;
    let head = String::from_utf8_lossy(&head);
    Ok(head.is_empty()
        || head.starts_with("<!doctype html>") && head.contains("<title>usmpool report</title>"))
}

/// Where symbolic links lead, whether or not a file is there yet.
fn follow_links(path: &Path) -> PathBuf {
    /// As in Linux, which has already refused a longer chain.
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(follow(&path.into()), follow);
    chain.take(MAX_LINKS).last().unwrap_or_else(|| path.into())
}
