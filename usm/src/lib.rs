//! Pooled unified shared memory for accelerators.

pub mod config;

pub use config::{Config, ConfigError, Defaults};
