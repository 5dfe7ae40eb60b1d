//! Sources of device, shared and host memory.
//!
//! A [`Backend`] is one driver with its devices. It hands out a [`MemoryProvider`] for each kind of
//! memory, which allocates straight from the driver. Everything beyond allocating and freeing is an
//! optional [capability](MemoryProvider#capabilities). This crate knows nothing of pools.
//!
//! Addresses are plain integers, because the CPU may not be able to touch what they name.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![warn(clippy::print_stdout, clippy::print_stderr)]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("usmpool needs 64-bit Linux");

#[cfg(feature = "abi")]
#[doc(hidden)]
pub mod abi;
mod backend;
mod callback;
mod capability;
pub mod conformance;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "driver")]
mod driver;
mod error;
mod export;
pub mod file;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod gpu;
#[cfg(feature = "hip")]
pub mod hip;
mod leftover;
#[cfg(feature = "level-zero")]
pub mod level_zero;
#[cfg(feature = "neuron")]
pub mod neuron;
#[cfg(feature = "opencl")]
pub mod opencl;
mod os;
mod os_memory;
mod provider;
mod registry;
pub mod sharing;
pub mod sim;
mod stream;
pub mod system;

pub use backend::{AllocFlags, Backend, DeviceInfo, MemoryUsage, Placement};
pub use callback::NoDriverCalls;
pub use capability::{
    Advice, Granule, Hints, Purge, PurgeMode, SplitMerge, Transfer, VirtualMemory,
};
pub use error::{ErrorKind, ProviderError, Result};
pub use export::{DmaBuf, DmaBufs, Ipc, Piece, Ticket};
// For usmpool's other crates, and no part of the released API.
#[doc(hidden)]
pub use leftover::Leftover;
pub use provider::{AddressSpace, Allocation, Location, MemoryKind, MemoryProvider, ProviderInfo};
pub use registry::{BACKEND_NAMES, open_backend};
pub use stream::{
    Callback, DeviceWait, DriverEvent, DriverStream, GraphCapture, StreamOrder, Streams,
    wait_for_all,
};
