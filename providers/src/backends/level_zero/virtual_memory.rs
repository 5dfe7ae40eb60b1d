//! Reserved addresses, backed by device memory piece by piece.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::api::{self, Api, call};
use super::driver::enter;
use super::provider::{Residency, Target};
use crate::backends::driver::{Handle, check_granules};
use crate::traits::{ErrorKind, Granule, ProviderError, Result, StuckGranules, VirtualMemory};

const MIN_GRANULARITY: usize = 2 << 20;

pub(super) struct Mapper {
    target: Target,
    residency: Residency,
    granularity: usize,
    /// The driver's address of each reservation that had to be padded, by the address handed out.
    padded: Mutex<BTreeMap<usize, usize>>,
    stuck: StuckGranules,
}

impl Mapper {
    pub(super) fn new(target: &Target, residency: &Residency) -> Result<Self> {
        let (api, context) = (target.context.api(), target.context.native.handle);
        let is_complete = api.zeVirtualMemReserve.is_some()
            && api.zeVirtualMemFree.is_some()
            && api.zeVirtualMemMap.is_some()
            && api.zeVirtualMemUnmap.is_some()
            && api.zePhysicalMemCreate.is_some()
            && api.zePhysicalMemDestroy.is_some();
        // The page size grows with the size asked about, and has to suit every granule.
        let mut granularity = MIN_GRANULARITY;
        for size in [MIN_GRANULARITY, 1 << 30] {
            let (device, mut page) = (target.device().handle, 0);
            // SAFETY: the device belongs to the live context.
            unsafe {
                call!(api, zeVirtualMemQueryPageSize?(context, device, size, &raw mut page))
            }?;
            granularity = granularity.max(page);
        }
        if !is_complete || !granularity.is_power_of_two() {
            return Err(ProviderError::new(ErrorKind::Unsupported, "no virtual memory"));
        }
        let (target, residency) = (target.clone(), residency.clone());
        Ok(Self {
            target,
            residency,
            granularity,
            padded: Mutex::default(),
            stuck: StuckGranules::default(),
        })
    }

    fn enter(&self) -> Result<(&Api, Handle)> {
        enter()?;
        Ok((self.target.context.api(), self.target.context.native.handle))
    }

    fn note_reserved(&self, address: usize, len: usize) -> usize {
        let owner = self.target.device().handle;
        self.target.context.reservations.lock().insert(address, (len, owner));
        address
    }

    fn released(&self, outcome: Result<()>) -> Result<()> {
        self.target.context.native.driver.released(outcome)
    }
}

impl VirtualMemory for Mapper {
    fn granularity(&self) -> usize {
        self.granularity
    }

    /// Other devices cannot use it.
    fn is_preferred(&self, _is_registered: bool) -> bool {
        self.target.context.native.driver.devices.len() == 1
    }

    fn reserve(&self, len: usize) -> Result<usize> {
        check_granules(len, self.granularity)?;
        let (api, context) = self.enter()?;
        let mut base = Handle::NULL;
        // SAFETY: the context is live, and only a fresh reservation is freed.
        unsafe {
            call!(api, zeVirtualMemReserve?(context, Handle::NULL, len, &raw mut base))?;
            if base.0.is_multiple_of(self.granularity) {
                return Ok(self.note_reserved(base.0, len));
            }
            // The call takes no alignment.
            call!(api, zeVirtualMemFree?(context, base, len))?;
            let padded_len = len + self.granularity;
            call!(api, zeVirtualMemReserve?(context, Handle::NULL, padded_len, &raw mut base))?;
        }
        let address = base.0.next_multiple_of(self.granularity);
        self.padded.lock().insert(address, base.0);
        Ok(self.note_reserved(address, len))
    }

    unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        let (api, context) = self.enter()?;
        // SAFETY: they are this mapper's.
        unsafe { self.stuck.clear(self, address, len) }?;
        // Held throughout, since another thread may be given the address as soon as it is free.
        let mut padded = self.padded.lock();
        let mut reservations = self.target.context.reservations.lock();
        let (base, len) =
            padded.get(&address).map_or((address, len), |base| (*base, len + self.granularity));
        // SAFETY: the caller's range stands for exactly this reservation.
        self.released(unsafe { call!(api, zeVirtualMemFree?(context, Handle(base), len)) })?;
        padded.remove(&address);
        reservations.remove(&address);
        Ok(())
    }

    fn create(&self, len: usize) -> Result<Granule> {
        check_granules(len, self.granularity)?;
        let (api, context) = self.enter()?;
        let mut desc = api::ze_physical_mem_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC,
            size: len,
            ..Default::default()
        };
        let (device, mut handle) = (self.target.device().handle, Handle::NULL);
        // SAFETY: the device belongs to the live context.
        unsafe {
            call!(api, zePhysicalMemCreate?(context, device, &raw mut desc, &raw mut handle))
        }?;
        Ok(Granule { len, handle: handle.0 })
    }

    unsafe fn map(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let (api, context) = self.enter()?;
        // SAFETY: they are this mapper's.
        unsafe { self.stuck.before_map(self, granule, address) }?;
        let (physical, access) =
            (Handle(granule.handle), api::ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE);
        // SAFETY: the caller vouches for the granule and the range, which nothing uses yet.
        unsafe {
            let mapped = call!(
                api,
                zeVirtualMemMap?(context, Handle(address), granule.len, physical, 0, access)
            );
            // Intel's driver keeps the record of a mapping that it had no memory for.
            if mapped.as_ref().is_err_and(|error| {
                error.code() == Some(api::ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY.into())
            }) {
                let _ = self.unmap(granule, address);
            }
            mapped?;
            let resident = self.residency.apply(address, granule.len);
            if resident.is_err() && self.unmap(granule, address).is_err() {
                self.stuck.add(granule, address);
            }
            resident
        }
    }

    unsafe fn unmap(&self, granule: &mut Granule, address: usize) -> Result<()> {
        let (api, context) = self.enter()?;
        // SAFETY: the caller's promise.
        self.released(unsafe {
            call!(api, zeVirtualMemUnmap?(context, Handle(address), granule.len))
        })
    }

    unsafe fn release(&self, granule: &Granule) -> Result<()> {
        let (api, context) = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            self.stuck.release(self, granule, |granule| {
                self.released(call!(api, zePhysicalMemDestroy?(context, Handle(granule.handle))))
            })
        }
    }
}
