//! Opening handles, and closing their memory with its last import.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use super::IpcHandle;
use super::descriptors::Descriptors;
use super::error::{IpcError, Result};
use super::export_table::{ExportTable, LeaseId, MappedTable, Token};
use super::peer::{Opened, Peer, ipc};
use crate::traits::{Lock, MemoryProvider, NoCancel, NoDriverCalls, no_cancel};

/// Opens handles for one provider's device. Imports of one driver allocation share one opening,
/// which closes with the last of them.
pub struct Importer {
    open: Arc<OpenMemory>,
    opens_own: bool,
}

/// What an importer and its imports share.
struct OpenMemory {
    provider: Arc<dyn MemoryProvider>,
    /// Held while closing, so that nothing is opened again before it has closed.
    peers: Lock<BTreeMap<Token, Peer>>,
}

impl OpenMemory {
    fn close_unused(&self, peers: &mut BTreeMap<Token, Peer>) {
        no_cancel(|| peers.retain(|_, peer| !peer.close_unused(&self.provider)));
    }

    /// In a callback this leaves everything for a later call, and does not wait for the lock either:
    /// its holder may be in a driver call that waits for the callback.
    fn close_unused_if_allowed(&self) {
        if !NoDriverCalls::is_active()
            && let Ok(mut peers) = self.peers.lock()
        {
            self.close_unused(&mut peers);
        }
    }
}

impl Drop for OpenMemory {
    fn drop(&mut self) {
        self.close_unused_if_allowed();
    }
}

impl Importer {
    /// An importer with nothing open.
    pub fn new(provider: Arc<dyn MemoryProvider>) -> Self {
        Self { open: Arc::new(OpenMemory { provider, peers: Lock::default() }), opens_own: false }
    }

    /// Has the provider open this process's own handles too, which CUDA and HIP refuse.
    #[must_use]
    pub fn opening_own_handles(self) -> Self {
        Self { opens_own: true, ..self }
    }

    /// The provider, whose transfers take the addresses of imports.
    pub fn provider(&self) -> &Arc<dyn MemoryProvider> {
        &self.open.provider
    }

    /// Maps the bytes that a handle names. In the exporting process they are where they were.
    pub fn open(&self, handle: &IpcHandle) -> Result<Import> {
        let importer = &self.provider().info().name;
        if handle.provider != *importer {
            let (exporter, importer) = (handle.provider.clone(), importer.clone());
            return Err(IpcError::Foreign { exporter, importer });
        }
        ipc(self.provider())?;
        let own = if self.opens_own { None } else { ExportTable::current() };
        let (table, parts) = match own.filter(|own| own.mapped.token == handle.token) {
            Some(own) => (Arc::clone(&own.mapped), Vec::new()),
            None => self.open_parts(handle).inspect_err(|_| self.open.close_unused_if_allowed())?,
        };
        let theirs = handle.bytes.start;
        let address = parts.first().map_or(theirs, |first| first.ours(theirs));
        let leases = handle.parts.iter().map(|part| part.lease).chain([handle.lease]).collect();
        let open = Arc::clone(&self.open);
        let import = Import { address, size: handle.size(), table, leases, parts, open };
        import.check().map(|()| import)
    }

    fn open_parts(&self, handle: &IpcHandle) -> Result<(Arc<MappedTable>, Vec<Arc<Opened>>)> {
        let _no_cancel = NoCancel::enter();
        let mut peers = self.open.peers.lock()?;
        if let Some(peer) = peers.get(&handle.token)
            && let Some(parts) = peer.find(handle)
        {
            return Ok((Arc::clone(&peer.table), parts));
        }
        self.open.close_unused(&mut peers);
        let mut descriptors = Descriptors::of(handle);
        let peer = match peers.entry(handle.token) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(Peer::connect(handle, &mut descriptors)?),
        };
        peer.table.check_open().and_then(|()| peer.table.check(handle.lease))?;
        Ok((Arc::clone(&peer.table), peer.open(self.provider(), handle, &mut descriptors)?))
    }

    /// Tries again to close what the driver has refused to, and returns how many driver allocations
    /// stay open. Opening new memory and dropping an import try again too.
    pub fn trim(&self) -> usize {
        self.open.close_unused_if_allowed();
        self.open.peers.lock().map_or(0, |peers| peers.values().map(Peer::open_count).sum())
    }
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Importer").field(&self.provider().info().name).finish()
    }
}

/// Another process's bytes, which stay mapped while this lives.
pub struct Import {
    address: usize,
    size: usize,
    table: Arc<MappedTable>,
    leases: Vec<LeaseId>,
    parts: Vec<Arc<Opened>>,
    open: Arc<OpenMemory>,
}

impl Drop for Import {
    fn drop(&mut self) {
        self.parts.clear();
        self.open.close_unused_if_allowed();
    }
}

impl Import {
    /// The first byte, in this process.
    pub fn address(&self) -> usize {
        self.address
    }

    /// How many bytes there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Fails once the export has ended or the exporter has died. It makes no driver call.
    pub fn check(&self) -> Result<()> {
        self.table.check_open()?;
        self.leases.iter().try_for_each(|&lease| self.table.check(lease))
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} bytes at {:#x})", self.size, self.address)
    }
}
