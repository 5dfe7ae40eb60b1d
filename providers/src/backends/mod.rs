//! The back ends, and the calls to Linux and to the vendors' libraries beneath them.

#[cfg(feature = "abi")]
pub mod abi;
pub(crate) mod cpu_transfer;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "driver")]
mod driver;
pub mod file;
mod file_space;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod gpu;
#[cfg(feature = "hip")]
pub mod hip;
#[cfg(feature = "level-zero")]
pub mod level_zero;
#[cfg(feature = "neuron")]
pub mod neuron;
#[cfg(feature = "opencl")]
pub mod opencl;
pub(crate) mod os;
mod registry;
pub mod sim;
pub mod system;

pub use registry::{BACKEND_NAMES, open_backend};
