//! The settings of a USM pool, and the string that spells them.
//!
//! The string is Unified Runtime's, extended with `key=value` clauses. `docs/configuration.md` is
//! its reference.
//!
//! ```
//! use usmpool::config::{Config, LimitSize, PoolKind};
//!
//! let config: Config = "1;512M;shared:64K,4,2M;device:limit=1.5G".parse()?;
//! assert_eq!(config.max_pool_size(), Some(512 << 20));
//! assert_eq!(config.params(PoolKind::Shared).max_poolable_size, 64 << 10);
//! assert_eq!(config.device_limit(), Some(LimitSize::Bytes(3 << 29)));
//! # Ok::<(), usmpool::ConfigError>(())
//! ```

mod applied;
mod builder;
mod display;
mod error;
mod limit;
mod parse;
mod setting;
mod token;
mod value;

use std::fmt;
use std::str::FromStr;

pub use applied::AppliedConfig;
pub use builder::ConfigBuilder;
pub use error::{ConfigError, ConfigErrorKind};
pub use limit::{LimitSize, Percent};
#[doc(hidden)]
pub use setting::{SETTINGS, Setting, Value};
use token::Token;
pub use usmpool_pools::PoolParams;

/// The values that a config string is applied on top of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Defaults {
    /// Pools device and host memory of any size, with the large-block pool behind the classes.
    #[default]
    Tuned,
    /// Behaves as Unified Runtime does: size classes only, up to a few MiB.
    Ur,
}

/// The pools that have settings of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub enum PoolKind {
    /// Host memory that devices can reach.
    Host,
    /// Device memory.
    Device,
    /// Writable memory that migrates between the host and a device.
    Shared,
    /// Shared memory that devices only read.
    ReadOnlyShared,
}

impl PoolKind {
    /// Every kind, in the order in which a config prints them.
    pub const ALL: [Self; 4] = [Self::Host, Self::Device, Self::Shared, Self::ReadOnlyShared];

    /// The kind's name in a config string.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Device => "device",
            Self::Shared => "shared",
            Self::ReadOnlyShared => "read_only_shared",
        }
    }
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The variables that supply a config, the strongest first.
const VARIABLES: [(&str, Defaults); 3] = [
    ("USMPOOL_CONFIG", Defaults::Tuned),
    ("UR_L0_USM_ALLOCATOR", Defaults::Ur),
    ("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", Defaults::Ur),
];

/// A valid set of pool settings.
///
/// `Display` prints a string that gives the same config on either set of [`Defaults`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    enabled: bool,
    max_pool_size: usize,
    pools: [PoolParams; 4],
    device_limit: Option<LimitSize>,
    host_limit: Option<LimitSize>,
}

impl Config {
    /// The given defaults, unchanged.
    pub fn new(defaults: Defaults) -> Self {
        let (mut host, device) = match defaults {
            Defaults::Tuned => (PoolParams::TUNED, PoolParams::TUNED),
            Defaults::Ur => (
                PoolParams::size_classes(2 << 20, 4, 64 << 10),
                PoolParams::size_classes(4 << 20, 4, 64 << 10),
            ),
        };
        host.min_bucket_size = 256;
        // Shared memory migrates by page, so writable neighbours in one page would race.
        let shared = PoolParams::size_classes(0, 0, 2 << 20);
        let read_only_shared = PoolParams::size_classes(4 << 20, 4, 2 << 20);

        let mut pools = [host, device, shared, read_only_shared];
        for pool in &mut pools {
            pool.large_blocks = defaults == Defaults::Tuned;
        }
        Self {
            enabled: true,
            max_pool_size: usize::MAX,
            pools,
            device_limit: None,
            host_limit: None,
        }
    }

    /// Applies a config string on top of `defaults`.
    pub fn parse(text: &str, defaults: Defaults) -> Result<Self, ConfigError> {
        parse::parse(text, defaults).map_err(|mistake| mistake.within(text))
    }

    /// The config that the environment gives, or the tuned defaults.
    ///
    /// The first of these that is set and not blank counts: `USMPOOL_CONFIG` on the tuned defaults,
    /// then `UR_L0_USM_ALLOCATOR` and `SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR` on Unified Runtime's.
    pub fn from_env() -> Result<Self, ConfigError> {
        for (name, defaults) in VARIABLES {
            let Some(value) = std::env::var_os(name) else { continue };
            // Bytes that are not UTF-8 turn into a character that no clause accepts.
            let text = value.to_string_lossy();
            if !text.trim().is_empty() {
                return Self::parse(&text, defaults).map_err(|error| error.in_variable(name));
            }
        }
        Ok(Self::default())
    }

    /// Starts a builder from `defaults`.
    pub fn builder(defaults: Defaults) -> ConfigBuilder {
        ConfigBuilder { unchecked: Self::new(defaults) }
    }

    /// Whether there is any pooling. If not, every request goes to the provider.
    pub fn enabled(&self) -> bool {
        self.enabled
    }

    /// The cap on the idle bytes of all pools together, if there is one.
    pub fn max_pool_size(&self) -> Option<usize> {
        (self.max_pool_size != usize::MAX).then_some(self.max_pool_size)
    }

    /// The settings of one kind's pool. They do not reflect [`enabled`](Self::enabled).
    pub fn params(&self, kind: PoolKind) -> PoolParams {
        self.pools[kind as usize]
    }

    /// The cap on the reserved bytes of each device, counting its device and shared pools together.
    pub fn device_limit(&self) -> Option<LimitSize> {
        self.device_limit
    }

    /// The cap on the reserved bytes of the host pool.
    pub fn host_limit(&self) -> Option<LimitSize> {
        self.host_limit
    }

    pub(crate) fn params_mut(&mut self, kind: PoolKind) -> &mut PoolParams {
        &mut self.pools[kind as usize]
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new(Defaults::Tuned)
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    /// Applies a config string on top of the tuned defaults.
    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::parse(text, Defaults::Tuned)
    }
}

/// Reads a size as a config string spells it: `4096`, `64K`, `1.5 GiB`, or `unlimited` for
/// `usize::MAX`.
pub fn parse_size(text: &str) -> Result<usize, ConfigError> {
    value::size(Token::new(text)).map_err(|mistake| mistake.within(text))
}
