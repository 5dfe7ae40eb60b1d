//! Lists what a pool holds, without changing it.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

use super::pending::Retired;
use super::{Core, Pool};
use crate::class::{Class, SlabMemory, SlabRecord};
use crate::source::Extent;
use crate::{ForkDelay, HeldRange, Origin, RunState};

impl Pool {
    /// The bytes held from the provider, as in [`stats`](Self::stats) but with no pause.
    #[inline]
    pub fn reserved(&self) -> usize {
        self.0.source.reserved()
    }

    /// The memory held from the provider and what is in it, in address order.
    ///
    /// It is exact for a pool at rest. Otherwise each size class and the large-block pool are seen
    /// at moments of their own. A granule on its way back to the provider is in no range.
    pub fn held_ranges(&self) -> Vec<HeldRange> {
        let (core, _delay) = (&*self.0, ForkDelay::begin());
        let (mut ranges, mut carved) = (Vec::new(), BTreeMap::new());
        let mut pending = BTreeSet::new();
        core.for_each_pending(|block| {
            if let Retired::Chunk(chunk) = block {
                pending.insert(chunk.address);
            }
        });
        for class in core.classes.iter() {
            for record in class.slabs.lock().records() {
                let slab = core.survey_slab(class, record, &pending);
                match &record.memory {
                    SlabMemory::Provider(extent) => ranges.push(padded(&slab, extent)),
                    SlabMemory::LargeBlock(_) => drop(carved.insert(slab.address, slab)),
                }
            }
        }
        if let Some(large) = &core.large {
            large.survey(&carved, &mut ranges);
        }
        for (_, (span, extent)) in core.direct.lock().iter() {
            let mut block = HeldRange::new(extent.address, Origin::Direct);
            let is_pending = pending.contains(&extent.address);
            block.push(if is_pending { RunState::Pending } else { RunState::Live }, span.len());
            ranges.push(padded(&block, extent));
        }
        for allocation in core.source.owed_allocations() {
            let mut owed = HeldRange::new(allocation.address, Origin::Direct);
            owed.push(RunState::Pending, allocation.len);
            ranges.push(owed);
        }
        ranges.sort_unstable_by_key(|range| range.address);
        ranges
    }
}

impl Core {
    fn survey_slab(
        &self,
        class: &Class,
        record: &SlabRecord,
        pending: &BTreeSet<usize>,
    ) -> HeldRange {
        let mut slab = HeldRange::new(record.span.base(), Origin::Slab);
        if record.is_empty(class) {
            slab.push(RunState::Idle, class.slab_len);
            return slab;
        }
        for index in 0..class.chunks_per_slab as usize {
            let state = if record.span.live_chunk_at(slab.end(), self.owner.pool).is_some() {
                RunState::Live
            } else if pending.contains(&slab.end()) {
                RunState::Pending
            } else if record.is_free(index) {
                RunState::SlabFree
            } else {
                RunState::Cached
            };
            slab.push(state, class.size);
        }
        slab
    }
}

/// All of the allocation that `contents` lies in.
fn padded(contents: &HeldRange, extent: &Extent) -> HeldRange {
    let mut range = HeldRange::new(extent.address - extent.padding(), contents.origin);
    range.push(RunState::Padding, extent.padding());
    contents.runs.iter().for_each(|run| range.push_run(*run));
    range.push(RunState::Padding, extent.reserved() - range.len);
    range
}
