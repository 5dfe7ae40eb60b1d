//! Reservations and granules.

use super::contents::Contents;
use super::memory::{Owner, Region, SimMemory, check_units, enclosing};
use super::refusal::{Checked, Refusal};
use super::transfer::overlap;
use crate::backends::os;
use crate::traits::Granule;

pub(super) const GRANULARITY: usize = 2 << 20;

pub(super) struct GranuleState {
    len: usize,
    owner: Owner,
    mapped_at: Option<usize>,
    aliases: usize,
    pub(super) contents: Contents,
}

/// A run of the memory behind some addresses. Two ranges share bytes if their pieces overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The handle of the granule, which is never reused, or `None` for memory in no granule.
    pub granule: Option<usize>,
    /// Where the run starts in the granule. Without one, its address.
    pub offset: usize,
    /// Its address in the granule's first mapping, which outlasts every alias.
    pub home: usize,
    /// Its length in bytes.
    pub len: usize,
}

impl Piece {
    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.granule == other.granule && overlap(self.offset, self.len, other.offset, other.len)
    }
}

impl SimMemory {
    pub(super) fn reserve(&mut self, owner: Owner, len: usize) -> Checked<usize> {
        os::check_units(0, len, GRANULARITY)?;
        let address = self.device_arena.reserve(len, GRANULARITY)?;
        let handle = self.new_handle();
        self.reservations.insert(address, Region { len, owner, handle });
        Ok(address)
    }

    pub(super) fn unreserve(&mut self, owner: Owner, address: usize, len: usize) -> Checked<()> {
        let found = self.reservations.get(&address);
        if found.is_none_or(|region| (region.len, region.owner) != (len, owner)) {
            let why = format!("{address:#x} ({len} bytes) is not a reservation of this provider");
            return Err(Refusal::misuse(why));
        }
        self.check_unmapped(address, len)?;
        self.device_arena.unreserve(address, len)?;
        self.reservations.remove(&address);
        Ok(())
    }

    pub(super) fn create(&mut self, owner: Owner, len: usize) -> Checked<Granule> {
        os::check_units(0, len, GRANULARITY)?;
        self.check_room(owner, len)?;
        self.charge(owner, len);
        let handle = self.new_handle();
        let contents = Contents::default();
        let state = GranuleState { len, owner, mapped_at: None, aliases: 0, contents };
        self.granules.insert(handle, state);
        Ok(Granule { len, handle })
    }

    pub(super) fn map(&mut self, owner: Owner, granule: &Granule, address: usize) -> Checked<()> {
        let Granule { len, handle } = *granule;
        self.check_mappable(owner, address, len)?;
        self.granule(owner, granule, None)?.mapped_at = Some(address);
        self.mappings.insert(address, Region { len, owner, handle });
        Ok(())
    }

    pub(super) fn unmap(&mut self, owner: Owner, granule: &Granule, address: usize) -> Checked<()> {
        let state = self.granule(owner, granule, Some(address))?;
        if state.aliases != 0 {
            return Err(Refusal::misuse(format!("granule {} still has an alias", granule.handle)));
        }
        (state.mapped_at, state.contents) = (None, Contents::default());
        self.mappings.remove(&address);
        Ok(())
    }

    pub(super) fn map_alias(
        &mut self,
        owner: Owner,
        granule: &Granule,
        address: usize,
    ) -> Checked<()> {
        let Granule { len, handle } = *granule;
        self.check_mappable(owner, address, len)?;
        self.mapped_granule(owner, granule)?.aliases += 1;
        self.mappings.insert(address, Region { len, owner, handle });
        Ok(())
    }

    pub(super) fn unmap_alias(
        &mut self,
        owner: Owner,
        granule: &Granule,
        address: usize,
    ) -> Checked<()> {
        let handle = granule.handle;
        let is_there = self.mappings.get(&address).is_some_and(|it| it.handle == handle);
        let state = self.mapped_granule(owner, granule)?;
        if !is_there || state.mapped_at == Some(address) {
            return Err(Refusal::misuse(format!("granule {handle} has no alias at {address:#x}")));
        }
        state.aliases -= 1;
        self.mappings.remove(&address);
        Ok(())
    }

    pub(super) fn release(&mut self, owner: Owner, granule: &Granule) -> Checked<()> {
        self.granule(owner, granule, None)?;
        self.granules.remove(&granule.handle);
        self.refund(owner, granule.len);
        Ok(())
    }

    /// The owner of a range that lies in mapped granules of one reservation.
    pub(super) fn mapped_owner(&self, address: usize, len: usize) -> Option<Owner> {
        let owner = enclosing(&self.reservations, address, len)?.owner;
        let mut unchecked_end = address + len;
        for (&start, mapping) in self.mappings.range(..unchecked_end).rev() {
            if start + mapping.len < unchecked_end {
                break;
            }
            if start <= address {
                return Some(owner);
            }
            unchecked_end = start;
        }
        None
    }

    /// The memory behind a range, in the order of its addresses.
    pub(super) fn pieces(&self, address: usize, len: usize) -> Vec<Piece> {
        let (mut pieces, mut end) = (Vec::new(), address.saturating_add(len));
        let outside =
            |offset, end| Piece { granule: None, offset, home: offset, len: end - offset };
        for (&start, mapping) in self.mappings.range(..end).rev() {
            let (from, to) = (start.max(address), (start + mapping.len).min(end));
            if from >= to {
                break;
            }
            pieces.extend((to < end).then(|| outside(to, end)));
            let (granule, offset) = (Some(mapping.handle), from - start);
            let home = self.granules[&mapping.handle].mapped_at.unwrap_or(start) + offset;
            pieces.push(Piece { granule, offset, home, len: to - from });
            end = from;
        }
        pieces.extend((address < end).then(|| outside(address, end)));
        pieces.reverse();
        pieces
    }

    fn check_mappable(&self, owner: Owner, address: usize, len: usize) -> Checked<()> {
        check_units(address, len, GRANULARITY)?;
        if enclosing(&self.reservations, address, len).is_none_or(|region| region.owner != owner) {
            let why = format!("{address:#x} ({len} bytes) is not reserved by this provider");
            return Err(Refusal::misuse(why));
        }
        self.check_unmapped(address, len)
    }

    fn check_unmapped(&self, address: usize, len: usize) -> Checked<()> {
        match self.mappings.range(..address + len).next_back() {
            Some((start, mapping)) if start + mapping.len > address => {
                Err(Refusal::misuse(format!("a granule is mapped at {start:#x}")))
            }
            _ => Ok(()),
        }
    }

    /// Finds a granule that has to be mapped somewhere.
    fn mapped_granule(&mut self, owner: Owner, granule: &Granule) -> Checked<&mut GranuleState> {
        let at = self.granules.get(&granule.handle).and_then(|state| state.mapped_at);
        self.granule(owner, granule, at.or(Some(0)))
    }

    /// Finds a granule that has to be mapped at `expected`.
    fn granule(
        &mut self,
        owner: Owner,
        granule: &Granule,
        expected: Option<usize>,
    ) -> Checked<&mut GranuleState> {
        let Granule { len, handle } = *granule;
        let found = self.granules.get_mut(&handle);
        let problem = match found.filter(|state| (state.len, state.owner) == (len, owner)) {
            Some(state) if state.mapped_at == expected => return Ok(state),
            Some(GranuleState { mapped_at: Some(at), .. }) => format!("is mapped at {at:#x}"),
            Some(_) => "is not mapped".to_owned(),
            None => "is not a live one of this provider".to_owned(),
        };
        Err(Refusal::misuse(format!("granule {handle} ({len} bytes) {problem}")))
    }
}
