//! Creating granules that network libraries can register, or as near to that as the driver allows.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::api::{self, Address, CUmemAllocationProp, CUmemLocation, output};
use super::device::{Device, lock};
use super::vendor::is_status;
use super::{Dialect, Feature};
use crate::backends::driver::if_supported;
use crate::traits::{Granule, Result};

/// `CU_MEM_HANDLE_TYPE_FABRIC`, and the status without a channel to the fabric. HIP has neither.
const AS_FABRIC_HANDLE: i32 = 8;
const NOT_PERMITTED: api::Status = 800;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Recipe {
    handle_types: i32,
    is_for_rdma: bool,
}

pub(super) struct Granules {
    device: Arc<Device>,
    /// The best first. The last is not for RDMA.
    recipes: Vec<Recipe>,
    /// The first that the driver has not refused.
    current: AtomicUsize,
    /// Whether a granule for RDMA has been mapped. Under WSL2 one can only be created.
    is_rdma_proven: AtomicBool,
    /// The handles of those that were created before that.
    unproven: Mutex<BTreeSet<usize>>,
}

impl Granules {
    pub(super) fn new(device: &Arc<Device>, exportable: bool) -> Result<Self> {
        // On HIP, a granule that can be exported costs a descriptor.
        let is_cuda = device.driver.dialect == Dialect::Cuda;
        let has = |feature| device.supports(feature).map(|it| is_cuda && it == Some(true));
        let needed = if exportable { api::AS_DESCRIPTOR } else { 0 };
        let local = if has(Feature::GranuleDescriptors)? { api::AS_DESCRIPTOR } else { needed };
        let fabric = if has(Feature::GranuleFabricHandles)? { AS_FABRIC_HANDLE } else { 0 };
        let rdma = has(Feature::GranuleRdma)?;
        let recipes = [(local | fabric, rdma), (local, rdma), (local, false), (needed, false)];
        let mut recipes = recipes
            .map(|(handle_types, is_for_rdma)| Recipe { handle_types, is_for_rdma })
            .to_vec();
        recipes.dedup();
        let (current, is_rdma_proven, unproven) = Default::default();
        Ok(Self { device: Arc::clone(device), recipes, current, is_rdma_proven, unproven })
    }

    fn properties(&self, recipe: Recipe) -> CUmemAllocationProp {
        CUmemAllocationProp {
            r#type: api::PINNED,
            requestedHandleTypes: recipe.handle_types,
            location: CUmemLocation { r#type: api::ON_DEVICE, id: self.device.ordinal },
            // The second is `gpuDirectRDMACapable`.
            allocFlags: [0, recipe.is_for_rdma.into(), 0, 0, 0, 0, 0, 0],
            ..Default::default()
        }
    }

    /// The driver's unit, if it tells. NCCL registers only multiples of the recommended one.
    pub(super) fn granularity(&self) -> Result<Option<usize>> {
        let driver = self.device.driver;
        let option = if driver.dialect == Dialect::Cuda { api::RECOMMENDED } else { api::MINIMUM };
        let Some(properties) = self.recipes.last().map(|it| self.properties(*it)) else {
            return Ok(None);
        };
        // SAFETY: it reads the properties and writes the value.
        if_supported(output(|out| unsafe { driver.granularity(out, &properties, option) }))
    }

    pub(super) fn create(&self, len: usize) -> Result<Granule> {
        let (granule, index) = self.create_from(self.current.load(Relaxed), len)?;
        self.current.fetch_max(index, Relaxed);
        if self.recipes[index].is_for_rdma && !self.is_rdma_proven.load(Relaxed) {
            lock(&self.unproven).insert(granule.handle);
        }
        Ok(granule)
    }

    /// Tries the recipes from `index` on, and also returns the one that worked.
    fn create_from(&self, index: usize, len: usize) -> Result<(Granule, usize)> {
        let properties = self.properties(self.recipes[index]);
        // SAFETY: it reads the properties and writes the handle.
        let handle =
            self.device.take(|it| output(|out| unsafe { it.create(out, len, &properties, 0) }));
        let refusals = [NOT_PERMITTED, api::NOT_SUPPORTED, api::INVALID_VALUE];
        match handle {
            Err(error)
                if index + 1 < self.recipes.len()
                    && refusals.iter().any(|&it| is_status(&error, it)) =>
            {
                self.create_from(index + 1, len)
            }
            handle => Ok((Granule { len, handle: handle?.0 }, index)),
        }
    }

    /// # Safety
    ///
    /// The handle is live, and is not used again.
    pub(super) unsafe fn release(&self, granule: &Granule) -> Result<()> {
        self.device.give_back(|driver| {
            lock(&self.unproven).remove(&granule.handle);
            // SAFETY: the caller's promise is the same.
            unsafe { driver.release(Address(granule.handle)) }
        })
    }

    pub(super) fn note_mapped(&self, granule: &Granule) {
        if lock(&self.unproven).remove(&granule.handle) {
            self.is_rdma_proven.store(true, Relaxed);
        }
    }

    /// After access to `granule` could not be set: if RDMA may be to blame, runs `map` on a granule
    /// without it, which then takes the first one's place. Returns whether it did.
    ///
    /// # Safety
    ///
    /// `granule` is live and not mapped, and so is the one that `map` fails for.
    pub(super) unsafe fn replace(
        &self,
        granule: &mut Granule,
        map: impl FnOnce(&Granule) -> Result<()>,
    ) -> Result<bool> {
        if self.is_rdma_proven.load(Relaxed) || !lock(&self.unproven).contains(&granule.handle) {
            return Ok(false);
        }
        let first_without = self.recipes.iter().take_while(|it| it.is_for_rdma).count();
        let (mut other, index) = self.create_from(first_without, granule.len)?;
        let outcome = map(&other);
        if outcome.is_ok() {
            self.current.fetch_max(index, Relaxed);
            std::mem::swap(granule, &mut other);
        }
        // SAFETY: the caller's promise. A failure cannot be acted on.
        let _ = unsafe { self.release(&other) };
        outcome.map(|()| true)
    }
}
