//! Pools that compete for the same memory.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::pool::Core;

/// Pools on one device. One that runs out of memory makes the others give back their idle memory
/// before it fails. Clones are the same group.
#[derive(Clone, Debug, Default)]
pub struct PoolGroup(Arc<Mutex<Vec<Weak<Core>>>>);

impl PoolGroup {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn join(&self, pool: &Arc<Core>) {
        let mut members = self.0.lock();
        // Sweeping only when the list is full keeps joining constant time on average.
        if members.len() == members.capacity() {
            members.retain(|member| member.strong_count() > 0);
        }
        members.push(Arc::downgrade(pool));
    }

    pub(crate) fn members(&self) -> Vec<Arc<Core>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
