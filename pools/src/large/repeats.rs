//! Notices when a workload repeats itself.
//!
//! A request is *familiar* if one of its size has been made before with the same bytes in use. A
//! *run* is a sequence of familiar requests. The second round of a fixed step lies within one run, so
//! a pool that leaves in place whatever the current run has used is ready for the third.

#![forbid(unsafe_code)]

use super::GRANULE;
use crate::util::Headroom;

/// The size of each of two Bloom filters. When the newer has eight bits a request, it replaces the
/// older. A step of up to 65,536 distinct large requests is thus remembered whole.
const WORDS: usize = 8192;
const REQUESTS_PER_FILTER: usize = WORDS * 8;
/// A pool that sees few requests keeps smaller filters.
const FIRST_WORDS: usize = 128;
const FIRST_REQUESTS: usize = 32;

#[derive(Default)]
pub(super) struct RepeatDetector {
    /// The number of the current run.
    run: u64,
    /// A word of the newer filter and one of the older. Empty until the first request.
    filters: Vec<[u64; 2]>,
    remembered: usize,
    /// How far into their range slabs can reach and be familiar.
    slab_reach: usize,
}

impl RepeatDetector {
    #[inline]
    pub(super) fn run(&self) -> u64 {
        self.run
    }

    pub(super) fn restart(&mut self) {
        self.run += 1;
    }

    #[inline(always)]
    pub(super) fn observe(&mut self, size: usize, used: usize) {
        let mixed = u128::from(size as u64 ^ 0x243f_6a88_85a3_08d3)
            * u128::from(used as u64 ^ 0x9e37_79b9_7f4a_7c15);
        let hash = (mixed as u64 ^ (mixed >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let word = (hash >> 51) as usize % WORDS;
        let bits = 1 << (hash >> 45 & 63) | 1 << (hash >> 39 & 63) | 1 << (hash >> 33 & 63);
        if self
            .filters
            .get(word & self.filters.len().wrapping_sub(1))
            .is_none_or(|[newer, _]| newer & bits != bits)
        {
            self.remember(word, bits);
        }
    }

    /// Sees the slabs grow to `reach` bytes. How many there are varies a little with the state of
    /// thread caches, so it takes a clear step beyond all before to end the run.
    pub(super) fn observe_slabs(&mut self, reach: usize) {
        if reach > self.slab_reach {
            self.slab_reach = reach + (reach / 8).max(GRANULE);
            self.restart();
        }
    }

    #[inline(never)]
    fn remember(&mut self, word: usize, bits: u64) {
        let len = if self.remembered < FIRST_REQUESTS { FIRST_WORDS } else { WORDS };
        if self.filters.len() < len {
            if Headroom::grow(&mut self.filters, len).is_err() {
                return self.restart();
            }
            // Each word goes to all the places that its requests now have.
            self.filters.resize(FIRST_WORDS, [0; 2]);
            (FIRST_WORDS..len).for_each(|at| self.filters.push(self.filters[at % FIRST_WORDS]));
        }
        let word = word % self.filters.len();
        if self.filters[word][1] & bits != bits {
            self.restart();
        }
        if self.remembered == REQUESTS_PER_FILTER {
            self.filters.iter_mut().for_each(|pair| *pair = [0, pair[0]]);
            self.remembered = 0;
        }
        self.filters[word][0] |= bits;
        self.remembered += 1;
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.filters)
    }
}
