//! The same array on the host and on a device.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{DeviceBuffer, HostBuffer, bytes_of};
use crate::{Result, UsmPool};

/// A host buffer and a device buffer of the same length. Neither follows the other until
/// [`upload`](Self::upload) or [`download`](Self::download) is called.
#[derive(Debug)]
pub struct BufferPair<T: Pod> {
    host: HostBuffer<T>,
    device: DeviceBuffer<T>,
}

impl<T: Pod> BufferPair<T> {
    /// `len` items of zero bytes on the host and on the context's device with this number.
    pub fn zeroed(pool: &UsmPool, device: usize, len: usize) -> Result<Self> {
        let device = DeviceBuffer::zeroed(pool, device, len)?;
        Ok(Self { host: HostBuffer::zeroed(pool, len)?, device })
    }

    /// A copy of `items` on the host and on the context's device with this number.
    pub fn from_slice(pool: &UsmPool, device: usize, items: &[T]) -> Result<Self> {
        let device = DeviceBuffer::from_slice(pool, device, items)?;
        Ok(Self { host: HostBuffer::from_slice(pool, items)?, device })
    }

    /// How many items each side has.
    pub fn len(&self) -> usize {
        self.host.len()
    }

    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.host.is_empty()
    }

    /// The host's items.
    pub fn host(&self) -> &[T] {
        &self.host
    }

    /// The host's items, to change.
    pub fn host_mut(&mut self) -> &mut [T] {
        &mut self.host
    }

    /// The device's side.
    pub fn device(&self) -> &DeviceBuffer<T> {
        &self.device
    }

    /// The device's side, to change. If it is made shorter, copies past its end are errors.
    pub fn device_mut(&mut self) -> &mut DeviceBuffer<T> {
        &mut self.device
    }

    /// Copies a range of items from the host to the device.
    pub fn upload(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (start, count) = self.host.resolve(range)?;
        self.device.copy_from(start, &self.host, start..start + count)
    }

    /// Copies a range of items from the device to the host.
    pub fn download(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let (start, count) = self.host.resolve(range)?;
        self.host.copy_from(start, &self.device, start..start + count)
    }

    /// Does [`Buffer::resize`](super::Buffer::resize) to both sides, or after an error to neither.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len != self.host.len() || len != self.device.len() {
            let device = self.device.resized_copy(len)?;
            *self = Self { host: self.host.resized_copy(len)?, device };
        }
        Ok(())
    }

    /// Does [`Buffer::resize_discarding`](super::Buffer::resize_discarding) to both sides. If either
    /// block cannot be had, both are empty.
    pub fn resize_discarding(&mut self, len: usize) -> Result<()> {
        bytes_of::<T>(len)?;
        self.host.clear();
        self.device.resize_discarding(len)?;
        self.host.resize_discarding(len).inspect_err(|_| self.device.clear())
    }
}
