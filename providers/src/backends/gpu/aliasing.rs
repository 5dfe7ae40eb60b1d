//! Second mappings of granules, which are offered once they have been seen to work.

use super::capture::is_capturing;
use super::virtual_memory::Mapper;
use crate::backends::driver::Handle;
use crate::traits::{Aliasing, ErrorKind, Granule, Result, VirtualMemory};

impl Mapper {
    pub(super) fn can_alias(&self) -> bool {
        if let Some(&known) = self.has_aliases.get() {
            return known;
        }
        let vendor = &self.device.driver.vendor;
        if !vendor.defines_aliases() || !vendor.can_copy() || self.is_exportable() {
            return false;
        }
        // This fails in a callback, and shows the capture of any blocking stream. The others cannot
        // be seen, and are not disturbed: the probe runs in relaxed mode on a stream of its own.
        // SAFETY: every context has the default stream.
        if self.device.run(|driver| unsafe { is_capturing(driver, Handle::NULL) }) != Ok(false) {
            return false;
        }
        match self.probe() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => false,
            outcome => *self.has_aliases.get_or_init(|| outcome == Ok(true)),
        }
    }

    /// Maps a new granule twice, and returns whether both mappings show the same bytes.
    fn probe(&self) -> Result<bool> {
        let len = self.granularity();
        let mut granule = self.create(len)?;
        // SAFETY: the granule and the range are new, and each step is undone after its work has ended.
        unsafe {
            let outcome = self.reserve(2 * len).and_then(|home| {
                let outcome = self.map(&mut granule, home).and_then(|()| {
                    let outcome = self.map_alias(&granule, home + len).and_then(|()| {
                        let outcome = self.shows_writes(home, home + len);
                        self.unmap_alias(&granule, home + len).and(outcome)
                    });
                    self.unmap(&mut granule, home).and(outcome)
                });
                self.unreserve(home, 2 * len).and(outcome)
            });
            self.release(&granule).and(outcome)
        }
    }

    /// Only stream order lies between each write and its read. Copies need no multiprocessor, so
    /// they do not wait for a kernel that holds all of those.
    ///
    /// # Safety
    ///
    /// Both addresses are mapped, and nothing else uses them.
    unsafe fn shows_writes(&self, first: usize, second: usize) -> Result<bool> {
        let (sent, mut found) = ([*b"usmpool>", *b"<loopmsu"], [[0_u8; 8]; 2]);
        self.device.run_blocking(|driver, stream| {
            let ways = [(first, second), (second, first)].into_iter().zip(&sent).zip(&mut found);
            for (((to, from), sent), found) in ways {
                // SAFETY: the caller's promise, and both arrays outlive the wait.
                unsafe {
                    driver.vendor.copy(to, sent.as_ptr().expose_provenance(), 8, stream)?;
                    driver.vendor.copy(found.as_mut_ptr().expose_provenance(), from, 8, stream)?;
                }
            }
            Ok(())
        })?;
        Ok(found == sent)
    }
}

/// The driver makes no difference between a granule's mappings.
impl Aliasing for Mapper {
    unsafe fn map_alias(&self, &Granule { len, handle }: &Granule, address: usize) -> Result<()> {
        // SAFETY: the caller promises a reserved, unmapped range.
        unsafe { self.map(&mut Granule { len, handle }, address) }
    }

    unsafe fn unmap_alias(&self, &Granule { len, handle }: &Granule, address: usize) -> Result<()> {
        // SAFETY: the caller promises that the mapping is idle.
        unsafe { self.unmap(&mut Granule { len, handle }, address) }
    }
}
