//! Descriptors of the ranges that pools hold, with the state of each block in them.
//!
//! A descriptor is never freed, only recycled, so a lookup that races with its retirement reads
//! stale or mixed fields but valid memory. Each use has a new generation, which is part of every
//! state word. A reader loads the generation first and acts through a compare-and-swap that
//! expects it, so it cannot succeed on the strength of another generation's fields.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence};

use parking_lot::Mutex;

/// A state word is a generation plus one of these.
const FREE: u16 = 0;
const LIVE: u16 = 1;
/// Freed, but queued work may still use it.
const PENDING: u16 = 2;
/// Live, with uses on streams that its free has to look up.
const MARKED: u16 = 3;
const NEXT_GENERATION: u16 = 4;
const GENERATION: u16 = !(NEXT_GENERATION - 1);

const STATES_PER_LINE: usize = 32;

/// State words get whole cache lines, so that threads on different slabs share none.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct StateLine([AtomicU16; STATES_PER_LINE]);

/// Retired descriptors, by the logarithm of their number of state lines.
static SPARE: Mutex<[Vec<&'static Span>; 32]> = Mutex::new([const { Vec::new() }; 32]);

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

/// A range of addresses that one pool holds. What a free reads lies in the first cache line.
#[repr(C, align(64))]
pub(crate) struct Span {
    states: &'static [StateLine],
    pool: AtomicUsize,
    base: AtomicUsize,
    chunk_size: AtomicUsize,
    /// 2^64 ÷ `chunk_size`, rounded up.
    reciprocal: AtomicUsize,
    scope: AtomicU64,
    role: AtomicU32,
    /// The state word of a live chunk in this generation.
    live: AtomicU16,
    len: AtomicUsize,
    record: AtomicUsize,
    pub(super) tier: AtomicUsize,
}

/// One block of a slab, or the only block of a direct span.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    pub(crate) span: &'static Span,
    address: usize,
    state: &'static AtomicU16,
}

/// A chunk that a free has won, with what its span said before. Loads that follow the swap would
/// have to wait for it.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) chunk: Chunk,
    pub(crate) owner: Owner,
    pub(crate) class: usize,
}

/// What a free turns a live chunk into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Free,
    /// Freed on a stream, and not yet safe for others to use.
    Pending,
}

impl Span {
    /// A span that holds no address.
    pub(super) const fn empty(states: &'static [StateLine]) -> Self {
        Self {
            states,
            pool: AtomicUsize::new(0),
            base: AtomicUsize::new(0),
            chunk_size: AtomicUsize::new(0),
            reciprocal: AtomicUsize::new(0),
            role: AtomicU32::new(REGION),
            scope: AtomicU64::new(0),
            live: AtomicU16::new(LIVE),
            len: AtomicUsize::new(0),
            record: AtomicUsize::new(0),
            tier: AtomicUsize::new(0),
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
        let span = Self::spare((chunks as usize).div_ceil(STATES_PER_LINE).next_power_of_two())?;
        // Whoever sees one of the new fields also sees that the old generation has ended.
        fence(Release);
        let reciprocal = if chunks > 1 { usize::MAX / chunk_size + 1 } else { 0 };
        let role = match role {
            Role::Slab(class) => class,
            Role::Direct => DIRECT,
            Role::Region => REGION,
        };
        span.pool.store(owner.pool, Relaxed);
        span.scope.store(owner.scope, Relaxed);
        span.role.store(role, Relaxed);
        span.base.store(base, Relaxed);
        span.chunk_size.store(chunk_size, Relaxed);
        span.reciprocal.store(reciprocal, Relaxed);
        span.next_generation();
        span.free_all_chunks();
        span.len.store(chunk_size * chunks as usize, Release);
        Some(span)
    }

    fn next_generation(&self) {
        self.live.store(self.live.load(Relaxed).wrapping_add(NEXT_GENERATION), Release);
    }

    fn spare(lines: usize) -> Option<&'static Self> {
        if let Some(span) = SPARE.lock()[lines.ilog2() as usize].pop() {
            return Some(span);
        }
        let mut states = Vec::new();
        states.try_reserve_exact(lines).ok()?;
        states.resize_with(lines, StateLine::default);
        Some(Box::leak(Box::new(Self::empty(states.leak()))))
    }

    /// Makes the descriptor available again. None of its chunks is live or pending.
    pub(super) fn recycle(&'static self) {
        self.len.store(0, Relaxed);
        self.next_generation();
        SPARE.lock()[self.states.len().ilog2() as usize].push(self);
    }

    /// Marks every chunk free, whatever it is now.
    pub(crate) fn free_all_chunks(&self) {
        let free = self.live.load(Relaxed) & GENERATION;
        self.states.iter().flat_map(|line| &line.0).for_each(|state| state.store(free, Relaxed));
    }

    /// The chunk with this index.
    #[inline]
    pub(crate) fn chunk(&'static self, index: usize) -> Chunk {
        let state = &self.states[index / STATES_PER_LINE].0[index % STATES_PER_LINE];
        Chunk { span: self, address: self.base() + index * self.chunk_size(), state }
    }

    /// Takes the live chunk that starts at `address` out of use, if `accept` agrees to the owner.
    /// Of two racing calls, one succeeds.
    #[inline]
    pub(crate) fn claim(
        &'static self,
        address: usize,
        fate: Fate,
        accept: impl FnOnce(Owner) -> bool,
    ) -> Option<Claim> {
        self.swap_state(address, LIVE, if fate == Fate::Free { FREE } else { PENDING }, accept)
    }

    /// Makes the live chunk that starts at `address` pending, and says whether it was marked.
    pub(crate) fn retire(&'static self, address: usize, pool: usize) -> Option<(Chunk, bool)> {
        [LIVE, MARKED].into_iter().find_map(|from| {
            let claim = self.swap_state(address, from, PENDING, |it| it.pool == pool)?;
            Some((claim.chunk, from == MARKED))
        })
    }

    /// Marks the live chunk that holds `address`, and returns its start.
    pub(crate) fn mark(&'static self, address: usize, pool: usize) -> Option<usize> {
        let (base, _) = self.live_chunk_at(address, pool)?;
        let swap = |from| self.swap_state(base, from, MARKED, |it| it.pool == pool);
        swap(LIVE).or_else(|| swap(MARKED)).map(|_| base)
    }

    /// Changes the state of the chunk that starts at `address`.
    #[inline]
    fn swap_state(
        &'static self,
        address: usize,
        from: u16,
        to: u16,
        accept: impl FnOnce(Owner) -> bool,
    ) -> Option<Claim> {
        let generation = self.live.load(Acquire) - LIVE;
        let (owner, class) = (self.owner(), self.class());
        let state = self.state(self.index_of(address).filter(|_| accept(owner))?)?;
        state.compare_exchange(generation + from, generation + to, AcqRel, Relaxed).ok()?;
        Some(Claim { chunk: Chunk { span: self, address, state }, owner, class })
    }

    /// The index of the chunk that would start at `address`. A state word past the last chunk is
    /// always free, so the caller's check of that word also rejects an index that is too high.
    #[inline]
    fn index_of(&self, address: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.base());
        let product = offset as u128 * self.reciprocal.load(Relaxed) as u128;
        let index = (product >> usize::BITS) as usize;
        (index.wrapping_mul(self.chunk_size()) == offset).then_some(index)
    }

    /// The size of the live, unmarked chunk that starts at `address`.
    #[inline]
    pub(crate) fn live_chunk_starting_at(&self, address: usize, pool: usize) -> Option<usize> {
        let live = self.live.load(Acquire);
        let (index, size) = (self.index_of(address)?, self.chunk_size());
        let is_ours = self.owner().pool == pool;
        fence(Acquire);
        (is_ours && self.state(index)?.load(Acquire) == live).then_some(size)
    }

    /// The start and the size of the live chunk that holds `address`.
    #[inline]
    pub(crate) fn live_chunk_at(&self, address: usize, pool: usize) -> Option<(usize, usize)> {
        let live = self.live.load(Acquire);
        let (base, size, is_ours) = (self.base(), self.chunk_size(), self.owner().pool == pool);
        let index = address.checked_sub(base)?.checked_div(size)?;
        // Keeps the loads above from moving past the one that vouches for them.
        fence(Acquire);
        let state = self.state(index)?.load(Acquire);
        (is_ours && (state == live || state == live - LIVE + MARKED))
            .then(|| (base + index * size, size))
    }

    #[inline]
    fn state(&self, index: usize) -> Option<&'static AtomicU16> {
        Some(&self.states.get(index / STATES_PER_LINE)?.0[index % STATES_PER_LINE])
    }

    /// The span's owner, if it holds `address`. Never an answer mixed from two generations.
    #[inline]
    pub(crate) fn owner_of(&self, address: usize) -> Option<Owner> {
        let generation = self.live.load(Acquire);
        let len = self.len.load(Acquire);
        let (offset, owner) = (address.wrapping_sub(self.base()), self.owner());
        fence(Acquire);
        (offset < len && self.live.load(Relaxed) == generation).then_some(owner)
    }

    #[inline]
    pub(crate) fn owner(&self) -> Owner {
        Owner { pool: self.pool.load(Relaxed), scope: self.scope.load(Relaxed) }
    }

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
        self.len.load(Relaxed)
    }

    #[inline]
    pub(crate) fn chunk_size(&self) -> usize {
        self.chunk_size.load(Relaxed)
    }

    /// The key of the pool's own record of this span.
    #[inline]
    pub(crate) fn record(&self) -> usize {
        self.record.load(Relaxed)
    }

    pub(crate) fn set_record(&self, key: usize) {
        self.record.store(key, Relaxed);
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(self.states)
    }
}

impl Chunk {
    /// Fills unused places in a cache.
    pub(crate) fn placeholder() -> Self {
        static STATE: AtomicU16 = AtomicU16::new(FREE);
        Self { span: &super::VACANT, address: 0, state: &STATE }
    }

    /// Marks a free or pending chunk live, and returns its address.
    #[inline]
    pub(crate) fn activate(self) -> usize {
        self.set(LIVE);
        self.address
    }

    /// Marks a pending chunk free.
    pub(crate) fn settle(self) {
        self.set(FREE);
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.span.index_of(self.address).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        self.span.chunk_size()
    }

    /// Only the holder of a chunk that is not live writes its word, so this needs no swap.
    #[inline]
    fn set(self, state: u16) {
        self.state.store(self.state.load(Relaxed) & GENERATION | state, Release);
    }
}
