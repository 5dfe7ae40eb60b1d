//! Finding and freeing a block by its address alone.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::{After, Core, not_ours};
use crate::map::{self, Candidate, Owner, Span};
use crate::{Event, ForkDelay, PoolError, PoolGroup, Stream, UseExtent};

/// Tells a live pool from the other live pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PoolId(pub(super) usize);

/// A set of pools, such as those of one context, whose blocks can be freed without naming the pool.
///
/// Scopes nest three deep. The default one holds every pool, and a pool in a [child](Self::child)
/// is also in its parent. Where one pool takes its memory from another, an address belongs to the
/// one on top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// A number for each level below the default scope.
    pub(super) path: u64,
    /// The bits of `path` that are in use.
    mask: u64,
}

impl Scope {
    /// A new scope inside this one. A child of the deepest level is its sibling.
    #[must_use]
    pub fn child(self) -> Self {
        const FIRST_LEVEL: u64 = u64::MAX << 32;
        static ISSUED: AtomicU32 = AtomicU32::new(0);
        let number = u64::from(ISSUED.fetch_add(1, Relaxed) % u32::MAX + 1);
        match self.mask {
            0 => Self { path: number << 32, mask: FIRST_LEVEL },
            _ => Self { path: self.path & FIRST_LEVEL | number, mask: u64::MAX },
        }
    }

    /// The pool that holds `address`, in a live block or not.
    #[inline]
    pub fn pool_at(self, address: usize) -> Option<PoolId> {
        self.owner_at(address).map(|owner| PoolId(owner.pool))
    }

    /// The [tag](crate::PoolOptions::tag) of the pool that holds `address`, in a live block or not.
    ///
    /// # Safety
    ///
    /// That pool is not being dropped.
    #[inline]
    pub unsafe fn tag_at(self, address: usize) -> Option<usize> {
        let owner = self.owner_at(address)?;
        // SAFETY: a pool removes its spans when it is dropped, which is not happening now.
        Some(unsafe { core_of(owner.pool) }.tag)
    }

    /// Frees a block of any pool in the scope, with the checks of [`Pool::free`](crate::Pool::free).
    ///
    /// # Safety
    ///
    /// As for [`Pool::free`](crate::Pool::free). Also, if the address is not a live block, no pool
    /// of the scope is being dropped.
    #[inline(always)]
    pub unsafe fn free(self, address: usize) -> Result<(), PoolError> {
        // SAFETY: the caller's promise is the same.
        unsafe { if self.free_cached(address) { Ok(()) } else { self.free_uncached(address) } }
    }

    /// As [`Pool::free_cached`](crate::Pool::free_cached), for any pool in the scope.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn free_cached(self, address: usize) -> bool {
        // SAFETY: the block is live and the caller's, so its pool is alive.
        self.live_chunk(address)
            .is_some_and(|it| unsafe { core_of(it.pool) }.caches.free(|| Some(it)))
    }

    #[inline(always)]
    fn live_chunk(self, address: usize) -> Option<Candidate> {
        map::probe_chunk(address).filter(|it| self.has(it.owner()) && it.is_live())
    }

    /// Frees a block after the work queued on `stream` so far, and after its
    /// [recorded uses](crate::Pool::record_use). It makes no driver call.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), except that that work may still use the block. A block from
    /// [`alloc_on`](crate::Pool::alloc_on) counts as used by its stream up to the allocation.
    #[inline(always)]
    pub unsafe fn free_on(self, stream: &Stream, address: usize) -> Result<(), PoolError> {
        if let Some(candidate) = self.live_chunk(address) {
            // SAFETY: the block is live and the caller's, so its pool is alive.
            let core = unsafe { core_of(candidate.pool) };
            if let Some(chunk) = core.caches.retire(candidate) {
                core.free_claimed_on(chunk, stream);
                return Ok(());
            }
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.free_slow_after(After::Stream(stream), address) }
    }

    /// Frees a block after `event`, and after its [recorded uses](crate::Pool::record_use). It makes
    /// no driver call.
    ///
    /// # Safety
    ///
    /// As for [`free_on`](Self::free_on), with the work before the event.
    pub unsafe fn free_after(self, event: &Event, address: usize) -> Result<(), PoolError> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.free_slow_after(After::Event(event), address) }
    }

    #[inline(never)]
    unsafe fn free_slow_after(self, after: After<'_>, address: usize) -> Result<(), PoolError> {
        let _delay = ForkDelay::begin();
        // SAFETY: the caller's promise is the same.
        let (core, span) = unsafe { self.find(address) }?;
        core.free_found(span, address, after)
    }

    /// As [`free`](Self::free), for when `free_cached` has been tried.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[doc(hidden)]
    #[inline(never)]
    pub unsafe fn free_uncached(self, address: usize) -> Result<(), PoolError> {
        let _delay = ForkDelay::begin();
        // SAFETY: the caller's promise is the same.
        let (core, span) = unsafe { self.find(address) }?;
        core.free_found(span, address, After::Nothing)
    }

    /// As [`free_uncached`](Self::free_uncached), for a safe owner that is being dropped. If kernels
    /// may use the block, it asks the driver whether their streams are being captured.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[doc(hidden)]
    #[inline(never)]
    pub unsafe fn free_owned(self, address: usize) -> Result<(), PoolError> {
        let _delay = ForkDelay::begin();
        // SAFETY: the caller's promise is the same.
        let (core, span) = unsafe { self.find(address) }?;
        core.free_found(span, address, After::Owner)
    }

    /// As [`Pool::record_use`](crate::Pool::record_use), for any pool in the scope.
    pub fn record_use(self, address: usize, stream: &Stream, extent: UseExtent) -> bool {
        let _delay = ForkDelay::begin();
        let pool = self.owner_at(address).and_then(|it| PoolGroup::everyone().member(it.pool));
        pool.is_some_and(|pool| pool.record_use(address, stream.timeline(), extent))
    }

    /// # Safety
    ///
    /// The pool that holds `address` is not dropped while the result is used.
    #[inline]
    unsafe fn find<'a>(self, address: usize) -> Result<(&'a Core, &'static Span), PoolError> {
        let found = map::find(address, |owner| self.has(owner));
        let (span, owner) = found.ok_or_else(|| not_ours(address))?;
        // SAFETY: a pool removes its spans when it is dropped, which is not happening now.
        Ok((unsafe { core_of(owner.pool) }, span))
    }

    #[inline]
    fn owner_at(self, address: usize) -> Option<Owner> {
        #[inline(never)]
        fn search(scope: Scope, address: usize) -> Option<Owner> {
            map::find(address, |owner| scope.has(owner)).map(|(_, owner)| owner)
        }
        let probed = map::probe(address).and_then(|span| span.owner_of(address));
        probed.filter(|&owner| self.has(owner)).or_else(|| search(self, address))
    }

    #[inline]
    fn has(self, owner: Owner) -> bool {
        owner.scope & self.mask == self.path
    }
}

/// # Safety
///
/// The pool stays alive while the result is used.
#[inline]
unsafe fn core_of<'a>(pool: usize) -> &'a Core {
    // SAFETY: `Pool::new` exposed the pointer, and the caller vouches for its life.
    unsafe { &*ptr::with_exposed_provenance(pool) }
}
