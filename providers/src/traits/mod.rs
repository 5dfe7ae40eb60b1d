//! What a back end implements, and the helpers that all implementations share.

mod backend;
mod callback;
mod cancellation;
mod capability;
mod error;
mod export;
mod leftover;
mod lock;
mod provider;
mod stream;

pub(crate) use backend::device_at;
pub use backend::{AllocFlags, Backend, DeviceInfo, MemoryUsage, Placement};
pub use callback::NoDriverCalls;
pub(crate) use callback::{contain_panic, run_callback};
pub(crate) use cancellation::{NoCancel, NoCancelDrop, no_cancel};
pub(crate) use capability::check_pattern;
#[cfg(any(feature = "level-zero", feature = "neuron", feature = "opencl"))]
pub(crate) use capability::fill_by_writing;
pub use capability::{
    Advice, Aliasing, Granule, Hints, Purge, PurgeMode, SplitMerge, Transfer, VirtualMemory,
};
pub use error::{ErrorKind, ProviderError, Result};
pub use export::{DmaBuf, DmaBufs, DriverIpcHandle, Ipc, Piece};
// For usmpool's other crates, and no part of the released API.
#[doc(hidden)]
pub use leftover::Leftover;
pub(crate) use leftover::StuckGranules;
pub(crate) use lock::{Lock, LockGuard, LockUsers};
pub(crate) use provider::check_request;
pub use provider::{AddressSpace, Allocation, Location, MemoryKind, MemoryProvider, ProviderInfo};
pub use stream::{
    Callback, DeviceWait, DriverEvent, DriverGraph, DriverStream, GraphCapture, StreamOrder,
    Streams, wait_for_all,
};
