//! State words by address: one for each 256 bytes, so that a free finds its own with no division.
//!
//! They come in leaves of 64 MiB of addresses, whose pages take memory only once they are touched.
//! A leaf has one possible place in the root. Where that is taken, or another slab has the same
//! addresses, a slab is not indexed and keeps its words in its span.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::chunk::{Candidate, Chunk, Word};
use crate::os::pages;
use crate::sync::{AtomicPtr, AtomicUsize};

const GRID: usize = 256;
const LEAF_SHIFT: u32 = 26;
const WORDS: usize = (1 << LEAF_SHIFT) / GRID;
const LEAF_BYTES: usize = WORDS * size_of::<Word>();
const ROOT_BITS: u32 = 14;
/// A leaf's memory is counted in this many parts, each of one page.
const PARTS: usize = u128::BITS as usize;

struct Root {
    /// 0 where there is no leaf.
    keys: [AtomicUsize; 1 << ROOT_BITS],
    /// Valid for ever from before the key is first set.
    leaves: [AtomicPtr<Word>; 1 << ROOT_BITS],
}

static ROOT: Root = Root {
    keys: [const { AtomicUsize::new(0) }; 1 << ROOT_BITS],
    leaves: [const { AtomicPtr::new(ptr::null_mut()) }; 1 << ROOT_BITS],
};

/// It keeps the low bits, so that an address off the grid matches no leaf.
#[inline(always)]
fn key(address: usize) -> usize {
    address | ((WORDS - 1) * GRID)
}

#[inline(always)]
fn place(address: usize) -> usize {
    // Neighbouring leaves come the golden ratio apart, so a long run of them has no collision.
    key(address).wrapping_mul(0x019e_3779) >> (usize::BITS - ROOT_BITS)
}

/// The word for `address`, if it has one. That is 0 unless a live block of an indexed slab starts there.
#[inline(always)]
pub(crate) fn lookup(address: usize) -> Option<Candidate> {
    let (version, seen) = (&ROOT.keys[place(address)], key(address));
    (version.load(Acquire) == seen).then(|| {
        let leaf = ROOT.leaves[place(address)].load(Acquire);
        // SAFETY: the place has had a key, and so has a leaf of `WORDS` words.
        let word = unsafe {
            std::hint::assert_unchecked(!leaf.is_null());
            &*leaf.add(address / GRID % WORDS)
        };
        Candidate { chunk: Chunk { address, word }, version, seen }
    })
}

/// The writers' side of the index.
pub(super) struct Index {
    /// The end of each indexed slab, by its start.
    slabs: BTreeMap<usize, usize>,
    /// The parts of each leaf that slabs have reached, by the leaf's first address.
    touched: BTreeMap<usize, u128>,
    /// Leaves that hold only zeros, as exposed addresses.
    spare: Vec<usize>,
}

fn leaves_under(range: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    (range.start >> LEAF_SHIFT..=(range.end - 1) >> LEAF_SHIFT)
        .map(|leaf| leaf << LEAF_SHIFT..(leaf << LEAF_SHIFT).saturating_add(1 << LEAF_SHIFT))
}

impl Index {
    pub(super) const fn new() -> Self {
        Self { slabs: BTreeMap::new(), touched: BTreeMap::new(), spare: Vec::new() }
    }

    /// Gives words to the chunks of a slab, and returns whether it could.
    pub(super) fn add(&mut self, slab: Range<usize>, chunk_size: usize) -> bool {
        if !(slab.start | chunk_size).is_multiple_of(GRID) || self.overlaps(&slab) {
            return false;
        }
        let is_covered = leaves_under(&slab).all(|leaf| self.cover(leaf, &slab).is_some());
        self.slabs.insert(slab.start, slab.end);
        if !is_covered {
            self.remove(slab);
        }
        is_covered
    }

    fn cover(&mut self, leaf: Range<usize>, slab: &Range<usize>) -> Option<()> {
        let at = place(leaf.start);
        if !self.touched.contains_key(&leaf.start) {
            (ROOT.keys[at].load(Relaxed) == 0).then_some(())?;
            let spare = self.spare.pop().map(ptr::with_exposed_provenance_mut);
            ROOT.leaves[at].store(spare.or_else(|| pages::zeroed(LEAF_BYTES))?.cast(), Release);
            ROOT.keys[at].store(key(leaf.start), Release);
        }
        let part = |address: usize| address / GRID % WORDS / (WORDS / PARTS);
        let (first, last) = (part(slab.start.max(leaf.start)), part(slab.end.min(leaf.end) - 1));
        *self.touched.entry(leaf.start).or_default() |=
            u128::MAX << first & u128::MAX >> (PARTS - 1 - last);
        Some(())
    }

    /// Removes a slab whose words are all 0, and the leaves that it leaves empty.
    pub(super) fn remove(&mut self, slab: Range<usize>) {
        self.slabs.remove(&slab.start);
        for leaf in leaves_under(&slab) {
            if !self.overlaps(&leaf) && self.touched.remove(&leaf.start).is_some() {
                ROOT.keys[place(leaf.start)].store(0, Release);
                let words = ROOT.leaves[place(leaf.start)].load(Relaxed);
                // SAFETY: no slab has words there, and only a word that is not 0 is ever changed.
                unsafe { pages::discard(words.cast(), LEAF_BYTES) };
                self.spare.push(words.expose_provenance());
            }
        }
    }

    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.slabs.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }

    pub(super) fn bytes(&self) -> usize {
        let parts: u32 = self.touched.values().map(|parts| parts.count_ones()).sum();
        // A B-tree's nodes are at least half full.
        parts as usize * (LEAF_BYTES / PARTS) + self.slabs.len() * 2 * size_of::<Range<usize>>()
    }
}
