//! The live blocks as plain intervals, to check a pool against.

use std::collections::BTreeMap;

use fastrand::Rng;
use usmpool_pools::{Block, PoolError, Run, RunState};
use usmpool_providers::sim::Piece;

use super::{MIB, Subject, try_free};

/// A size up to `max`, with each power of two about as likely as the next.
pub(crate) fn random_size(rng: &mut Rng, max: usize) -> usize {
    let top = (2 << rng.u32(..=max.ilog2())).min(max);
    match rng.u8(..8) {
        0 => top,
        _ => rng.usize(top.div_ceil(2)..=top),
    }
}

/// Checks every block that the pool hands out, and tags its memory until it is freed.
pub(crate) struct Model<'a> {
    subject: &'a Subject,
    /// The size and the tag of each block, by address.
    blocks: BTreeMap<usize, (usize, u64)>,
    /// The memory behind the blocks, by granule and offset: the length, and the block's address.
    memory: BTreeMap<(Option<usize>, usize), (usize, usize)>,
    addresses: Vec<usize>,
    rng: Rng,
    pub(crate) used: usize,
    pub(crate) peak_used: usize,
}

impl<'a> Model<'a> {
    pub(crate) fn new(subject: &'a Subject, seed: u64) -> Self {
        let (blocks, addresses, rng) = (BTreeMap::new(), Vec::new(), Rng::with_seed(seed));
        Self { subject, blocks, memory: BTreeMap::new(), addresses, rng, used: 0, peak_used: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.blocks.len()
    }

    pub(crate) fn alloc(&mut self, size: usize, align: usize) -> Result<Block, PoolError> {
        let pool = &self.subject.pool;
        let address = pool.alloc(size, align)?;
        let block = pool.block_at(address).expect("a new block is live");
        assert!(block.base == address && block.size >= size, "{block:x?} for {size} bytes");
        let align = align.max(pool.info().cache_line);
        assert!(address.is_multiple_of(align), "{address:#x} is not aligned to {align}");
        for Piece { granule, offset, len, .. } in self.subject.pieces(address, block.size) {
            let mut below = self.memory.range((granule, 0)..(granule, offset + len));
            if let Some(((_, start), (len, other))) = below.next_back() {
                assert!(start + len <= offset, "{block:x?} shares memory with {other:#x}");
            }
            self.memory.insert((granule, offset), (len, address));
        }

        let (tag, memory) = (self.rng.u64(..), self.subject.memory.transfer().unwrap());
        for place in tag_places(address, block.size) {
            // SAFETY: the place is inside a block of this model.
            unsafe { memory.write(place, &tag.to_le_bytes()) }.unwrap();
        }
        self.blocks.insert(address, (block.size, tag));
        self.addresses.push(address);
        self.used += block.size;
        self.peak_used = self.peak_used.max(self.used);
        Ok(block)
    }

    pub(crate) fn free(&mut self, address: usize) -> Result<(), PoolError> {
        self.free_nth(self.addresses.iter().rposition(|&it| it == address).unwrap())
    }

    fn free_nth(&mut self, n: usize) -> Result<(), PoolError> {
        let address = self.addresses[n];
        let (size, tag) = self.blocks[&address];
        for place in tag_places(address, size) {
            let mut bytes = [0; 8];
            // SAFETY: the place is inside a block of this model.
            unsafe { self.subject.memory.transfer().unwrap().read(&mut bytes, place) }.unwrap();
            assert_eq!(u64::from_le_bytes(bytes), tag, "{place:#x} has been overwritten");
        }
        let inside = address + self.rng.usize(..size);
        assert_eq!(self.subject.pool.block_at(inside), Some(Block { base: address, size }));
        let pieces = self.subject.pieces(address, size);
        try_free(&self.subject.pool, address)?;
        for Piece { granule, offset, len, .. } in pieces {
            let known = self.memory.remove(&(granule, offset));
            assert_eq!(known, Some((len, address)), "the memory of a live block has changed");
        }
        self.blocks.remove(&address);
        self.addresses.swap_remove(n);
        self.used -= size;
        Ok(())
    }

    pub(crate) fn free_all(&mut self) {
        while self.len() > 0 {
            self.free_any().unwrap();
        }
    }

    fn free_any(&mut self) -> Result<(), PoolError> {
        let n = self.rng.usize(..self.addresses.len());
        self.free_nth(n)
    }

    /// Makes `steps` random calls in waves of growth and shrinkage, and returns those that failed.
    pub(crate) fn churn(&mut self, steps: usize, max_size: usize) -> Vec<PoolError> {
        let (mut errors, mut size) = (Vec::new(), 1);
        for step in 0..steps {
            let alloc_percent = if (step * 6 / steps).is_multiple_of(2) { 70 } else { 35 };
            let outcome = match self.rng.u8(..100) {
                0 => {
                    self.subject.pool.trim(random_size(&mut self.rng, 64 * MIB)).map_err(Into::into)
                }
                roll if roll > alloc_percent && self.len() > 0 => self.free_any(),
                _ => {
                    size = match self.rng.u8(..4) {
                        0 => size,
                        1 => self.rng.usize(1..=max_size),
                        _ => random_size(&mut self.rng, max_size),
                    };
                    let align = if self.rng.u8(..5) == 0 {
                        1 << self.rng.u32(..=max_size.ilog2())
                    } else {
                        0
                    };
                    self.alloc(size, align).map(drop)
                }
            };
            errors.extend(outcome.err());
        }
        errors
    }

    /// The statistics of a pool that only this model uses are the model's.
    #[track_caller]
    pub(crate) fn assert_stats_agree(&self) {
        let stats = self.subject.pool.stats();
        let expected = (self.used, self.peak_used, self.len());
        assert_eq!((stats.used, stats.peak_used, stats.live_blocks), expected);
        self.subject.assert_books_agree();
        self.assert_ranges_agree();
    }

    /// The pool lists all that it holds once, and in it the model's blocks and no others.
    #[track_caller]
    fn assert_ranges_agree(&self) {
        let (pool, mut live, mut end) = (&self.subject.pool, Vec::new(), 0);
        let (ranges, stats) = (pool.held_ranges(), pool.stats());
        for range in &ranges {
            assert!(range.address >= end, "{range:x?} overlaps the range before it");
            end = range.address;
            for run in &range.runs {
                let starts = (end..end + run.bytes()).step_by(run.size);
                live.extend(
                    starts.filter(|_| run.state == RunState::Live).map(|at| (at, run.size)),
                );
                end += run.bytes();
            }
            assert_eq!(end, range.address + range.len);
        }
        assert_eq!(live, Vec::from_iter(self.blocks.iter().map(|(at, (size, _))| (*at, *size))));
        let runs = ranges.iter().flat_map(|range| &range.runs);
        let cached = runs.clone().filter(|run| run.state == RunState::Cached);
        assert_eq!(cached.map(Run::bytes).sum::<usize>(), stats.cached);
        // What a failing provider has refused to take back is in no range.
        let unlisted = stats.reserved - runs.map(Run::bytes).sum::<usize>();
        assert!(unlisted == 0 || self.subject.spy.has_hook(), "{unlisted} bytes are in no range");
    }
}

/// Both ends of a block, and a word in every granule between them.
fn tag_places(address: usize, size: usize) -> impl Iterator<Item = usize> {
    (address..address + size).step_by(MIB).chain([address + size - 8])
}
