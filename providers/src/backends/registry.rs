//! Back ends by name.

use std::sync::Arc;

use crate::traits::{Backend, ErrorKind, ProviderError, Result};

/// The names that [`open_backend`] knows, whether or not they are compiled in.
pub const BACKEND_NAMES: &[&str] =
    &["system", "sim", "cuda", "hip", "level-zero", "opencl", "neuron"];

/// Opens a back end with its default options. It never falls back to another one.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`] if its cargo feature is off or its driver or devices are missing, and
/// [`ErrorKind::InvalidArgument`] if the name is not in [`BACKEND_NAMES`].
pub fn open_backend(name: &str) -> Result<Arc<dyn Backend>> {
    match name {
        "system" => Ok(Arc::new(super::system::System::new())),
        "sim" => Ok(Arc::new(super::sim::Sim::new())),
        #[cfg(feature = "cuda")]
        "cuda" => Ok(Arc::new(super::cuda::Cuda::open()?)),
        #[cfg(feature = "hip")]
        "hip" => Ok(Arc::new(super::hip::Hip::open()?)),
        #[cfg(feature = "level-zero")]
        "level-zero" => Ok(Arc::new(super::level_zero::LevelZero::open()?)),
        #[cfg(feature = "opencl")]
        "opencl" => Ok(Arc::new(super::opencl::OpenCl::open()?)),
        #[cfg(feature = "neuron")]
        "neuron" => Ok(Arc::new(super::neuron::Neuron::open()?)),
        _ if BACKEND_NAMES.contains(&name) => Err(ProviderError::new(
            ErrorKind::Unavailable,
            format!("the {name} back end is not compiled in: enable the cargo feature `{name}`"),
        )),
        _ => Err(ProviderError::new(
            ErrorKind::InvalidArgument,
            format!("unknown back end `{name}`: choose from {}", BACKEND_NAMES.join(", ")),
        )),
    }
}
