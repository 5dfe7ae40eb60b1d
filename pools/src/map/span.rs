//! Descriptors of the ranges that pools hold.
//!
//! A descriptor is never freed, only recycled, so a lookup that races with its retirement reads
//! stale or mixed fields but valid memory. Each use has a new generation, by which a reader tells.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::chunk::{Candidate, Chunk, Keeper, NEXT_GENERATION};
use super::storage::{self, STORAGE};
use crate::sync::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence};

/// What a span is, and where its pool keeps the rest of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Equal chunks of the size class with this number.
    Slab(u32),
    /// One block straight from the provider.
    Direct,
    /// A segment or an address range of the large-block pool, which tracks the blocks in it.
    Region,
}

const DIRECT: u32 = u32::MAX;
const REGION: u32 = u32::MAX - 1;

/// Who holds a span.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    /// The pool's address.
    pub(crate) pool: usize,
    pub(crate) scope: u64,
}

/// A range of addresses that one pool holds.
#[repr(C, align(64))]
pub(crate) struct Span {
    pool: AtomicUsize,
    scope: AtomicU64,
    base: AtomicUsize,
    chunk_size: AtomicUsize,
    /// The inverse modulo 2^64 of `chunk_size >> shift`, which is odd.
    inverse: AtomicUsize,
    /// Storage has this many state words behind the descriptor. 0 while it is retired.
    chunks: AtomicU32,
    keeper: AtomicU32,
    role: AtomicU32,
    record: AtomicU32,
    /// Also the state word of a free chunk.
    generation: AtomicU16,
    shift: AtomicU8,
    tier: AtomicU8,
}

impl Span {
    /// A span that holds no address.
    pub(super) const fn empty() -> Self {
        Self {
            pool: AtomicUsize::new(0),
            scope: AtomicU64::new(0),
            base: AtomicUsize::new(0),
            chunk_size: AtomicUsize::new(0),
            inverse: AtomicUsize::new(0),
            chunks: AtomicU32::new(0),
            keeper: AtomicU32::new(Keeper::SLOW.0),
            role: AtomicU32::new(REGION),
            record: AtomicU32::new(0),
            generation: AtomicU16::new(0),
            shift: AtomicU8::new(0),
            tier: AtomicU8::new(0),
        }
    }

    /// Describes `chunks` free chunks from `base` on. A region is one chunk that is never live.
    /// Returns `None` if the host has no memory for the state words.
    pub(super) fn describe(
        owner: Owner,
        role: Role,
        base: usize,
        chunk_size: usize,
        chunks: u32,
    ) -> Option<&'static Self> {
        let span = STORAGE.lock().take(chunks)?;
        // Whoever sees one of the new fields also sees that the old generation has ended.
        fence(Release);
        let role = match role {
            Role::Slab(class) => class,
            Role::Direct => DIRECT,
            Role::Region => REGION,
        };
        let shift = chunk_size.trailing_zeros() % usize::BITS;
        span.pool.store(owner.pool, Relaxed);
        span.scope.store(owner.scope, Relaxed);
        span.role.store(role, Relaxed);
        span.base.store(base, Relaxed);
        span.chunk_size.store(chunk_size, Relaxed);
        span.inverse.store(inverse(chunk_size >> shift), Relaxed);
        span.shift.store(shift as u8, Relaxed);
        span.set_keeper(Keeper::SLOW);
        span.next_generation();
        span.chunks.store(chunks, Release);
        span.free_all_chunks();
        Some(span)
    }

    #[inline(always)]
    pub(crate) fn keeper(&self) -> Keeper {
        Keeper(self.keeper.load(Acquire))
    }

    /// No chunk is live, or the cache of the thread that has been the keeper is stopped.
    pub(crate) fn set_keeper(&self, keeper: Keeper) {
        self.keeper.store(keeper.0, Release);
    }

    fn next_generation(&self) {
        self.generation.store(self.generation.load(Relaxed).wrapping_add(NEXT_GENERATION), Release);
    }

    /// Makes the descriptor available again. None of its chunks is live or pending.
    pub(super) fn recycle(&'static self) {
        let chunks = self.chunks.load(Relaxed);
        self.chunks.store(0, Relaxed);
        self.next_generation();
        STORAGE.lock().put(self, chunks);
    }

    /// Marks every chunk free, whatever it is now.
    pub(crate) fn free_all_chunks(&self) {
        let free = self.generation.load(Relaxed);
        (0..).map_while(|index| self.state(index)).for_each(|state| state.store(free, Relaxed));
    }

    /// The chunk with this index, for the span's pool.
    #[inline]
    pub(crate) fn chunk(&'static self, index: usize) -> Chunk {
        let address = self.base() + index * self.chunk_size();
        self.state(index).map_or_else(Chunk::placeholder, |state| Chunk {
            span: self,
            address,
            state,
        })
    }

    /// The chunk that starts at `address`.
    #[inline(always)]
    pub(crate) fn candidate(&'static self, address: usize) -> Option<Candidate> {
        storage::prefetch_states(self);
        let generation = self.generation.load(Acquire);
        let chunk = Chunk { span: self, address, state: self.state(self.index_of(address))? };
        Some(Candidate { chunk, generation, pool: self.pool.load(Relaxed), class: self.class() })
    }

    /// The index of the chunk that starts at `address`. This maps the multiples of the size to
    /// their quotients and is one to one, so every other address gets an index that is too high.
    #[inline(always)]
    pub(super) fn index_of(&self, address: usize) -> usize {
        let product = address.wrapping_sub(self.base()).wrapping_mul(self.inverse.load(Relaxed));
        product.rotate_right(self.shift.load(Relaxed).into())
    }

    /// The start and the size of the live chunk that holds `address`.
    #[inline]
    pub(crate) fn live_chunk_at(
        &'static self,
        address: usize,
        pool: usize,
    ) -> Option<(usize, usize)> {
        let start = address - address.checked_sub(self.base())?.checked_rem(self.chunk_size())?;
        let candidate = self.candidate(start).filter(|it| it.pool == pool)?;
        let size = self.chunk_size();
        (address - start < size && candidate.is_in_use()).then_some((start, size))
    }

    #[inline(always)]
    fn state(&self, index: usize) -> Option<&'static AtomicU16> {
        // SAFETY: `chunks` only ever holds 0 or a number that the descriptor was taken with.
        (index < self.chunks.load(Relaxed) as usize).then(|| unsafe { storage::state(self, index) })
    }

    /// The span's owner, if it holds `address`. Never an answer mixed from two generations.
    #[inline]
    pub(crate) fn owner_of(&self, address: usize) -> Option<Owner> {
        let generation = self.generation.load(Acquire);
        let len = (self.chunks.load(Acquire) as usize).wrapping_mul(self.chunk_size());
        let (offset, owner) = (address.wrapping_sub(self.base()), self.owner());
        fence(Acquire);
        (offset < len && self.generation.load(Relaxed) == generation).then_some(owner)
    }

    #[inline]
    fn owner(&self) -> Owner {
        Owner { pool: self.pool.load(Relaxed), scope: self.scope() }
    }

    #[inline]
    pub(super) fn scope(&self) -> u64 {
        self.scope.load(Relaxed)
    }

    #[inline]
    pub(crate) fn role(&self) -> Role {
        match self.role.load(Relaxed) {
            DIRECT => Role::Direct,
            REGION => Role::Region,
            class => Role::Slab(class),
        }
    }

    /// A slab's class number. For the other roles, a number that no class has.
    #[inline]
    pub(crate) fn class(&self) -> usize {
        self.role.load(Relaxed) as usize
    }

    #[inline]
    pub(crate) fn base(&self) -> usize {
        self.base.load(Relaxed)
    }

    pub(crate) fn len(&self) -> usize {
        self.chunks.load(Relaxed) as usize * self.chunk_size()
    }

    #[inline]
    pub(crate) fn chunk_size(&self) -> usize {
        self.chunk_size.load(Relaxed)
    }

    /// The key of the pool's own record of this span.
    #[inline]
    pub(crate) fn record(&self) -> usize {
        self.record.load(Relaxed) as usize
    }

    pub(crate) fn set_record(&self, key: usize) {
        self.record.store(key as u32, Relaxed);
    }

    pub(super) fn tier(&self) -> usize {
        self.tier.load(Relaxed).into()
    }

    pub(super) fn set_tier(&self, tier: usize) {
        self.tier.store(tier as u8, Relaxed);
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        storage::bytes(self.chunks.load(Relaxed))
    }
}

/// Newton's iteration: an odd number is its own inverse in 3 bits, and each step doubles them.
fn inverse(odd: usize) -> usize {
    (0..5).fold(odd, |it, _| it.wrapping_mul(2_usize.wrapping_sub(odd.wrapping_mul(it))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_start_of_a_chunk_is_a_candidate() {
        let owner = Owner { pool: 1, scope: 0 };
        for (base, size) in [(4096, 8), (1000, 24), (usize::MAX - 9999, 96), (77, 63), (0, 1536)] {
            let span = Span::describe(owner, Role::Slab(0), base, size, 40).unwrap();
            for offset in -2000..70_000_isize {
                let found = span.candidate(base.wrapping_add_signed(offset));
                let start = usize::try_from(offset).ok().filter(|it| it % size == 0);
                let expected = start.map(|it| it / size).filter(|&index| index < 40);
                assert_eq!(found.map(|it| it.chunk.index()), expected);
            }
        }
    }
}
