//! Lists the large-block pool's memory, for a snapshot.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use super::LargeHeap;
use super::best_fit::State;
use super::granules::Granules;
use super::region::Backing;
use crate::{HeldRange, Origin, RunState};

impl LargeHeap {
    /// Adds its segments and granules to `ranges`. `slabs` has what is in its slabs, by address.
    pub(crate) fn snapshot(&self, slabs: &BTreeMap<usize, HeldRange>, ranges: &mut Vec<HeldRange>) {
        let arena = self.arena.lock();
        for (_, region) in &arena.regions {
            let mut held = Vec::new();
            if let Backing::Segment(segment) = &region.backing {
                let padding = segment.extent.padding();
                let mut range = HeldRange::new(segment.extent.address - padding, Origin::Segment);
                range.push(RunState::Padding, region.range.start - range.address);
                held.push(range);
            }
            let above = |&key: &usize| arena.best_fit.above(key);
            for key in std::iter::successors(Some(region.lowest_node), above) {
                let node = &arena.best_fit.nodes[key];
                for part in region.backed_runs(node.range()) {
                    let joins = |last: &mut HeldRange| last.end() == part.start;
                    let new = || HeldRange::new(part.start, Origin::Granules);
                    let mut range = held.pop_if(joins).unwrap_or_else(new);
                    match (node.state, &region.backing) {
                        (State::Live | State::Marked, _) => range.push(RunState::Live, part.len()),
                        (State::Hole, Backing::Granules(it)) => push_hole(&mut range, it, part),
                        (State::Hole, _) if part == region.range => {
                            range.push(RunState::Idle, part.len());
                        }
                        (State::Hole, _) => range.push(RunState::Hole, part.len()),
                        (State::Held | State::Pending | State::Spare, _) => match slabs
                            .get(&part.start)
                        {
                            // Another thread may have replaced the slab since it was listed.
                            Some(slab) if node.state == State::Held && slab.len <= part.len() => {
                                slab.runs.iter().for_each(|run| range.push_run(*run));
                                range.push(RunState::Padding, part.len() - slab.len);
                            }
                            _ => range.push(RunState::Pending, part.len()),
                        },
                    }
                    held.push(range);
                }
            }
            if let (Backing::Segment(segment), [range]) = (&region.backing, &mut held[..]) {
                range.push(RunState::Padding, segment.extent.reserved() - range.len);
            }
            ranges.append(&mut held);
        }
    }
}

/// Free room is idle where it covers whole granules.
fn push_hole(range: &mut HeldRange, granules: &Granules, hole: Range<usize>) {
    let slots = granules.under(&hole);
    let (first, last) = (granules.addresses(slots.start), granules.addresses(slots.end - 1));
    let start = if first.start == hole.start { first.start } else { first.end };
    let end = if last.end == hole.end { last.end } else { last.start };
    if start < end {
        range.push(RunState::Hole, start - hole.start);
        range.push(RunState::Idle, end - start);
        range.push(RunState::Hole, hole.end - end);
    } else {
        range.push(RunState::Hole, hole.len());
    }
}
