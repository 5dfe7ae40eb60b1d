//! Opening handles, with a cache of what is open.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::IpcHandle;
use super::descriptors::Descriptors;
use super::error::{IpcError, Result};
use super::lease::{Board, LeaseId, Token, View};
use super::peer::{Opened, Peer, ipc};
use crate::MemoryProvider;

/// Opens handles for one provider's device. Each driver allocation is opened once, and stays open
/// after its imports are dropped.
pub struct Importer {
    provider: Arc<dyn MemoryProvider>,
    peers: Mutex<HashMap<Token, Peer>>,
    opens_own: bool,
}

impl Importer {
    /// An importer with nothing open.
    pub fn new(provider: Arc<dyn MemoryProvider>) -> Self {
        Self { provider, peers: Mutex::default(), opens_own: false }
    }

    /// Has the provider open this process's own handles too, which CUDA and HIP refuse.
    #[must_use]
    pub fn opening_own_handles(self) -> Self {
        Self { opens_own: true, ..self }
    }

    /// The provider, whose transfers take the addresses of imports.
    pub fn provider(&self) -> &Arc<dyn MemoryProvider> {
        &self.provider
    }

    /// Maps the bytes that a handle names. In the exporting process they are where they were.
    ///
    /// Before it opens anything new, it closes the unused memory that exporters have given back.
    pub fn open(&self, handle: &IpcHandle) -> Result<Import> {
        let importer = &self.provider.info().name;
        if handle.provider != *importer {
            let (exporter, importer) = (handle.provider.clone(), importer.clone());
            return Err(IpcError::Foreign { exporter, importer });
        }
        ipc(&self.provider)?;
        if !self.opens_own
            && let Some(own) = Board::current().filter(|own| own.view.token == handle.token)
        {
            return Import::new(handle, Arc::clone(&own.view), Vec::new());
        }
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(&handle.token)
            && let Some(parts) = peer.find(handle)
        {
            return Import::new(handle, Arc::clone(&peer.board), parts);
        }
        evict(&mut peers, false);
        let mut descriptors = Descriptors::of(handle);
        let peer = match peers.entry(handle.token) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Peer::meet(handle, &mut descriptors)?),
        };
        let board = Arc::clone(&peer.board);
        let parts = (board.check_open().and_then(|()| board.check(handle.lease)))
            .and_then(|()| peer.open(&self.provider, handle, &mut descriptors));
        parts
            .and_then(|it| Import::new(handle, board, it))
            .inspect_err(|_| evict(&mut peers, false))
    }

    /// Closes everything that no import uses, and returns how many driver allocations stay open.
    pub fn trim(&self) -> usize {
        let mut peers = self.peers.lock();
        evict(&mut peers, true);
        peers.values().map(Peer::open_count).sum()
    }
}

fn evict(peers: &mut HashMap<Token, Peer>, all: bool) {
    peers.retain(|_, peer| {
        peer.evict(all);
        peer.open_count() > 0
    });
}

impl fmt::Debug for Importer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Importer").field(&self.provider.info().name).finish()
    }
}

/// Another process's bytes, which stay mapped while this lives.
pub struct Import {
    address: usize,
    size: usize,
    board: Arc<View>,
    leases: Vec<LeaseId>,
    _parts: Vec<Arc<Opened>>,
}

impl Import {
    fn new(handle: &IpcHandle, board: Arc<View>, parts: Vec<Arc<Opened>>) -> Result<Self> {
        let theirs = handle.bytes.start;
        let address = parts.first().map_or(theirs, |first| first.ours(theirs));
        let leases = handle.parts.iter().map(|part| part.lease).chain([handle.lease]).collect();
        let import = Self { address, size: handle.size(), board, leases, _parts: parts };
        import.check().map(|()| import)
    }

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
        self.board.check_open()?;
        self.leases.iter().try_for_each(|&lease| self.board.check(lease))
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} bytes at {:#x})", self.size, self.address)
    }
}
