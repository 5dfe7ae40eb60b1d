//! Checking ranges, and moving bytes between the sparse device memory and real memory.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use super::POISON;
use super::contents::Contents;
use super::memory::{Owner, SimMemory, enclosing};
use super::refusal::{Checked, Refusal};
use crate::backends::cpu_transfer::CpuTransfer;
use crate::backends::os;
use crate::traits::{PurgeMode, Transfer};

/// How much of fresh shared and host memory is poisoned. More would make it all resident.
const POISONED_PREFIX: usize = 1024;
/// Smaller runs of shared and host memory keep their pages when they are freed.
const MIN_DISCARD: usize = 64 << 10;

/// A checked address.
#[derive(Clone, Copy, Debug)]
pub(super) enum CheckedAddress {
    Device(usize),
    Cpu(usize),
}

impl CheckedAddress {
    pub(super) fn new(owner: Owner, address: usize) -> Self {
        if owner.is_device() { Self::Device(address) } else { Self::Cpu(address) }
    }

    pub(super) fn address(self) -> usize {
        let (Self::Device(address) | Self::Cpu(address)) = self;
        address
    }
}

pub(super) fn overlap(first: usize, first_len: usize, second: usize, second_len: usize) -> bool {
    first.max(second) < first.saturating_add(first_len).min(second.saturating_add(second_len))
}

impl SimMemory {
    /// Fails if two ranges share memory, through the same addresses or through an alias.
    pub(super) fn check_disjoint(&self, dst: usize, src: usize, len: usize) -> Checked<()> {
        let mut pieces = [self.pieces(dst, len), self.pieces(src, len)].concat();
        pieces.sort_unstable_by_key(|piece| (piece.granule, piece.offset));
        if pieces.windows(2).any(|pair| pair[0].overlaps(&pair[1])) {
            return Err(Refusal::misuse(format!("{len} bytes at {dst:#x} and {src:#x} overlap")));
        }
        Ok(())
    }

    /// Visits the pieces of a range of device memory: their contents, where they start in those,
    /// and which part of the range they are.
    fn for_each_piece(
        &mut self,
        address: usize,
        len: usize,
        mut visit: impl FnMut(&mut Contents, usize, Range<usize>),
    ) {
        let mut done = 0;
        for piece in self.pieces(address, len) {
            let granule = piece.granule.and_then(|handle| self.granules.get_mut(&handle));
            let contents = granule.map_or(&mut self.contents, |it| &mut it.contents);
            visit(contents, piece.offset, done..done + piece.len);
            done += piece.len;
        }
    }

    /// The owner of a live range that is not empty.
    pub(super) fn owner_of(&self, address: usize, len: usize) -> Checked<Owner> {
        let allocated = enclosing(&self.allocations, address, len).map(|region| region.owner);
        allocated
            .or_else(|| self.mapped_owner(address, len))
            .ok_or_else(|| Refusal::misuse(format!("{address:#x} ({len} bytes) is not live")))
    }

    /// Checks a range that may be plain host memory, of which sim knows nothing.
    pub(super) fn locate(&self, address: usize, len: usize) -> Checked<CheckedAddress> {
        if len != 0 && (self.device_arena.contains(address) || self.host_arena.contains(address)) {
            return Ok(CheckedAddress::new(self.owner_of(address, len)?, address));
        }
        Ok(CheckedAddress::Cpu(address))
    }

    /// Fails if a range that was checked earlier has gone back to sim since.
    pub(super) fn check_again(&self, address: CheckedAddress, len: usize) -> Checked<()> {
        match address {
            CheckedAddress::Device(address) if len != 0 => self.owner_of(address, len).map(drop),
            address => self.locate(address.address(), len).map(drop),
        }
    }

    /// Fails unless a range is empty, or live and `owner`'s.
    pub(super) fn check_owned(
        &self,
        owner: Owner,
        address: usize,
        len: usize,
    ) -> Checked<CheckedAddress> {
        if len != 0 && self.owner_of(address, len)? != owner {
            let why = format!("{address:#x} ({len} bytes) belongs to another provider");
            return Err(Refusal::misuse(why));
        }
        Ok(CheckedAddress::new(owner, address))
    }

    /// # Safety
    ///
    /// The ranges do not overlap. The CPU may use those of [`CheckedAddress::Cpu`], and nothing else does.
    pub(super) unsafe fn copy(
        &mut self,
        dst: CheckedAddress,
        src: CheckedAddress,
        len: usize,
    ) -> Checked<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe {
            match (dst, src) {
                (CheckedAddress::Device(dst), CheckedAddress::Device(src)) => {
                    let mut copied = Contents::default();
                    self.for_each_piece(src, len, |contents, at, part| {
                        copied.paste(part.start, contents, at, part.len());
                    });
                    self.for_each_piece(dst, len, |contents, at, part| {
                        contents.clear(at, part.len());
                        contents.paste(at, &copied, part.start, part.len());
                    });
                }
                (CheckedAddress::Cpu(dst), CheckedAddress::Cpu(src)) => {
                    CpuTransfer.copy(dst, src, len)?
                }
                (CheckedAddress::Device(dst), CheckedAddress::Cpu(src)) => {
                    let bytes = slice::from_raw_parts(with_exposed_provenance(src), len);
                    self.for_each_piece(dst, len, |it, at, part| it.write(at, &bytes[part]));
                }
                (CheckedAddress::Cpu(dst), CheckedAddress::Device(src)) => {
                    let bytes = slice::from_raw_parts_mut(with_exposed_provenance_mut(dst), len);
                    self.for_each_piece(src, len, |it, at, part| it.read(&mut bytes[part], at));
                }
            }
        }
        Ok(())
    }

    /// Fills with a pattern that has been checked against `len`.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub(super) unsafe fn fill(
        &mut self,
        dst: CheckedAddress,
        len: usize,
        pattern: &[u8],
    ) -> Checked<()> {
        match dst {
            CheckedAddress::Device(dst) => self.for_each_piece(dst, len, |contents, at, part| {
                match pattern.split_at(part.start % pattern.len()) {
                    ([], _) => contents.fill(at, part.len(), pattern),
                    (done, rest) => contents.fill(at, part.len(), &[rest, done].concat()),
                }
            }),
            // SAFETY: the caller's promise.
            CheckedAddress::Cpu(dst) => unsafe { CpuTransfer.fill(dst, len, pattern) }?,
        }
        Ok(())
    }

    /// Gives back the RAM behind an unused range of `owner`'s arena.
    pub(super) fn discard(&mut self, owner: Owner, address: usize, len: usize) {
        if owner.is_device() {
            return self.for_each_piece(address, len, |it, at, part| it.clear(at, part.len()));
        }
        let page = os::page_size();
        let (start, end) = (address.next_multiple_of(page), (address + len) / page * page);
        if end >= start + MIN_DISCARD {
            // SAFETY: the pages lie inside the range. If this fails, they only stay resident.
            let _ = unsafe { os::purge(start, end - start, PurgeMode::Forced) };
        }
    }

    /// Makes an unused range of `owner`'s arena start with something other than zero.
    pub(super) fn poison(&mut self, owner: Owner, address: usize, len: usize) {
        if !owner.is_device() {
            let start = with_exposed_provenance_mut::<u8>(address);
            // SAFETY: the host arena is writable, and nothing uses the range.
            unsafe { start.write_bytes(POISON, len.min(POISONED_PREFIX)) };
        }
    }
}
