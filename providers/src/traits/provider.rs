//! The trait that every source of memory implements.

use std::fmt;

use super::{
    DmaBufs, ErrorKind, Hints, Ipc, ProviderError, Purge, Result, SplitMerge, Transfer,
    VirtualMemory,
};

/// The three kinds of unified shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    /// Lives on the host, where devices can reach it.
    Host,
    /// Lives on one device, out of the CPU's reach.
    Device,
    /// Migrates between the host and a device.
    Shared,
}

impl MemoryKind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Host, Self::Device, Self::Shared];
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Device => "device",
            Self::Shared => "shared",
        })
    }
}

/// Who can use a provider's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressSpace {
    /// The CPU can read and write them.
    Host,
    /// Only the driver and its devices can.
    Device,
}

/// The physical memory that providers compete for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    /// The machine's own memory.
    Host,
    /// A device's memory.
    Device {
        /// The name of its back end.
        backend: &'static str,
        /// A number that no other device of that name has in this process.
        id: usize,
    },
}

impl Location {
    /// Where memory of `kind` lies, if it is allocated for that device.
    pub fn of(kind: MemoryKind, backend: &'static str, id: usize) -> Self {
        if kind == MemoryKind::Host { Self::Host } else { Self::Device { backend, id } }
    }
}

/// The fixed properties of a provider. Alignments and page sizes are powers of two.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// The provider's name, such as `cuda-device`.
    pub name: String,
    /// The kind of memory.
    pub kind: MemoryKind,
    /// Who can use the addresses.
    pub address_space: AddressSpace,
    /// The alignment that every allocation has.
    pub alignment: usize,
    /// The largest alignment that the driver gives on request. Pools pad to get more.
    pub max_alignment: usize,
    /// The cache line of the devices that use the memory. Pools keep blocks off each other's lines.
    pub cache_line: usize,
    /// The unit to which allocations are rounded up.
    pub min_page_size: usize,
    /// The unit in which the driver prefers to be asked.
    pub recommended_page_size: usize,
    /// The largest single allocation or granule.
    pub max_allocation: usize,
    /// The most that a pool asks for ahead of need.
    pub max_growth: usize,
    /// The largest block that kernels can address. Pools make none larger out of granules, and pass
    /// such a request on for the provider to refuse.
    pub max_block: usize,
    /// The size of the device's memory (of the machine's, for host memory), if it is known.
    pub total_memory: Option<usize>,
    /// Whether a forked child gets a copy of the memory. If not, pools refuse all calls there.
    pub survives_fork: bool,
    /// Where the memory lies. A pool that finds it exhausted makes all pools there give back theirs.
    pub location: Option<Location>,
    /// Whether it is ordinary memory of the operating system, which is cheap to ask for again.
    pub is_pageable: bool,
}

impl ProviderInfo {
    /// Describes memory whose allocations have `alignment` and are sized in multiples of it.
    /// The CPU can reach it unless `kind` is [`MemoryKind::Device`]. Change other fields as needed.
    pub fn new(name: impl Into<String>, kind: MemoryKind, alignment: usize) -> Self {
        Self {
            name: name.into(),
            kind,
            address_space: match kind {
                MemoryKind::Device => AddressSpace::Device,
                MemoryKind::Host | MemoryKind::Shared => AddressSpace::Host,
            },
            alignment,
            max_alignment: alignment,
            cache_line: 64,
            min_page_size: alignment,
            recommended_page_size: alignment,
            max_allocation: usize::MAX,
            max_growth: usize::MAX,
            max_block: usize::MAX,
            total_memory: None,
            survives_fork: true,
            location: None,
            is_pageable: false,
        }
    }
}

/// One allocation of a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// The first byte. For memory that the CPU can reach, the pointer's provenance is exposed.
    pub address: usize,
    /// The usable length: at least the size asked for.
    pub len: usize,
    /// Whatever the provider needs to free the allocation, such as a driver's handle.
    pub handle: usize,
}

/// A source of one kind of memory.
///
/// # Capabilities
///
/// Only `info`, `alloc` and `free` are required, and pools work with no more. The other methods
/// each return an optional capability.
///
/// # Safety
///
/// Safe code hands out what a provider returns, so an implementation must see to this:
///
/// - An allocation has the size and the alignment that were asked for, and at least
///   [`ProviderInfo::alignment`]. It overlaps no other live one, and stays valid until it is freed.
/// - With [`AddressSpace::Host`], the CPU can read and write every byte of it.
/// - `info` gives the same answer every time, and each capability does what its trait says.
/// - A call that panics has changed nothing.
pub unsafe trait MemoryProvider: Send + Sync {
    /// The provider's fixed properties.
    fn info(&self) -> &ProviderInfo;

    /// Allocates at least `size` bytes with unspecified contents.
    ///
    /// `align` is a power of two, or 0 for [`ProviderInfo::alignment`]. Above
    /// [`ProviderInfo::max_alignment`], a provider either honours it or fails.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for size 0, a size that overflows or
    /// an invalid alignment. [`OutOfMemory`](crate::ErrorKind::OutOfMemory) makes a pool give back
    /// idle memory and try again.
    fn alloc(&self, size: usize, align: usize) -> Result<Allocation>;

    /// Takes an allocation back. After an error it is still allocated.
    ///
    /// # Safety
    ///
    /// `allocation` is a live one of this provider, unchanged, and nothing uses it any more.
    unsafe fn free(&self, allocation: Allocation) -> Result<()>;

    /// Dropping the pages of memory that stays allocated.
    fn purge(&self) -> Option<&dyn Purge> {
        None
    }

    /// Cutting an allocation in two, and joining neighbours.
    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        None
    }

    /// Copying and filling. Without it, only memory that the CPU can reach can be copied or filled.
    fn transfer(&self) -> Option<&dyn Transfer> {
        None
    }

    /// Reserving addresses and backing them piece by piece.
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    /// Prefetch and advice, for shared memory.
    fn hints(&self) -> Option<&dyn Hints> {
        None
    }

    /// Sharing memory with other processes.
    fn ipc(&self) -> Option<&dyn Ipc> {
        None
    }

    /// Runs `hook` once, with whatever made current that the driver needs for calls about this memory.
    fn in_context(&self, hook: &mut dyn FnMut()) {
        hook();
    }

    /// Handing memory to other devices.
    fn dma_bufs(&self) -> Option<&dyn DmaBufs> {
        None
    }
}

/// Validates a request, and returns its length in whole minimum pages and its alignment.
pub(crate) fn check_request(
    info: &ProviderInfo,
    size: usize,
    align: usize,
) -> Result<(usize, usize)> {
    let invalid = |why: String| Err(ProviderError::new(ErrorKind::InvalidArgument, why));
    if size == 0 {
        return invalid("the size is 0".to_owned());
    }
    if align != 0 && !align.is_power_of_two() {
        return invalid(format!("the alignment {align} is not a power of two"));
    }
    let align = align.max(info.alignment);
    match size.checked_next_multiple_of(info.min_page_size) {
        Some(len) if len.saturating_add(align) <= isize::MAX as usize => Ok((len, align)),
        _ => invalid(format!("{size} bytes aligned to {align} overflow the address space")),
    }
}
