//! Getting a handle's descriptors into this process.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::IpcHandle;
use super::error::{IpcError, Result};
use crate::backends::os::failed;

/// Those that came with a handle, or else the exporter's own, each fetched when it is first needed.
///
/// A number may have come to mean another file. The exporter ends a lease before it closes the
/// descriptor, so a caller checks the lease after fetching.
pub(super) struct Descriptors<'a> {
    handle: &'a IpcHandle,
    exporter: Option<OwnedFd>,
    fetched: BTreeMap<RawFd, Arc<OwnedFd>>,
}

impl<'a> Descriptors<'a> {
    pub(super) fn of(handle: &'a IpcHandle) -> Self {
        Self { handle, exporter: None, fetched: BTreeMap::new() }
    }

    pub(super) fn get(&mut self, number: RawFd) -> Result<Arc<OwnedFd>> {
        if let Some(known) =
            self.handle.attached.by_number.get(&number).or(self.fetched.get(&number))
        {
            return Ok(Arc::clone(known));
        }
        let fetched = self.fetch(number).or_else(|errno| match errno {
            Errno::SRCH | Errno::NOENT | Errno::INVAL => Err(IpcError::PeerGone),
            Errno::BADF => Err(IpcError::Stale),
            Errno::PERM | Errno::ACCESS | Errno::NOSYS => reopen(self.handle.process, number),
            errno => Err(failed("pidfd_getfd")(errno).into()),
        })?;
        Ok(Arc::clone(self.fetched.entry(number).or_insert(Arc::new(fetched))))
    }

    /// The exporter's pidfd. A handle that came over a socket may be from another PID namespace.
    pub(super) fn pidfd(&self) -> Result<Option<Arc<OwnedFd>>> {
        let attached = &self.handle.attached;
        match attached.by_number.is_empty() {
            true => open_pidfd(self.handle.process),
            false => Ok(attached.pidfd.clone()),
        }
    }

    /// The kernel makes both descriptors close-on-exec.
    fn fetch(&mut self, number: RawFd) -> rustix::io::Result<OwnedFd> {
        let process = i32::try_from(self.handle.process).ok().and_then(Pid::from_raw);
        let exporter = match self.exporter.take() {
            Some(exporter) => exporter,
            None => pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())?,
        };
        pidfd_getfd(self.exporter.insert(exporter), number, PidfdGetfdFlags::empty())
    }
}

/// `None` before Linux 5.3, and where a sandbox forbids it.
pub(super) fn open_pidfd(process: u32) -> Result<Option<Arc<OwnedFd>>> {
    let process = i32::try_from(process).ok().and_then(Pid::from_raw).ok_or(IpcError::PeerGone)?;
    match pidfd_open(process, PidfdFlags::empty()) {
        Ok(pidfd) => Ok(Some(Arc::new(pidfd))),
        Err(Errno::SRCH | Errno::NOENT | Errno::INVAL) => Err(IpcError::PeerGone),
        Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(failed("pidfd_open")(errno).into()),
        Err(_) => Ok(None),
    }
}

/// Opens a file, a pipe or a DAX device of the exporter anew, for systems that forbid
/// `pidfd_getfd`, as Yama and most containers do. The kernel allows this to the same user, but not
/// for a GPU's descriptors.
fn reopen(process: u32, number: RawFd) -> Result<OwnedFd> {
    let open = |path, flags| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
    let refused = |errno| match errno {
        Errno::MFILE | Errno::NFILE => failed("open")(errno).into(),
        _ => IpcError::Denied(process),
    };
    let folder = format!("/proc/{process}/fd");
    // Only looked at, since opening whatever else has the number by now could have effects.
    let found = open(format!("{folder}/{number}"), OFlags::PATH).map_err(|errno| match errno {
        Errno::NOENT if fs::stat(&folder).is_ok() => IpcError::Stale,
        Errno::NOENT if fs::stat("/proc/self").is_ok() => IpcError::PeerGone,
        errno => refused(errno),
    })?;
    let link = format!("/proc/self/fd/{}", found.as_raw_fd());
    let is_dax = || fs::readlink(&link, []).is_ok_and(|it| it.to_bytes().starts_with(b"/dev/dax"));
    let flags = match fs::fstat(&found).map(|it| FileType::from_raw_mode(it.st_mode)) {
        Ok(FileType::RegularFile) => OFlags::RDWR | OFlags::NONBLOCK,
        Ok(FileType::Fifo) => OFlags::RDONLY | OFlags::NONBLOCK,
        Ok(FileType::CharacterDevice) if is_dax() => OFlags::RDWR,
        _ => return Err(IpcError::Denied(process)),
    };
    open(link, flags).map_err(refused)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::sharing::export_table::{ExportTable, Liveness, MappedTable};

    fn again(descriptor: &impl AsRawFd) -> Result<OwnedFd> {
        reopen(std::process::id(), descriptor.as_raw_fd())
    }

    #[test]
    fn a_table_can_be_opened_anew_and_other_things_cannot() {
        let table = ExportTable::current_or_new().unwrap();
        let file = again(&**table.file).unwrap();
        let pipe = again(&*table.mapped.liveness.pipe).unwrap().into();
        let mapped =
            MappedTable::open(&file, Liveness { pipe, pidfd: None }, table.mapped.token).unwrap();
        let lease = table.lease().unwrap();
        assert_eq!(mapped.check(lease.id), Ok(()));

        let (socket, _) = UnixStream::pair().unwrap();
        assert_eq!(again(&socket).err(), Some(IpcError::Denied(std::process::id())));
        let device = std::fs::File::open("/dev/null").unwrap();
        assert_eq!(again(&device).err(), Some(IpcError::Denied(std::process::id())));
        assert_eq!(again(&RawFd::MAX).err(), Some(IpcError::Stale));
    }
}
