//! Opening and adopting back ends by name.

use std::sync::Arc;

use usmpool::providers::cuda::Cuda;
use usmpool::providers::hip::Hip;
use usmpool::providers::level_zero::{LevelZero, LevelZeroOptions};
use usmpool::providers::neuron::{Neuron, NeuronOptions};
use usmpool::providers::opencl::{OpenCl, OpenClOptions};
use usmpool::providers::{Backend, open_backend};

use crate::result::{Failure, Result, USMPOOL_ERROR_UNSUPPORTED};

/// A back end, with its type kept if it has native handles to give.
pub(crate) enum AnyBackend {
    Cuda(Arc<Cuda>),
    Hip(Arc<Hip>),
    LevelZero(Arc<LevelZero>),
    OpenCl(Arc<OpenCl>),
    Other(Arc<dyn Backend>),
}

impl AnyBackend {
    pub(super) fn open(name: &str) -> Result<Self> {
        Ok(match name {
            "cuda" => Self::Cuda(Cuda::open()?.into()),
            "hip" => Self::Hip(Hip::open()?.into()),
            "level-zero" => Self::LevelZero(LevelZero::open()?.into()),
            "opencl" => Self::OpenCl(OpenCl::open()?.into()),
            _ => Self::Other(open_backend(name)?),
        })
    }

    /// # Safety
    ///
    /// The handles are as the back end's own `adopt` needs them.
    pub(super) unsafe fn adopt(
        name: &str,
        driver: usize,
        contexts: &[usize],
        devices: &[usize],
    ) -> Result<Self> {
        let takes = |what| Err(Failure::invalid(format_args!("adopting {name} takes {what}")));
        if contexts.contains(&0) {
            return Err(Failure::invalid("a context to adopt is NULL"));
        }
        // SAFETY: the caller's promise is the same.
        Ok(unsafe {
            match (name, contexts, devices) {
                ("cuda", [_, ..], []) => Self::Cuda(Cuda::adopt(contexts)?.into()),
                ("cuda", ..) => return takes("a context for each device, and no devices"),
                ("level-zero", &[context], _) => {
                    let options = LevelZeroOptions::default();
                    Self::LevelZero(LevelZero::adopt(options, driver, context, devices)?.into())
                }
                ("opencl", &[context], _) => {
                    Self::OpenCl(OpenCl::adopt(OpenClOptions::default(), context, devices)?.into())
                }
                ("level-zero" | "opencl", ..) => return takes("one context, and its devices"),
                ("neuron", [], []) => {
                    Self::Other(Arc::new(Neuron::adopt(NeuronOptions::default())?))
                }
                ("neuron", ..) => return takes("no handles"),
                ("hip" | "sim" | "system", ..) => {
                    let message =
                        format_args!("{name} has no contexts: use usmpool_context_create");
                    return Err(Failure::new(USMPOOL_ERROR_UNSUPPORTED, message));
                }
                _ => return Err(Failure::invalid(format_args!("unknown back end `{name}`"))),
            }
        })
    }

    pub(super) fn erased(&self) -> Arc<dyn Backend> {
        match self {
            Self::Cuda(backend) => backend.clone(),
            Self::Hip(backend) => backend.clone(),
            Self::LevelZero(backend) => backend.clone(),
            Self::OpenCl(backend) => backend.clone(),
            Self::Other(backend) => backend.clone(),
        }
    }

    /// The driver, context and device handles behind the back end's device with this index.
    pub(super) fn native_handles(&self, index: usize) -> Result<[usize; 3]> {
        let id = self.erased().devices()[index].native_id;
        Ok(match self {
            Self::Cuda(it) => [0, it.native_context(index)?, id],
            Self::Hip(it) => [0, 0, it.native_device(index)?],
            Self::LevelZero(it) => [it.native_driver(), it.native_context()?, id],
            Self::OpenCl(it) => {
                [it.native_platform(), it.native_context()?, it.native_device(index)?]
            }
            Self::Other(_) => [0, 0, id],
        })
    }
}
