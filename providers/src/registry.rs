//! Back ends by name.

use std::sync::Arc;

use crate::{Backend, ErrorKind, ProviderError, Result};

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
        "system" => Ok(Arc::new(crate::system::System::new())),
        "sim" => Ok(Arc::new(crate::sim::Sim::new())),
        #[cfg(feature = "cuda")]
        "cuda" => Ok(Arc::new(crate::cuda::Cuda::open()?)),
        #[cfg(feature = "hip")]
        "hip" => Ok(Arc::new(crate::hip::Hip::open()?)),
        #[cfg(feature = "level-zero")]
        "level-zero" => Ok(Arc::new(crate::level_zero::LevelZero::open()?)),
        #[cfg(feature = "opencl")]
        "opencl" => Ok(Arc::new(crate::opencl::OpenCl::open()?)),
        #[cfg(feature = "neuron")]
        "neuron" => Ok(Arc::new(crate::neuron::Neuron::open()?)),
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
