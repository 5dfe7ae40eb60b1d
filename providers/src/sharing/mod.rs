//! The handles and descriptors by which any part of a provider's memory is shared. The `usmpool`
//! crate makes and opens them.

// `Tracked` stands in front of a provider and knows its `BackingRange`s. An `Export` names some bytes
// of those in an `IpcHandle`, which an `Importer` in another process opens.
//
// Each export, and each range behind one, holds a lease: a number in a table in shared memory, which
// is cleared when the export ends or the range goes. So an importer sees for itself what is stale, and
// the two processes never wait for each other.

mod descriptors;
mod error;
mod export_table;
mod handle;
mod importer;
mod peer;
mod range;
mod socket;
mod tracked;

pub use error::IpcError;
pub use handle::IpcHandle;
pub use range::DmaBufSegment;
// For usmpool's other crates, and no part of the released API.
#[doc(hidden)]
pub use {
    importer::{Import, Importer},
    range::{BackingRange, Export},
    tracked::{Observer, Tracked},
};
