//! Reserved addresses, physical memory, and mappings between them.

use std::collections::BTreeMap;

use crate::pages::Pages;
use crate::{Block, DriverError, Kind, Machine};

/// Names physical memory. It is never 0.
pub type PhysicalId = usize;

struct Reservation {
    len: usize,
    _addresses: Pages,
}

struct Physical {
    device: usize,
    contents: Pages,
    mappings: usize,
    released: bool,
    /// It is another process's, and counts against no capacity here.
    is_imported: bool,
}

struct Mapping {
    len: usize,
    physical: PhysicalId,
    offset: usize,
    accessible: bool,
}

#[derive(Default)]
pub(crate) struct AddressRanges {
    reservations: BTreeMap<usize, Reservation>,
    physical: BTreeMap<PhysicalId, Physical>,
    mappings: BTreeMap<usize, Mapping>,
    created: usize,
}

impl AddressRanges {
    pub(crate) fn insert(
        &mut self,
        device: usize,
        contents: Pages,
        is_imported: bool,
    ) -> PhysicalId {
        self.created += 1;
        let physical = Physical { device, contents, mappings: 0, released: false, is_imported };
        self.physical.insert(self.created << 4, physical);
        self.created << 4
    }

    /// The contents of physical memory that this process has created and not released.
    pub(crate) fn contents_mut(&mut self, id: PhysicalId) -> Option<&mut Pages> {
        let physical = self.physical.get_mut(&id).filter(|it| !it.released && !it.is_imported)?;
        Some(&mut physical.contents)
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.reservations.values().map(|reservation| reservation.len).sum()
    }

    fn reservation_end(&self, address: usize) -> Option<usize> {
        let (start, reservation) = self.reservations.range(..=address).next_back()?;
        Some(start + reservation.len).filter(|&end| address < end)
    }

    pub(crate) fn is_reserved(&self, address: usize) -> bool {
        self.reservation_end(address).is_some()
    }

    fn mapping_at(&self, address: usize) -> Option<(usize, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len).then_some((start, mapping))
    }

    fn is_unmapped(&self, address: usize, end: usize) -> bool {
        self.mappings.range(..end).next_back().is_none_or(|(at, last)| at + last.len <= address)
    }

    /// The starts of the mappings that cover the range exactly.
    fn whole_mappings(&self, address: usize, len: usize) -> Option<Vec<usize>> {
        let (mut starts, mut done) = (Vec::new(), 0);
        while done < len {
            starts.push(address + done);
            done += self.mappings.get(&(address + done))?.len;
        }
        (len != 0 && done == len).then_some(starts)
    }

    pub(crate) fn block_at(&self, address: usize) -> Option<Block> {
        let (address, mapping) = self.mapping_at(address)?;
        let device = self.physical[&mapping.physical].device;
        Some(Block { address, len: mapping.len, kind: Kind::Device, device })
    }

    pub(crate) fn locate(
        &self,
        mut at: usize,
        end: usize,
    ) -> Result<Vec<(usize, usize)>, DriverError> {
        let mut pieces = Vec::new();
        while at < end {
            let (start, mapping) =
                self.mapping_at(at).filter(|(_, it)| it.accessible).ok_or(DriverError::Invalid)?;
            let len = end.min(start + mapping.len) - at;
            let contents = self.physical[&mapping.physical].contents.start;
            pieces.push((contents + mapping.offset + (at - start), len));
            at += len;
        }
        Ok(pieces)
    }
}

/// A call that breaks the rules given here fails, and is a violation.
impl Machine {
    /// The unit of every address and length: the setting `granularity`, or 2 MiB.
    pub fn granularity(&self) -> usize {
        self.setting("granularity", 2 << 20) as usize
    }

    fn check_granular(
        &mut self,
        action: &str,
        len: usize,
        place: usize,
    ) -> Result<(), DriverError> {
        if len != 0 && (len | place).is_multiple_of(self.granularity()) {
            return Ok(());
        }
        Err(self.violation(format!("{action} of {len} bytes at {place:#x}: not whole granules")))
    }

    /// Reserves addresses, aligned to the larger of `align` and the granularity.
    pub fn reserve(&mut self, len: usize, align: usize) -> Result<usize, DriverError> {
        self.check_granular("reservation", len, 0)?;
        let align = align.max(self.granularity());
        let addresses =
            Pages::forbidden(len.saturating_add(align)).ok_or(DriverError::OutOfMemory)?;
        let address = addresses.start.next_multiple_of(align);
        self.memory.ranges.reservations.insert(address, Reservation { len, _addresses: addresses });
        Ok(address)
    }

    /// Gives back exactly one reservation, with nothing mapped in it.
    pub fn unreserve(&mut self, address: usize, len: usize) -> Result<(), DriverError> {
        let ranges = &mut self.memory.ranges;
        if ranges.reservations.get(&address).is_none_or(|reservation| reservation.len != len)
            || !ranges.is_unmapped(address, address + len)
        {
            return Err(self.violation(format!("{address:#x} is not one whole, empty reservation")));
        }
        ranges.reservations.remove(&address);
        Ok(())
    }

    /// Creates physical memory on a device.
    pub fn create_physical(
        &mut self,
        device: usize,
        len: usize,
    ) -> Result<PhysicalId, DriverError> {
        self.check_granular("creation", len, 0)?;
        self.check_room(Kind::Device, device, len)?;
        let contents = Pages::dirty(len).ok_or(DriverError::OutOfMemory)?;
        *self.memory.used.entry((Kind::Device, device)).or_default() += len;
        Ok(self.memory.ranges.insert(device, contents, false))
    }

    /// The length of physical memory that has not been released.
    pub fn physical_len(&self, id: PhysicalId) -> Option<usize> {
        let physical = self.memory.ranges.physical.get(&id)?;
        (!physical.released).then_some(physical.contents.len)
    }

    /// Whether physical memory is mapped anywhere.
    pub fn is_mapped(&self, id: PhysicalId) -> bool {
        self.memory.ranges.physical.get(&id).is_some_and(|it| it.mappings != 0)
    }

    /// The length of each mapping in the reservation that holds `address`, from the first.
    pub fn mapping_lens(&self, address: usize) -> Vec<usize> {
        let ranges = &self.memory.ranges;
        let Some((&start, it)) = ranges.reservations.range(..=address).next_back() else {
            return Vec::new();
        };
        ranges.mappings.range(start..start + it.len).map(|(_, mapping)| mapping.len).collect()
    }

    /// The mappings that a range touches, up to the first gap.
    pub fn mappings_under(&self, address: usize, len: usize) -> Vec<Block> {
        let at = |it| self.memory.ranges.block_at(it).filter(|_| it - address < len);
        std::iter::successors(at(address), |last| at(last.address + last.len)).collect()
    }

    /// Releases the handle. The memory goes with its last mapping.
    pub fn release_physical(&mut self, id: PhysicalId) -> Result<(), DriverError> {
        match self.memory.ranges.physical.get_mut(&id) {
            Some(physical) if !physical.released => physical.released = true,
            _ => return Err(self.violation(format!("release of the unknown handle {id:#x}"))),
        }
        self.collect_physical(id);
        Ok(())
    }

    fn collect_physical(&mut self, id: PhysicalId) {
        let physical = &self.memory.ranges.physical[&id];
        if physical.released && physical.mappings == 0 {
            match physical.is_imported {
                true => self.tally("opened", -1),
                false => self.memory.refund(Kind::Device, physical.device, physical.contents.len),
            }
            self.memory.ranges.physical.remove(&id);
        }
    }

    /// Maps physical memory at reserved, unmapped addresses. It is not yet
    /// [accessible](Self::set_access).
    pub fn map(
        &mut self,
        address: usize,
        len: usize,
        physical: PhysicalId,
        offset: usize,
    ) -> Result<(), DriverError> {
        self.check_granular("mapping", len, address | offset)?;
        if self.physical_len(physical).is_none_or(|whole| offset.saturating_add(len) > whole) {
            return Err(self.violation(format!("the handle {physical:#x} has no {len} bytes")));
        }
        let (ranges, end) = (&mut self.memory.ranges, address.saturating_add(len));
        if ranges.reservation_end(address).is_none_or(|limit| end > limit)
            || !ranges.is_unmapped(address, end)
        {
            return Err(self.violation(format!("{address:#x} is not reserved and unmapped")));
        }
        ranges.mappings.insert(address, Mapping { len, physical, offset, accessible: false });
        ranges.physical.entry(physical).and_modify(|physical| physical.mappings += 1);
        Ok(())
    }

    fn whole_mappings(&mut self, address: usize, len: usize) -> Result<Vec<usize>, DriverError> {
        self.memory.ranges.whole_mappings(address, len).ok_or_else(|| {
            self.violation(format!("the {len} bytes at {address:#x} are not whole mappings"))
        })
    }

    /// Allows or forbids access to whole mappings.
    pub fn set_access(
        &mut self,
        address: usize,
        len: usize,
        allowed: bool,
    ) -> Result<(), DriverError> {
        for start in self.whole_mappings(address, len)? {
            self.memory.ranges.mappings.entry(start).and_modify(|it| it.accessible = allowed);
        }
        Ok(())
    }

    /// Unmaps whole mappings. It is a violation if queued work uses them.
    pub fn unmap(&mut self, address: usize, len: usize) -> Result<(), DriverError> {
        let starts = self.whole_mappings(address, len)?;
        self.check_idle("unmapping", address, len);
        self.memory.close_windows(address, len);
        for start in starts {
            let ranges = &mut self.memory.ranges;
            let id = ranges.mappings.remove(&start).expect("the mapping was just found").physical;
            ranges.physical.entry(id).and_modify(|physical| physical.mappings -= 1);
            self.collect_physical(id);
        }
        Ok(())
    }
}
