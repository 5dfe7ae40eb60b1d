//! Where large blocks go: best fit with immediate coalescing, in integers alone.
//!
//! Nodes tile each region in address order. Holes are also listed in bins by length. The choice of
//! a hole depends on the set of holes and not on their history, unless a bin is longer than
//! [`SCAN`]. A step that repeats is therefore placed the same way each time.

#![forbid(unsafe_code)]

use std::hint::select_unpredictable;
use std::ops::Range;

use usmpool_providers::ProviderError;

use super::backlog::{Backlog, Entry, EntryKey};
use crate::util::{Headroom, Linked, Links, Lists, LogBins, align_up};

/// Lengths in a bin differ by at most a 32nd.
const BINS: LogBins = LogBins::new(512, 5);
/// The holes of a bin are all compared if there are at most this many. A longer bin gets only a
/// glance, since its nodes are unlikely to be in the CPU's cache.
const SCAN: usize = 16;
const GLANCE: usize = 2;
const NONE: u32 = u32::MAX;

/// Names a node for as long as it is not merged into the one below.
pub(crate) type NodeKey = usize;

/// Holes of one zone serve only its requests, until memory runs out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zone {
    Blocks,
    Slabs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Hole,
    /// A slab, a block that is still being backed, or a freed one that its pool keeps track of.
    Held,
    Live,
    /// Live, with uses on streams that its free has to look up.
    Marked,
    /// Freed on a stream, and in the backlog.
    Pending,
    /// Merged away. `above` names the next such node.
    Spare,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) start: usize,
    pub(super) len: usize,
    /// A pending node's place in the backlog.
    entry: EntryKey,
    pub(super) region: u32,
    below: u32,
    above: u32,
    links: Links,
    zone: Zone,
    pub(super) state: State,
}

impl Node {
    #[inline]
    pub(super) fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

impl Linked for Node {
    #[inline]
    fn links(&self) -> Links {
        self.links
    }

    #[inline]
    fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }
}

/// A place for a block inside a hole.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    pub(super) hole: NodeKey,
    pub(super) start: usize,
}

#[derive(Default)]
pub(super) struct BestFit {
    pub(super) nodes: Vec<Node>,
    first_spare: Option<u32>,
    bins: [Lists; 2],
    pub(super) backlog: Backlog,
}

/// The first aligned address in `range` with room for `size` bytes.
#[inline]
pub(super) fn start_within(range: Range<usize>, size: usize, align: usize) -> Option<usize> {
    let start = align_up(range.start, align);
    (start.wrapping_sub(range.start) <= (range.end - range.start).checked_sub(size)?)
        .then_some(start)
}

impl BestFit {
    /// Makes sure that placing one request needs no more host memory.
    #[inline(always)]
    pub(super) fn make_room(&mut self) -> Result<(), ProviderError> {
        let len = self.nodes.len() + 4;
        if len > self.nodes.capacity() { Headroom::grow(&mut self.nodes, len) } else { Ok(()) }
    }

    /// Adds a region as one hole. Its key stays that of the region's lowest node.
    pub(super) fn add_region(&mut self, region: usize, zone: Zone, range: Range<usize>) -> NodeKey {
        let key = self.insert(Node {
            start: range.start,
            len: range.len(),
            entry: NONE,
            region: region as u32,
            below: NONE,
            above: NONE,
            links: Links::UNLINKED,
            zone,
            state: State::Hole,
        });
        self.list(key);
        key
    }

    /// Removes a region that is one hole.
    pub(super) fn remove_region(&mut self, hole: NodeKey) {
        self.unlist(hole);
        self.remove(hole);
    }

    /// The shortest hole that fits, and of equal ones the lowest.
    #[inline(always)]
    pub(super) fn find(&self, zone: Zone, size: usize, align: usize) -> Option<Fit> {
        match align {
            1 => self.find_by(zone, size, |node| (node.len >= size).then_some(node.start)),
            _ => self.find_aligned(zone, size, align),
        }
    }

    #[inline(never)]
    fn find_aligned(&self, zone: Zone, size: usize, align: usize) -> Option<Fit> {
        self.find_by(zone, size, |node| start_within(node.range(), size, align))
    }

    #[inline(always)]
    fn find_by(
        &self,
        zone: Zone,
        size: usize,
        start: impl Fn(&Node) -> Option<usize>,
    ) -> Option<Fit> {
        let bins = &self.bins[zone as usize];
        let mut bin = BINS.bin(size);
        loop {
            bin = bins.next_occupied(bin)?;
            let (mut best, mut best_rank) = (NONE as usize, u128::MAX);
            let count = if bins.len(bin) <= SCAN { SCAN } else { GLANCE };
            for hole in bins.keys(&self.nodes, bin).take(count) {
                let node = &self.nodes[hole];
                let rank = (node.len as u128) << 64 | node.start as u128;
                let is_better = (rank < best_rank) & start(node).is_some();
                best = select_unpredictable(is_better, hole, best);
                best_rank = select_unpredictable(is_better, rank, best_rank);
            }
            if let Some(start) = self.nodes.get(best).and_then(&start) {
                return Some(Fit { hole: best, start });
            }
            bin += 1;
        }
    }

    /// Cuts a held node of `size` bytes out of a hole.
    #[inline(always)]
    pub(super) fn carve(&mut self, fit: Fit, size: usize) -> NodeKey {
        let mut key = fit.hole;
        self.unlist(key);
        if fit.start > self.nodes[key].start {
            key = self.split(fit.hole, fit.start);
            self.list(fit.hole);
        }
        if self.nodes[key].len > size {
            let rest = self.split(key, fit.start + size);
            self.list(rest);
        }
        self.nodes[key].state = State::Held;
        key
    }

    /// Turns a node into a hole, and returns the hole that it becomes part of.
    #[inline(always)]
    pub(super) fn release(&mut self, mut key: NodeKey) -> NodeKey {
        let Node { below, above, .. } = self.nodes[key];
        self.nodes[key].state = State::Hole;
        if let Some(above) = self.hole(above) {
            self.unlist(above);
            self.absorb(key, above);
        }
        if let Some(below) = self.hole(below) {
            self.unlist(below);
            self.absorb(below, key);
            key = below;
        }
        self.list(key);
        key
    }

    /// Makes a held node pending, merged with its neighbours on the same stream.
    #[inline]
    pub(super) fn park(&mut self, mut key: NodeKey, list: usize, batch: u64) {
        let is_alike = |&key: &NodeKey| self.pending(key).is_some_and(|it| it.list == list);
        let (below, above) = (self.below(key).filter(is_alike), self.above(key).filter(is_alike));
        if let Some(above) = above {
            self.backlog.remove(self.nodes[above].entry);
            self.absorb(key, above);
        }
        if let Some(below) = below {
            self.backlog.remove(self.nodes[below].entry);
            self.absorb(below, key);
            key = below;
        }
        let node = &mut self.nodes[key];
        (node.state, node.entry) = (State::Pending, self.backlog.push(key, node.len, list, batch));
    }

    /// Turns the part of a pending node that lies in `range` into a held node.
    #[inline]
    pub(super) fn take_pending(&mut self, mut key: NodeKey, range: &Range<usize>) -> NodeKey {
        let (whole, entry) = (self.nodes[key].range(), self.nodes[key].entry);
        if range.start > whole.start {
            self.nodes[key].entry = self.backlog.add_part(entry, key, range.start - whole.start);
            key = self.split(key, range.start);
        }
        if range.end < whole.end {
            let rest = self.split(key, range.end);
            self.nodes[rest].entry = self.backlog.add_part(entry, rest, whole.end - range.end);
        }
        self.backlog.remove(entry);
        self.nodes[key].state = State::Held;
        key
    }

    /// The stream and the batch of a node, if it is pending.
    #[inline]
    pub(super) fn pending(&self, key: NodeKey) -> Option<&Entry> {
        let node = Some(&self.nodes[key]).filter(|node| node.state == State::Pending)?;
        self.backlog.get(node.entry)
    }

    pub(super) fn below(&self, key: NodeKey) -> Option<NodeKey> {
        Some(self.nodes[key].below).filter(|&it| it != NONE).map(|it| it as usize)
    }

    pub(super) fn above(&self, key: NodeKey) -> Option<NodeKey> {
        Some(self.nodes[key].above).filter(|&it| it != NONE).map(|it| it as usize)
    }

    pub(super) fn holes(&self) -> impl Iterator<Item = (NodeKey, &Node)> {
        self.nodes.iter().enumerate().filter(|(_, node)| node.state == State::Hole)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.nodes.capacity() * size_of::<Node>()
            + self.backlog.heap_bytes()
            + self.bins.iter().map(Lists::heap_bytes).sum::<usize>()
    }

    #[inline(always)]
    fn hole(&self, key: u32) -> Option<NodeKey> {
        let key = key as usize;
        self.nodes.get(key).is_some_and(|node| node.state == State::Hole).then_some(key)
    }

    #[inline(always)]
    fn insert(&mut self, node: Node) -> NodeKey {
        let Some(key) = self.first_spare else {
            self.nodes.push(node);
            return self.nodes.len() - 1;
        };
        let next = std::mem::replace(&mut self.nodes[key as usize], node).above;
        self.first_spare = (next != NONE).then_some(next);
        key as usize
    }

    #[inline(always)]
    fn remove(&mut self, key: NodeKey) -> Node {
        let place = &mut self.nodes[key];
        let node = *place;
        place.state = State::Spare;
        place.above = self.first_spare.replace(key as u32).unwrap_or(NONE);
        node
    }

    /// Cuts an unlisted node at `address`, and returns the upper part.
    #[inline(always)]
    fn split(&mut self, key: NodeKey, address: usize) -> NodeKey {
        let node = &self.nodes[key];
        let len = node.start + node.len - address;
        let upper = Node { start: address, len, below: key as u32, ..*node };
        let (above, upper) = (upper.above, self.insert(upper));
        let node = &mut self.nodes[key];
        node.len -= len;
        node.above = upper as u32;
        if let Some(above) = self.nodes.get_mut(above as usize) {
            above.below = upper as u32;
        }
        upper
    }

    /// Merges `upper` into its neighbour `key`. Neither is listed.
    #[inline(always)]
    fn absorb(&mut self, key: NodeKey, upper: NodeKey) {
        let Node { len, above, .. } = self.remove(upper);
        let node = &mut self.nodes[key];
        node.len += len;
        node.above = above;
        if let Some(above) = self.nodes.get_mut(above as usize) {
            above.below = key as u32;
        }
    }

    #[inline(always)]
    fn list(&mut self, key: NodeKey) {
        let Node { zone, len, .. } = self.nodes[key];
        self.bins[zone as usize].push(&mut self.nodes, BINS.bin(len), key);
    }

    #[inline(always)]
    fn unlist(&mut self, key: NodeKey) {
        self.bins[self.nodes[key].zone as usize].unlink(&mut self.nodes, key);
    }
}
