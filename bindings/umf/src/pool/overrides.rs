//! What follows from a pool's kind of memory: `USMPOOL_CONFIG`, and whom the pool competes with.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use parking_lot::Mutex;
use usmpool::config::{Config, PoolKind};
use usmpool_pools::{IdleLimit, Limit, PoolGroup, PoolOptions, PoolParams};
use usmpool_providers::{AllocFlags, MemoryKind};

use crate::abi::{Error, INVALID_ARGUMENT};
use crate::boundary::Result;
use crate::provider::Provider;

const VARIABLE: &str = "USMPOOL_CONFIG";

/// `None` for the host, and otherwise the device: 0 where the provider does not tell.
type Place = Option<usize>;

/// The limits that the pools created under one config share.
struct Shared {
    config: Config,
    idle_limit: IdleLimit,
    limits: BTreeMap<Place, Limit>,
}

pub(super) struct Override {
    pub(super) params: PoolParams,
    pub(super) idle_limit: IdleLimit,
    pub(super) limit: Option<Limit>,
}

#[derive(Clone, Copy)]
pub(super) struct Kind {
    kind: PoolKind,
    place: Place,
    total_memory: Option<usize>,
}

impl Kind {
    /// The provider's word counts first, and then the names that Unified Runtime gives its pools.
    pub(super) fn of(provider: &Provider, pool_name: &str) -> Option<Self> {
        let named = match pool_name {
            "Host" => Some(PoolKind::Host),
            "Device" => Some(PoolKind::Device),
            "Shared" => Some(PoolKind::Shared),
            "SharedReadOnly" => Some(PoolKind::ReadOnlyShared),
            _ => None,
        };
        let gpu = provider.native().and_then(|native| native.gpu());
        let kind = match (gpu.map(|gpu| gpu.kind), named) {
            (Some(MemoryKind::Shared), Some(PoolKind::ReadOnlyShared)) | (None, _) => named?,
            (Some(MemoryKind::Shared), _) => PoolKind::Shared,
            (Some(MemoryKind::Device), _) => PoolKind::Device,
            (Some(MemoryKind::Host), _) => PoolKind::Host,
        };
        let place = (kind != PoolKind::Host).then(|| gpu.map_or(0, |gpu| gpu.device));
        let total_memory = provider.native().and_then(|native| native.info().total_memory);
        Some(Self { kind, place, total_memory })
    }

    /// The pools that give back idle memory when this one runs out.
    pub(super) fn rivals(self) -> PoolGroup {
        static GROUPS: Mutex<BTreeMap<Place, PoolGroup>> = Mutex::new(BTreeMap::new());
        GROUPS.lock().entry(self.place).or_default().clone()
    }

    /// Names a pool for recordings. Level Zero's devices are numbered as they turn up.
    pub(super) fn label(self, options: PoolOptions) -> PoolOptions {
        const MAX_ORDINAL: usize = 4096;
        static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
        let device = match self.place.unwrap_or(0) {
            ordinal @ ..MAX_ORDINAL => ordinal,
            handle => {
                let mut handles = HANDLES.lock();
                let next = handles.len();
                *handles.entry(handle).or_insert(next)
            }
        };
        let (kind, flags) = match self.kind {
            PoolKind::Host => (MemoryKind::Host, AllocFlags::NONE),
            PoolKind::Device => (MemoryKind::Device, AllocFlags::NONE),
            PoolKind::Shared => (MemoryKind::Shared, AllocFlags::NONE),
            PoolKind::ReadOnlyShared => (MemoryKind::Shared, AllocFlags::NONE.read_only()),
        };
        options.label(kind, device, flags)
    }

    /// What the variable says for this kind, if it is set.
    pub(super) fn configured(self) -> Result<Option<Override>> {
        static SHARED: Mutex<Option<Shared>> = Mutex::new(None);
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        let text = text.to_string_lossy();
        if text.trim().is_empty() {
            return Ok(None);
        }
        let config: Config = text.parse().map_err(|error| refuse(&error))?;
        let mut shared = SHARED.lock();
        shared.take_if(|shared| shared.config != config);
        let Shared { config, idle_limit, limits } = shared.get_or_insert_with(|| Shared {
            idle_limit: IdleLimit::new(config.max_pool_size().unwrap_or(usize::MAX)),
            limits: BTreeMap::new(),
            config,
        });

        let mut params = config.params(self.kind);
        if !config.enabled() {
            (params.max_poolable_size, params.initial) = (0, 0);
        }
        let size = if self.place.is_some() { config.device_limit() } else { config.host_limit() };
        let unknown = || refuse(&"the provider tells no size of memory to take a percentage of");
        let bytes =
            size.map(|size| size.bytes(self.total_memory).ok_or_else(unknown)).transpose()?;
        let limit =
            bytes.map(|it| limits.entry(self.place).or_insert_with(|| Limit::new(it)).clone());
        Ok(Some(Override { params, idle_limit: idle_limit.clone(), limit }))
    }
}

fn refuse(reason: &dyn std::fmt::Display) -> Error {
    crate::boundary::log(&format_args!("{VARIABLE}: {reason}"));
    INVALID_ARGUMENT
}
