//! What this process has open of one exporter's memory.
//!
//! Granules are mapped into a *mirror* of the exporter's reservation, each at the offset that it
//! has there. So every granule is mapped once, and any block that spans several is in one piece.
//!
//! Nothing here closes when it is dropped. What a driver refuses to close stays for the next try.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::descriptors::Descriptors;
use super::error::{IpcError, Result};
use super::export_table::{LeaseId, Liveness, MappedTable};
use super::handle::{IpcHandle, Part, covers};
use super::range::lacks;
use crate::traits::{Allocation, DriverIpcHandle, Granule, Ipc, MemoryProvider, VirtualMemory};

type Provider = Arc<dyn MemoryProvider>;

pub(super) fn ipc(provider: &Provider) -> Result<&dyn Ipc> {
    Ok(provider.ipc().ok_or_else(|| lacks(&**provider, "IPC"))?)
}

fn virtual_memory(provider: &Provider) -> Result<&dyn VirtualMemory> {
    Ok(provider.virtual_memory().ok_or_else(|| lacks(&**provider, "virtual memory"))?)
}

/// An open allocation or granule. Its peer has one reference, and each import another.
pub(super) struct Opened {
    lease: LeaseId,
    theirs: Range<usize>,
    ours: usize,
}

impl Opened {
    fn new(part: &Part, ours: usize) -> Arc<Self> {
        Arc::new(Self { lease: part.lease, theirs: part.range.clone(), ours })
    }

    /// Our address for one of the exporter's, in this piece or in those that follow it.
    pub(super) fn ours(&self, address: usize) -> usize {
        self.ours + (address - self.theirs.start)
    }

    fn is(&self, part: &Part) -> bool {
        self.lease == part.lease && self.theirs == part.range
    }

    fn is_unused(self: &mut Arc<Self>) -> bool {
        Arc::get_mut(self).is_some()
    }
}

/// A reservation of ours that stands for some of the exporter's addresses.
struct Mirror {
    theirs: Range<usize>,
    base: usize,
    /// By the exporter's address.
    granules: BTreeMap<usize, (Arc<Opened>, Granule)>,
    /// Those that are not mapped, and have yet to be released.
    unmapped: Vec<Granule>,
}

impl Mirror {
    fn new(provider: &Provider, theirs: Range<usize>) -> Result<Self> {
        let base = virtual_memory(provider)?.reserve(theirs.len())?;
        Ok(Self { theirs, base, granules: BTreeMap::new(), unmapped: Vec::new() })
    }

    fn find(&self, part: &Part) -> Option<Arc<Opened>> {
        let (opened, _) = self.granules.get(&part.range.start)?;
        opened.is(part).then(|| Arc::clone(opened))
    }

    /// Whether the part is here, or its place is free. A stale granule that is still open takes
    /// the place.
    fn accepts(&self, part: &Part) -> bool {
        let last = self.granules.range(..part.range.end).next_back();
        covers(&self.theirs, &part.range)
            && last.is_none_or(|(_, (it, _))| it.theirs.end <= part.range.start || it.is(part))
    }

    fn map(
        &mut self,
        provider: &Provider,
        part: &Part,
        driver_handle: &DriverIpcHandle,
    ) -> Result<Arc<Opened>> {
        let ours = self.base + (part.range.start - self.theirs.start);
        let memory = virtual_memory(provider)?;
        if !(ours | part.range.len()).is_multiple_of(memory.granularity()) {
            return Err(IpcError::Corrupt);
        }
        // SAFETY: whoever uses the memory vouches for the handle.
        let mut granule = unsafe { ipc(provider)?.import(driver_handle, part.range.len()) }?;
        // SAFETY: the mirror accepts the part, so its place is free.
        if let Err(error) = unsafe { memory.map(&mut granule, ours) } {
            self.unmapped.push(granule);
            return Err(error.into());
        }
        let opened = Opened::new(part, ours);
        self.granules.insert(part.range.start, (Arc::clone(&opened), granule));
        Ok(opened)
    }

    /// Closes the granules that no import uses, and returns whether the whole mirror has gone.
    fn close_unused(&mut self, memory: &dyn VirtualMemory) -> bool {
        // SAFETY: importers keep their references while they use the memory, and whatever a call
        // has succeeded on leaves its list.
        unsafe {
            let unmapped = self.granules.extract_if(.., |_, (opened, granule)| {
                opened.is_unused() && memory.unmap(granule, opened.ours).is_ok()
            });
            self.unmapped.extend(unmapped.map(|(_, (_, granule))| granule));
            self.unmapped.retain(|granule| memory.release(granule).is_err());
            self.open_count() == 0 && memory.unreserve(self.base, self.theirs.len()).is_ok()
        }
    }

    fn open_count(&self) -> usize {
        self.granules.len() + self.unmapped.len()
    }
}

pub(super) struct Peer {
    pub(super) table: Arc<MappedTable>,
    allocations: HashMap<(LeaseId, Range<usize>), (Arc<Opened>, Allocation)>,
    mirrors: Vec<Mirror>,
}

impl Peer {
    pub(super) fn connect(handle: &IpcHandle, descriptors: &mut Descriptors<'_>) -> Result<Self> {
        // First: a table with the right token then shows that the process's number was not reused.
        let pidfd = descriptors.pidfd()?;
        let (file, pipe) = (descriptors.get(handle.table)?, descriptors.get(handle.liveness_pipe)?);
        let table = Arc::new(MappedTable::open(&file, Liveness { pipe, pidfd }, handle.token)?);
        Ok(Self { table, allocations: HashMap::new(), mirrors: Vec::new() })
    }

    /// The handle's parts, if all of them are open.
    pub(super) fn find(&self, handle: &IpcHandle) -> Option<Vec<Arc<Opened>>> {
        if handle.reservation.is_empty() {
            let find = |part: &Part| {
                self.allocations
                    .get(&(part.lease, part.range.clone()))
                    .map(|(it, _)| Arc::clone(it))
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
        let table = Arc::clone(&self.table);
        let mut driver_handle = |part: &Part| -> Result<DriverIpcHandle> {
            let descriptor = part.descriptor.map(|number| descriptors.get(number)).transpose()?;
            table.check(part.lease)?;
            Ok(DriverIpcHandle { bytes: part.bytes.clone(), descriptor, offset: part.offset })
        };
        if let ([part], true) = (&handle.parts[..], handle.reservation.is_empty()) {
            // SAFETY: whoever uses the memory vouches for the handle.
            let allocation =
                unsafe { ipc(provider)?.open(&driver_handle(part)?, part.range.len()) }?;
            let opened = Opened::new(part, allocation.address);
            self.allocations
                .insert((part.lease, part.range.clone()), (Arc::clone(&opened), allocation));
            return Ok(vec![opened]);
        }
        let mirror = self.mirror_for(provider, handle)?;
        let open = |part| {
            mirror.find(part).map_or_else(|| mirror.map(provider, part, &driver_handle(part)?), Ok)
        };
        handle.parts.iter().map(open).collect()
    }

    fn mirror_for(&mut self, provider: &Provider, handle: &IpcHandle) -> Result<&mut Mirror> {
        let parts = &handle.parts;
        let suits = |mirror: &Mirror| parts.iter().all(|part| mirror.accepts(part));
        let index = self.mirrors.iter().position(suits).unwrap_or(self.mirrors.len());
        if index == self.mirrors.len() {
            // Where addresses are short, these granules' own will do.
            let least = parts[0].range.start..parts[parts.len() - 1].range.end;
            let whole = Mirror::new(provider, handle.reservation.clone());
            self.mirrors.push(whole.or_else(|_| Mirror::new(provider, least))?);
        }
        Ok(&mut self.mirrors[index])
    }

    /// Closes what no import uses, and returns whether nothing is left.
    pub(super) fn close_unused(&mut self, provider: &Provider) -> bool {
        if let Some(driver) = provider.ipc() {
            self.allocations.retain(|_, (opened, allocation)| {
                // SAFETY: importers keep their references while they use the memory.
                !(opened.is_unused() && unsafe { driver.close(*allocation) }.is_ok())
            });
        }
        if let Some(memory) = provider.virtual_memory() {
            self.mirrors.retain_mut(|mirror| !mirror.close_unused(memory));
        }
        self.allocations.is_empty() && self.mirrors.is_empty()
    }

    /// How many allocations and granules are open.
    pub(super) fn open_count(&self) -> usize {
        self.allocations.len() + self.mirrors.iter().map(Mirror::open_count).sum::<usize>()
    }
}
