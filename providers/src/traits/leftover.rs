//! What a failed call could not undo, kept so that it is tried again and not lost.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Granule, Lock, NoDriverCalls, Result, VirtualMemory};

/// An allocation that a failed call had made, and that the driver then refused to take back. It
/// travels with that call's error. If nobody has freed it, dropping it tries once more.
#[derive(Clone)]
pub struct Leftover(Arc<Unfreed>);

type Free = Box<dyn FnMut() -> Result<()> + Send>;

struct Unfreed(Lock<Option<Free>>);

impl Leftover {
    /// An allocation that `free` gives back. It is not called again once it has succeeded.
    pub fn new(free: impl FnMut() -> Result<()> + Send + 'static) -> Self {
        Self(Arc::new(Unfreed(Lock::new(Some(Box::new(free))))))
    }

    /// Tries to give it back. After an error it is still allocated.
    pub fn free(&self) -> Result<()> {
        let mut free = self.0.0.lock()?;
        free.as_mut().map_or(Ok(()), |free| free()).map(|()| *free = None)
    }
}

impl Drop for Unfreed {
    fn drop(&mut self) {
        if let Some(mut free) = self.0.get_mut().take().filter(|_| !NoDriverCalls::is_active()) {
            super::contain_panic(&mut free);
        }
    }
}

impl PartialEq for Leftover {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Leftover {}

impl fmt::Debug for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leftover").finish_non_exhaustive()
    }
}

/// Granules that their owner takes to be unmapped, and that the driver refused to unmap. Each is
/// unmapped before it or its addresses are used again. So its release fails until then, and a pool
/// goes on counting it.
#[derive(Default)]
pub(crate) struct StuckGranules(Lock<Vec<Stuck>>);

struct Stuck {
    /// As its owner knows it. Unmapping may give the granule another.
    handle: usize,
    granule: Granule,
    mapped_at: Option<usize>,
}

impl Stuck {
    fn is(&self, granule: &Granule) -> bool {
        (self.handle, self.granule.len) == (granule.handle, granule.len)
    }

    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.mapped_at.is_some_and(|at| at < range.end && range.start < at + self.granule.len)
    }

    /// # Safety
    ///
    /// `memory` is what mapped the granule.
    unsafe fn unmap(&mut self, memory: &dyn VirtualMemory) -> Result<()> {
        let Some(address) = self.mapped_at else { return Ok(()) };
        // SAFETY: it is mapped there, and its owner does not use it.
        unsafe { memory.unmap(&mut self.granule, address) }.map(|()| self.mapped_at = None)
    }
}

impl StuckGranules {
    /// Notes a granule that is still mapped at `address`, where nothing uses it.
    pub(crate) fn add(&self, &Granule { len, handle }: &Granule, address: usize) {
        let granule = Granule { len, handle };
        // If this fails, so does every later use of a granule.
        if let Ok(mut all) = self.0.lock() {
            all.push(Stuck { handle, granule, mapped_at: Some(address) });
        }
    }

    /// Unmaps what is stuck in a range, before that is mapped or unreserved.
    ///
    /// # Safety
    ///
    /// `memory` is what mapped the granules.
    pub(crate) unsafe fn clear(
        &self,
        memory: &dyn VirtualMemory,
        address: usize,
        len: usize,
    ) -> Result<()> {
        let (mut all, range) = (self.0.lock()?, address..address.saturating_add(len));
        // SAFETY: the caller's promise is the same.
        all.iter_mut()
            .filter(|it| it.overlaps(&range))
            .try_for_each(|it| unsafe { it.unmap(memory) })
    }

    /// Makes a granule and its destination ready for mapping.
    ///
    /// # Safety
    ///
    /// As for [`clear`](Self::clear).
    pub(crate) unsafe fn before_map(
        &self,
        memory: &dyn VirtualMemory,
        granule: &mut Granule,
        address: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.clear(memory, address, granule.len)?;
            if let Some(handle) = self.take(memory, granule, |it| Ok(it.handle))? {
                granule.handle = handle;
            }
        }
        Ok(())
    }

    /// Runs `release` on a granule, after unmapping it if it is stuck.
    ///
    /// # Safety
    ///
    /// As for [`clear`](Self::clear).
    pub(crate) unsafe fn release(
        &self,
        memory: &dyn VirtualMemory,
        granule: &Granule,
        release: impl Fn(&Granule) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.take(memory, granule, &release) }?.map_or_else(|| release(granule), Ok)
    }

    /// Unmaps a stuck granule, and forgets it if `then` succeeds. `None` if it is not stuck.
    ///
    /// # Safety
    ///
    /// As for [`clear`](Self::clear).
    unsafe fn take<T>(
        &self,
        memory: &dyn VirtualMemory,
        granule: &Granule,
        then: impl FnOnce(&Granule) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut all = self.0.lock()?;
        let Some(at) = all.iter().position(|it| it.is(granule)) else { return Ok(None) };
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { all[at].unmap(memory) }.and_then(|()| then(&all[at].granule));
        outcome.inspect(|_| _ = all.swap_remove(at)).map(Some)
    }
}
