//! Finds the span that holds any address.
//!
//! The address space is cut into cells, once per tier: 64 KiB cells for slabs and small spans, wider
//! ones for long spans, so that none of those is entered in more than a few dozen. A cell names the
//! span that reaches into it from below, and the one that starts in it. Where that is not enough
//! (spans shorter than a cell, or nested), the cell is *crowded* and its spans are listed under the
//! writers' lock. Cells come in leaves, found by hashing the high address bits, so all 64 bits count.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::iter::successors;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::span::Span;
use crate::sync::AtomicUsize;
use crate::util::{OptionalStaticRef, StaticRef};

/// The logarithm of each tier's cell size.
pub(super) const TIER_SHIFTS: [u32; 7] = [16, 21, 27, 33, 39, 45, 51];
const LEAF_BITS: u32 = 10;
const LEAF_CELLS: usize = 1 << LEAF_BITS;
const ROOT_BITS: u32 = 13;

static VACANT: Span = Span::empty();
static CROWDED: Span = Span::empty();

static ROOT: [OptionalStaticRef<Leaf>; 1 << ROOT_BITS] =
    [const { OptionalStaticRef::new() }; 1 << ROOT_BITS];

/// The spans of each crowded cell, oldest first.
type Crowds = BTreeMap<CellId, Vec<&'static Span>>;

/// An empty leaf is reused once it is the last of its chain, since a reader that is still on it then
/// has no later one to miss.
struct Leaf {
    key: AtomicUsize,
    /// The next leaf with the same hash.
    next: OptionalStaticRef<Leaf>,
    /// The next leaf that is out of use.
    spare: OptionalStaticRef<Leaf>,
    /// How many spans it has cells of.
    spans: AtomicUsize,
    cells: Box<[Cell]>,
}

/// Only the writers know the spans of the cell.
pub(super) struct Crowded;

struct Cell {
    /// Where the second span starts.
    split: AtomicUsize,
    /// The span that reaches in from below, and the one that starts here.
    spans: [StaticRef<Span>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CellId {
    tier: usize,
    number: usize,
}

impl CellId {
    #[inline(always)]
    pub(super) fn of(address: usize, tier: usize) -> Self {
        Self { tier, number: address >> TIER_SHIFTS[tier] }
    }

    /// What `check` makes of the cell's span that holds `address`. `Err` if the cell is crowded.
    #[inline(always)]
    pub(super) fn find<T>(
        self,
        address: usize,
        check: impl Fn(&'static Span) -> Option<T>,
    ) -> Result<Option<T>, Crowded> {
        let Some(cell) = self.cell() else { return Ok(None) };
        // Loading both keeps the choice from adding a load to the chain.
        let ([low, high], is_high) = (cell.load(), address >= cell.split.load(Relaxed));
        let (likely, other) = std::hint::select_unpredictable(is_high, (high, low), (low, high));
        for span in [likely, other] {
            if ptr::eq(span, &CROWDED) {
                return Err(Crowded);
            } else if !ptr::eq(span, &VACANT)
                && let found @ Some(_) = check(span)
            {
                return Ok(found);
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn leaf_key(self) -> usize {
        self.number >> LEAF_BITS | self.tier << 48
    }

    /// The start of the chain that its leaf is on.
    #[inline(always)]
    fn root(self) -> &'static OptionalStaticRef<Leaf> {
        // Multiples of the golden ratio spread a run of leaves evenly over the slots.
        &ROOT[self.leaf_key().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ROOT_BITS)]
    }

    #[inline(always)]
    fn cell(self) -> Option<&'static Cell> {
        self.leaf()?.cells.get(self.number % LEAF_CELLS)
    }

    #[inline(always)]
    fn leaf(self) -> Option<&'static Leaf> {
        let mut leaf = self.root().load()?;
        while leaf.key.load(Relaxed) != self.leaf_key() {
            std::hint::cold_path();
            leaf = leaf.next.load()?;
        }
        Some(leaf)
    }

    /// The links of its leaf's chain, up to the empty one at the end.
    fn links(self) -> impl Iterator<Item = &'static OptionalStaticRef<Leaf>> {
        successors(Some(self.root()), |link| link.load().map(|leaf| &leaf.next))
    }

    /// Enters `spans`, which are all that touch this cell, oldest first.
    fn fill(self, cell: &Cell, crowds: &mut Crowds, spans: &[&'static Span]) {
        let starts_here = |span: &Span| Self::of(span.base(), self.tier) == self;
        let side_by_side = |low: &Span, high: &Span| {
            !starts_here(low) && starts_here(high) && low.owner_of(high.base()).is_none()
        };
        let [low, high] = match *spans {
            [] => [&VACANT, &VACANT],
            [only] if starts_here(only) => [&VACANT, only],
            [only] => [only, &VACANT],
            [low, high] if side_by_side(low, high) => [low, high],
            [high, low] if side_by_side(low, high) => [low, high],
            _ => {
                crowds.insert(self, spans.to_vec());
                [&CROWDED, &CROWDED]
            }
        };
        // A span keeps its side, so a reader that checks both finds it or sees the crowd.
        cell.split.store(if ptr::eq(high, &VACANT) { usize::MAX } else { high.base() }, Relaxed);
        cell.spans[0].store(low);
        cell.spans[1].store(high);
    }

    /// Lets `change` edit the list of this cell's spans.
    fn edit(
        self,
        cell: &Cell,
        crowds: &mut Crowds,
        scratch: &mut Vec<&'static Span>,
        change: impl FnOnce(&mut Vec<&'static Span>),
    ) {
        scratch.clear();
        if cell.is_crowded()
            && let Some(crowd) = crowds.get_mut(&self)
        {
            change(crowd);
            if crowd.len() > 2 {
                return;
            }
            scratch.extend(crowds.remove(&self).into_iter().flatten());
        } else {
            scratch.extend(cell.load().into_iter().filter(|span| !ptr::eq(*span, &VACANT)));
            change(scratch);
        }
        self.fill(cell, crowds, scratch);
    }
}

impl Cell {
    #[inline(always)]
    fn load(&self) -> [&'static Span; 2] {
        [self.spans[0].load(), self.spans[1].load()]
    }

    fn is_crowded(&self) -> bool {
        ptr::eq(self.spans[0].load(), &CROWDED)
    }
}

/// The writers' side of the cells.
pub(super) struct Cells {
    crowds: Crowds,
    scratch: Vec<&'static Span>,
    spare: Option<&'static Leaf>,
    leaves: usize,
}

impl Cells {
    pub(super) const fn new() -> Self {
        Self { crowds: BTreeMap::new(), scratch: Vec::new(), spare: None, leaves: 0 }
    }

    /// The spans of any cell. An inner span comes before the one around it.
    pub(super) fn spans(&self, id: CellId) -> impl Iterator<Item = &'static Span> {
        let crowd = self.crowds.get(&id).into_iter().flatten().rev().copied();
        crowd.chain(id.cell().into_iter().flat_map(Cell::load))
    }

    pub(super) fn add(&mut self, span: &'static Span) {
        self.edit(span, [&VACANT, span], 1, |spans| spans.push(span));
    }

    pub(super) fn remove(&mut self, span: &'static Span) {
        self.edit(span, [span, &VACANT], -1, |spans| spans.retain(|it| !ptr::eq(*it, span)));
    }

    /// Most cells of a long span hold nothing else, and go from the first of `alone` to the second.
    fn edit(
        &mut self,
        span: &Span,
        alone: [&'static Span; 2],
        added: isize,
        change: impl Fn(&mut Vec<&'static Span>),
    ) {
        let (tier, range) = (span.tier(), span.range());
        let [first, last] = [range.start, range.end - 1].map(|it| CellId::of(it, tier).number);
        let mut number = first;
        while number <= last {
            let id = CellId { tier, number };
            let leaf = id.leaf().unwrap_or_else(|| self.add_leaf(id));
            for cell in leaf.cells[number % LEAF_CELLS..].iter().take(last - number + 1) {
                let [low, high] = cell.load();
                if number > first && ptr::eq(low, alone[0]) && ptr::eq(high, &VACANT) {
                    cell.spans[0].store(alone[1]);
                } else {
                    CellId { tier, number }.edit(
                        cell,
                        &mut self.crowds,
                        &mut self.scratch,
                        &change,
                    );
                }
                number += 1;
            }
            leaf.spans.store(leaf.spans.load(Relaxed).wrapping_add_signed(added), Relaxed);
            self.remove_empty_leaves(id);
        }
    }

    #[cold]
    fn add_leaf(&mut self, id: CellId) -> &'static Leaf {
        let leaf = self.spare.inspect(|leaf| self.spare = leaf.spare.load()).unwrap_or_else(|| {
            let vacant = |_| Cell {
                split: AtomicUsize::new(usize::MAX),
                spans: [StaticRef::new(&VACANT), StaticRef::new(&VACANT)],
            };
            self.leaves += 1;
            Box::leak(Box::new(Leaf {
                key: AtomicUsize::new(0),
                next: OptionalStaticRef::new(),
                spare: OptionalStaticRef::new(),
                spans: AtomicUsize::new(0),
                cells: (0..LEAF_CELLS).map(vacant).collect(),
            }))
        });
        leaf.key.store(id.leaf_key(), Relaxed);
        id.links().last().inspect(|end| end.store(Some(leaf)));
        leaf
    }

    fn remove_empty_leaves(&mut self, id: CellId) {
        while let Some((link, leaf)) = id.links().filter_map(|it| Some((it, it.load()?))).last()
            && leaf.spans.load(Relaxed) == 0
        {
            link.store(None);
            leaf.spare.store(self.spare.replace(leaf));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let crowd_bytes = |crowd: &Vec<&Span>| {
            size_of::<(CellId, Vec<&Span>)>() + crowd.capacity() * size_of::<&Span>()
        };
        let leaf_bytes = size_of::<Leaf>() + LEAF_CELLS * size_of::<Cell>();
        let crowds: usize = self.crowds.values().map(crowd_bytes).sum();
        size_of_val(&ROOT) + self.leaves * leaf_bytes + crowds
    }
}
