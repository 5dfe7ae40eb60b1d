//! Making sure of host memory before bookkeeping grows, since Rust aborts when there is none.

use usmpool_providers::{ErrorKind, ProviderError};

/// Enough for one step's small records, a leaf of the pointer map, and then for recovering and
/// reporting the error. Freeing more than this makes glibc look for pages to give back.
const MARGIN: usize = 60 << 10;

/// Host memory that is free again once this is dropped.
pub(crate) struct Headroom(#[expect(dead_code, reason = "held for its allocation")] Vec<u8>);

impl Headroom {
    /// The margin, and `extra` bytes.
    pub(crate) fn take(extra: usize) -> Result<Self, ProviderError> {
        let mut room = Vec::new();
        match room.try_reserve_exact(MARGIN.saturating_add(extra)) {
            Ok(()) => Ok(Self(std::hint::black_box(room))),
            Err(_) => {
                Err(ProviderError::new(ErrorKind::OutOfMemory, "no host memory for bookkeeping"))
            }
        }
    }

    /// Gives `table` room for `len` entries, if that leaves the margin.
    #[cold]
    pub(crate) fn grow<T>(table: &mut Vec<T>, len: usize) -> Result<(), ProviderError> {
        Self::take(len.max(2 * table.capacity()).saturating_mul(size_of::<T>()))?;
        table.reserve(len.saturating_sub(table.len()));
        Ok(())
    }

    /// Checks that one more entry in `table` leaves the margin, if it makes the table grow.
    pub(crate) fn check_for<T>(table: &slab::Slab<T>) -> Result<(), ProviderError> {
        if table.len() < table.capacity() {
            return Ok(());
        }
        Self::take(2 * table.len() * (size_of::<T>() + 8)).map(drop)
    }
}
