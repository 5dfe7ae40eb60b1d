//! The capabilities that hand memory to other processes and to other devices.
//!
//! Drivers share only what they allocated as a whole. [`sharing`](crate::sharing) adds offsets,
//! identities and caches.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Allocation, ErrorKind, Granule, ProviderError, Result};

/// Memory that a driver knows as one thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece {
    /// A live allocation.
    Allocation(Allocation),
    /// A mapped granule.
    Granule {
        /// Where it is mapped.
        address: usize,
        /// Its length.
        len: usize,
        /// Its [handle](Granule::handle) while it is mapped there.
        handle: usize,
    },
}

impl Piece {
    /// Its addresses.
    pub fn range(&self) -> std::ops::Range<usize> {
        let (Self::Allocation(Allocation { address, len, .. })
        | Self::Granule { address, len, .. }) = *self;
        address..address + len
    }
}

/// What another process needs to open a [`Piece`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DriverIpcHandle {
    /// The driver's own bytes, if it has any.
    pub bytes: Vec<u8>,
    /// A close-on-exec descriptor, of which the other process gets a duplicate.
    pub descriptor: Option<Arc<OwnedFd>>,
    /// Where the piece starts in what the driver exported.
    pub offset: usize,
}

impl DriverIpcHandle {
    /// A handle with these bytes, no descriptor and offset 0. Change those as needed.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    /// The descriptor, or an error if there is none.
    pub(crate) fn required_descriptor(&self) -> Result<&OwnedFd> {
        let missing = || ProviderError::new(ErrorKind::InvalidArgument, "no descriptor to open");
        self.descriptor.as_deref().ok_or_else(missing)
    }

    /// The bytes, or an error unless there are `N`.
    #[cfg(any(feature = "cuda", feature = "hip", feature = "level-zero"))]
    pub(crate) fn required_bytes<const N: usize>(&self) -> Result<[u8; N]> {
        let wrong = |_| ProviderError::new(ErrorKind::InvalidArgument, "not this driver's handle");
        self.bytes.as_slice().try_into().map_err(wrong)
    }
}

/// Sharing memory with other processes. After an error nothing has changed.
///
/// The provider's [`Transfer`](crate::Transfer) also takes the addresses of what is opened.
pub trait Ipc {
    /// An allocation of a multiple of this size, from a provider that has no other, shows an
    /// importer nothing but itself. `None` if no size does.
    fn isolation(&self) -> Option<usize> {
        None
    }

    /// Makes a piece available.
    ///
    /// # Safety
    ///
    /// The piece is this provider's. It stays as it is until the driver handle is retracted.
    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle>;

    /// Gives back what the driver keeps for an export.
    ///
    /// # Safety
    ///
    /// The driver handle is from [`export`](Self::export) of this provider, and is retracted once.
    unsafe fn retract(&self, driver_handle: &DriverIpcHandle) {
        let _ = driver_handle;
    }

    /// Maps an allocation of `len` bytes. The driver handle may be dropped afterwards.
    ///
    /// Safe code can make up a handle, so any handle has to give an error or a mapping that
    /// disturbs no other.
    ///
    /// # Safety
    ///
    /// The memory is used only if a provider of the same name made the driver handle, for `len` bytes.
    unsafe fn open(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation>;

    /// Undoes [`open`](Self::open).
    ///
    /// # Safety
    ///
    /// `opened` is unchanged and closed once, and nothing uses it any more.
    unsafe fn close(&self, opened: Allocation) -> Result<()>;

    /// Gives a granule of `len` bytes a name in this process. The provider's
    /// [`VirtualMemory`](crate::VirtualMemory) maps it once, with its contents, and releases it.
    ///
    /// # Safety
    ///
    /// As for [`open`](Self::open).
    unsafe fn import(&self, driver_handle: &DriverIpcHandle, len: usize) -> Result<Granule> {
        let _ = (driver_handle, len);
        Err(ProviderError::new(ErrorKind::Unsupported, "granules cannot be imported"))
    }
}

/// A dma-buf, and a place in it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DmaBuf {
    /// It is close-on-exec. On some drivers it does not keep the memory alive.
    pub descriptor: Arc<OwnedFd>,
    /// Where the memory that was asked for starts.
    pub offset: u64,
}

impl DmaBuf {
    /// Memory that starts at `offset` in the dma-buf.
    pub fn new(descriptor: Arc<OwnedFd>, offset: u64) -> Self {
        Self { descriptor, offset }
    }
}

/// Handing memory to another device, such as a network card.
pub trait DmaBufs {
    /// A dma-buf that holds all of a piece.
    ///
    /// # Safety
    ///
    /// The piece is this provider's, and stays as it is during the call.
    unsafe fn export(&self, piece: Piece) -> Result<DmaBuf>;

    /// One dma-buf for several granules, or `None` if the driver has no such thing.
    ///
    /// # Safety
    ///
    /// The range is exactly a run of mapped granules of one reservation of this provider.
    unsafe fn export_granules(&self, address: usize, len: usize) -> Result<Option<DmaBuf>> {
        let _ = (address, len);
        Ok(None)
    }
}
