//! What this process has open of one exporter's memory.
//!
//! Granules are mapped into a *mirror* of the exporter's reservation, each at the offset that it
//! has there. So every granule is mapped once, and any block that spans several is in one piece.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::descriptors::Descriptors;
use super::error::{IpcError, Result};
use super::handle::{IpcHandle, Part, covers};
use super::lease::{LeaseId, View};
use super::range::lacks;
use crate::{Allocation, Granule, Ipc, MemoryProvider, Ticket, VirtualMemory};

type Provider = Arc<dyn MemoryProvider>;

pub(super) fn ipc(provider: &Provider) -> Result<&dyn Ipc> {
    Ok(provider.ipc().ok_or_else(|| lacks(&**provider, "IPC"))?)
}

fn virtual_memory(provider: &Provider) -> Result<&dyn VirtualMemory> {
    Ok(provider.virtual_memory().ok_or_else(|| lacks(&**provider, "virtual memory"))?)
}

/// Addresses of ours that stand for some of the exporter's.
struct Reservation {
    provider: Provider,
    theirs: Range<usize>,
    base: usize,
    /// Something in it could not be unmapped, so it is neither used again nor given back.
    is_spoiled: AtomicBool,
}

impl Reservation {
    fn new(provider: &Provider, theirs: Range<usize>) -> Result<Self> {
        let base = virtual_memory(provider)?.reserve(theirs.len())?;
        Ok(Self { provider: provider.clone(), theirs, base, is_spoiled: false.into() })
    }

    fn ours(&self, address: usize) -> usize {
        self.base + (address - self.theirs.start)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let (Ok(memory), false) = (virtual_memory(&self.provider), *self.is_spoiled.get_mut()) {
            // SAFETY: every granule in it held a reference, and has been unmapped.
            let _ = unsafe { memory.unreserve(self.base, self.theirs.len()) };
        }
    }
}

/// An open allocation or granule. The cache has one reference, and each import another.
pub(super) struct Opened {
    lease: LeaseId,
    theirs: Range<usize>,
    ours: usize,
    mapping: Mapping,
}

enum Mapping {
    Allocation(Provider, Allocation),
    Granule(Arc<Reservation>, Granule),
}

impl Opened {
    /// Our address for one of the exporter's, in this piece or in those that follow it.
    pub(super) fn ours(&self, address: usize) -> usize {
        self.ours + (address - self.theirs.start)
    }

    fn is(&self, part: &Part) -> bool {
        self.lease == part.lease && self.theirs == part.range
    }

    fn close(&mut self) -> Result<()> {
        // SAFETY: this was the last reference, and importers keep theirs while they use the memory.
        unsafe {
            match &mut self.mapping {
                Mapping::Allocation(provider, opened) => Ok(ipc(provider)?.close(*opened)?),
                Mapping::Granule(reservation, granule) => {
                    let memory = virtual_memory(&reservation.provider)?;
                    let unmapped = memory.unmap(granule, self.ours);
                    reservation.is_spoiled.fetch_or(unmapped.is_err(), Relaxed);
                    Ok(unmapped.and_then(|()| memory.release(granule))?)
                }
            }
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // A driver's passing failure gets a second try. There is nobody to tell of another.
        if self.close().is_err() && matches!(self.mapping, Mapping::Allocation(..)) {
            let _ = self.close();
        }
    }
}

struct Mirror {
    reservation: Arc<Reservation>,
    /// By the exporter's address.
    granules: BTreeMap<usize, Arc<Opened>>,
}

impl Mirror {
    fn find(&self, part: &Part) -> Option<Arc<Opened>> {
        self.granules.get(&part.range.start).filter(|opened| opened.is(part)).cloned()
    }

    /// Whether the part is here, or its place is free. A stale granule that is still in use takes
    /// the place.
    fn accepts(&self, part: &Part) -> bool {
        let last = self.granules.range(..part.range.end).next_back();
        covers(&self.reservation.theirs, &part.range)
            && !self.reservation.is_spoiled.load(Relaxed)
            && last.is_none_or(|(_, it)| it.theirs.end <= part.range.start || it.is(part))
    }

    fn map(&mut self, part: &Part, ticket: &Ticket) -> Result<Arc<Opened>> {
        let reservation = Arc::clone(&self.reservation);
        let (provider, ours) = (&reservation.provider, reservation.ours(part.range.start));
        let memory = virtual_memory(provider)?;
        if !(ours | part.range.len()).is_multiple_of(memory.granularity()) {
            return Err(IpcError::Corrupt);
        }
        // SAFETY: the mirror accepts the part, and whoever uses the memory vouches for the handle.
        let granule = unsafe {
            let mut granule = ipc(provider)?.import(ticket, part.range.len())?;
            memory.map(&mut granule, ours).inspect_err(|_| drop(memory.release(&granule)))?;
            granule
        };
        let mapping = Mapping::Granule(reservation, granule);
        let opened =
            Arc::new(Opened { lease: part.lease, theirs: part.range.clone(), ours, mapping });
        self.granules.insert(part.range.start, Arc::clone(&opened));
        Ok(opened)
    }
}

pub(super) struct Peer {
    pub(super) board: Arc<View>,
    /// By their lease's serial number.
    allocations: HashMap<u64, Arc<Opened>>,
    mirrors: Vec<Mirror>,
}

impl Peer {
    pub(super) fn meet(handle: &IpcHandle, descriptors: &mut Descriptors<'_>) -> Result<Self> {
        let (file, lifeline) = (descriptors.get(handle.board)?, descriptors.get(handle.lifeline)?);
        let board = Arc::new(View::open(&file, lifeline, handle.token)?);
        Ok(Self { board, allocations: HashMap::new(), mirrors: Vec::new() })
    }

    /// The handle's parts, if all of them are open.
    pub(super) fn find(&self, handle: &IpcHandle) -> Option<Vec<Arc<Opened>>> {
        if handle.reservation.is_empty() {
            let find = |part: &Part| {
                self.allocations.get(&part.lease.serial).filter(|it| it.is(part)).cloned()
            };
            return handle.parts.iter().map(find).collect();
        }
        self.mirrors.iter().find_map(|it| handle.parts.iter().map(|part| it.find(part)).collect())
    }

    /// Opens those of the handle's parts that are not open, and returns all of them.
    pub(super) fn open(
        &mut self,
        provider: &Provider,
        handle: &IpcHandle,
        descriptors: &mut Descriptors<'_>,
    ) -> Result<Vec<Arc<Opened>>> {
        let board = Arc::clone(&self.board);
        let mut ticket = |part: &Part| -> Result<Ticket> {
            let descriptor = part.descriptor.map(|number| descriptors.get(number)).transpose()?;
            board.check(part.lease)?;
            Ok(Ticket { bytes: part.bytes.clone(), descriptor, offset: part.offset })
        };
        if let ([part], true) = (&handle.parts[..], handle.reservation.is_empty()) {
            // SAFETY: whoever uses the memory vouches for the handle.
            let allocation = unsafe { ipc(provider)?.open(&ticket(part)?, part.range.len()) }?;
            let (theirs, ours) = (part.range.clone(), allocation.address);
            let mapping = Mapping::Allocation(provider.clone(), allocation);
            let opened = Arc::new(Opened { lease: part.lease, theirs, ours, mapping });
            self.allocations.insert(part.lease.serial, Arc::clone(&opened));
            return Ok(vec![opened]);
        }
        let mirror = self.mirror_for(provider, handle)?;
        let open = |part| mirror.find(part).map_or_else(|| mirror.map(part, &ticket(part)?), Ok);
        handle.parts.iter().map(open).collect()
    }

    fn mirror_for(&mut self, provider: &Provider, handle: &IpcHandle) -> Result<&mut Mirror> {
        let parts = &handle.parts;
        let suits = |mirror: &Mirror| parts.iter().all(|part| mirror.accepts(part));
        let index = self.mirrors.iter().position(suits).unwrap_or(self.mirrors.len());
        if index == self.mirrors.len() {
            // Where addresses are short, these granules' own will do.
            let least = parts[0].range.start..parts[parts.len() - 1].range.end;
            let reservation = Reservation::new(provider, handle.reservation.clone())
                .or_else(|_| Reservation::new(provider, least))?;
            self.mirrors
                .push(Mirror { reservation: reservation.into(), granules: BTreeMap::new() });
        }
        Ok(&mut self.mirrors[index])
    }

    /// Closes what no import uses: all of it, or only what the exporter no longer has.
    pub(super) fn evict(&mut self, all: bool) {
        let all = all || self.board.check_open().is_err();
        let stays = |opened: &Arc<Opened>| {
            Arc::strong_count(opened) > 1 || (!all && self.board.check(opened.lease).is_ok())
        };
        self.allocations.retain(|_, opened| stays(opened));
        self.mirrors.retain_mut(|mirror| {
            mirror.granules.retain(|_, opened| stays(opened));
            !mirror.granules.is_empty()
        });
    }

    /// How many allocations and granules are open.
    pub(super) fn open_count(&self) -> usize {
        self.allocations.len() + self.mirrors.iter().map(|it| it.granules.len()).sum::<usize>()
    }
}
