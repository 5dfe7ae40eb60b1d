//! Pooled unified shared memory for accelerators.

pub mod config;
#[cfg(feature = "trace")]
pub mod trace;

pub use config::{Config, ConfigError, Defaults};
