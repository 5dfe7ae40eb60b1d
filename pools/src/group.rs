//! Pools that compete for the same memory.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};

use crate::pool::Core;
use crate::util::SpinLock;

/// Pools on one device. One that runs out of memory makes the others give back their idle memory
/// before it fails. Clones are the same group.
#[derive(Clone, Debug, Default)]
pub struct PoolGroup(Arc<SpinLock<BTreeMap<usize, Weak<Core>>>>);

impl PoolGroup {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every pool of the process, for forks and exit.
    pub(crate) fn everyone() -> &'static Self {
        static EVERYONE: LazyLock<PoolGroup> = LazyLock::new(PoolGroup::new);
        &EVERYONE
    }

    pub(crate) fn join(&self, pool: &Arc<Core>) {
        self.0.lock().insert(Arc::as_ptr(pool).addr(), Arc::downgrade(pool));
    }

    pub(crate) fn leave(&self, pool: &Arc<Core>) {
        self.0.lock().remove(&Arc::as_ptr(pool).addr());
    }

    pub(crate) fn member(&self, address: usize) -> Option<Arc<Core>> {
        self.0.lock().get(&address)?.upgrade()
    }

    pub(crate) fn members(&self) -> Vec<Arc<Core>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}
