//! Builds a config in code.

use std::time::Duration;

use super::{Config, ConfigError, Defaults, LimitSize, PoolKind, PoolParams};

/// Builds a [`Config`] setting by setting, in any order. Sizes are in bytes, and `usize::MAX`
/// stands for "unlimited".
///
/// ```
/// use usmpool::config::{Config, Defaults, LimitSize, PoolKind};
///
/// let config = Config::builder(Defaults::Tuned)
///     .initial(PoolKind::Device, 256 << 20)
///     .device_limit(LimitSize::Bytes(8 << 30))
///     .build()?;
/// assert_eq!(config, "initial=256M;device:limit=8G".parse()?);
/// # Ok::<(), usmpool::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigBuilder {
    unchecked: Config,
}

impl ConfigBuilder {
    pub(super) fn new(start: Config) -> Self {
        Self { unchecked: start }
    }

    /// Turns all pooling on or off.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.unchecked.enabled = enabled;
        self
    }

    /// Caps the idle bytes of all pools together. `None` lifts the cap.
    pub fn max_pool_size(mut self, bytes: impl Into<Option<usize>>) -> Self {
        self.unchecked.max_pool_size = bytes.into().unwrap_or(usize::MAX);
        self
    }

    /// Caps the reserved bytes of each device. `None` lifts the cap.
    pub fn device_limit(mut self, limit: impl Into<Option<LimitSize>>) -> Self {
        self.unchecked.device_limit = limit.into();
        self
    }

    /// Caps the reserved bytes of the host pool. `None` lifts the cap.
    pub fn host_limit(mut self, limit: impl Into<Option<LimitSize>>) -> Self {
        self.unchecked.host_limit = limit.into();
        self
    }

    /// Sets [`PoolParams::max_poolable_size`].
    pub fn max_poolable_size(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.max_poolable_size = bytes)
    }

    /// Sets [`PoolParams::capacity`].
    pub fn capacity(self, kind: PoolKind, slabs: usize) -> Self {
        self.edit(kind, |pool| pool.capacity = slabs)
    }

    /// Sets [`PoolParams::slab_min_size`].
    pub fn slab_min_size(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.slab_min_size = bytes)
    }

    /// Sets [`PoolParams::min_bucket_size`].
    pub fn min_bucket_size(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.min_bucket_size = bytes)
    }

    /// Sets [`PoolParams::large_blocks`].
    pub fn large_blocks(self, kind: PoolKind, on: bool) -> Self {
        self.edit(kind, |pool| pool.large_blocks = on)
    }

    /// Sets [`PoolParams::vmm`].
    pub fn vmm(self, kind: PoolKind, on: bool) -> Self {
        self.edit(kind, |pool| pool.vmm = on)
    }

    /// Sets [`PoolParams::initial`].
    pub fn initial(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.initial = bytes)
    }

    /// Sets [`PoolParams::release_threshold`].
    pub fn release_threshold(self, kind: PoolKind, bytes: impl Into<Option<usize>>) -> Self {
        self.edit(kind, |pool| pool.release_threshold = bytes.into())
    }

    /// Sets [`PoolParams::decay`], to a whole number of milliseconds. `None` is `decay=off`.
    pub fn decay(self, kind: PoolKind, period: impl Into<Option<Duration>>) -> Self {
        let period = period.into();
        self.edit(kind, |pool| (pool.decay, pool.decays_pageable) = (period, period.is_some()))
    }

    /// Sets [`PoolParams::guard`].
    pub fn guard(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.guard = bytes)
    }

    /// Sets [`PoolParams::fill`].
    pub fn fill(self, kind: PoolKind, on: bool) -> Self {
        self.edit(kind, |pool| pool.fill = on)
    }

    /// Sets [`PoolParams::quarantine`].
    pub fn quarantine(self, kind: PoolKind, bytes: usize) -> Self {
        self.edit(kind, |pool| pool.quarantine = bytes)
    }

    /// Checks the settings. An error points into the string that spells them.
    pub fn build(self) -> Result<Config, ConfigError> {
        // Going through the string leaves one set of rules, and no config that cannot be printed.
        Config::parse(&self.unchecked.to_string(), Defaults::Tuned)
    }

    fn edit(mut self, kind: PoolKind, edit: impl FnOnce(&mut PoolParams)) -> Self {
        edit(self.unchecked.params_mut(kind));
        self
    }
}
