//! One contiguous range of the large-block pool: what backs it, and where its blocks start.

#![forbid(unsafe_code)]

use std::ops::Range;

use usmpool_providers::ProviderError;

use super::NodeKey;
use super::granules::{Eligible, Granules};
use crate::map::Span;
use crate::source::Extent;
use crate::util::{BitSet, Headroom};

/// A plain allocation of the provider, which can go back only as a whole.
pub(super) struct Segment {
    pub(super) extent: Extent,
    is_idle: bool,
    /// Became idle in this period of decay.
    is_recent: bool,
    /// The last run during which it was used.
    run: u64,
    /// While it is idle, shorter requests go elsewhere if they can, since they would pin it.
    shortest: usize,
}

impl Segment {
    pub(super) fn new(extent: Extent, shortest: usize) -> Self {
        Self { extent, is_idle: true, is_recent: true, run: 0, shortest }
    }

    #[inline(always)]
    pub(super) fn accepts(&self, size: usize) -> bool {
        !self.is_idle || size >= self.shortest
    }

    #[inline]
    fn claim(&mut self, run: u64) -> usize {
        self.run = run;
        usize::from(std::mem::take(&mut self.is_idle)) * self.extent.reserved()
    }

    pub(super) fn is_eligible(&self, which: Eligible) -> bool {
        self.is_idle
            && match which {
                Eligible::All => true,
                Eligible::UnusedIn(run) => run != self.run,
                Eligible::Stale => !self.is_recent,
            }
    }
}

pub(super) enum Backing {
    Segment(Segment),
    Granules(Granules),
}

pub(super) struct Region {
    pub(super) span: &'static Span,
    pub(super) range: Range<usize>,
    pub(super) backing: Backing,
    pub(super) lowest_node: NodeKey,
    pub(super) starts: Starts,
}

impl Region {
    /// Whether `block` can be placed with no provider call.
    #[inline]
    pub(super) fn is_backed(&self, block: &Range<usize>) -> bool {
        match &self.backing {
            Backing::Segment(segment) => segment.accepts(block.len()),
            Backing::Granules(granules) => granules.all_mapped(granules.under(block)),
        }
    }

    /// The longest runs of `hole` that have memory behind them.
    pub(super) fn backed_runs(&self, hole: Range<usize>) -> Vec<Range<usize>> {
        match &self.backing {
            Backing::Segment(_) => vec![hole],
            Backing::Granules(granules) => granules.backed_runs(&hole),
        }
    }

    /// Notes that `block` is in use, and returns how many bytes stop being idle.
    #[inline]
    pub(super) fn claim(&mut self, block: &Range<usize>, run: u64) -> usize {
        match &mut self.backing {
            Backing::Segment(segment) => segment.claim(run),
            Backing::Granules(granules) => granules.claim(granules.under(block), run),
        }
    }

    /// As [`claim`](Self::claim), if the block has memory behind it.
    #[inline(always)]
    pub(super) fn claim_if_backed(&mut self, block: &Range<usize>, run: u64) -> Option<usize> {
        match &mut self.backing {
            Backing::Segment(segment) => segment.accepts(block.len()).then(|| segment.claim(run)),
            Backing::Granules(granules) => granules.claim_if_mapped(block, run),
        }
    }

    /// Notes that `block` is now part of `hole`, and returns how many bytes become idle.
    #[inline(always)]
    pub(super) fn vacate(&mut self, block: &Range<usize>, hole: &Range<usize>) -> usize {
        match &mut self.backing {
            Backing::Segment(segment) if *hole == self.range => {
                (segment.is_idle, segment.is_recent) = (true, true);
                segment.extent.reserved()
            }
            Backing::Segment(_) => 0,
            Backing::Granules(granules) => granules.vacate(block, hole),
        }
    }

    pub(super) fn start_period(&mut self) {
        match &mut self.backing {
            Backing::Segment(segment) => segment.is_recent = false,
            Backing::Granules(granules) => granules.start_period(),
        }
    }

    pub(super) fn granules_mut(&mut self) -> Option<&mut Granules> {
        match &mut self.backing {
            Backing::Segment(_) => None,
            Backing::Granules(granules) => Some(granules),
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let backing = match &self.backing {
            Backing::Segment(_) => 0,
            Backing::Granules(granules) => granules.heap_bytes(),
        };
        let starts =
            self.starts.nodes.capacity() * size_of::<u32>() + self.starts.occupied.heap_bytes();
        self.span.heap_bytes() + backing + starts
    }
}

/// A region's live blocks by start address, in cells no longer than the shortest block, so that at
/// most one starts in each.
pub(super) struct Starts {
    base: usize,
    cell_shift: u32,
    nodes: Vec<u32>,
    occupied: BitSet,
}

impl Starts {
    pub(super) fn new(base: usize, cell: usize) -> Self {
        Self { base, cell_shift: cell.ilog2(), nodes: Vec::new(), occupied: BitSet::default() }
    }

    /// Makes sure that entering a block at `start` needs next to no host memory.
    #[inline(always)]
    pub(super) fn make_room(&mut self, start: usize) -> Result<(), ProviderError> {
        let len = self.cell(start) + 1;
        if len > self.nodes.capacity() { Headroom::grow(&mut self.nodes, len) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, start: usize, node: NodeKey) {
        let cell = self.cell(start);
        if cell >= self.nodes.len() {
            self.nodes.resize(cell + 1, 0);
        }
        self.nodes[cell] = node as u32;
        self.occupied.insert(cell);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, start: usize) {
        self.occupied.remove(self.cell(start));
    }

    /// The node that last started in the cell of `address`, whatever has become of it, or node 0.
    #[inline(always)]
    pub(super) fn guess(&self, address: usize) -> Option<NodeKey> {
        self.nodes.get(address.wrapping_sub(self.base) >> self.cell_shift).map(|&it| it as usize)
    }

    /// The last block that starts in the cell of `address` or before it.
    #[inline]
    pub(super) fn at_or_before(&self, address: usize) -> Option<NodeKey> {
        self.occupied.previous(self.cell(address)).map(|cell| self.nodes[cell] as usize)
    }

    /// The last block that starts before the cell of `address`.
    pub(super) fn before(&self, address: usize) -> Option<NodeKey> {
        let cell = self.occupied.previous(self.cell(address).checked_sub(1)?)?;
        Some(self.nodes[cell] as usize)
    }

    #[inline]
    fn cell(&self, address: usize) -> usize {
        (address - self.base) >> self.cell_shift
    }
}
