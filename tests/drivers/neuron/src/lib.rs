//! A strict simulated `libnrt.so.1`.
//!
//! Each device is a NeuronCore. The setting `alignment` (4096 by default) is that of tensors. The
//! tallies are the live `tensors` and the `largest-write` in bytes.
//!
//! Every exported function is unsafe in the same way: its pointers are valid, as `nrt.h` describes
//! them.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard};

use simdrv_core::{Block, Driver, DriverError, Kind, Machine};

static DRIVER: Driver = Driver::new("neuron");
simdrv_core::export_control!(DRIVER);

type Result<T = ()> = std::result::Result<T, DriverError>;

const FAILURE: DriverError = DriverError::Code(1);
const UNINITIALIZED: DriverError = DriverError::Code(13);

/// Lock it only under the machine's lock.
struct Runtime {
    is_initialised: bool,
    /// By handle. None is used twice, and none is an address.
    tensors: BTreeMap<usize, Block>,
    last_handle: usize,
    largest_write: usize,
}

fn runtime() -> MutexGuard<'static, Runtime> {
    static RUNTIME: Mutex<Runtime> = Mutex::new(Runtime {
        is_initialised: false,
        tensors: BTreeMap::new(),
        last_handle: 0x1000,
        largest_write: 0,
    });
    RUNTIME.lock().expect("the driver has not panicked")
}

fn run_any_time(function: &'static str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    match DRIVER.enter(function).and_then(|mut machine| body(&mut machine)) {
        Ok(()) => 0,
        Err(DriverError::Forbidden) => 1,
        Err(DriverError::Invalid) => 2,
        Err(DriverError::OutOfMemory) => 4,
        Err(DriverError::NotReady) => 5,
        Err(DriverError::Lost) => 6,
        Err(DriverError::ShutDown) => 14,
        Err(DriverError::Code(code)) => code as i32,
    }
}

fn run(function: &'static str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    run_any_time(function, |machine| {
        if !runtime().is_initialised {
            machine.violation(format!("{function} before nrt_init"));
            return Err(UNINITIALIZED);
        }
        body(machine)
    })
}

fn find(machine: &mut Machine, tensor: usize) -> Result<Block> {
    let block = runtime().tensors.get(&tensor).copied();
    block.ok_or_else(|| machine.violation(format!("{tensor:#x} is no live tensor")))
}

/// The address of a range of a tensor, on a core that works.
fn address_of(machine: &mut Machine, tensor: usize, offset: usize, size: usize) -> Result<usize> {
    let block = find(machine, tensor)?;
    if size == 0 || offset.saturating_add(size) > block.len {
        return Err(machine.violation(format!("{size} bytes at {offset} of {}", block.len)));
    }
    machine.check_device(block.device).map(|()| block.address + offset)
}

/// The CPU uses such a buffer, so it cannot be a tensor's address.
fn check_host_buffer(machine: &mut Machine, address: usize) -> Result {
    match machine.memory().block_at(address) {
        Some(_) => Err(machine.violation("device memory in the place of a host buffer")),
        None => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn nrt_init(framework: i32, version: *const c_char, fal_version: *const c_char) -> i32 {
    run_any_time("nrt_init", |machine| {
        if !(1..=5).contains(&framework) || version.is_null() || fal_version.is_null() {
            return Err(machine.violation("bad arguments for nrt_init"));
        }
        machine.check_device(0).or(Err(FAILURE))?;
        if std::mem::replace(&mut runtime().is_initialised, true) {
            return Err(machine.violation("a second nrt_init"));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nrt_close() {
    if run("nrt_close", |_| Ok(())) == 0 {
        DRIVER.command("shut-down");
    }
}

unsafe fn count_cores(function: &'static str, out: *mut u32) -> i32 {
    run_any_time(function, |machine| {
        // SAFETY: the pointer is valid.
        unsafe { out.write(machine.device_count() as u32) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_get_visible_vnc_count(out: *mut u32) -> i32 {
    // SAFETY: the same promise.
    unsafe { count_cores("nrt_get_visible_vnc_count", out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_get_visible_nc_count(out: *mut u32) -> i32 {
    // SAFETY: the same promise.
    unsafe { count_cores("nrt_get_visible_nc_count", out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_get_vnc_memory_stats(
    core: u32,
    used_and_limit: *mut [usize; 2],
    size_in: usize,
    size_out: *mut usize,
) -> i32 {
    run("nrt_get_vnc_memory_stats", |machine| {
        machine.check_device(core as usize)?;
        if size_in < size_of::<[usize; 2]>() {
            return Err(machine.violation("no room for the memory statistics"));
        }
        let (limit, free) = (machine.capacity(), machine.free_bytes(core as usize));
        // SAFETY: the pointers are valid.
        unsafe {
            used_and_limit.write([limit - free, limit]);
            size_out.write(size_of::<[usize; 2]>());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_tensor_allocate(
    placement: i32,
    core: i32,
    len: usize,
    _name: *const c_char,
    out: *mut usize,
) -> i32 {
    run("nrt_tensor_allocate", |machine| {
        let (kind, device) = match (placement, core) {
            (0, 0..) if len != 0 => (Kind::Device, core as usize),
            (1, -1) if len != 0 => (Kind::Host, 0),
            _ => return Err(machine.violation("a bad placement, core or size for a tensor")),
        };
        let align = machine.setting("alignment", 4096) as usize;
        let address = machine.allocate(kind, device, len, align)?;
        let mut runtime = runtime();
        runtime.last_handle += 16;
        let handle = runtime.last_handle;
        runtime.tensors.insert(handle, Block { address, len, kind, device });
        machine.tally("tensors", 1);
        // SAFETY: the pointer is valid.
        unsafe { out.write(handle) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_tensor_free(tensor: *mut usize) {
    run("nrt_tensor_free", |machine| {
        // SAFETY: the pointer is valid.
        let handle = unsafe { tensor.replace(0) };
        let block = find(machine, handle)?;
        runtime().tensors.remove(&handle);
        machine.tally("tensors", -1);
        machine.free(block.address).map(drop)
    });
}

#[unsafe(no_mangle)]
extern "C" fn nrt_tensor_get_va(tensor: usize) -> usize {
    let mut address = 0;
    run("nrt_tensor_get_va", |machine| find(machine, tensor).map(|block| address = block.address));
    address
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_get_dmabuf_fd(address: u64, size: u64, out: *mut i32) -> i32 {
    run("nrt_get_dmabuf_fd", |machine| {
        let (address, size) = (address as usize, size as usize);
        let is_base = machine.memory().block_at(address).is_some_and(|it| it.address == address);
        if !is_base || !address.is_multiple_of(4096) {
            return Err(machine.violation("a dma-buf of other than a tensor that starts a page"));
        }
        // SAFETY: the pointer is valid.
        machine.export_range(address, size).map(|number| unsafe { out.write(number) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_tensor_read(tensor: usize, dst: usize, offset: usize, size: usize) -> i32 {
    run("nrt_tensor_read", |machine| {
        check_host_buffer(machine, dst)?;
        let src = address_of(machine, tensor, offset, size)?;
        machine.memory().write(dst, &machine.memory().read(src, size)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nrt_tensor_write(
    tensor: usize,
    src: usize,
    offset: usize,
    size: usize,
) -> i32 {
    run("nrt_tensor_write", |machine| {
        check_host_buffer(machine, src)?;
        let dst = address_of(machine, tensor, offset, size)?;
        let growth = size.saturating_sub(runtime().largest_write);
        runtime().largest_write += growth;
        machine.tally("largest-write", growth as i64);
        machine.memory().write(dst, &machine.memory().read(src, size)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nrt_tensor_memset(tensor: usize, offset: u64, value: i32, size: usize) -> i32 {
    run("nrt_tensor_memset", |machine| {
        let dst = address_of(machine, tensor, offset as usize, size)?;
        machine.memory().write(dst, &vec![value as u8; size])
    })
}

#[unsafe(no_mangle)]
extern "C" fn nrt_tensor_copy(
    src: usize,
    src_offset: usize,
    dst: usize,
    dst_offset: usize,
    size: usize,
) -> i32 {
    run("nrt_tensor_copy", |machine| {
        let (from, to) = (find(machine, src)?, find(machine, dst)?);
        if [from.kind, to.kind] == [Kind::Device; 2] && from.device != to.device {
            return Err(machine.violation("a copy between two cores"));
        }
        let src = address_of(machine, src, src_offset, size)?;
        let dst = address_of(machine, dst, dst_offset, size)?;
        machine.memory().write(dst, &machine.memory().read(src, size)?)
    })
}
