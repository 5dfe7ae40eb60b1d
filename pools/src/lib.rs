//! Memory pools that never touch the memory they manage, so that it can be a device's.
//!
//! A [`Pool`] serves small requests from thread caches over size classes, larger ones from a
//! coalescing large-block pool, and what it may not pool straight from its
//! [`MemoryProvider`](usmpool_providers::MemoryProvider). Every free is checked. This crate names
//! no vendor.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![warn(clippy::print_stdout, clippy::print_stderr)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("usmpool needs 64-bit Linux");

mod cache;
mod class;
mod error;
mod fork;
mod group;
mod hold;
mod large;
mod layout;
mod limit;
mod lock;
mod map;
#[cfg(loom)]
mod model;
mod nesting;
mod os;
mod params;
mod pool;
mod resize;
mod source;
mod stats;
mod stream;
mod sync;
mod util;
mod watch;

pub use error::{Corruption, OutOfMemory, PoolError};
pub use fork::ForkDelay;
pub use group::PoolGroup;
pub use hold::Hold;
pub use layout::{HeldRange, Origin, Run, RunState};
pub use limit::{IdleLimit, Limit};
pub use lock::{ForkSafeGuard, ForkSafeLock};
pub use map::pointer_map_bytes;
pub use params::PoolParams;
pub use pool::{Block, OutOfMemoryHandler, Pool, PoolId, PoolOptions, Scope, UseExtent};
pub use stats::{ClassStats, PoolStats, ProviderCalls};
pub use stream::{Event, GraphScope, Stream, StreamGroup};
