//! Allocations and their contents.

use std::collections::BTreeMap;
use std::ptr;

use crate::pages::{self, Pages};
use crate::sharing::Window;
use crate::virtual_memory::AddressRanges;
use crate::{DriverError, Machine};

/// Where an allocation lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// On a device. The CPU faults on it, and it counts against the device's capacity.
    Device,
    /// Pinned on the host. It counts against the setting `host-capacity`.
    Host,
    /// On either side. It counts against the device's capacity.
    Shared,
}

/// An allocation, or one mapping of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its first byte.
    pub address: usize,
    /// The size that was asked for.
    pub len: usize,
    /// Where it lives.
    pub kind: Kind,
    /// The device that it was allocated for.
    pub device: usize,
}

pub(crate) struct Allocation {
    pub(crate) block: Block,
    addresses: Pages,
    /// Where device memory keeps its bytes.
    pub(crate) hidden: Option<Pages>,
    /// It is another process's, and counts against no capacity here.
    pub(crate) is_opened: bool,
}

/// All the memory of a driver, as a device sees it.
#[derive(Default)]
pub struct Memory {
    /// By the start of `addresses`, so that the padding around a block is known too.
    allocations: BTreeMap<usize, Allocation>,
    pub(crate) ranges: AddressRanges,
    pub(crate) windows: Vec<Window>,
    pub(crate) used: BTreeMap<(Kind, usize), usize>,
}

impl Memory {
    fn allocation_around(&self, address: usize) -> Option<&Allocation> {
        let (_, allocation) = self.allocations.range(..=address).next_back()?;
        allocation.addresses.contains(address).then_some(allocation)
    }

    /// The allocation that starts at `address`.
    pub(crate) fn allocation_mut(&mut self, address: usize) -> Option<&mut Allocation> {
        let (_, allocation) = self.allocations.range_mut(..=address).next_back()?;
        (allocation.block.address == address).then_some(allocation)
    }

    /// Gives addresses to device memory that another process has allocated.
    pub(crate) fn insert_opened(&mut self, device: usize, contents: Pages) -> Option<usize> {
        let (len, addresses) = (contents.len, Pages::forbidden(contents.len + 256)?);
        let block = Block { address: addresses.start + 256, len, kind: Kind::Device, device };
        let allocation = Allocation { block, addresses, hidden: Some(contents), is_opened: true };
        self.allocations.insert(allocation.addresses.start, allocation);
        Some(block.address)
    }

    /// The allocation or mapping that holds `address`.
    pub fn block_at(&self, address: usize) -> Option<Block> {
        match self.allocation_around(address) {
            Some(Allocation { block, .. }) => {
                (address.wrapping_sub(block.address) < block.len).then_some(*block)
            }
            None => self.ranges.block_at(address),
        }
    }

    /// Where the bytes of a range really are. It lies in one allocation, in accessible mappings,
    /// or in plain host memory.
    fn locate(&self, address: usize, len: usize) -> Result<Vec<(usize, usize)>, DriverError> {
        let end = address.checked_add(len).ok_or(DriverError::Invalid)?;
        if len == 0 {
            Ok(Vec::new())
        } else if let Some(Allocation { block, hidden, .. }) = self.allocation_around(address) {
            if address < block.address || end > block.address + block.len {
                return Err(DriverError::Invalid);
            }
            let start = hidden.as_ref().map_or(block.address, |pages| pages.start);
            Ok(vec![(start + (address - block.address), len)])
        } else if self.ranges.is_reserved(address) {
            self.ranges.locate(address, end)
        } else if pages::is_mapped(address, len) {
            Ok(vec![(address, len)])
        } else {
            Err(DriverError::Invalid)
        }
    }

    /// Whether a device could use the range. Plain host memory passes.
    pub fn is_valid(&self, address: usize, len: usize) -> bool {
        self.locate(address, len).is_ok()
    }

    /// Reads a range now.
    pub fn read(&self, address: usize, len: usize) -> Result<Vec<u8>, DriverError> {
        let pieces = self.locate(address, len)?;
        let mut bytes = Vec::with_capacity(len);
        for (start, len) in pieces {
            // SAFETY: the piece is the driver's own, or host memory that its caller vouches for.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start as *const u8, len) });
        }
        Ok(bytes)
    }

    /// Writes a range now.
    pub fn write(&self, address: usize, mut bytes: &[u8]) -> Result<(), DriverError> {
        let pieces = self.locate(address, bytes.len())?;
        self.windows.iter().for_each(|window| window.show(address, bytes));
        for (start, len) in pieces {
            let (piece, rest) = bytes.split_at(len);
            // SAFETY: as in `read`.
            unsafe { ptr::copy(piece.as_ptr(), start as *mut u8, len) };
            bytes = rest;
        }
        Ok(())
    }

    /// The bytes of `kind` that are allocated on all devices.
    pub(crate) fn total(&self, kind: Kind) -> usize {
        self.used.iter().filter(|((of, _), _)| *of == kind).map(|(_, bytes)| bytes).sum()
    }

    pub(crate) fn refund(&mut self, kind: Kind, device: usize, len: usize) {
        *self.used.entry((kind, device)).or_default() -= len;
    }
}

impl Machine {
    /// The memory, to read and write at once.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The bytes that are free on a device.
    pub fn free_bytes(&self, device: usize) -> usize {
        let used = |kind| self.memory.used.get(&(kind, device)).copied().unwrap_or(0);
        self.capacity().saturating_sub(used(Kind::Device) + used(Kind::Shared))
    }

    pub(crate) fn check_room(
        &self,
        kind: Kind,
        device: usize,
        len: usize,
    ) -> Result<(), DriverError> {
        self.check_device(device)?;
        let room = match kind {
            Kind::Device | Kind::Shared => self.free_bytes(device),
            Kind::Host => (self.setting("host-capacity", 16 << 30) as usize)
                .saturating_sub(self.memory.total(Kind::Host)),
        };
        match len {
            0 => Err(DriverError::Invalid),
            _ if len > room => Err(DriverError::OutOfMemory),
            _ => Ok(()),
        }
    }

    /// Allocates at an odd multiple of `align`, which is a power of two.
    pub fn allocate(
        &mut self,
        kind: Kind,
        device: usize,
        len: usize,
        align: usize,
    ) -> Result<usize, DriverError> {
        self.check_room(kind, device, len)?;
        if !align.is_power_of_two() {
            return Err(DriverError::Invalid);
        }
        let padded = len.saturating_add(align.saturating_mul(3));
        let (addresses, hidden) = match kind {
            Kind::Device => {
                (Pages::forbidden(padded), Some(Pages::dirty(len).ok_or(DriverError::OutOfMemory)?))
            }
            Kind::Host | Kind::Shared => (Pages::dirty(padded), None),
        };
        let addresses = addresses.ok_or(DriverError::OutOfMemory)?;
        let address = addresses.start.next_multiple_of(align) | align;
        let block = Block { address, len, kind, device };
        let allocation = Allocation { block, addresses, hidden, is_opened: false };
        self.memory.allocations.insert(allocation.addresses.start, allocation);
        *self.memory.used.entry((kind, device)).or_default() += len;
        Ok(address)
    }

    /// Frees at once, also on a lost device. It is a violation if `address` starts no allocation,
    /// or if queued work uses it.
    pub fn free(&mut self, address: usize) -> Result<Block, DriverError> {
        let block = self.remove(address, false)?;
        self.memory.refund(block.kind, block.device, block.len);
        Ok(block)
    }

    pub(crate) fn remove(&mut self, address: usize, is_opened: bool) -> Result<Block, DriverError> {
        let found = self.memory.allocation_around(address);
        let Some((key, block)) = found
            .filter(|allocation| {
                allocation.block.address == address && allocation.is_opened == is_opened
            })
            .map(|allocation| (allocation.addresses.start, allocation.block))
        else {
            return Err(self.violation(format!("free of {address:#x}, which is no allocation")));
        };
        self.check_idle("free", address, block.len);
        self.memory.allocations.remove(&key);
        self.memory.close_windows(address, block.len);
        Ok(block)
    }

    pub(crate) fn check_idle(&mut self, action: &str, address: usize, len: usize) {
        if !self.users_of(address, len).is_empty() {
            self.violation(format!("{action} of {address:#x} while queued work uses it"));
        }
    }
}
