//! Reserving device addresses and mapping physical memory at them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::api::{Address, has, output};
use super::device::{Device, lock, unless_gone};
use super::granules::Granules;
use super::memory::DEVICE_PAGE;
use super::peers::Mapping;
use super::{Dialect, Driver, Feature};
use crate::backends::driver::check_granules;
use crate::traits::{Aliasing, ErrorKind, Granule, Result, StuckGranules, VirtualMemory};

pub(crate) struct Mapper {
    pub(super) device: Arc<Device>,
    granules: Granules,
    is_exportable: bool,
    granularity: usize,
    /// How far a reservation may start from a multiple of our granularity. HIP's own is 4 KiB,
    /// which would cost the device its large pages.
    padding: usize,
    /// Where the driver's reservations start, by the address handed out.
    bases: Mutex<BTreeMap<usize, Address>>,
    stuck: StuckGranules,
    /// Whether second mappings work, once that is known.
    pub(super) has_aliases: OnceLock<bool>,
}

impl Mapper {
    /// `None` if the driver or the device has no virtual memory, or none that is exportable.
    pub(crate) fn new(device: &Arc<Device>, exportable: bool) -> Result<Option<Self>> {
        let driver = device.driver;
        if !has!(driver, reserve, unreserve, create, release, map, unmap, set_access)
            || device.supports(Feature::VirtualMemory)? != Some(true)
        {
            return Ok(None);
        }
        if exportable
            && (!has!(driver, export_granule, import_granule)
                || device.supports(Feature::GranuleDescriptors)? != Some(true))
        {
            return Ok(None);
        }
        let granules = Granules::new(device, exportable)?;
        Ok(granules.granularity()?.filter(|it| it.is_power_of_two()).map(|minimum| {
            let granularity = minimum.max(DEVICE_PAGE);
            let padding = granularity - minimum;
            Self {
                device: Arc::clone(device),
                granules,
                is_exportable: exportable,
                granularity,
                padding,
                bases: Mutex::default(),
                stuck: StuckGranules::default(),
                has_aliases: OnceLock::new(),
            }
        }))
    }

    pub(crate) fn is_exportable(&self) -> bool {
        self.is_exportable
    }

    /// The inner error is a refusal of access, after which the granule has been unmapped again.
    ///
    /// # Safety
    ///
    /// The range is reserved and unmapped, and the granule is live.
    unsafe fn map_once(&self, granule: &Granule, address: usize) -> Result<Result<()>> {
        let (at, len) = (Address(address), granule.len);
        // SAFETY: the caller's promise is the same.
        self.device.run(|driver| unsafe {
            let reservation = lock(&self.bases).range(..=address).next_back().map_or(0, |it| *it.0);
            driver.map(at, len, 0, Address(granule.handle), 0)?;
            match self.device.open_mapping(address, Mapping { len, reservation }) {
                Err(error) if driver.unmap(at, len).is_err() => {
                    self.stuck.add(granule, address);
                    Err(error)
                }
                outcome => Ok(outcome),
            }
        })
    }
}

impl VirtualMemory for Mapper {
    fn granularity(&self) -> usize {
        self.granularity
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        check_granules(len, self.granularity)?;
        let (padded, align) = (len + self.padding, self.granularity - self.padding);
        let base = self.device.take(|driver| {
            // SAFETY: it only writes the address.
            output(|out| unsafe { driver.reserve(out, padded, align, Address(0), 0) })
        })?;
        let address = base.0.next_multiple_of(self.granularity);
        lock(&self.bases).insert(address, base);
        Ok(address)
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: they are this mapper's.
        unsafe { self.stuck.clear(self, address, len) }?;
        self.device.give_back(|driver| {
            // Held throughout, since the address may be reserved again at once.
            let mut bases = lock(&self.bases);
            let base = bases.get(&address).copied().unwrap_or(Address(address));
            // SAFETY: this is the whole reservation, and the caller promises that it is empty.
            unsafe { driver.unreserve(base, len + self.padding) }?;
            bases.remove(&address);
            Ok(())
        })
    }

    fn create(&self, len: usize) -> Result<Granule> {
        check_granules(len, self.granularity)?;
        self.granules.create(len)
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        // SAFETY: the stuck granules are this mapper's. The caller promises a reserved, unmapped
        // range and an unmapped granule, and a failed `map_once` leaves them so, or else stuck.
        unsafe {
            self.stuck.before_map(self, granule, address)?;
            self.device.notice_peers();
            let Err(refusal) = self.map_once(granule, address)? else {
                self.granules.note_mapped(granule);
                return Ok(());
            };
            let map_other = |other: &Granule| self.map_once(other, address)?;
            let is_replaced =
                refusal.kind() == ErrorKind::Driver && self.granules.replace(granule, map_other)?;
            if is_replaced { Ok(()) } else { Err(refusal) }
        }
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        // SAFETY: this is one whole mapping, which the caller promises is idle.
        let unmap = |driver: &Driver| unsafe { driver.unmap(Address(address), granule.len) };
        unless_gone(self.device.run(|driver| self.device.close_mapping(address, || unmap(driver))))
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        // SAFETY: the caller promises that the handle is live and is not used again.
        unsafe { self.stuck.release(self, granule, |granule| self.granules.release(granule)) }
    }

    /// HIP's has faults in every version. CUDA's refuses what some network providers ask of
    /// registered memory: `SYNC_MEMOPS`, and the older IPC handles.
    fn is_preferred(&self, is_registered: bool) -> bool {
        self.device.driver.dialect == Dialect::Cuda && !is_registered
    }

    fn aliasing(&self) -> Option<&dyn Aliasing> {
        self.can_alias().then_some(self)
    }
}
