//! The only code in this crate that touches managed memory: debug mode's patterns.

use std::ops::Range;
use std::{ptr, slice};

use usmpool_providers::{AddressSpace, MemoryKind, MemoryProvider, Transfer};

/// Around a live block.
pub(super) const GUARD: u8 = 0xfd;
/// In a new block.
pub(super) const FRESH: u8 = 0xcd;
/// In a freed block.
pub(super) const FREED: u8 = 0xdd;

/// The way to a provider's memory.
#[derive(Clone, Copy)]
pub(super) enum Access<'a> {
    Cpu,
    Driver(&'a dyn Transfer),
}

impl<'a> Access<'a> {
    /// Some devices forbid the CPU all shared memory while a kernel runs, so the driver comes first.
    pub(super) fn of(provider: &'a dyn MemoryProvider) -> Option<Self> {
        let info = provider.info();
        let cpu = (info.address_space == AddressSpace::Host).then_some(Self::Cpu);
        let driver = provider.transfer().map(Self::Driver);
        if info.kind == MemoryKind::Host { cpu.or(driver) } else { driver.or(cpu) }
    }

    /// Fills a range, and returns whether it could.
    ///
    /// # Safety
    ///
    /// The range is backed memory of the provider that nothing else uses.
    pub(super) unsafe fn poison(self, range: Range<usize>, byte: u8) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                _ if range.is_empty() => {}
                Self::Cpu => ptr::with_exposed_provenance_mut::<u8>(range.start)
                    .write_bytes(byte, range.len()),
                Self::Driver(it) => return it.fill(range.start, range.len(), &[byte]).is_ok(),
            }
        }
        true
    }

    /// The first address of a poisoned range that no longer holds `byte`.
    ///
    /// # Safety
    ///
    /// As for [`poison`](Self::poison).
    pub(super) unsafe fn first_change(self, range: Range<usize>, byte: u8) -> Option<usize> {
        const STEP: usize = 64 << 10;
        let (expected, mut copy) = (vec![byte; range.len().min(STEP)], Vec::new());
        range.clone().step_by(STEP).find_map(|start| {
            let len = STEP.min(range.end - start);
            // SAFETY: the caller's promise.
            let found = unsafe {
                match self {
                    Self::Cpu => slice::from_raw_parts(ptr::with_exposed_provenance(start), len),
                    Self::Driver(transfer) => {
                        copy.resize(len, 0);
                        transfer.read(&mut copy, start).ok()?;
                        &copy
                    }
                }
            };
            let changed = (found != &expected[..len]).then_some(found)?;
            Some(start + changed.iter().position(|&it| it != byte)?)
        })
    }
}
