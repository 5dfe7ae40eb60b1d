//! Sharing pooled blocks with other processes, other devices and network stacks.
//!
//! A pool that is [exportable](crate::PoolDescriptor::exportable) gives
//! [IPC handles](crate::UsmPool::export_ipc) and [dma-bufs](crate::UsmPool::export_dma_buf). Any
//! pool tells a [`Subscriber`] of the memory behind its blocks.

mod export;
mod import;
mod subscription;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use usmpool_pools::{ForkSafeLock, Pool};
use usmpool_providers::MemoryProvider;
use usmpool_providers::sharing::{Importer, Observer, Tracked};

pub use export::{DmaBufExport, IpcExport};
pub use import::IpcImport;
pub use subscription::{Backing, Registration, Subscriber, Subscription};
pub use usmpool_providers::sharing::{DmaBufSegment, IpcError, IpcHandle};

use crate::Memory;

/// Makes a subscription's observer for one kind of memory.
pub(crate) type Observe = Arc<dyn Fn(Memory) -> Arc<dyn Observer> + Send + Sync>;

/// A context's importers, made on first use.
pub(crate) type Importers = ForkSafeLock<HashMap<Memory, Arc<Importer>>>;

/// The adaptors in front of a `UsmPool`'s providers.
#[derive(Default)]
pub(crate) struct Trackers(ForkSafeLock<Vec<Weak<Tracked>>>);

impl Trackers {
    /// Puts an adaptor in front of `provider`.
    pub(crate) fn wrap(
        &self,
        provider: Arc<dyn MemoryProvider>,
        memory: Memory,
        subscriptions: &[Observe],
    ) -> Arc<dyn MemoryProvider> {
        let observers = subscriptions.iter().map(|observe| observe(memory)).collect();
        let tracked = Arc::new(Tracked::new(provider, observers));
        let mut all = self.0.write();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&tracked));
        tracked
    }

    fn of(&self, pool: &Pool) -> Option<Arc<Tracked>> {
        let provider = Arc::as_ptr(pool.provider());
        self.0.read().iter().find(|known| std::ptr::addr_eq(known.as_ptr(), provider))?.upgrade()
    }
}
