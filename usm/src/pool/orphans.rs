//! Pools whose last reference was a block that has become a bare pointer. Their context keeps them.

#![forbid(unsafe_code)]

use super::UsmPool;

impl UsmPool {
    /// Drops this reference, and lets the pool's live blocks stay allocated if it was the last. The
    /// user has no other to the pool of an isolated block, though an export may.
    pub(crate) fn leave_blocks_allocated(self) {
        let default_pool = self.context().default_pool;
        // Held while counting, so that of two last references one is seen to be alone.
        let mut orphans = default_pool.0.orphans.write();
        let is_due = orphans.len() == orphans.capacity();
        if self.ref_count() == 1 || self.0.descriptor.is_isolated {
            *self.0.owner.write() = None;
            orphans.push(self);
        } else {
            drop(self);
        }
        drop(orphans);
        if default_pool.ref_count() == 1 {
            // With the context gone, nothing can free the block any more, and so it stays.
            return std::mem::forget(default_pool);
        }
        // Looking only when the list has to grow keeps the cost for each pool constant.
        if is_due {
            default_pool.drop_empty_orphans();
        }
    }

    pub(super) fn drop_empty_orphans(&self) {
        let is_empty = |pool: &mut Self| pool.stats().leaks().is_empty();
        let empty: Vec<_> = self.0.orphans.write().extract_if(.., is_empty).collect();
        drop(empty);
    }
}
