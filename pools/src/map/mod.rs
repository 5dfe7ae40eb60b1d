//! The global map from any address to the span that holds it.
//!
//! The address space is cut into cells, once per tier: 64 KiB cells for slabs and small spans, wider
//! ones for long spans, so that none of those is entered in more than a few dozen. A cell names the
//! span that reaches into it from below, and the one that starts in it. Where that is not enough
//! (spans shorter than a cell, or nested), the cell is *crowded* and its spans are listed under the
//! lock. Cells come in leaves, found by hashing the high address bits, so all 64 bits count.
//!
//! Writers take the lock. Readers take it only for a crowded cell.

mod chunk;
mod span;
mod static_ref;
mod storage;

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{ErrorKind, ProviderError};

use crate::ForkDelay;
use crate::sync::AtomicUsize;
use crate::util::SpinLock;
pub(crate) use chunk::{Candidate, Chunk, Fate, Keeper};
pub(crate) use span::{Owner, Role, Span};
use static_ref::{OptionalStaticRef, StaticRef};

/// The logarithm of each tier's cell size.
const TIER_SHIFTS: [u32; 7] = [16, 21, 27, 33, 39, 45, 51];
const LEAF_BITS: u32 = 10;
const ROOT_BITS: u32 = 13;

static VACANT: Span = Span::empty();
static CROWDED: Span = Span::empty();

static ROOT: [OptionalStaticRef<Leaf>; 1 << ROOT_BITS] =
    [const { OptionalStaticRef::new() }; 1 << ROOT_BITS];

static WRITER: SpinLock<Writer> =
    SpinLock::new(Writer { crowds: BTreeMap::new(), scratch: Vec::new() });

struct Writer {
    crowds: Crowds,
    scratch: Vec<&'static Span>,
}

/// The spans of each crowded cell, oldest first.
type Crowds = BTreeMap<CellId, Vec<&'static Span>>;

#[repr(C)]
struct Leaf {
    key: usize,
    /// The next leaf with the same hash.
    next: Option<&'static Leaf>,
    cells: [Cell; 1 << LEAF_BITS],
}

struct Cell {
    /// Where the second span starts.
    split: AtomicUsize,
    /// The span that reaches in from below, and the one that starts here.
    spans: [StaticRef<Span>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CellId {
    tier: usize,
    number: usize,
}

impl CellId {
    #[inline]
    fn of(address: usize, tier: usize) -> Self {
        Self { tier, number: address >> TIER_SHIFTS[tier] }
    }

    #[inline]
    fn leaf_key(self) -> usize {
        self.number >> LEAF_BITS | self.tier << 48
    }

    #[inline]
    fn root(self) -> &'static OptionalStaticRef<Leaf> {
        // Multiples of the golden ratio spread a run of leaves evenly over the slots.
        &ROOT[self.leaf_key().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ROOT_BITS)]
    }

    #[inline]
    fn get(self) -> Option<&'static Cell> {
        Some(&self.leaf()?.cells[self.number % (1 << LEAF_BITS)])
    }

    #[inline]
    fn leaf(self) -> Option<&'static Leaf> {
        let mut leaf = self.root().load()?;
        while leaf.key != self.leaf_key() {
            std::hint::cold_path();
            leaf = leaf.next?;
        }
        Some(leaf)
    }

    /// This cell and the later ones of its leaf. The caller holds the lock.
    #[inline]
    fn rest_of_leaf(self) -> &'static [Cell] {
        &self.leaf().unwrap_or_else(|| self.create_leaf()).cells[self.number % (1 << LEAF_BITS)..]
    }

    #[cold]
    fn create_leaf(self) -> &'static Leaf {
        let vacant = |_| Cell {
            split: AtomicUsize::new(usize::MAX),
            spans: [StaticRef::new(&VACANT), StaticRef::new(&VACANT)],
        };
        let (key, next) = (self.leaf_key(), self.root().load());
        let leaf = Box::leak(Box::new(Leaf { key, next, cells: std::array::from_fn(vacant) }));
        self.root().store(leaf);
        leaf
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
        cell.split.store(if high.len() == 0 { usize::MAX } else { high.base() }, Relaxed);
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
    #[inline]
    fn load(&self) -> [&'static Span; 2] {
        [self.spans[0].load(), self.spans[1].load()]
    }

    #[inline(always)]
    fn guess(&self, address: usize) -> &'static Span {
        // Loading both keeps the choice from adding a load to the chain.
        let [low, high] = self.load();
        std::hint::select_unpredictable(address >= self.split.load(Relaxed), high, low)
    }

    fn is_crowded(&self) -> bool {
        ptr::eq(self.spans[0].load(), &CROWDED)
    }
}

/// The chunk that starts at `address`, if it is in a slab in an uncrowded cell.
#[inline(always)]
pub(crate) fn probe_chunk(address: usize) -> Option<Candidate> {
    CellId::of(address, 0).get()?.guess(address).candidate(address)
}

/// A guess at the span that holds `address`, which is right for a slab in an uncrowded cell.
#[inline(always)]
pub(crate) fn probe(address: usize) -> Option<&'static Span> {
    CellId::of(address, 0).get().map(|cell| cell.guess(address))
}

/// A span, and its owner at the time of the lookup.
type Found = Option<(&'static Span, Owner)>;

/// The innermost span that holds `address` and whose owner is accepted.
#[inline]
pub(crate) fn find(address: usize, accept: impl Fn(Owner) -> bool) -> Found {
    let check =
        |span: &'static Span| Some((span, span.owner_of(address).filter(|&it| accept(it))?));
    for tier in 0..TIER_SHIFTS.len() {
        let id = CellId::of(address, tier);
        let Some(cell) = id.get() else { continue };
        let spans = cell.load();
        let found = if spans.iter().any(|span| ptr::eq(*span, &CROWDED)) {
            find_in_crowd(id, cell, &check)
        } else {
            spans.into_iter().rev().filter(|span| !ptr::eq(*span, &VACANT)).find_map(check)
        };
        if found.is_some() {
            return found;
        }
    }
    None
}

#[cold]
fn find_in_crowd(id: CellId, cell: &Cell, check: &dyn Fn(&'static Span) -> Found) -> Found {
    let _delay = ForkDelay::begin();
    let writer = WRITER.lock();
    match writer.crowds.get(&id) {
        // An inner span is entered after the one around it.
        Some(crowd) => crowd.iter().rev().copied().find_map(check),
        None => cell.load().into_iter().find_map(check),
    }
}

/// Enters a span of `chunks` free chunks from `base` on.
pub(crate) fn register(
    owner: Owner,
    role: Role,
    base: usize,
    chunk_size: usize,
    chunks: u32,
) -> Result<&'static Span, ProviderError> {
    let span = Span::describe(owner, role, base, chunk_size, chunks).ok_or_else(|| {
        ProviderError::new(ErrorKind::OutOfMemory, "no host memory for a slab's bookkeeping")
    })?;
    let by_length = TIER_SHIFTS.iter().rposition(|shift| span.len() >> shift != 0).unwrap_or(0);
    let tier = match role {
        Role::Slab(_) if chunks > 1 => 0,
        // The slabs inside a region then have the first tier to themselves.
        Role::Region => by_length.max(1),
        Role::Slab(_) | Role::Direct => by_length,
    };
    // Lookups go from the first tier up, and have to meet an inner span first.
    let outer_tier = find(base, |_| true).map_or(tier, |(outer, _)| outer.tier());
    span.set_tier(tier.min(outer_tier));
    edit_cells(span, [&VACANT, span], |spans| spans.push(span));
    Ok(span)
}

/// Removes a span with no live or pending chunk. This comes before its memory is given back, since
/// the provider may hand the addresses to another pool at once.
pub(crate) fn unregister(span: &'static Span) {
    edit_cells(span, [span, &VACANT], |spans| spans.retain(|other| !ptr::eq(*other, span)));
    span.recycle();
}

/// Most cells of a long span hold nothing else, and go from the first of `alone` to the second.
fn edit_cells(span: &Span, alone: [&'static Span; 2], change: impl Fn(&mut Vec<&'static Span>)) {
    let tier = span.tier();
    let first = CellId::of(span.base(), tier).number;
    let last = CellId::of(span.base() + (span.len() - 1), tier).number;
    let mut writer = WRITER.lock();
    let Writer { crowds, scratch } = &mut *writer;
    let mut number = first;
    while number <= last {
        for cell in (CellId { tier, number }).rest_of_leaf().iter().take(last - number + 1) {
            let [low, high] = cell.load();
            if number > first && ptr::eq(low, alone[0]) && ptr::eq(high, &VACANT) {
                cell.spans[0].store(alone[1]);
            } else {
                CellId { tier, number }.edit(cell, crowds, scratch, &change);
            }
            number += 1;
        }
    }
}

/// The host memory taken by the map from addresses to pools, which all pools share.
pub fn pointer_map_bytes() -> usize {
    let crowd_bytes = |crowd: &Vec<&Span>| {
        size_of::<(CellId, Vec<&Span>)>() + crowd.capacity() * size_of::<&Span>()
    };
    let _delay = ForkDelay::begin();
    let crowds: usize = WRITER.lock().crowds.values().map(crowd_bytes).sum();
    let leaves = ROOT.iter().flat_map(|it| std::iter::successors(it.load(), |leaf| leaf.next));
    size_of_val(&ROOT) + leaves.count() * size_of::<Leaf>() + crowds
}

#[cfg(loom)]
impl Span {
    pub(crate) fn is_entry(&self) -> bool {
        !ptr::eq(self, &VACANT) && !ptr::eq(self, &CROWDED)
    }
}

/// Clears what is not atomic, so that every execution of a model starts alike.
#[cfg(loom)]
pub(crate) fn forget_everything() {
    WRITER.lock().crowds.clear();
    *storage::STORAGE.lock() = storage::Storage::new();
}
