//! The pools inside a `UsmPool`: one for each kind, device and set of flags, made on first use.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use usmpool_pools::{ForkDelay, Limit, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::{AllocFlags, MemoryKind, Placement, ProviderInfo};

use super::{PoolState, UsmPool};
use crate::{Memory, Result};

type Slot = OnceLock<(Pool, Memory)>;

pub(super) struct Members {
    /// Plain and write-combined.
    host: [Slot; 2],
    /// Device memory, then shared memory with each initial placement, writable and read-only. The
    /// slots of an aliased device stay empty.
    devices: Box<[[Slot; 7]]>,
    /// The config's limit for each device and for the host, once a provider has told its size.
    limits: Mutex<BTreeMap<Option<usize>, Limit>>,
}

impl Members {
    pub(super) fn new(devices: usize) -> Self {
        let devices = (0..devices).map(|_| Default::default()).collect();
        Self { host: Default::default(), devices, limits: Mutex::default() }
    }

    #[inline(always)]
    fn slot(&self, memory: Memory) -> Option<&Slot> {
        let flags = memory.flags;
        let index = match memory.kind {
            MemoryKind::Host => return self.host.get(usize::from(flags.write_combined)),
            MemoryKind::Device => 0,
            MemoryKind::Shared => {
                let placement = match flags.initial_placement {
                    None => 1,
                    Some(Placement::Host) => 2,
                    Some(Placement::Device) => 3,
                };
                placement + 3 * usize::from(flags.read_only)
            }
        };
        self.devices.get(memory.device)?.get(index)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &(Pool, Memory)> {
        self.host.iter().chain(self.devices.as_flattened()).filter_map(OnceLock::get)
    }
}

impl UsmPool {
    /// The pool for `memory`, if it has been made and its device is no alias.
    #[inline(always)]
    pub(crate) fn existing(&self, memory: Memory) -> Option<&Pool> {
        self.0.members.slot(memory)?.get().map(|(pool, _)| pool)
    }

    #[inline]
    pub(crate) fn pool_for(&self, memory: Memory) -> Result<&Pool> {
        self.existing(memory).map_or_else(|| self.find_or_make(memory), Ok)
    }

    #[cold]
    fn find_or_make(&self, memory: Memory) -> Result<&Pool> {
        let (state, _delay) = (&*self.0, ForkDelay::begin());
        let memory = Memory { device: state.context.device(memory.device)?.canonical, ..memory };
        let slot =
            state.members.slot(memory).ok_or(PoolError::InvalidSettings("no such memory"))?;
        if let Some((pool, _)) = slot.get() {
            return Ok(pool);
        }
        // Made outside any lock, since it calls the driver. The loser of a race is dropped unused.
        let pool = state.make(memory)?;
        let (pool, _) = slot.get_or_init(|| {
            state.context.owners.write().insert(pool.id(), (Arc::downgrade(&self.0), memory));
            (pool, memory)
        });
        Ok(pool)
    }

    /// Makes the pools that have an initial reservation.
    pub(super) fn reserve_initial(&self) -> Result<()> {
        let read_only = |it| Memory::shared(it).with_flags(AllocFlags::NONE.read_only());
        let on_device = |it| [Memory::device(it), Memory::shared(it), read_only(it)];
        (0..self.0.context.devices.len())
            .flat_map(on_device)
            .chain([Memory::host()])
            .filter(|&memory| self.0.params(memory).initial > 0)
            .try_for_each(|memory| self.pool_for(memory).map(drop))
    }
}

impl PoolState {
    fn make(&self, memory: Memory) -> Result<Pool> {
        let (context, descriptor) = (&self.context, &self.descriptor);
        let device = context.device(memory.device)?;
        let flags = if descriptor.exportable { memory.flags.exportable() } else { memory.flags };
        let mut provider = context.backend.provider(memory.kind, device.index, flags)?;
        if descriptor.exportable || !descriptor.subscriptions.is_empty() {
            provider = self.trackers.wrap(provider, memory, &descriptor.subscriptions);
        }
        let group =
            if memory.kind == MemoryKind::Host { &context.host_pools } else { &device.pools };
        let mut options = PoolOptions::new(self.params(memory))
            .idle_limit(self.idle_limit.clone())
            .group(group.clone())
            .streams(context.streams.clone())
            .label(memory.kind, memory.device, memory.flags)
            .scope(self.scope);
        let configured = self.configured_limit(memory, provider.info())?;
        for limit in configured.into_iter().chain(descriptor.limit.clone()) {
            options = options.limit(limit);
        }
        if let Some(handler) = &descriptor.on_out_of_memory {
            options = options.on_out_of_memory(handler.clone());
        }
        Ok(Pool::new(provider, options)?)
    }

    fn params(&self, memory: Memory) -> PoolParams {
        let mut params = self.config.params(memory.pool_kind());
        let descriptor = &self.descriptor;
        params.max_poolable_size = descriptor.max_poolable_size.unwrap_or(params.max_poolable_size);
        params.slab_min_size = descriptor.min_driver_allocation.unwrap_or(params.slab_min_size);
        if !self.config.enabled() {
            (params.max_poolable_size, params.reuses_direct_blocks) = (0, false);
        }
        // A kind's initial reservation is made once, and not again for each set of flags.
        let is_variant = memory.flags.write_combined || memory.flags.initial_placement.is_some();
        if is_variant || params.max_poolable_size == 0 {
            params.initial = 0;
        }
        params
    }

    fn configured_limit(&self, memory: Memory, info: &ProviderInfo) -> Result<Option<Limit>> {
        let (size, total) = match memory.device_number() {
            None => (self.config.host_limit(), info.total_memory),
            Some(_) if self.config.device_limit().is_none() => return Ok(None),
            Some(device) => {
                let usage = self.context.backend.memory_usage(self.context.device(device)?.index);
                (
                    self.config.device_limit(),
                    usage.ok().and_then(|it| it.total).or(info.total_memory),
                )
            }
        };
        let Some(size) = size else { return Ok(None) };
        let unknown = "the limit is a percentage, but the driver does not tell the memory's size";
        let bytes = size.bytes(total).ok_or(PoolError::InvalidSettings(unknown))?;
        let mut limits = self.members.limits.lock();
        Ok(Some(limits.entry(memory.device_number()).or_insert_with(|| Limit::new(bytes)).clone()))
    }
}
