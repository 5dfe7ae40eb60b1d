//! One kind of memory on one simulated device.

use super::memory::Owner;
use super::refusal::{Checked, Refusal};
use super::transfer::CheckedAddress;
use super::virtual_memory::GRANULARITY;
use super::{Call, Sim, State};
use crate::traits::{
    Advice, Aliasing, Allocation, Granule, Hints, MemoryKind, MemoryProvider, Placement,
    ProviderInfo, Purge, PurgeMode, Result, SplitMerge, Transfer, VirtualMemory, check_pattern,
    check_request,
};

pub(super) struct SimProvider {
    sim: Sim,
    device: usize,
    owner: Owner,
    info: ProviderInfo,
}

impl SimProvider {
    pub(super) fn new(sim: Sim, kind: MemoryKind, device: usize) -> Self {
        let options = sim.0.options;
        let mut info = ProviderInfo::new(format!("sim-{kind}"), kind, options.alignment);
        info.survives_fork = false;
        // Each simulation has a host of its own, which is numbered after its devices.
        let number = if kind == MemoryKind::Host { options.devices } else { device };
        let id = sim.0.devices.as_ptr().addr() + number;
        info.location = Some(crate::traits::Location::Device { backend: "sim", id });
        info.cache_line = options.cache_line;
        info.max_allocation = options.max_allocation;
        info.total_memory =
            Some(if kind == MemoryKind::Host { options.host_capacity } else { options.capacity });
        Self { sim, device, owner: Owner::new(kind, device), info }
    }

    fn call<T>(&self, call: Call, body: impl FnOnce(&mut State) -> Checked<T>) -> Result<T> {
        self.sim.call(call, self.device, |state| body(state))
    }

    fn hint(&self, call: Call, address: usize, len: usize) -> Result<()> {
        self.call(call, |state| state.memory.check_owned(self.owner, address, len).map(drop))
    }
}

// SAFETY: the arenas hand out each address once, and the host arena is real, writable memory.
unsafe impl MemoryProvider for SimProvider {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.call(Call::Alloc, |state| {
            let (len, align) = check_request(&self.info, size, align)?;
            state.memory.alloc(self.owner, len, align)
        })
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        self.call(Call::Free, |state| {
            state.check_may_give_back(self.owner)?;
            state.queues.check_unused(allocation.address, allocation.len)?;
            state.memory.free(self.owner, allocation)
        })
    }

    fn purge(&self) -> Option<&dyn Purge> {
        Some(self)
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        Some(self)
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        (self.owner.is_device() && self.sim.0.options.virtual_memory).then_some(self)
    }

    fn hints(&self) -> Option<&dyn Hints> {
        (self.info.kind == MemoryKind::Shared).then_some(self)
    }
}

impl Purge for SimProvider {
    unsafe fn purge(&self, address: usize, len: usize, _mode: PurgeMode) -> Result<()> {
        self.call(Call::Purge, |state| {
            state.queues.check_unused(address, len)?;
            state.memory.purge(self.owner, address, len)
        })
    }
}

impl SplitMerge for SimProvider {
    unsafe fn split(
        &self,
        whole: Allocation,
        first_len: usize,
    ) -> Result<(Allocation, Allocation)> {
        self.call(Call::Split, |state| state.memory.split(self.owner, whole, first_len))
    }

    unsafe fn merge(&self, low: Allocation, high: Allocation) -> Result<Allocation> {
        self.call(Call::Merge, |state| state.memory.merge(self.owner, low, high))
    }
}

impl Transfer for SimProvider {
    unsafe fn write(&self, dst: usize, src: &[u8]) -> Result<()> {
        self.call(Call::Write, |State { memory, .. }| {
            let dst = memory.check_owned(self.owner, dst, src.len())?;
            // SAFETY: the destination is live and the caller's alone, and the source is a slice.
            unsafe {
                memory.copy(dst, CheckedAddress::Cpu(src.as_ptr().expose_provenance()), src.len())
            }
        })
    }

    unsafe fn read(&self, dst: &mut [u8], src: usize) -> Result<()> {
        self.call(Call::Read, |State { memory, .. }| {
            let len = dst.len();
            let src = memory.check_owned(self.owner, src, len)?;
            // SAFETY: the source is live and nothing writes it, and the destination is a slice.
            unsafe {
                memory.copy(CheckedAddress::Cpu(dst.as_mut_ptr().expose_provenance()), src, len)
            }
        })
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        self.call(Call::Copy, |State { memory, .. }| {
            if len == 0 {
                return Ok(());
            }
            let (to, from) = (memory.owner_of(dst, len)?, memory.owner_of(src, len)?);
            if to != self.owner && from != self.owner {
                let why = format!("neither {dst:#x} nor {src:#x} belongs to this provider");
                return Err(Refusal::misuse(why));
            }
            [dst, src].into_iter().try_for_each(|at| memory.check_reach(self.device, at))?;
            memory.check_disjoint(dst, src, len)?;
            // SAFETY: the ranges are live and disjoint, and the caller keeps others off them.
            unsafe {
                memory.copy(CheckedAddress::new(to, dst), CheckedAddress::new(from, src), len)
            }
        })
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        self.call(Call::Fill, |State { memory, .. }| {
            check_pattern(len, pattern)?;
            let dst = memory.check_owned(self.owner, dst, len)?;
            // SAFETY: the destination is live and the caller's alone.
            unsafe { memory.fill(dst, len, pattern) }
        })
    }
}

impl VirtualMemory for SimProvider {
    fn granularity(&self) -> usize {
        GRANULARITY
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        self.call(Call::Reserve, |state| state.memory.reserve(self.owner, len))
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        self.call(Call::Unreserve, |state| state.memory.unreserve(self.owner, address, len))
    }

    fn create(&self, len: usize) -> Result<Granule> {
        self.call(Call::Create, |state| state.memory.create(self.owner, len))
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        self.call(Call::Map, |state| state.memory.map(self.owner, granule, address))
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        self.call(Call::Unmap, |state| {
            state.check_may_give_back(self.owner)?;
            state.queues.check_unused(address, granule.len)?;
            state.memory.unmap(self.owner, granule, address)
        })
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        self.call(Call::Release, |state| {
            state.check_may_give_back(self.owner)?;
            state.memory.release(self.owner, granule)
        })
    }

    fn aliasing(&self) -> Option<&dyn Aliasing> {
        self.sim.0.options.aliasing.then_some(self)
    }
}

impl Aliasing for SimProvider {
    unsafe fn map_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        self.call(Call::Map, |state| state.memory.map_alias(self.owner, granule, address))
    }

    unsafe fn unmap_alias(&self, granule: &Granule, address: usize) -> Result<()> {
        self.call(Call::Unmap, |state| {
            state.check_may_give_back(self.owner)?;
            state.queues.check_unused(address, granule.len)?;
            state.memory.unmap_alias(self.owner, granule, address)
        })
    }
}

impl Hints for SimProvider {
    unsafe fn prefetch(&self, address: usize, len: usize, _to: Placement) -> Result<()> {
        self.hint(Call::Prefetch, address, len)
    }

    unsafe fn advise(&self, address: usize, len: usize, _advice: Advice) -> Result<()> {
        self.hint(Call::Advise, address, len)
    }
}
