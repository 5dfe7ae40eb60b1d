//! The scopes that a free by bare pointer is checked against.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::Owner;

/// Names a scope. The default one holds every pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ScopePath {
    /// A number for each level below the default scope.
    pub(crate) path: u64,
    /// The bits of `path` that are in use.
    mask: u64,
}

impl ScopePath {
    /// A new scope inside this one. A child of the deepest level is its sibling.
    pub(crate) fn child(self) -> Self {
        const FIRST_LEVEL: u64 = u64::MAX << 32;
        static ISSUED: AtomicU32 = AtomicU32::new(0);
        let number = u64::from(ISSUED.fetch_add(1, Relaxed) % u32::MAX + 1);
        match self.mask {
            0 => Self { path: number << 32, mask: FIRST_LEVEL },
            _ => Self { path: self.path & FIRST_LEVEL | number, mask: u64::MAX },
        }
    }

    #[inline(always)]
    pub(crate) fn has(&self, owner: Owner) -> bool {
        owner.scope & self.mask == self.path
    }
}
