//! The table in which a process shows its live exports to their importers.
//!
//! It is a sealed file of 64-bit words. The first two are a random token, and each other is 0 or
//! the serial number of a lease. Beside it go the descriptors that show whether the exporter lives.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::ProtFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use slab::Slab;

use super::descriptors::open_pidfd;
use super::error::{IpcError, Result};
use crate::backends::os::{self, failed};
use crate::traits::{ErrorKind, Lock, NoCancel, NoCancelDrop, ProviderError};

const TOKEN_WORDS: usize = 2;
/// The file is sparse, so only the words in use take memory.
const WORDS: usize = 1 << 22;
const BYTES: usize = WORDS * size_of::<u64>();

/// Tells a table from every other, on any machine.
pub(super) type Token = [u64; TOKEN_WORDS];

/// Where a lease is shown, and the number that it alone ever has in its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeaseId {
    pub(super) slot: u32,
    pub(super) serial: u64,
}

/// Two descriptors, either of which becomes ready when the exporter has gone.
pub(super) struct Liveness {
    /// The reading end of a pipe that nothing is written to. It hangs up at `exec` too, but not
    /// while a child that the exporter has forked keeps the other end.
    pub(super) pipe: Arc<OwnedFd>,
    /// The exporter's pidfd, where the system allows one. Children do not matter to it.
    pub(super) pidfd: Option<Arc<OwnedFd>>,
}

impl Liveness {
    fn has_ended(&self) -> bool {
        let both = [&self.pipe, self.pidfd.as_ref().unwrap_or(&self.pipe)];
        let mut both = both.map(|it| PollFd::new(&**it, PollFlags::IN));
        poll(&mut both, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

/// An export table as anyone reads it.
pub(super) struct MappedTable {
    address: usize,
    pub(super) token: Token,
    pub(super) liveness: NoCancelDrop<Liveness>,
}

impl MappedTable {
    /// Maps another process's table, if `file` is the one that has `token`.
    pub(super) fn open(file: &OwnedFd, liveness: Liveness, token: Token) -> Result<Self> {
        let is_table = fs::fcntl_get_seals(file).is_ok_and(|it| it.contains(SealFlags::SHRINK))
            && fs::fstat(file).is_ok_and(|it| it.st_size == BYTES as i64);
        if !is_table {
            return Err(IpcError::Stale);
        }
        let address = os::map_file(file, 0, BYTES, 1, ProtFlags::READ)?;
        let mapped = Self { address, token, liveness: liveness.into() };
        mapped.check_open().map(|()| mapped)
    }

    fn words(&self) -> &[AtomicU64] {
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the mapping lasts as long as `self`, and its file cannot shrink.
        unsafe { std::slice::from_raw_parts(start, WORDS) }
    }

    /// Only relaxed loads are allowed on read-only memory.
    fn word(&self, index: usize) -> Option<u64> {
        let word = self.words().get(index)?.load(Relaxed);
        std::sync::atomic::fence(Acquire);
        Some(word)
    }

    /// Fails if the exporter has given up the table, or has died.
    pub(super) fn check_open(&self) -> Result<()> {
        let has_ended = self.liveness.has_ended();
        if [self.word(0), self.word(1)] != self.token.map(Some) {
            return Err(IpcError::Stale);
        }
        if has_ended { Err(IpcError::PeerGone) } else { Ok(()) }
    }

    pub(super) fn check(&self, lease: LeaseId) -> Result<()> {
        let is_shown = lease.serial != 0 && self.word(lease.slot as usize) == Some(lease.serial);
        if is_shown { Ok(()) } else { Err(IpcError::Stale) }
    }
}

impl Drop for MappedTable {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        let _ = unsafe { os::unmap(self.address, BYTES) };
    }
}

/// This process's export table. It lasts as long as any lease.
pub(super) struct ExportTable {
    pub(super) mapped: Arc<MappedTable>,
    pub(super) file: NoCancelDrop<Arc<OwnedFd>>,
    pub(super) process: u32,
    slots: Lock<Slots>,
    _writing_end: NoCancelDrop<OwnedFd>,
}

#[derive(Default)]
struct Slots {
    /// Key 0 is the first word after the token.
    used: Slab<()>,
    last_serial: u64,
}

static CURRENT: Lock<Weak<ExportTable>> = Lock::new(Weak::new());

impl ExportTable {
    fn create() -> Result<Self> {
        let _no_cancel = NoCancel::enter();
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("usmpool-leases", flags).map_err(failed("memfd_create"))?;
        os::grow_file(&file, BYTES)?;
        let (pipe, writing_end) = pipe_with(PipeFlags::CLOEXEC).map_err(failed("pipe"))?;
        let pidfd = open_pidfd(std::process::id())?;
        let liveness = Liveness { pipe: Arc::new(pipe), pidfd }.into();
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .map_err(failed("getrandom"))?;
        let random = u128::from_ne_bytes(random);
        let token = [random as u64 | 1, (random >> 64) as u64];
        let address = os::map_file(&file, 0, BYTES, 1, os::READ_WRITE)?;
        let mapped = Arc::new(MappedTable { address, token, liveness });
        mapped.words().iter().zip(token).for_each(|(word, part)| word.store(part, Release));
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW).map_err(failed("fcntl"))?;
        // Keeps importers from writing, from Linux 5.1 on.
        let _ = fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
        let (file, process) = (Arc::new(file).into(), std::process::id());
        Ok(Self { mapped, file, process, slots: Lock::default(), _writing_end: writing_end.into() })
    }

    /// A forked child has its parent's table mapped, and must leave it alone.
    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.lock().ok()?.upgrade().filter(|table| table.is_ours())
    }

    pub(super) fn current_or_new() -> Result<Arc<Self>> {
        let mut current = CURRENT.lock()?;
        if let Some(table) = current.upgrade().filter(|table| table.is_ours()) {
            return Ok(table);
        }
        let table = Arc::new(Self::create()?);
        *current = Arc::downgrade(&table);
        Ok(table)
    }

    pub(super) fn lease(self: &Arc<Self>) -> Result<Lease> {
        if !self.is_ours() {
            let message = format!("the memory was exported by process {}", self.process);
            return Err(ProviderError::new(ErrorKind::Forked, message).into());
        }
        let mut slots = self.slots.lock()?;
        if TOKEN_WORDS + slots.used.len() == WORDS {
            return Err(
                ProviderError::new(ErrorKind::OutOfMemory, "too many exports are out").into()
            );
        }
        let slot = (TOKEN_WORDS + slots.used.insert(())) as u32;
        slots.last_serial += 1;
        let id = LeaseId { slot, serial: slots.last_serial };
        self.mapped.words()[slot as usize].store(id.serial, Release);
        Ok(Lease { table: Arc::clone(self), id })
    }
}

impl Drop for ExportTable {
    fn drop(&mut self) {
        if self.is_ours() {
            self.mapped.words()[0].store(0, Release);
        }
    }
}

/// Shown in the table until it is dropped.
pub(super) struct Lease {
    pub(super) table: Arc<ExportTable>,
    pub(super) id: LeaseId,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.table.is_ours() {
            self.table.mapped.words()[self.id.slot as usize].store(0, Release);
            let _ = self
                .table
                .slots
                .lock()
                .map(|mut slots| slots.used.try_remove(self.id.slot as usize - TOKEN_WORDS));
        }
    }
}
