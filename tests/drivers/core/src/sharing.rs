//! Sharing memory as files with no name, which stand in for the kernel driver's objects.
//!
//! The tally `opened` counts the other processes' allocations and physical memory that are open.
//! No descriptor that is handed out is close-on-exec.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::pages::{PAGE, Pages, file_with};
use crate::{DriverError, Machine, Memory, PhysicalId};

/// An allocation starts this far into its file, as one does that a driver packs with others.
const LEAD: usize = 2 * PAGE;

/// Where an allocation's contents are, for as long as it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedFile {
    /// The process that has the allocation.
    pub process: u32,
    /// A descriptor of the file, in that process.
    pub number: RawFd,
    /// Tells the file from whatever has the number later.
    pub inode: u64,
}

impl SharedFile {
    /// Where an allocation starts in its file.
    pub const OFFSET: usize = LEAD;

    /// As an IPC handle, which starts with the descriptor.
    pub fn to_bytes(self) -> [u8; 64] {
        let mut bytes = [0x5a; 64];
        bytes[..4].copy_from_slice(&self.number.to_ne_bytes());
        bytes[4..8].copy_from_slice(&self.process.to_ne_bytes());
        bytes[56..].copy_from_slice(&self.inode.to_ne_bytes());
        bytes
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 64]) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = bytes;
        let inode = u64::from_ne_bytes(*bytes.last_chunk().expect("it is long enough"));
        let (number, process) =
            (RawFd::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes([e, f, g, h]));
        Self { process, number, inode }
    }

    /// A new descriptor of the file. Call this in its own process.
    pub fn duplicate(self) -> Result<RawFd, DriverError> {
        hand_out(self.number)
    }
}

/// A dma-buf that starts at an address. It shows what the driver writes there, and not the reverse.
pub(crate) struct Window {
    address: usize,
    len: usize,
    file: File,
}

impl Window {
    pub(crate) fn show(&self, address: usize, bytes: &[u8]) {
        let start = address.max(self.address);
        let end = (address + bytes.len()).min(self.address + self.len);
        if start < end {
            let (part, offset) = (&bytes[start - address..end - address], start - self.address);
            self.file.write_all_at(part, offset as u64).expect("the file has room");
        }
    }
}

impl Memory {
    pub(crate) fn close_windows(&mut self, address: usize, len: usize) {
        self.windows.retain(|it| it.address + it.len <= address || address + len <= it.address);
    }
}

fn hand_out(number: RawFd) -> Result<RawFd, DriverError> {
    // SAFETY: it only makes a descriptor.
    Some(unsafe { libc::dup(number) }).filter(|copy| *copy >= 0).ok_or(DriverError::OutOfMemory)
}

/// The file, with its inode and length, if it is one that a simulated driver has made.
fn reopen(process: u32, number: RawFd) -> Option<(File, u64, usize)> {
    let path = format!("/proc/{process}/fd/{number}");
    std::fs::read_link(&path)
        .ok()
        .filter(|it| it.to_string_lossy().starts_with("/memfd:simdrv"))?;
    let file = OpenOptions::new().read(true).write(true).open(path).ok()?;
    let metadata = file.metadata().ok()?;
    Some((file, metadata.ino(), metadata.len() as usize))
}

/// A call that breaks the rules given here fails, and is a violation.
impl Machine {
    /// Shares device memory that this process has allocated. `base` is its very first byte.
    pub fn share(&mut self, base: usize) -> Result<SharedFile, DriverError> {
        let allocation = self.memory.allocation_mut(base).filter(|it| !it.is_opened);
        let Some(contents) = allocation.and_then(|it| it.hidden.as_mut()) else {
            return Err(self.violation(format!("export of {base:#x}, which is no base pointer")));
        };
        let file = contents.share(LEAD).ok_or(DriverError::OutOfMemory)?;
        let inode = file.metadata().or(Err(DriverError::Invalid))?.ino();
        Ok(SharedFile { process: std::process::id(), number: file.as_raw_fd(), inode })
    }

    /// Maps a live allocation that has been [shared](Self::share), and returns its address.
    pub fn open(&mut self, device: usize, shared: SharedFile) -> Result<usize, DriverError> {
        self.check_device(device)?;
        let found = reopen(shared.process, shared.number).filter(|it| it.1 == shared.inode);
        let Some((file, _, len)) = found else {
            return Err(self.violation("an IPC handle that names no live allocation"));
        };
        let contents = Pages::of_file(&file, LEAD, len - LEAD).ok_or(DriverError::OutOfMemory)?;
        let address =
            self.memory.insert_opened(device, contents).ok_or(DriverError::OutOfMemory)?;
        self.tally("opened", 1);
        Ok(address)
    }

    /// Undoes [`open`](Self::open). No queued work uses the memory.
    pub fn close(&mut self, address: usize) -> Result<(), DriverError> {
        self.remove(address, true).map(|_| self.tally("opened", -1))
    }

    /// A new descriptor of live physical memory, which starts at its offset 0.
    pub fn export_physical(&mut self, id: PhysicalId) -> Result<RawFd, DriverError> {
        match self.memory.ranges.contents_mut(id) {
            Some(contents) => {
                hand_out(contents.share(0).ok_or(DriverError::OutOfMemory)?.as_raw_fd())
            }
            None => Err(self.violation(format!("export of the unknown handle {id:#x}"))),
        }
    }

    /// Names the physical memory behind a descriptor, which stays the caller's.
    pub fn import_physical(
        &mut self,
        device: usize,
        number: RawFd,
    ) -> Result<PhysicalId, DriverError> {
        let Some((file, _, len)) = reopen(std::process::id(), number) else {
            return Err(self.violation(format!("import of {number}, which is no exported memory")));
        };
        let contents = Pages::of_file(&file, 0, len).ok_or(DriverError::OutOfMemory)?;
        self.tally("opened", 1);
        Ok(self.memory.ranges.insert(device, contents, true))
    }

    /// A new descriptor whose offset 0 is `address`. The range is the driver's memory.
    pub fn export_range(&mut self, address: usize, len: usize) -> Result<RawFd, DriverError> {
        let known = self.memory.block_at(address).filter(|_| len != 0);
        let Some(bytes) = known.and_then(|_| self.memory.read(address, len).ok()) else {
            return Err(
                self.violation(format!("a dma-buf of {address:#x}, which is not allocated"))
            );
        };
        let file = file_with(&bytes, 0).ok_or(DriverError::OutOfMemory)?;
        let number = hand_out(file.as_raw_fd())?;
        self.memory.windows.push(Window { address, len, file });
        Ok(number)
    }
}
