//! From a config to the options of each pool under it.

use std::collections::BTreeMap;

use usmpool_pools::{ForkSafeLock, IdleLimit, Limit, PoolError, PoolOptions, PoolParams};
use usmpool_providers::MemoryProvider;

use super::Config;
use crate::Memory;

/// A config in force, with the limits that the pools under it share.
#[doc(hidden)]
#[derive(Debug)]
pub struct AppliedConfig {
    config: Config,
    idle_limit: IdleLimit,
    /// By device, with `None` for the host.
    limits: ForkSafeLock<BTreeMap<Option<usize>, Limit>>,
}

impl AppliedConfig {
    pub fn new(config: Config) -> Self {
        Self {
            idle_limit: IdleLimit::new(config.max_pool_size),
            config,
            limits: Default::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn params(&self, memory: Memory) -> PoolParams {
        let mut params = self.config.params(memory.pool_kind());
        if !self.config.enabled {
            (params.max_poolable_size, params.reuses_direct_blocks) = (0, false);
        }
        // A kind's initial reservation is made once, and not again for each set of flags.
        let is_variant = memory.flags.write_combined || memory.flags.initial_placement.is_some();
        if is_variant || params.max_poolable_size == 0 {
            params.initial = 0;
        }
        params
    }

    /// The parameters and limits of a pool of `memory`. `total` tells the size of its device's or the
    /// host's memory, and is called only if that has a limit.
    pub fn options(
        &self,
        memory: Memory,
        total: impl FnOnce() -> Option<usize>,
    ) -> Result<PoolOptions, PoolError> {
        self.options_with(self.params(memory), memory, total)
    }

    /// As [`options`](Self::options), with `vmm=auto` settled for `provider`.
    pub(crate) fn options_for(
        &self,
        provider: &dyn MemoryProvider,
        memory: Memory,
        total: impl FnOnce() -> Option<usize>,
    ) -> Result<PoolOptions, PoolError> {
        let mut params = self.params(memory);
        params.vmm &= params.insists_on_vmm
            || provider.virtual_memory().is_none_or(|it| it.is_preferred(false));
        self.options_with(params, memory, total)
    }

    fn options_with(
        &self,
        params: PoolParams,
        memory: Memory,
        total: impl FnOnce() -> Option<usize>,
    ) -> Result<PoolOptions, PoolError> {
        let options = PoolOptions::new(params).idle_limit(self.idle_limit.clone());
        let device = memory.device_number();
        let size = if device.is_some() { self.config.device_limit } else { self.config.host_limit };
        let Some(size) = size else { return Ok(options) };
        let unknown = "the limit is a percentage, but the driver does not tell the memory's size";
        let bytes = size.bytes(total()).ok_or(PoolError::InvalidSettings(unknown))?;
        let mut limits = self.limits.write();
        Ok(options.limit(limits.entry(device).or_insert_with(|| Limit::new(bytes)).clone()))
    }
}
