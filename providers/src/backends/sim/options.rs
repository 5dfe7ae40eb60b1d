//! The shape of a simulation.

use crate::traits::{ErrorKind, ProviderError, Result};

/// The shape of a [`Sim`](super::Sim). Start from `SimOptions::default()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimOptions {
    pub(super) devices: usize,
    pub(super) capacity: usize,
    pub(super) host_capacity: usize,
    pub(super) alignment: usize,
    pub(super) cache_line: usize,
    pub(super) max_allocation: usize,
    pub(super) virtual_memory: bool,
    pub(super) aliasing: bool,
    pub(super) peer_access: bool,
    pub(super) device_base: Option<usize>,
    pub(super) seed: u64,
}

impl Default for SimOptions {
    fn default() -> Self {
        Self {
            devices: 1,
            capacity: 80 << 30,
            host_capacity: 256 << 30,
            alignment: 256,
            cache_line: 128,
            max_allocation: usize::MAX,
            virtual_memory: true,
            aliasing: true,
            peer_access: true,
            device_base: None,
            seed: 0,
        }
    }
}

impl SimOptions {
    /// The number of devices, from 1 (the default) to 1024.
    #[must_use]
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// The bytes of device and shared memory on each device: 80 GiB by default.
    #[must_use]
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// The bytes of host memory: 256 GiB by default. Only pages that are touched cost RAM.
    #[must_use]
    pub fn host_capacity(self, host_capacity: usize) -> Self {
        Self { host_capacity, ..self }
    }

    /// The alignment of every allocation, and the unit of its length: a power of two up to 1 GiB,
    /// 256 by default. No allocation has more, and asking for more is an error.
    #[must_use]
    pub fn alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// The cache line that the providers report: a power of two, 128 by default.
    #[must_use]
    pub fn cache_line(self, cache_line: usize) -> Self {
        Self { cache_line, ..self }
    }

    /// The largest allocation or granule. By default only the capacity limits it.
    #[must_use]
    pub fn max_allocation(self, max_allocation: usize) -> Self {
        Self { max_allocation, ..self }
    }

    /// Whether device memory has the virtual memory capability, as it does by default.
    #[must_use]
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory, ..self }
    }

    /// Whether a granule can be mapped at several addresses, as it can by default.
    #[must_use]
    pub fn aliasing(self, aliasing: bool) -> Self {
        Self { aliasing, ..self }
    }

    /// Whether a device can reach the virtual memory of the others, as it can by default.
    #[must_use]
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access, ..self }
    }

    /// Gives out device addresses from `base` upwards, for testing addresses with the top bits
    /// set. It is at least 2<sup>48</sup>, above anything the CPU has mapped. Simulations that
    /// are in use at the same time need bases far apart, or their addresses coincide.
    #[must_use]
    pub fn device_base(self, base: usize) -> Self {
        Self { device_base: Some(base), ..self }
    }

    /// Decides how out-of-order streams reorder their work: the same seed gives the same order.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Self { devices, alignment, cache_line, max_allocation, .. } = *self;
        let problem = if !(1..=1024).contains(&devices) {
            format!("{devices} devices are not from 1 to 1024")
        } else if !alignment.is_power_of_two() || alignment > 1 << 30 {
            format!("the alignment {alignment} is not a power of two up to 1 GiB")
        } else if !cache_line.is_power_of_two() {
            format!("the cache line {cache_line} is not a power of two")
        } else if max_allocation < alignment {
            format!("the largest allocation, {max_allocation}, is below the alignment {alignment}")
        } else if let Some(base) = self.device_base.filter(|base| *base < 1 << 48) {
            format!("the device base {base:#x} is below 2^48")
        } else {
            return Ok(());
        };
        Err(ProviderError::new(ErrorKind::InvalidArgument, problem))
    }
}
