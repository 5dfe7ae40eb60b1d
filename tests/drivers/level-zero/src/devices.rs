//! The driver, its devices and contexts.

use simdrv_core::Machine;

use crate::objects::{
    DRIVER_HANDLE, check_context, check_driver, device_handle, find_device, new_handle, objects,
};
use crate::status::{
    Result, Tagged, UNINITIALIZED, c_text, chained, enumerate, put, require, since, spec, tagged,
};

pub(crate) const FREE_POLICIES: &str = "ZE_extension_memory_free_policies";
pub(crate) const RELAXED_LIMITS: &str = "ZE_extension_relaxed_allocation_limits";
pub(crate) const OLD_RELAXED_LIMITS: &str = "ZE_experimental_relaxed_allocation_limits";
const USABLE_MEMORY: &str = "ZE_extension_device_usablemem_size_properties";

/// The first group only copies, so that a caller has to look for the other.
pub(crate) const COMPUTE_GROUP: u32 = 1;
pub(crate) const MAX_PATTERN: usize = 16;

pub(crate) fn extensions(machine: &Machine) -> &'static [&'static str] {
    match spec(machine) {
        _ if machine.setting("extensions", 1) == 0 => &[],
        ..14 => &[FREE_POLICIES, OLD_RELAXED_LIMITS],
        14..17 => &[FREE_POLICIES, OLD_RELAXED_LIMITS, USABLE_MEMORY],
        17.. => &[FREE_POLICIES, RELAXED_LIMITS, USABLE_MEMORY],
    }
}

pub(crate) fn max_allocation(machine: &Machine) -> usize {
    machine.setting("max-alloc", 4 << 30) as usize
}

pub(crate) fn has_shared_memory(machine: &Machine) -> bool {
    machine.setting("shared", 1) != 0
}

fn initialise(machine: &Machine, wants_gpu: bool) -> Result {
    if !wants_gpu || machine.device_count() == 0 {
        return Err(UNINITIALIZED);
    }
    objects().is_initialised = true;
    Ok(())
}

#[repr(C)]
pub(crate) struct Extension {
    name: [u8; 256],
    version: u32,
}

#[repr(C)]
pub(crate) struct DriverProperties {
    uuid: [u8; 16],
    version: u32,
}

#[repr(C)]
pub(crate) struct DeviceProperties {
    kind: u32,
    vendor: u32,
    model: u32,
    flags: u32,
    subdevice: u32,
    clock_mhz: u32,
    max_allocation: u64,
    /// From the number of hardware contexts to the number of slices.
    counts: [u32; 7],
    timer_resolution: u64,
    timestamp_bits: [u32; 2],
    uuid: [u8; 16],
    name: [u8; 256],
}

#[repr(C)]
pub(crate) struct MemoryProperties {
    flags: u32,
    clock_mhz: u32,
    bus_width: u32,
    size: u64,
    name: [u8; 256],
}

#[repr(C)]
pub(crate) struct QueueGroup {
    flags: u32,
    max_pattern: usize,
    queues: u32,
}

entry_points! {
    fn zeInit(machine, flags: u32) {
        require(machine, flags <= 3, "unknown flags for zeInit")?;
        initialise(machine, flags != 2)
    }

    fn zeInitDrivers(machine, count: *mut u32, out: *mut usize, desc: *mut Tagged<u32>) {
        since(machine, 10)?;
        let flags = tagged(machine, desc, 0x2_0021)?.body;
        initialise(machine, flags & 1 != 0)?;
        enumerate(machine, (count, out), 1, |machine, _, out| put(machine, out, DRIVER_HANDLE))
    }

    fn zeDriverGet(machine, count: *mut u32, out: *mut usize) {
        enumerate(machine, (count, out), 1, |machine, _, out| put(machine, out, DRIVER_HANDLE))
    }

    fn zeDriverGetApiVersion(machine, driver: usize, out: *mut u32) {
        check_driver(machine, driver)?;
        let version = 0x1_0000 | spec(machine) as u32;
        put(machine, out, version)
    }

    fn zeDriverGetProperties(machine, driver: usize, out: *mut Tagged<DriverProperties>) {
        check_driver(machine, driver)?;
        let properties = DriverProperties { uuid: *b"simulated driver", version: 0x0106_8000 };
        tagged(machine, out, 0x1)?.body = properties;
        Ok(())
    }

    fn zeDriverGetExtensionProperties(machine, driver: usize, count: *mut u32, out: *mut Extension) {
        check_driver(machine, driver)?;
        let names = extensions(machine);
        enumerate(machine, (count, out), names.len(), |machine, index, out| {
            put(machine, out, Extension { name: c_text(names[index]), version: 0x1_0000 })
        })
    }

    fn zeDeviceGet(machine, driver: usize, count: *mut u32, out: *mut usize) {
        check_driver(machine, driver)?;
        let available = machine.device_count();
        enumerate(machine, (count, out), available, |machine, index, out| {
            put(machine, out, device_handle(index))
        })
    }

    fn zeDeviceGetSubDevices(machine, device: usize, count: *mut u32, _out: *mut usize) {
        find_device(machine, device)?;
        put(machine, count, 0)
    }

    fn zeDeviceGetProperties(machine, device: usize, out: *mut Tagged<DeviceProperties>) {
        let index = find_device(machine, device)?;
        let is_revised = out.as_ref().is_some_and(|out| out.stype == 0x2_0006);
        let out = tagged(machine, out, if is_revised { 0x2_0006 } else { 0x3 })?;
        out.body = DeviceProperties {
            kind: 1,
            vendor: 0x8086,
            model: 0xffff,
            flags: 0,
            subdevice: 0,
            clock_mhz: 1000,
            max_allocation: max_allocation(machine) as u64,
            counts: [64, 0, 8, 8, 8, 4, 1],
            timer_resolution: 80,
            timestamp_bits: [32; 2],
            uuid: [index as u8 + 1; 16],
            name: c_text(&format!("Simulated Level Zero GPU {index}")),
        };
        if extensions(machine).contains(&USABLE_MEMORY)
            && let Some(usable) = chained::<u64>(out.next, 0x2_0041)
        {
            *usable = machine.free_bytes(index) as u64;
        }
        Ok(())
    }

    fn zeDeviceGetMemoryProperties(
        machine, device: usize, count: *mut u32, out: *mut Tagged<MemoryProperties>,
    ) {
        find_device(machine, device)?;
        // Two banks, so that a caller has to add them up.
        let sizes = [machine.capacity() / 2, machine.capacity().div_ceil(2)];
        enumerate(machine, (count, out), sizes.len(), |machine, index, out| {
            let (size, name) = (sizes[index] as u64, c_text("HBM"));
            let bank = MemoryProperties { flags: 0, clock_mhz: 1000, bus_width: 64, size, name };
            tagged(machine, out, 0x7).map(|out| out.body = bank)
        })
    }

    fn zeDeviceGetMemoryAccessProperties(machine, device: usize, out: *mut Tagged<[u32; 5]>) {
        find_device(machine, device)?;
        let shared = if has_shared_memory(machine) { 3 } else { 0 };
        tagged(machine, out, 0x8).map(|out| out.body = [3, 3, shared, 0, 0])
    }

    fn zeDeviceGetCommandQueueGroupProperties(
        machine, device: usize, count: *mut u32, out: *mut Tagged<QueueGroup>,
    ) {
        find_device(machine, device)?;
        enumerate(machine, (count, out), 2, |machine, index, out| {
            let is_compute = index as u32 == COMPUTE_GROUP;
            let (flags, max_pattern) = if is_compute { (3, MAX_PATTERN) } else { (2, 1) };
            let group = QueueGroup { flags, max_pattern, queues: 1 };
            tagged(machine, out, 0x6).map(|out| out.body = group)
        })
    }

    fn zeContextCreate(machine, driver: usize, desc: *mut Tagged<u32>, out: *mut usize) {
        check_driver(machine, driver)?;
        tagged(machine, desc, 0xd)?;
        let context = new_handle(machine, "contexts");
        objects().contexts.insert(context);
        put(machine, out, context)
    }

    fn zeContextDestroy(machine, context: usize) {
        check_context(machine, context)?;
        let mut objects = objects();
        let is_unused = objects.lists.values().all(|list| list.context != context)
            && objects.event_pools.values().all(|pool| pool.context != context);
        require(machine, is_unused, "destruction of a context that has lists or event pools")?;
        objects.contexts.remove(&context);
        machine.tally("contexts", -1);
        Ok(())
    }

    fn zeContextGetStatus(machine, context: usize) {
        check_context(machine, context)?;
        (0..machine.device_count()).try_for_each(|device| machine.check_device(device))
    }
}
