//! Which memory is allocated, and to whom.

use std::collections::BTreeMap;

use super::arena::Arena;
use super::contents::Contents;
use super::refusal::{Checked, Refusal};
use super::virtual_memory::GranuleState;
use super::{Outstanding, SimOptions};
use crate::backends::os::{self, PageKind};
use crate::traits::{Allocation, ErrorKind, MemoryKind, MemoryUsage};

/// The providers that may use each other's allocations as their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Host,
    Device(usize),
    Shared(usize),
}

impl Owner {
    pub(super) fn new(kind: MemoryKind, device: usize) -> Self {
        match kind {
            MemoryKind::Host => Self::Host,
            MemoryKind::Device => Self::Device(device),
            MemoryKind::Shared => Self::Shared(device),
        }
    }

    pub(super) fn is_device(self) -> bool {
        matches!(self, Self::Device(_))
    }
}

/// An allocation, a reservation or a mapped granule.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Region {
    pub(super) len: usize,
    pub(super) owner: Owner,
    pub(super) handle: usize,
}

/// Regions that do not overlap, by address.
pub(super) type Regions = BTreeMap<usize, Region>;

/// The region that holds all of a range.
pub(super) fn enclosing(regions: &Regions, address: usize, len: usize) -> Option<Region> {
    let (start, region) = regions.range(..=address).next_back()?;
    ((address - start).checked_add(len)? <= region.len).then_some(*region)
}

#[derive(Clone, Copy)]
struct Budget {
    used: usize,
    capacity: usize,
}

pub(super) struct SimMemory {
    options: SimOptions,
    pub(super) device_arena: Arena,
    pub(super) host_arena: Arena,
    /// The bytes of plain device allocations. A granule keeps its own.
    pub(super) contents: Contents,
    pub(super) allocations: Regions,
    pub(super) reservations: Regions,
    pub(super) mappings: Regions,
    pub(super) granules: BTreeMap<usize, GranuleState>,
    host_budget: Budget,
    device_budgets: Vec<Budget>,
    bytes: usize,
    peak_bytes: usize,
    last_handle: usize,
}

impl SimMemory {
    pub(super) fn new(options: SimOptions) -> Self {
        let faulting = || Arena::mapped(PageKind::None);
        Self {
            options,
            device_arena: options.device_base.map_or_else(faulting, Arena::above),
            host_arena: Arena::mapped(PageKind::Overcommitted),
            contents: Contents::default(),
            allocations: Regions::new(),
            reservations: Regions::new(),
            mappings: Regions::new(),
            granules: BTreeMap::new(),
            host_budget: Budget { used: 0, capacity: options.host_capacity },
            device_budgets: vec![Budget { used: 0, capacity: options.capacity }; options.devices],
            bytes: 0,
            peak_bytes: 0,
            last_handle: 0,
        }
    }

    pub(super) fn outstanding(&self) -> Outstanding {
        Outstanding {
            allocations: self.allocations.len(),
            granules: self.granules.len(),
            reservations: self.reservations.len(),
            bytes: self.bytes,
            peak_bytes: self.peak_bytes,
            ..Outstanding::default()
        }
    }

    pub(super) fn usage(&self, device: usize) -> MemoryUsage {
        let Budget { used, capacity } = self.device_budgets[device];
        MemoryUsage { total: Some(capacity), free: Some(capacity - used) }
    }

    pub(super) fn alloc(&mut self, owner: Owner, len: usize, align: usize) -> Checked<Allocation> {
        let alignment = self.options.alignment;
        if align > alignment {
            let why = format!("the alignment {align} is above the device's {alignment}");
            return Err(Refusal::new(ErrorKind::InvalidArgument, why));
        }
        self.check_room(owner, len)?;
        let address = self.arena(owner).take(len, alignment)?;
        self.charge(owner, len);
        self.poison(owner, address, len);
        Ok(self.register(owner, address, len))
    }

    pub(super) fn free(&mut self, owner: Owner, allocation: Allocation) -> Checked<()> {
        self.check_live(owner, allocation)?;
        let Allocation { address, len, .. } = allocation;
        self.allocations.remove(&address);
        self.discard(owner, address, len);
        self.arena(owner).give_back(address, len);
        self.refund(owner, len);
        Ok(())
    }

    pub(super) fn purge(&mut self, owner: Owner, address: usize, len: usize) -> Checked<()> {
        check_units(address, len, self.options.alignment)?;
        self.check_owned(owner, address, len)?;
        self.discard(owner, address, len);
        self.poison(owner, address, len);
        Ok(())
    }

    pub(super) fn split(
        &mut self,
        owner: Owner,
        whole: Allocation,
        first_len: usize,
    ) -> Checked<(Allocation, Allocation)> {
        self.check_live(owner, whole)?;
        let Allocation { address, len, .. } = whole;
        if !(1..len).contains(&first_len) || !first_len.is_multiple_of(self.options.alignment) {
            let why = format!("cannot split {len} bytes at {first_len}");
            return Err(Refusal::new(ErrorKind::InvalidArgument, why));
        }
        let first = self.register(owner, address, first_len);
        Ok((first, self.register(owner, address + first_len, len - first_len)))
    }

    pub(super) fn merge(
        &mut self,
        owner: Owner,
        low: Allocation,
        high: Allocation,
    ) -> Checked<Allocation> {
        self.check_live(owner, low)?;
        self.check_live(owner, high)?;
        if low.address + low.len != high.address {
            let why = format!("{:#x} does not follow {:#x}", high.address, low.address);
            return Err(Refusal::new(ErrorKind::InvalidArgument, why));
        }
        self.allocations.remove(&high.address);
        Ok(self.register(owner, low.address, low.len + high.len))
    }

    /// Fails for an address in virtual memory that `device` cannot reach.
    pub(super) fn check_reach(&self, device: usize, address: usize) -> Checked<()> {
        let is_foreign = |region: Region| region.owner != Owner::Device(device);
        if self.options.peer_access
            || !enclosing(&self.mappings, address, 1).is_some_and(is_foreign)
        {
            return Ok(());
        }
        let why = format!("device {device} has no access to {address:#x}");
        Err(Refusal::new(ErrorKind::Unsupported, why))
    }

    /// Handles are never reused, so a stale free is caught even when its address is live again.
    pub(super) fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    pub(super) fn check_room(&mut self, owner: Owner, len: usize) -> Checked<()> {
        let max = self.options.max_allocation;
        let Budget { used, capacity } = *self.budget(owner);
        if len > max {
            let why = format!("{len} bytes are more than the largest allocation, {max}");
            return Err(Refusal::new(ErrorKind::InvalidArgument, why));
        }
        if len > capacity - used {
            let why = format!("{len} bytes asked for, {} of {capacity} free", capacity - used);
            return Err(Refusal::new(ErrorKind::OutOfMemory, why));
        }
        Ok(())
    }

    pub(super) fn charge(&mut self, owner: Owner, len: usize) {
        self.budget(owner).used += len;
        self.bytes = self.bytes.saturating_add(len);
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }

    pub(super) fn refund(&mut self, owner: Owner, len: usize) {
        self.budget(owner).used -= len;
        self.bytes = self.bytes.saturating_sub(len);
    }

    fn register(&mut self, owner: Owner, address: usize, len: usize) -> Allocation {
        let handle = self.new_handle();
        self.allocations.insert(address, Region { len, owner, handle });
        Allocation { address, len, handle }
    }

    fn check_live(&self, owner: Owner, allocation: Allocation) -> Checked<()> {
        let Allocation { address, len, handle } = allocation;
        let problem = match self.allocations.get(&address) {
            Some(region) if *region == (Region { len, owner, handle }) => return Ok(()),
            Some(region) if region.owner != owner => "belongs to another provider",
            Some(region) if region.handle != handle => "has a stale or wrong handle",
            Some(_) => "has another length",
            None if enclosing(&self.allocations, address, 1).is_some() => "is inside an allocation",
            None => "is not allocated",
        };
        Err(Refusal::misuse(format!("{address:#x} ({len} bytes) {problem}")))
    }

    fn arena(&mut self, owner: Owner) -> &mut Arena {
        if owner.is_device() { &mut self.device_arena } else { &mut self.host_arena }
    }

    fn budget(&mut self, owner: Owner) -> &mut Budget {
        match owner {
            Owner::Host => &mut self.host_budget,
            Owner::Device(device) | Owner::Shared(device) => &mut self.device_budgets[device],
        }
    }
}

/// Like [`os::check_units`], where a failure is a violation.
pub(super) fn check_units(address: usize, len: usize, unit: usize) -> Checked<()> {
    os::check_units(address, len, unit).map_err(|error| Refusal::misuse(error.message()))
}
