//! Status codes, and checking the arguments that all calls have in common.

use simdrv_core::{DriverError, Guard, Machine};

use crate::DRIVER;
use crate::objects::objects;

pub(crate) type Result<T = ()> = std::result::Result<T, DriverError>;

pub(crate) const OUT_OF_HOST_MEMORY: DriverError = DriverError::Code(0x7000_0002);
pub(crate) const UNINITIALIZED: DriverError = DriverError::Code(0x7800_0001);
pub(crate) const UNSUPPORTED_FEATURE: DriverError = DriverError::Code(0x7800_0003);
pub(crate) const UNSUPPORTED_SIZE: DriverError = DriverError::Code(0x7800_0009);
pub(crate) const UNSUPPORTED_ALIGNMENT: DriverError = DriverError::Code(0x7800_000a);

pub(crate) fn run(function: &'static str, body: impl FnOnce(&mut Guard) -> Result) -> u32 {
    let outcome = DRIVER.enter(function).and_then(|mut machine| {
        if !function.starts_with("zeInit") && !objects().is_initialised {
            return Err(UNINITIALIZED);
        }
        crate::memory::collect_deferred(&mut machine);
        body(&mut machine)
    });
    match outcome {
        Ok(()) => 0,
        Err(DriverError::NotReady) => 1,
        Err(DriverError::Lost) => 0x7000_0001,
        Err(DriverError::OutOfMemory) => 0x7000_0003,
        Err(DriverError::ShutDown | DriverError::Forbidden) => 0x7800_0001,
        Err(DriverError::Invalid) => 0x7800_0004,
        Err(DriverError::Code(code)) => code as u32,
    }
}

/// The minor version of the specification.
pub(crate) fn spec(machine: &Machine) -> i64 {
    machine.setting("spec", 17)
}

/// Fails on a driver older than specification 1.`minor`.
pub(crate) fn since(machine: &Machine, minor: i64) -> Result {
    if spec(machine) >= minor { Ok(()) } else { Err(UNSUPPORTED_FEATURE) }
}

/// Records a violation of `rule` unless it `holds`.
pub(crate) fn require(machine: &mut Machine, holds: bool, rule: &str) -> Result {
    if holds { Ok(()) } else { Err(machine.violation(rule)) }
}

/// A descriptor or a struct of properties: the common header, and `T`.
#[repr(C)]
pub(crate) struct Tagged<T> {
    pub(crate) stype: u32,
    pub(crate) next: *mut Tagged<()>,
    pub(crate) body: T,
}

/// A struct that has to be there and have the type `stype`.
pub(crate) unsafe fn tagged<'a, T>(
    machine: &mut Machine,
    pointer: *mut Tagged<T>,
    stype: u32,
) -> Result<&'a mut Tagged<T>> {
    // SAFETY: the pointer is null or valid.
    let found = unsafe { pointer.as_mut() }.filter(|found| found.stype == stype);
    found.ok_or_else(|| machine.violation(format!("no struct of type {stype:#x}")))
}

/// The struct of type `stype` in a chain.
pub(crate) unsafe fn chained<'a, T>(mut next: *mut Tagged<()>, stype: u32) -> Option<&'a mut T> {
    // SAFETY: each link is null or valid, and its type says what follows the header.
    unsafe {
        while next.as_ref()?.stype != stype {
            next = (*next).next;
        }
        Some(&mut (*next.cast::<Tagged<T>>()).body)
    }
}

/// Writes a result.
pub(crate) unsafe fn put<T>(machine: &mut Machine, out: *mut T, value: T) -> Result {
    require(machine, !out.is_null(), "a null pointer for a result")?;
    // SAFETY: the pointer is valid.
    unsafe { out.write(value) };
    Ok(())
}

/// Answers a query for `available` items: with their count, or by having `fill` write each.
pub(crate) unsafe fn enumerate<T>(
    machine: &mut Machine,
    (count, out): (*mut u32, *mut T),
    available: usize,
    mut fill: impl FnMut(&mut Machine, usize, *mut T) -> Result,
) -> Result {
    require(machine, !count.is_null(), "a null pointer for a count")?;
    // SAFETY: `out` is null or has room for `count` items.
    unsafe {
        if *count == 0 || out.is_null() {
            return put(machine, count, available as u32);
        }
        *count = (*count).min(available as u32);
        (0..*count as usize).try_for_each(|index| fill(machine, index, out.add(index)))
    }
}

pub(crate) fn c_text(text: &str) -> [u8; 256] {
    let mut buffer = [0; 256];
    buffer[..text.len()].copy_from_slice(text.as_bytes());
    buffer
}
