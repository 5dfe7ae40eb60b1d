//! One contiguous range of the large-block pool: what backs it, and where its nodes start.

#![forbid(unsafe_code)]

use std::ops::Range;

use usmpool_providers::ProviderError;

use super::NodeKey;
use super::best_fit::Zone;
use super::granules::Granules;
use crate::map::Span;
use crate::source::Extent;
use crate::util::{BitSet, Headroom};

/// A plain allocation of the provider, which can go back only as a whole.
pub(super) struct Segment {
    pub(super) extent: Extent,
    /// What blocks and pending work use of it.
    pub(super) used: usize,
    /// Became idle in this period of decay.
    pub(super) is_recent: bool,
    /// While it has no block, shorter requests go elsewhere if they can, since they would pin it.
    pub(super) shortest: usize,
}

pub(super) enum Backing {
    Segment(Segment),
    Granules(Granules),
}

pub(super) struct Region {
    pub(super) span: &'static Span,
    pub(super) range: Range<usize>,
    pub(super) zone: Zone,
    pub(super) backing: Backing,
    pub(super) lowest_node: NodeKey,
    pub(super) starts: Starts,
}

impl Region {
    #[inline(always)]
    pub(super) fn is_backed(&self, range: &Range<usize>) -> bool {
        self.granules().is_none_or(|granules| granules.all_mapped(granules.under(range)))
    }

    /// Whether a block of `size` bytes should go into a hole of `len` bytes here.
    #[inline(always)]
    pub(super) fn welcomes(&self, size: usize, len: usize) -> bool {
        !matches!(&self.backing, Backing::Segment(it) if size < it.shortest && len == self.range.len())
    }

    /// The longest runs of `range` that have memory behind them.
    pub(super) fn backed_runs(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let whole = self.granules().is_none().then(|| range.clone());
        self.granules()
            .map(|granules| granules.backed_runs(range))
            .into_iter()
            .flatten()
            .chain(whole)
    }

    /// Notes that an unused range is used, and returns how many bytes stop being idle.
    #[inline(always)]
    pub(super) fn occupy(&mut self, range: &Range<usize>) -> usize {
        match &mut self.backing {
            Backing::Segment(segment) => {
                segment.used += range.len();
                if segment.used == range.len() { segment.extent.reserved() } else { 0 }
            }
            Backing::Granules(granules) => granules.occupy(range),
        }
    }

    /// Notes that a used range no longer is, and returns how many bytes become idle.
    #[inline(always)]
    pub(super) fn vacate(&mut self, range: &Range<usize>) -> usize {
        match &mut self.backing {
            Backing::Segment(segment) => {
                (segment.used, segment.is_recent) = (segment.used - range.len(), true);
                if segment.used == 0 { segment.extent.reserved() } else { 0 }
            }
            Backing::Granules(granules) => granules.vacate(range),
        }
    }

    pub(super) fn start_period(&mut self) {
        match &mut self.backing {
            Backing::Segment(segment) => segment.is_recent = false,
            Backing::Granules(granules) => granules.start_period(),
        }
    }

    #[inline(always)]
    pub(super) fn granules(&self) -> Option<&Granules> {
        if let Backing::Granules(granules) = &self.backing { Some(granules) } else { None }
    }

    pub(super) fn granules_mut(&mut self) -> Option<&mut Granules> {
        if let Backing::Granules(granules) = &mut self.backing { Some(granules) } else { None }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let starts =
            self.starts.nodes.capacity() * size_of::<u32>() + self.starts.occupied.heap_bytes();
        self.span.heap_bytes() + self.granules().map_or(0, Granules::heap_bytes) + starts
    }
}

/// A region's nodes other than holes by start address, in cells no longer than the shortest of those, so
/// that at most one starts in each.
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

    /// The last node that starts in the cell of `address` or before it.
    #[inline]
    pub(super) fn at_or_before(&self, address: usize) -> Option<NodeKey> {
        self.occupied.previous(self.cell(address)).map(|cell| self.nodes[cell] as usize)
    }

    /// The last node that starts before the cell of `address`.
    pub(super) fn before(&self, address: usize) -> Option<NodeKey> {
        let cell = self.occupied.previous(self.cell(address).checked_sub(1)?)?;
        Some(self.nodes[cell] as usize)
    }

    #[inline]
    fn cell(&self, address: usize) -> usize {
        (address - self.base) >> self.cell_shift
    }
}
