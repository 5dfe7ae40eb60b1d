//! Where a trace is replayed again and again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use usmpool::config::LimitSize;
use usmpool::providers::Backend;
use usmpool::providers::sim::{Sim, SimOptions};
use usmpool::replay::ReplayError;
use usmpool::{Config, Context, Error};

/// More than any device has, so that a wasteful config is measured and does not fail.
const SIMULATED_CAPACITY: usize = 16 << 40;
/// Simulations take their device addresses from ranges this long, in turn.
const ADDRESS_RANGE: usize = 1 << 48;

/// The device on which each replay gets a new pool.
#[derive(Clone)]
pub(crate) struct Testbed {
    pub(crate) name: String,
    backend: Arc<dyn Backend>,
    device: usize,
    is_simulated: bool,
}

impl Testbed {
    /// A simulated device with virtual memory and no practical limit. It needs no driver and
    /// hardly any RAM, and its device memory has the same addresses on every run.
    pub(crate) fn simulated() -> anyhow::Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        let options = SimOptions::default()
            .capacity(SIMULATED_CAPACITY)
            .host_capacity(SIMULATED_CAPACITY)
            .device_base(COUNT.fetch_add(1, Ordering::Relaxed) * ADDRESS_RANGE);
        let backend = Arc::new(Sim::with_options(options)?);
        Ok(Self { name: "a simulated device".into(), backend, device: 0, is_simulated: true })
    }

    /// The back end's device of this number, with its own capacity and capabilities.
    pub(crate) fn device(name: String, backend: Arc<dyn Backend>, device: usize) -> Self {
        Self { name, backend, device, is_simulated: false }
    }

    /// Up to `count` testbeds like this one that do not disturb each other.
    pub(crate) fn replicas(&self, count: usize) -> anyhow::Result<Vec<Self>> {
        let more = (1..count).filter(|_| self.is_simulated).map(|_| Self::simulated());
        [Ok(self.clone())].into_iter().chain(more).collect()
    }

    /// A context in which this is device 0.
    pub(crate) fn context(&self, config: &Config) -> Result<Context, ReplayError> {
        let is_share = |limit| matches!(limit, Some(LimitSize::Percent(_)));
        if self.is_simulated && (is_share(config.device_limit()) || is_share(config.host_limit())) {
            return Err(ReplayError::Setup(Error::InvalidArgument(
                "a limit in percent needs a real device; give it as a size, or use --backend",
            )));
        }
        Context::with_devices(self.backend.clone(), &[self.device], config.clone())
            .map_err(ReplayError::Setup)
    }
}
