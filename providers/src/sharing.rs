//! Sharing any part of a provider's memory, over its [`Ipc`](crate::Ipc) and
//! [`DmaBufs`](crate::DmaBufs) capabilities.
//!
//! [`Tracked`] stands in front of a provider and knows its [`BackingRange`]s. An [`Export`] names
//! some bytes of those in an [`IpcHandle`], which an [`Importer`] in another process opens.
//!
//! Each export, and each range behind one, holds a *lease*: a number on a board in shared memory,
//! which is wiped when the export ends or the range goes. So an importer sees for itself what is
//! stale, and the two processes never wait for each other.

mod descriptors;
mod error;
mod handle;
mod importer;
mod lease;
mod peer;
mod range;
mod socket;
mod tracked;

pub use error::IpcError;
pub use handle::IpcHandle;
pub use importer::{Import, Importer};
pub use range::{BackingRange, DmaBufSegment, Export};
pub use tracked::{Observer, Tracked};
