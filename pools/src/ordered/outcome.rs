//! An event that is over from the start.

use usmpool_providers::{DriverEvent, ProviderError};

/// How a wait for a stream ended, standing in for an event that could not be recorded.
pub(super) struct Outcome(pub(super) Result<(), ProviderError>);

// SAFETY: it reports completion only if the wait succeeded.
unsafe impl DriverEvent for Outcome {
    fn native_handle(&self) -> usize {
        0
    }

    fn is_complete(&self) -> Result<bool, ProviderError> {
        self.synchronize().map(|()| true)
    }

    fn synchronize(&self) -> Result<(), ProviderError> {
        self.0.clone()
    }
}
