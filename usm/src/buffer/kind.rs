//! The kinds of memory as types.

use usmpool_providers::MemoryKind;

mod sealed {
    pub trait Sealed {}
}

/// The kind of memory that a [`Buffer`](super::Buffer) holds: [`Device`], [`Shared`] or [`Host`].
pub trait Kind: sealed::Sealed + Send + Sync + Unpin + 'static {
    /// The same kind as a value.
    const KIND: MemoryKind;
}

/// A kind that belongs to one device: [`Device`] or [`Shared`].
pub trait PerDevice: Kind {}

/// A kind that the CPU can read and write: [`Shared`] or [`Host`].
pub trait HostAccessible: Kind {}

/// Memory on a device, out of the CPU's reach.
#[derive(Debug)]
pub enum Device {}

/// Memory that migrates between the host and a device.
#[derive(Debug)]
pub enum Shared {}

/// Host memory that the devices can reach.
#[derive(Debug)]
pub enum Host {}

impl sealed::Sealed for Device {}
impl PerDevice for Device {}
impl Kind for Device {
    const KIND: MemoryKind = MemoryKind::Device;
}

impl sealed::Sealed for Shared {}
impl PerDevice for Shared {}
impl HostAccessible for Shared {}
impl Kind for Shared {
    const KIND: MemoryKind = MemoryKind::Shared;
}

impl sealed::Sealed for Host {}
impl HostAccessible for Host {}
impl Kind for Host {
    const KIND: MemoryKind = MemoryKind::Host;
}
