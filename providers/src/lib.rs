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

// Each folder imports only from those before it. `tests/layers.rs` checks that.
mod traits;

mod backends;

pub mod sharing;

pub mod conformance;

#[cfg(feature = "abi")]
#[doc(hidden)]
pub use backends::abi;
#[cfg(feature = "cuda")]
pub use backends::cuda;
#[cfg(feature = "hip")]
pub use backends::hip;
#[cfg(feature = "level-zero")]
pub use backends::level_zero;
#[cfg(feature = "neuron")]
pub use backends::neuron;
#[cfg(feature = "opencl")]
pub use backends::opencl;
pub use backends::{BACKEND_NAMES, file, open_backend, sim, system};
pub use traits::*;
