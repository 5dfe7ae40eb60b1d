//! Between UMF's result codes and usmpool's errors.

#![forbid(unsafe_code)]

use usmpool_pools::PoolError;
use usmpool_providers::sharing::IpcError;
use usmpool_providers::{ErrorKind, ProviderError};

use crate::abi::{self, Error, INVALID_ARGUMENT, NOT_SUPPORTED, OUT_OF_HOST_MEMORY};
use crate::log::{Level, log};

/// Carries the result code as it is. Any failure that is not the request's own fault may be
/// exhaustion, which providers report in many ways.
pub(crate) fn to_provider_error(status: Error) -> ProviderError {
    let kind = match status {
        INVALID_ARGUMENT | abi::INVALID_ALIGNMENT => ErrorKind::InvalidArgument,
        NOT_SUPPORTED => ErrorKind::Unsupported,
        _ => ErrorKind::OutOfMemory,
    };
    ProviderError::new(kind, "the provider failed").with_code(status.get())
}

pub(crate) fn of_provider(error: &ProviderError) -> Error {
    match (error.code(), error.kind()) {
        (Some(code), _) => Error::new(code as i32).unwrap_or(abi::UNKNOWN),
        (None, ErrorKind::OutOfMemory) => OUT_OF_HOST_MEMORY,
        (None, _) => abi::UNKNOWN,
    }
}

#[cold]
#[inline(never)]
pub(crate) fn of_pool(error: PoolError) -> Error {
    match error {
        PoolError::InvalidAlignment(_) => abi::INVALID_ALIGNMENT,
        PoolError::SizeOverflow => OUT_OF_HOST_MEMORY,
        PoolError::OutOfMemory(state) => {
            state.cause.as_ref().map_or(OUT_OF_HOST_MEMORY, of_provider)
        }
        PoolError::Provider(error) => of_provider(&error),
        _ => INVALID_ARGUMENT,
    }
}

/// `of_cause` gives the code for a provider's failure.
pub(crate) fn of_ipc(error: IpcError, of_cause: impl FnOnce(&ProviderError) -> Error) -> Error {
    log(Level::Error, &error);
    match error {
        IpcError::Provider(error) if error.kind() == ErrorKind::Unsupported => NOT_SUPPORTED,
        IpcError::Provider(error) => of_cause(&error),
        IpcError::Denied(_) => NOT_SUPPORTED,
        _ => INVALID_ARGUMENT,
    }
}
