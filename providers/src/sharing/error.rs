//! Why a handle could not be made, passed or opened.

use crate::traits::ProviderError;

pub(super) type Result<T> = std::result::Result<T, IpcError>;

/// Why a handle could not be made, passed or opened. Nothing was mapped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IpcError {
    /// The bytes end before the handle does.
    #[error("the IPC handle is cut short")]
    Truncated,
    /// The bytes are no handle, or have been changed.
    #[error("the bytes are not an intact IPC handle")]
    Corrupt,
    /// The handle has a format that this library does not read.
    #[error("the IPC handle has format {0}, which this version cannot read")]
    Version(u16),
    /// The handle is for another back end.
    #[error("the IPC handle is for {exporter} memory, which {importer} cannot open")]
    Foreign {
        /// The name of the provider that made it.
        exporter: String,
        /// What was asked to open it.
        importer: String,
    },
    /// The export has ended.
    #[error("the IPC handle is stale: its export has ended")]
    Stale,
    /// The other process has exited, or has closed the socket.
    #[error("the other process has gone")]
    PeerGone,
    /// The other process did not do its part in the time given.
    #[error("the other process did not answer in time")]
    TimedOut,
    /// The system does not let this process take descriptors from the exporter.
    #[error("may not take descriptors from process {0}: send the handle over a Unix socket")]
    Denied(u32),
    /// The driver or the system failed, or cannot share this memory.
    #[error(transparent)]
    Provider(#[from] ProviderError),
}
