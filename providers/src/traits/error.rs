//! The error of every provider call.

use std::fmt;

use super::Leftover;

/// The result of a provider call.
pub type Result<T> = std::result::Result<T, ProviderError>;

/// What went wrong, in terms that hold for every driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The memory asked for is used up. The call may succeed once some is freed.
    OutOfMemory,
    /// The device failed or was reset, and stays unusable.
    DeviceLost,
    /// The driver or the device lacks the feature.
    Unsupported,
    /// A library, a symbol or a device was not found.
    Unavailable,
    /// A size, an alignment, an address or a device number is not valid.
    InvalidArgument,
    /// The driver belongs to the parent of this forked process.
    Forked,
    /// Any other failure of the driver.
    Driver,
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfMemory => "out of memory",
            Self::DeviceLost => "device lost",
            Self::Unsupported => "unsupported",
            Self::Unavailable => "unavailable",
            Self::InvalidArgument => "invalid argument",
            Self::Forked => "unusable after fork",
            Self::Driver => "driver error",
        })
    }
}

/// A failed provider call, with the driver's own code and text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderError {
    kind: ErrorKind,
    code: Option<i64>,
    message: Box<str>,
    leftover: Option<Leftover>,
}

impl ProviderError {
    /// An error whose `message` names the call that failed and gives the driver's text.
    pub fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self { kind, code: None, message: message.into(), leftover: None }
    }

    /// Attaches the driver's status code.
    #[must_use]
    pub fn with_code(mut self, code: impl Into<i64>) -> Self {
        self.code = Some(code.into());
        self
    }

    /// Attaches the allocation that the failed call could not give back.
    #[doc(hidden)]
    #[must_use]
    pub fn with_leftover(mut self, leftover: Leftover) -> Self {
        self.leftover = Some(leftover);
        self
    }

    /// Runs `free` on the allocation that the failed call has made, and attaches it if that fails.
    #[doc(hidden)]
    #[must_use]
    pub fn after_freeing(self, mut free: impl FnMut() -> Result<()> + Send + 'static) -> Self {
        if free().is_ok() { self } else { self.with_leftover(Leftover::new(free)) }
    }

    /// Takes that allocation, for a caller that will count it and try again.
    #[doc(hidden)]
    pub fn take_leftover(&mut self) -> Option<Leftover> {
        self.leftover.take()
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The driver's status code, or `errno`, if a driver call failed.
    pub fn code(&self) -> Option<i64> {
        self.code
    }

    /// The call that failed and the driver's text.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for ProviderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)?;
        match self.code {
            // Level Zero's codes are bit fields, and documented in hexadecimal.
            Some(code @ 0x1_0000..) => write!(f, " (code {code:#x})"),
            Some(code) => write!(f, " (code {code})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for ProviderError {}
