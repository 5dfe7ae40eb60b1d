//! The pools that a trace's kinds and devices stand for.

use usmpool_pools::Pool;

use super::Fault;
use super::streams::Streams;
use super::verify::Verifier;
use crate::config::PoolKind;
use crate::trace::Event;
use crate::{AllocFlags, Context, Memory, MemoryKind, Result, UsmPool};

/// Each costs a context, so a column of anything but device numbers has to be refused.
const MOST_DEVICES: usize = 256;

/// Where the events of one of the trace's devices run. The first has all host memory too.
pub(crate) struct Site {
    pub(crate) pool: UsmPool,
    /// The trace's device, once an event has named it.
    pub(crate) label: Option<usize>,
    /// The device's number in the pool's context.
    device: usize,
    pub(super) streams: Streams,
}

/// One kind of memory at one site.
pub(crate) struct Target {
    pub(crate) site: usize,
    pub(crate) memory: Memory,
    pub(super) verifier: Option<Verifier>,
}

pub(crate) struct Targets {
    pub(crate) sites: Vec<Site>,
    /// The first is for events with no kind, on the first device.
    pub(crate) all: Vec<Target>,
    routes: Vec<((Option<PoolKind>, usize), usize)>,
}

impl Site {
    fn new(pool: UsmPool, device: usize, label: Option<usize>) -> Self {
        Self { streams: Streams::new(pool.context(), device), pool, label, device }
    }
}

impl Targets {
    pub(super) fn new(pool: &UsmPool, memory: Memory, verify: bool) -> Result<Self> {
        let site = Site::new(pool.clone(), memory.device_number().unwrap_or(0), None);
        let mut targets = Self { sites: vec![site], all: Vec::new(), routes: Vec::new() };
        targets.add(0, memory, verify)?;
        Ok(targets)
    }

    /// The pool behind a target.
    pub(crate) fn member(&self, target: &Target) -> Result<&Pool> {
        self.sites[target.site].pool.pool_for(target.memory)
    }

    /// The trace's device for a target, unless it is host memory.
    pub(crate) fn label(&self, target: &Target) -> Option<usize> {
        target.memory.device_number().map(|_| self.sites[target.site].label.unwrap_or(0))
    }

    /// The number of an event's target, which is made if it is new.
    pub(super) fn route(&mut self, event: &Event) -> std::result::Result<usize, Fault> {
        let key = (event.kind, event.device);
        if let Some(&(_, target)) = self.routes.iter().find(|(known, _)| *known == key) {
            return Ok(target);
        }
        let Target { memory: usual, ref verifier, .. } = self.all[0];
        let verify = verifier.is_some();
        let (kind, flags) = match event.kind {
            None => (usual.kind(), usual.flags()),
            Some(PoolKind::Host) => (MemoryKind::Host, AllocFlags::NONE),
            Some(PoolKind::Device) => (MemoryKind::Device, AllocFlags::NONE),
            Some(PoolKind::Shared) => (MemoryKind::Shared, AllocFlags::NONE),
            Some(PoolKind::ReadOnlyShared) => (MemoryKind::Shared, AllocFlags::NONE.read_only()),
        };
        // Room for every kind, and for none, on every device.
        if self.routes.len() == MOST_DEVICES * (PoolKind::ALL.len() + 1) {
            return Err(Fault::TooManyDevices(MOST_DEVICES));
        }
        let site = if kind == MemoryKind::Host { 0 } else { self.site(event.device)? };
        let memory = Memory::of_kind(kind, self.sites[site].device).with_flags(flags);
        let target = self.all.iter().position(|it| (it.site, it.memory) == (site, memory));
        let target = target.map_or_else(|| self.add(site, memory, verify), Ok)?;
        self.routes.push((key, target));
        Ok(target)
    }

    fn add(&mut self, site: usize, memory: Memory, verify: bool) -> Result<usize> {
        let pool = &self.sites[site].pool;
        let member = pool.pool_for(memory)?;
        let verifier = verify.then(|| Verifier::new(member, pool.context().backend()));
        self.all.push(Target { site, memory, verifier: verifier.transpose()? });
        Ok(self.all.len() - 1)
    }

    fn site(&mut self, label: usize) -> std::result::Result<usize, Fault> {
        self.sites[0].label.get_or_insert(label);
        if let Some(site) = self.sites.iter().position(|site| site.label == Some(label)) {
            return Ok(site);
        }
        if self.sites.len() == MOST_DEVICES {
            return Err(Fault::TooManyDevices(MOST_DEVICES));
        }
        let Site { pool, device, .. } = &self.sites[0];
        let (backend, first) = (&pool.0.context.backend, pool.0.context.device(*device)?.index);
        let devices = backend.devices();
        let mut alike = (0..devices.len())
            .map(|step| (first + step) % devices.len())
            .filter(|&it| devices[it].is_accelerator == devices[first].is_accelerator)
            .cycle();
        let next = alike.nth(self.sites.len()).unwrap_or(first);
        // A context of its own keeps its memory apart even where it has to share a device.
        let context = Context::with_devices(backend.clone(), &[next], pool.config().clone())?;
        self.sites.push(Site::new(context.default_pool().clone(), 0, Some(label)));
        Ok(self.sites.len() - 1)
    }
}
