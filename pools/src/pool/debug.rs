//! Debug mode: guard zones, fill patterns, a quarantine, and what sanitizers are told.
//!
//! A freed block is pending until its work has ended. It is then *examined*, and stays pending in
//! the quarantine, so that a second free is refused however long the first is past.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use usmpool_providers::{AddressSpace, ProviderInfo};

use super::pending::Retired;
use super::watched::Watched;
use super::{After, Core};
use crate::map::Span;
use crate::os::{process, sanitizer};
use crate::watch::paint::{Brush, FREED, FRESH, GUARD};
use crate::{Corruption, PoolError, PoolParams};

/// The least guard zone and quarantine under a sanitizer, which sees nothing without them.
const SANITIZED_GUARD: usize = 64;
const SANITIZED_QUARANTINE: usize = 16 << 20;

pub(super) struct Debugger {
    guard: usize,
    fills: bool,
    is_sanitized: bool,
    capacity: usize,
    quarantine: Mutex<Quarantine>,
    faults: AtomicUsize,
}

#[derive(Default)]
struct Quarantine {
    /// Oldest first. `is_painted` here says that the block holds the pattern of freed memory.
    blocks: VecDeque<(Retired, Watched)>,
    bytes: usize,
}

impl Debugger {
    pub(super) fn new(params: &PoolParams, info: &ProviderInfo) -> Option<Self> {
        let is_sanitized = info.address_space == AddressSpace::Host && sanitizer::is_present();
        let at_least = |size: usize, floor| if is_sanitized { size.max(floor) } else { size };
        (is_sanitized || params.guard > 0 || params.fill || params.quarantine > 0).then(|| Self {
            guard: at_least(params.guard, SANITIZED_GUARD),
            fills: params.fill,
            is_sanitized,
            capacity: at_least(params.quarantine, SANITIZED_QUARANTINE),
            quarantine: Mutex::default(),
            faults: AtomicUsize::new(0),
        })
    }

    pub(super) fn guard(&self) -> usize {
        self.guard
    }

    pub(super) fn faults(&self) -> usize {
        self.faults.load(Relaxed)
    }

    pub(super) fn for_each_quarantined(&self, visit: impl FnMut(Retired)) {
        self.quarantine.lock().blocks.iter().map(|(retired, _)| *retired).for_each(visit);
    }

    /// Leaves a sanitizer no record of memory that goes back to the provider.
    pub(super) fn abandon(&self, others: impl Iterator<Item = Watched>) {
        let quarantined = std::mem::take(&mut *self.quarantine.lock()).blocks;
        let all = quarantined.into_iter().map(|(_, block)| block).chain(others);
        all.for_each(|block| self.tell_sanitizer(sanitizer::allow, self.whole(&block)));
    }

    fn zones(&self, block: &Watched) -> [Range<usize>; 2] {
        let (whole, body) = (self.whole(block), body(block));
        [whole.start..body.start, body.end..whole.end]
    }

    fn whole(&self, block: &Watched) -> Range<usize> {
        block.address - self.guard..body(block).end + self.guard
    }

    fn tell_sanitizer(&self, tell: fn(usize, usize), range: Range<usize>) {
        if self.is_sanitized {
            tell(range.start, range.len());
        }
    }
}

fn body(block: &Watched) -> Range<usize> {
    block.address..block.address + block.size
}

impl Core {
    /// `None` where the memory is out of reach, or the driver may not be called now.
    fn brush(&self) -> Option<Brush<'_>> {
        let brush = Brush::of(&*self.source.provider)?;
        (matches!(brush, Brush::Cpu) || self.source.may_give_back()).then_some(brush)
    }

    /// Whether a block whose work has ended can be examined now.
    pub(super) fn can_examine(&self) -> bool {
        self.source.may_give_back() || self.brush().is_some()
    }

    /// Paints a new block, and returns whether its guard zones could be.
    pub(super) fn dress(&self, debugger: &Debugger, block: &Watched) -> bool {
        let zones = debugger.zones(block);
        // SAFETY: the block is new, and debug mode reuses no memory before its work has ended.
        let paint = |range, byte| self.brush().is_some_and(|it| unsafe { it.paint(range, byte) });
        if debugger.fills {
            paint(body(block), FRESH);
        }
        let is_painted = zones.iter().all(|zone| paint(zone.clone(), GUARD));
        zones.into_iter().for_each(|zone| debugger.tell_sanitizer(sanitizer::forbid, zone));
        is_painted
    }

    /// Frees a block. If no work may still use it, the error is what its guard zones show.
    pub(super) fn free_examined(
        &self,
        span: &'static Span,
        base: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        self.tick();
        let (block, uses) = self.retire(span, base)?;
        let mut waits = self.waits_of(after, uses);
        if waits.is_over() && self.can_examine() {
            return self.examine(block);
        }
        self.park(block, waits);
        Ok(())
    }

    /// Checks the guard zones of a block that nothing uses any more, and quarantines it.
    pub(super) fn examine(&self, retired: Retired) -> Result<(), PoolError> {
        let (Some(watch), Some(debugger)) = (&self.watch, self.debugger()) else { return Ok(()) };
        let first = watch.blocks.lock().extract_if(retired.address().., |_, _| true).next();
        let Some((_, mut block)) = first else { return Ok(()) };
        debugger.tell_sanitizer(sanitizer::allow, debugger.whole(&block));
        let changed = self.brush().filter(|_| block.is_painted).and_then(|brush| {
            // SAFETY: the block is pending, and its work has ended.
            let check = |zone| unsafe { brush.first_change(zone, GUARD) };
            debugger.zones(&block).into_iter().find_map(check)
        });
        // SAFETY: likewise.
        block.is_painted = debugger.fills
            && self.brush().is_some_and(|it| unsafe { it.paint(body(&block), FREED) });
        debugger.tell_sanitizer(sanitizer::forbid, debugger.whole(&block));
        let mut quarantine = debugger.quarantine.lock();
        quarantine.bytes += retired.size();
        quarantine.blocks.push_back((retired, block));
        drop(quarantine);
        // The newest block stays, however large it is.
        let keep = if debugger.capacity > 0 { debugger.capacity.max(retired.size()) } else { 0 };
        self.shrink_quarantine(keep);
        changed.map_or(Ok(()), |at| Err(self.report(debugger, &block, at).into()))
    }

    /// Frees the oldest quarantined blocks until at most `keep` bytes are left.
    pub(super) fn shrink_quarantine(&self, keep: usize) {
        let Some(debugger) = self.debugger() else { return };
        let oldest = || {
            let mut quarantine = debugger.quarantine.lock();
            let is_over = quarantine.bytes > keep;
            let (retired, block) = quarantine.blocks.pop_front_if(|_| is_over)?;
            quarantine.bytes -= retired.size();
            Some((retired, block))
        };
        while let Some((retired, block)) = oldest() {
            self.check_quarantined(debugger, &block);
            self.release_retired(retired);
        }
    }

    /// Checks what is still in the quarantine of a pool that is being dropped.
    pub(super) fn check_whole_quarantine(&self) {
        let (Some(debugger), Ok(())) = (self.debugger(), self.check_not_forked()) else { return };
        let blocks = debugger.quarantine.lock().blocks.clone();
        blocks.iter().for_each(|(_, block)| self.check_quarantined(debugger, block));
    }

    fn check_quarantined(&self, debugger: &Debugger, block: &Watched) {
        debugger.tell_sanitizer(sanitizer::allow, debugger.whole(block));
        let brush = self.brush().filter(|_| block.is_painted);
        // SAFETY: the block is pending, and its work has ended.
        if let Some(at) = brush.and_then(|it| unsafe { it.first_change(body(block), FREED) }) {
            self.report(debugger, block, at);
        }
    }

    /// Also prints the fault, since a destructor or a stream's free has nobody to return it to.
    #[cold]
    fn report(&self, debugger: &Debugger, block: &Watched, at: usize) -> Corruption {
        let offset = at.wrapping_sub(block.address).cast_signed();
        let fault = Corruption { address: block.address, size: block.size, offset };
        debugger.faults.fetch_add(1, Relaxed);
        tracing::error!(pool = %self, "{fault}");
        process::tell(format_args!("{self}: {fault}"));
        fault
    }
}
