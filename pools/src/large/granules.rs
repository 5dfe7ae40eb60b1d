//! Which parts of an address range have memory behind them.
//!
//! The range is cut into fixed slots, each of which holds one granule or none. Slots widen with
//! their offset, to between a 512th and a 256th of it: a driver's time is per granule, and the
//! waste at a block's edge should be small beside the pool. The state of 64 slots is a few words,
//! so a block of any length is checked and marked in a few steps.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use usmpool_providers::Granule;

use crate::util::LogBins;

/// Each doubling of the offset has 256 slots, so those of one `Group` are equally wide.
pub(super) const SLOT_BITS: u32 = 8;

/// Which idle memory may be taken.
#[derive(Clone, Copy, Debug)]
pub(super) enum Eligible {
    All,
    /// What no block has used during this run of repeated requests.
    UnusedIn(u64),
    /// What has been idle for this whole period of decay.
    Stale,
}

/// One bit for each of 64 slots.
#[derive(Clone, Copy, Default)]
struct Group {
    mapped: u64,
    /// Left by the last block that overlapped it. With a granule, it is idle.
    vacant: u64,
    /// Became idle in this period of decay.
    recent: u64,
    /// Used during `run`.
    used: u64,
    run: u64,
}

impl Group {
    /// Marks the slots of `mask` as overlapped by a block, and returns those that were idle.
    #[inline(always)]
    fn claim(&mut self, mask: u64, run: u64) -> u64 {
        let woken = self.vacant & self.mapped & mask;
        self.vacant &= !mask;
        self.used = if self.run == run { self.used | mask } else { mask };
        self.run = run;
        woken
    }

    fn eligible(&self, which: Eligible) -> u64 {
        self.vacant
            & self.mapped
            & match which {
                Eligible::UnusedIn(run) if run == self.run => !self.used,
                Eligible::Stale => !self.recent,
                Eligible::All | Eligible::UnusedIn(_) => u64::MAX,
            }
    }
}

pub(super) struct Granules {
    base: usize,
    slots: LogBins,
    narrowest: usize,
    /// Up to the highest slot ever claimed.
    groups: Vec<Group>,
    by_slot: BTreeMap<usize, Granule>,
}

/// The groups that `slots` touches, each with the bits of those slots.
#[inline]
fn masks(slots: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (slots.start / 64..slots.end.div_ceil(64)).map(move |group| {
        let below = slots.start.saturating_sub(group * 64);
        let above = (group * 64 + 64).saturating_sub(slots.end);
        (group, u64::MAX << below & u64::MAX >> above)
    })
}

impl Granules {
    pub(super) fn new(base: usize, slots: LogBins) -> Self {
        Self {
            base,
            slots,
            narrowest: slots.width(0),
            groups: Vec::new(),
            by_slot: BTreeMap::new(),
        }
    }

    /// The slots that a range of addresses overlaps.
    #[inline]
    pub(super) fn under(&self, range: &Range<usize>) -> Range<usize> {
        self.slots.bin(range.start - self.base)..self.slots.bin(range.end - 1 - self.base) + 1
    }

    #[inline]
    pub(super) fn addresses(&self, slot: usize) -> Range<usize> {
        let start = self.base + self.slots.start(slot);
        start..start + self.slots.width(slot)
    }

    #[inline]
    pub(super) fn all_mapped(&self, slots: Range<usize>) -> bool {
        masks(slots)
            .all(|(at, mask)| self.groups.get(at).is_some_and(|it| it.mapped & mask == mask))
    }

    /// The bytes of `slots` that have no granule.
    pub(super) fn unmapped_bytes(&self, slots: Range<usize>) -> usize {
        let mapped = |at: usize| self.groups.get(at).map_or(0, |group| group.mapped);
        masks(slots).map(|(at, mask)| self.bytes(at, mask & !mapped(at))).sum()
    }

    /// Marks `slots` as overlapped by a block, and returns how many bytes stop being idle.
    pub(super) fn claim(&mut self, slots: Range<usize>, run: u64) -> usize {
        if self.groups.len() < slots.end.div_ceil(64) {
            self.groups.resize(slots.end.div_ceil(64), Group::default());
        }
        let mut bytes = 0;
        for (at, mask) in masks(slots) {
            let woken = self.groups[at].claim(mask, run);
            bytes += self.bytes(at, woken);
        }
        bytes
    }

    /// As [`claim`](Self::claim), if every slot under `block` has a granule.
    #[inline(always)]
    pub(super) fn claim_if_mapped(&mut self, block: &Range<usize>, run: u64) -> Option<usize> {
        let (first, width) = self.slots.locate(block.start - self.base);
        // The slots of a group are equally wide.
        let further = ((block.start - self.base) % width + (block.end - 1 - block.start))
            >> width.trailing_zeros();
        if first % 64 + further >= 64 {
            let slots = self.under(block);
            return self.all_mapped(slots.clone()).then(|| self.claim(slots, run));
        }
        let mask = u64::MAX >> (63 - further) << (first % 64);
        let group = self.groups.get_mut(first / 64).filter(|it| it.mapped & mask == mask)?;
        Some(match group.claim(mask, run) {
            0 => 0,
            woken => woken.count_ones() as usize * width,
        })
    }

    /// Notes that `block` is now part of `hole`, and returns how many bytes become idle.
    #[inline(always)]
    pub(super) fn vacate(&mut self, block: &Range<usize>, hole: &Range<usize>) -> usize {
        if hole.end - hole.start < self.narrowest {
            return 0;
        }
        let (start, end) = (block.start - self.base, block.end - 1 - self.base);
        let ((first, first_width), (last, last_width)) =
            (self.slots.locate(start), self.slots.locate(end));
        let is_first_shared = start & !(first_width - 1) < hole.start - self.base;
        let is_last_shared = end | (last_width - 1) >= hole.end - self.base;
        let slots = first + usize::from(is_first_shared)..last + usize::from(!is_last_shared);
        if slots.is_empty() {
            return 0;
        }
        let mut bytes = 0;
        for (at, mask) in masks(slots) {
            let group = &mut self.groups[at];
            let idled = group.mapped & mask;
            group.vacant |= mask;
            group.recent |= mask;
            bytes += self.bytes(at, idled);
        }
        bytes
    }

    /// Puts a granule in a slot that a block has at some time claimed. Returns how many bytes become idle.
    pub(super) fn install(&mut self, slot: usize, granule: Granule) -> usize {
        let (group, bit) = (&mut self.groups[slot / 64], 1 << (slot % 64));
        group.mapped |= bit;
        let idle = if group.vacant & bit == 0 { 0 } else { granule.len };
        self.by_slot.insert(slot, granule);
        idle
    }

    /// Takes out the highest eligible granule, of `width` bytes if that is given. Best fit leaves
    /// the top of the range for last, so that one is the least likely to be needed again.
    pub(super) fn take_idle(
        &mut self,
        which: Eligible,
        width: Option<usize>,
    ) -> Option<(usize, Granule)> {
        let (at, group) = self.groups.iter_mut().enumerate().rfind(|(at, group)| {
            group.eligible(which) != 0 && width.is_none_or(|it| it == self.slots.width(at * 64))
        })?;
        let bit = group.eligible(which).ilog2();
        group.mapped &= !(1 << bit);
        self.by_slot.remove_entry(&(at * 64 + bit as usize))
    }

    /// The longest runs of `range` that have memory behind them.
    pub(super) fn backed_runs(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (&slot, _) in self.by_slot.range(self.under(range)) {
            let slot = self.addresses(slot);
            let piece = slot.start.max(range.start)..slot.end.min(range.end);
            match runs.last_mut() {
                Some(run) if run.end == piece.start => run.end = piece.end,
                _ => runs.push(piece),
            }
        }
        runs
    }

    pub(super) fn start_period(&mut self) {
        self.groups.iter_mut().for_each(|group| group.recent = 0);
    }

    pub(super) fn is_bare(&self) -> bool {
        self.by_slot.is_empty()
    }

    /// Every granule, with its address.
    pub(super) fn into_mapped(self) -> impl Iterator<Item = (Granule, usize)> {
        let Self { base, slots, by_slot, .. } = self;
        by_slot.into_iter().map(move |(slot, granule)| (granule, base + slots.start(slot)))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // A B-tree's nodes are at least half full.
        self.groups.capacity() * size_of::<Group>()
            + self.by_slot.len() * 2 * size_of::<(usize, Granule)>()
    }

    #[inline]
    fn bytes(&self, group: usize, bits: u64) -> usize {
        bits.count_ones() as usize * self.slots.width(group * 64)
    }
}
