//! Why a simulated call fails.

use crate::traits::{ErrorKind, ProviderError};

pub(super) type Checked<T> = Result<T, Refusal>;

#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) kind: ErrorKind,
    pub(super) why: String,
    /// Whether correct code would never have made the call.
    pub(super) is_violation: bool,
}

impl Refusal {
    pub(super) fn new(kind: ErrorKind, why: impl Into<String>) -> Self {
        Self { kind, why: why.into(), is_violation: false }
    }

    /// A violation: the arguments name nothing that the call may act on.
    pub(super) fn misuse(why: impl Into<String>) -> Self {
        Self { is_violation: true, ..Self::new(ErrorKind::InvalidArgument, why) }
    }

    /// A violation: the call may not be made at this moment.
    pub(super) fn forbidden(why: impl Into<String>) -> Self {
        Self { is_violation: true, ..Self::new(ErrorKind::Driver, why) }
    }
}

impl From<ProviderError> for Refusal {
    fn from(error: ProviderError) -> Self {
        Self::new(error.kind(), error.message())
    }
}

/// An error with the code that CUDA has for its kind.
pub(super) fn error(kind: ErrorKind, message: String) -> ProviderError {
    let code = match kind {
        ErrorKind::InvalidArgument => 1,
        ErrorKind::OutOfMemory => 2,
        ErrorKind::Forked => 3,
        ErrorKind::Unavailable => 100,
        ErrorKind::DeviceLost => 719,
        ErrorKind::Unsupported => 801,
        ErrorKind::Driver => 999,
    };
    ProviderError::new(kind, message).with_code(code)
}
