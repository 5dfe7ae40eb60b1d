//! Which parts of an address range have memory behind them.
//!
//! The range is cut into fixed slots, each of which holds one granule or none. Slots widen with
//! their offset, to between a 256th and a 128th of it: a driver's time is per granule, and the
//! waste at a block's edge should be small beside the pool. The state of 64 slots is a few words,
//! so a block of any length is checked and marked in a few steps.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use usmpool_providers::Granule;

use super::arena::Eligible;
use crate::util::LogBins;

/// Each doubling of the offset has 128 slots, so those of one `Group` are equally wide.
pub(super) const SLOT_BITS: u32 = 7;

/// A granule in its slot.
pub(super) struct Mapped {
    pub(super) granule: Granule,
    /// Its second mappings: the key of each view, and the address there.
    pub(super) aliases: Vec<(usize, usize)>,
}

/// One bit for each of 64 slots.
#[derive(Clone, Copy, Default)]
struct Group {
    mapped: u64,
    /// A block or pending work uses some of it. A slot with a granule is otherwise idle.
    used: u64,
    /// Became idle in this period of decay.
    recent: u64,
    /// Has once given its granule to the other zone.
    passed_on: u64,
}

pub(super) struct Granules {
    base: usize,
    slots: LogBins,
    /// Up to the highest slot ever used.
    groups: Vec<Group>,
    /// The unused bytes of each used slot.
    spare: Vec<usize>,
    by_slot: BTreeMap<usize, Mapped>,
}

/// The groups that `slots` touches, each with the bits of those slots.
#[inline(always)]
fn masks(slots: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (slots.start / 64..slots.end.div_ceil(64)).map(move |group| {
        let below = slots.start.saturating_sub(group * 64);
        let above = (group * 64 + 64).saturating_sub(slots.end);
        (group, u64::MAX << below & u64::MAX >> above)
    })
}

impl Granules {
    pub(super) fn new(base: usize, slots: LogBins) -> Self {
        Self { base, slots, groups: Vec::new(), spare: Vec::new(), by_slot: BTreeMap::new() }
    }

    /// The slots that a range of addresses overlaps.
    #[inline(always)]
    pub(super) fn under(&self, range: &Range<usize>) -> Range<usize> {
        self.slots.bin(range.start - self.base)..self.slots.bin(range.end - 1 - self.base) + 1
    }

    #[inline]
    pub(super) fn addresses(&self, slot: usize) -> Range<usize> {
        let start = self.base + self.slots.start(slot);
        start..start + self.slots.width(slot)
    }

    pub(super) fn slot_around(&self, address: usize) -> Range<usize> {
        self.addresses(self.slots.bin(address - self.base))
    }

    /// The part of `range` that is whole slots. It may be empty.
    pub(super) fn whole_slots(&self, range: Range<usize>) -> Range<usize> {
        let [first, last] = [range.start, range.end].map(|it| self.slot_around(it));
        let start = if first.start == range.start { first.start } else { first.end };
        start..last.start.max(start)
    }

    #[inline(always)]
    pub(super) fn all_mapped(&self, slots: Range<usize>) -> bool {
        masks(slots)
            .all(|(at, mask)| self.groups.get(at).is_some_and(|it| it.mapped & mask == mask))
    }

    /// The bytes of the slots under `range` that have no granule.
    pub(super) fn unmapped_bytes(&self, range: &Range<usize>) -> usize {
        let mapped = |at: usize| self.groups.get(at).map_or(0, |group| group.mapped);
        masks(self.under(range)).map(|(at, mask)| self.bytes(at, mask & !mapped(at))).sum()
    }

    /// The slots under a range, and how many bytes of the first and of the last lie outside it.
    #[inline(always)]
    fn edges(&self, range: &Range<usize>) -> (Range<usize>, [usize; 2]) {
        let (start, last) = (range.start - self.base, range.end - 1 - self.base);
        let ((low, low_width), (high, high_width)) =
            (self.slots.locate(start), self.slots.locate(last));
        (low..high + 1, [start & (low_width - 1), !last & (high_width - 1)])
    }

    /// Notes that an unused range is used, and returns how many bytes stop being idle.
    #[inline(always)]
    pub(super) fn occupy(&mut self, range: &Range<usize>) -> usize {
        let (slots, [before, after]) = self.edges(range);
        if self.spare.len() < slots.end {
            self.grow(slots.end);
        }
        let last = slots.end - 1;
        if slots.start == last {
            self.occupy_edge(last, before + after);
        } else {
            self.occupy_edge(slots.start, before);
            self.occupy_edge(last, after);
        }
        let mut bytes = 0;
        for (at, mask) in masks(slots) {
            let group = &mut self.groups[at];
            let woken = group.mapped & !group.used & mask;
            group.used |= mask;
            if woken != 0 {
                bytes += self.bytes(at, woken);
            }
        }
        bytes
    }

    /// A slot that is not used has no spare bytes on record, like one that is used in full.
    #[inline(always)]
    fn occupy_edge(&mut self, slot: usize, outside: usize) {
        let spare = &mut self.spare[slot];
        *spare = if *spare == 0 { outside } else { *spare + outside - self.slots.width(slot) };
    }

    #[cold]
    fn grow(&mut self, slots: usize) {
        self.groups.resize(slots.div_ceil(64), Group::default());
        self.spare.resize(self.groups.len() * 64, 0);
    }

    /// Notes that a used range no longer is, and returns how many bytes become idle.
    #[inline(always)]
    pub(super) fn vacate(&mut self, range: &Range<usize>) -> usize {
        let (mut slots, [before, after]) = self.edges(range);
        let last = slots.end - 1;
        if slots.start == last {
            slots.end -= self.vacate_edge(last, before + after);
        } else {
            slots = slots.start + self.vacate_edge(slots.start, before)
                ..slots.end - self.vacate_edge(last, after);
        }
        if slots.is_empty() {
            return 0;
        }
        let mut bytes = 0;
        for (at, mask) in masks(slots) {
            let group = &mut self.groups[at];
            group.used &= !mask;
            group.recent |= mask;
            let idled = group.mapped & mask;
            bytes += self.bytes(at, idled);
        }
        bytes
    }

    /// Returns 1 if the slot is still used.
    #[inline(always)]
    fn vacate_edge(&mut self, slot: usize, outside: usize) -> usize {
        let spare = &mut self.spare[slot];
        let is_used = *spare != outside;
        *spare = if is_used { *spare + self.slots.width(slot) - outside } else { 0 };
        is_used.into()
    }

    /// Puts a granule in a slot that has at some time been used. Returns how many bytes become idle.
    pub(super) fn install(&mut self, slot: usize, mapped: Mapped) -> usize {
        let (group, bit) = (&mut self.groups[slot / 64], 1 << (slot % 64));
        group.mapped |= bit;
        let idle = if group.used & bit == 0 { mapped.granule.len } else { 0 };
        self.by_slot.insert(slot, mapped);
        idle
    }

    /// The granules under a range.
    pub(super) fn mapped(&mut self, range: &Range<usize>) -> impl Iterator<Item = &mut Mapped> {
        let slots = self.under(range);
        self.by_slot.range_mut(slots).map(|(_, mapped)| mapped)
    }

    /// Takes out the highest idle granule, of `width` bytes if that is given. Best fit leaves the top
    /// of the range for last, so that one is the least likely to be needed again.
    pub(super) fn take_idle(
        &mut self,
        which: Eligible,
        width: Option<usize>,
    ) -> Option<(usize, Mapped)> {
        let idle = |it: &Group| {
            let spared = match which {
                Eligible::All => 0,
                Eligible::Stale => it.recent,
                Eligible::OutsideOf(_) => it.passed_on,
                Eligible::ShorterThan(_) => u64::MAX,
            };
            it.mapped & !it.used & !spared
        };
        let (at, group) = self.groups.iter_mut().enumerate().rfind(|(at, group)| {
            idle(group) != 0 && width.is_none_or(|it| it == self.slots.width(at * 64))
        })?;
        let bit = idle(group).ilog2();
        group.mapped &= !(1 << bit);
        group.passed_on |= u64::from(matches!(which, Eligible::OutsideOf(_))) << bit;
        self.by_slot.remove_entry(&(at * 64 + bit as usize))
    }

    /// The longest runs of `range` that have memory behind them.
    pub(super) fn backed_runs(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut slots = if range.is_empty() { 0..0 } else { self.under(&range) };
        slots.end = slots.end.min(self.groups.len() * 64);
        let next = move |from: usize, flip: u64| {
            let bits = |(at, mask): (usize, u64)| (at, (self.groups[at].mapped ^ flip) & mask);
            let found = (from < slots.end)
                .then(|| masks(from..slots.end).map(bits).find(|it| it.1 != 0))?;
            found.map(|(at, bits)| at * 64 + bits.trailing_zeros() as usize)
        };
        std::iter::from_fn(move || {
            let first = next(slots.start, 0)?;
            slots.start = next(first, u64::MAX).unwrap_or(slots.end);
            Some(
                self.addresses(first).start.max(range.start)
                    ..self.addresses(slots.start - 1).end.min(range.end),
            )
        })
    }

    pub(super) fn start_period(&mut self) {
        self.groups.iter_mut().for_each(|group| group.recent = 0);
    }

    pub(super) fn count(&self) -> usize {
        self.by_slot.len()
    }

    /// Every granule, with its address.
    pub(super) fn into_mapped(self) -> impl Iterator<Item = (Mapped, usize)> {
        let Self { base, slots, by_slot, .. } = self;
        by_slot.into_iter().map(move |(slot, mapped)| (mapped, base + slots.start(slot)))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let aliases: usize = self.by_slot.values().map(|it| size_of_val(&*it.aliases)).sum();
        // A B-tree's nodes are at least half full.
        let granules = self.by_slot.len() * 2 * size_of::<(usize, Mapped)>();
        size_of_val(&*self.groups) + size_of_val(&*self.spare) + granules + aliases
    }

    #[inline]
    fn bytes(&self, group: usize, bits: u64) -> usize {
        bits.count_ones() as usize * self.slots.width(group * 64)
    }
}
