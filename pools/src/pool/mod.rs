//! The pool: its public face, and the parts that it is made of.
//!
//! Locks are taken in this order: a stream's lanes, thread caches, one class, the large-block pool's books, the
//! pointer map. None of them is held across a provider call.

mod borrow;
mod chunks;
mod debug;
mod decay;
mod direct;
mod fixed;
mod forked;
mod lent;
mod options;
mod ordered;
mod pending;
mod recovery;
mod report;
mod route;
mod scope;
mod survey;
mod uses;
mod watched;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;
use usmpool_providers::{MemoryProvider, NoDriverCalls, ProviderError, ProviderInfo};

pub use options::{OutOfMemoryHandler, PoolOptions};
pub use ordered::UseExtent;
pub use scope::{PoolId, Scope};

use crate::cache::{PerThread, ThreadCache};
use crate::class::Classes;
use crate::large::LargePool;
use crate::map::{Candidate, Keeper, Owner, Span};
use crate::nesting::Nesting;
use crate::source::{Extent, Source};
use crate::watch::Label;
use crate::watch::summary::Summary;
use crate::{ForkDelay, IdleLimit, PoolError, PoolGroup, PoolParams, PoolStats, StreamGroup};
use decay::Decay;
use ordered::After;
use pending::Pending;
use report::Usage;
use route::{check_request, not_ours};
use watched::Watch;

/// A live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its first byte.
    pub base: usize,
    /// Its usable size: at least what was asked for.
    pub size: usize,
}

/// A pool of one provider's memory, for any number of threads. It never touches that memory.
///
/// By its [`PoolParams`], it is a disjoint size-class pool, the same in front of a coalescing
/// large-block pool, or a pass-through. Dropping it waits for the work that its pending blocks
/// were freed behind, and returns everything to the provider, live blocks included.
///
/// ```
/// use usmpool_pools::{Pool, PoolError, PoolParams};
/// use usmpool_providers::{AllocFlags, Backend, MemoryKind, sim::Sim};
///
/// let provider = Sim::new().provider(MemoryKind::Device, 0, AllocFlags::NONE)?;
/// let pool = Pool::new(provider, PoolParams::TUNED)?;
/// let address = pool.alloc(1000, 0)?;
/// // SAFETY: nothing else uses the block.
/// unsafe {
///     pool.free(address)?;
///     assert_eq!(pool.free(address), Err(PoolError::DoubleFree(address)));
/// }
/// # Ok::<(), PoolError>(())
/// ```
pub struct Pool(Arc<Core>);

/// Spans name their pool by the address of this.
pub(crate) struct Core {
    caches: PerThread<ThreadCache>,
    classes: Classes,
    large: Option<LargePool>,
    /// Blocks straight from the provider.
    direct: Mutex<Slab<(&'static Span, Extent)>>,
    pending: Pending,
    source: Arc<Source>,
    owner: Owner,
    tag: usize,
    params: PoolParams,
    idle_limit: IdleLimit,
    /// The others on its device, if the provider does not tell which that is.
    device_group: Option<PoolGroup>,
    on_out_of_memory: Option<OutOfMemoryHandler>,
    decay: Option<Decay>,
    usage: Usage,
    label: Label,
    /// Whether it is watched or forked, so that slow paths check one flag for both.
    is_detoured: AtomicBool,
    /// Whether this is a copy, in a forked child, of a pool whose memory is the parent's.
    is_forked: AtomicBool,
    watch: Option<Box<Watch>>,
}

impl Pool {
    /// Creates a pool from [`PoolParams`], or from [`PoolOptions`] to share limits with others.
    pub fn new(
        provider: Arc<dyn MemoryProvider>,
        options: impl Into<PoolOptions>,
    ) -> Result<Self, PoolError> {
        let mut options = options.into();
        options.validate(provider.info())?;
        let poolable = &mut options.params.max_poolable_size;
        *poolable = provider.info().max_block.min(*poolable);
        let PoolOptions {
            params,
            idle_limit,
            limits,
            group,
            scope,
            tag,
            label,
            streams,
            on_out_of_memory,
        } = options;
        let _delay = ForkDelay::begin();
        // From the first pool on, there is something to print at exit.
        Summary::get();
        let source = Arc::new(Source::new(provider, limits, streams));
        let core = Arc::new_cyclic(|core: &Weak<Core>| {
            let owner = Owner { pool: core.as_ptr().expose_provenance(), scope: scope.path };
            let watch = Watch::new(&params, &source.info);
            let classes = Classes::new(&params, &source.info, watch.is_some());
            let unnamed = Label { kind: source.info.kind, is_read_only: false, device: 0 };
            let large = || {
                LargePool::new(source.clone(), idle_limit.clone(), owner, &params, classes.max_size)
            };
            Core {
                caches: PerThread::new(),
                large: (params.large_blocks && params.max_poolable_size > 0).then(large),
                classes,
                direct: Mutex::default(),
                pending: Pending::default(),
                decay: Decay::new(&params, &source.info),
                source,
                owner,
                tag,
                params,
                idle_limit,
                device_group: group,
                on_out_of_memory,
                usage: Usage::default(),
                label: label.unwrap_or(unnamed),
                is_detoured: AtomicBool::new(watch.is_some()),
                is_forked: AtomicBool::new(false),
                watch,
            }
        });
        if let Some(large) = core.large.as_ref().filter(|_| params.initial > 0) {
            core.recover(params.initial, |_| large.prefill(params.initial))?;
        }
        core.groups().for_each(|group| group.join(&core));
        Ok(Self(core))
    }

    /// Creates a pool that sends every request to the provider, and still tracks and checks blocks.
    pub fn pass_through(provider: Arc<dyn MemoryProvider>) -> Result<Self, PoolError> {
        Self::new(provider, PoolParams::PASS_THROUGH)
    }

    /// Allocates `size` bytes with unspecified contents, and returns their address.
    ///
    /// `align` is any power of two, or 0 for the default: the smaller of the provider's alignment
    /// and the smallest class, and at least a cache line.
    #[inline(always)]
    pub fn alloc(&self, size: usize, align: usize) -> Result<usize, PoolError> {
        self.alloc_cached(size, align).map_or_else(|| self.0.alloc_slow(size, align), Ok)
    }

    /// The part of [`alloc`](Self::alloc) that takes no lock and calls nothing. After `None`,
    /// nothing has changed. A binding can keep the rest out of line.
    #[doc(hidden)]
    #[inline(always)]
    pub fn alloc_cached(&self, size: usize, align: usize) -> Option<usize> {
        let core = &*self.0;
        if align > core.classes.alignment || align & align.wrapping_sub(1) != 0 {
            return None;
        }
        core.caches.alloc(core.classes.quick_number(size)?)
    }

    /// As [`alloc`](Self::alloc), for when [`alloc_cached`](Self::alloc_cached) has been tried.
    #[doc(hidden)]
    #[inline(always)]
    pub fn alloc_uncached(&self, size: usize, align: usize) -> Result<usize, PoolError> {
        self.0.alloc_slow(size, align)
    }

    /// Frees a block, from any thread. An address that does not start a live block of this pool is
    /// an error, and changes nothing.
    ///
    /// # Safety
    ///
    /// If the address starts a live block, the block is the caller's, and nothing uses it any more.
    /// A second free cannot be detected once the address has been handed out again.
    #[inline(always)]
    pub unsafe fn free(&self, address: usize) -> Result<(), PoolError> {
        // SAFETY: the caller's promise is the same.
        if unsafe { self.free_cached(address) } { Ok(()) } else { self.0.free_slow(address) }
    }

    /// To [`free`](Self::free) what [`alloc_cached`](Self::alloc_cached) is to `alloc`. Returns
    /// whether it freed the block.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn free_cached(&self, address: usize) -> bool {
        let core = &*self.0;
        core.caches.free(|| core.probe(address))
    }

    /// As [`free`](Self::free), for when [`free_cached`](Self::free_cached) has been tried.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn free_uncached(&self, address: usize) -> Result<(), PoolError> {
        self.0.free_slow(address)
    }

    /// The live block of this pool that holds `address`.
    #[inline(always)]
    pub fn block_at(&self, address: usize) -> Option<Block> {
        match self
            .0
            .probe(address)
            .filter(|it| it.keeper() != Keeper::SLOW)
            .and_then(Candidate::live_size)
        {
            Some(size) => Some(Block { base: address, size }),
            None => self.0.find_block(address),
        }
    }

    /// Whether guard zones follow the bytes that were asked for, so that a block has to move to shrink.
    #[doc(hidden)]
    pub fn has_guard_zones(&self) -> bool {
        self.0.debugger().is_some_and(|debugger| debugger.guard() > 0)
    }

    /// Empties every thread's cache, those of idle and exited threads too, and gives idle memory
    /// back to the provider until at most `keep_bytes` are left. If [lent](Self::lend) blocks have
    /// been freed, it first waits for the devices, unless a stream that it knows is still busy.
    ///
    /// # Errors
    ///
    /// The provider's first error. What it refused stays reserved, for a later trim.
    pub fn trim(&self, keep_bytes: usize) -> Result<(), ProviderError> {
        let _delay = ForkDelay::begin();
        self.0.check_not_forked()?;
        let waited = self.0.release_gathered(StreamGroup::is_nearly_idle);
        self.0.trim(keep_bytes).and(waited.map(drop))
    }

    /// Gives back the memory whose decay is due. Allocations and frees do this now and then, so
    /// only a program that goes quiet needs to call it.
    pub fn decay(&self) {
        let _delay = ForkDelay::begin();
        if self.0.check_not_forked().is_ok() {
            self.0.tick();
        }
    }

    /// The pool's statistics. Other threads pause for some microseconds while they are gathered.
    pub fn stats(&self) -> PoolStats {
        let _delay = ForkDelay::begin();
        self.0.stats()
    }

    /// The provider that the memory comes from.
    pub fn provider(&self) -> &Arc<dyn MemoryProvider> {
        &self.0.source.provider
    }

    /// The provider's properties.
    #[inline]
    pub fn info(&self) -> &ProviderInfo {
        &self.0.source.info
    }

    /// What [`Scope::pool_at`] answers for this pool's addresses.
    pub fn id(&self) -> PoolId {
        PoolId(self.0.owner.pool)
    }
}

impl Core {
    /// Every group that the pool is in.
    fn groups(&self) -> impl Iterator<Item = &PoolGroup> {
        let limits = self.source.limits.iter().map(|limit| &limit.pools);
        limits.chain(&self.device_group).chain([self.source.streams.pools(), PoolGroup::everyone()])
    }
}

impl Drop for Pool {
    /// Lets a sibling finish trimming this pool, so that its memory is gone when this returns.
    fn drop(&mut self) {
        let delay = ForkDelay::begin();
        self.0.groups().for_each(|group| group.leave(&self.0));
        drop(delay);
        while Arc::strong_count(&self.0) > 1 && Nesting::depth() == 0 && !NoDriverCalls::is_active()
        {
            std::thread::yield_now();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pool = f.debug_struct("Pool");
        pool.field("provider", &self.info().name).field("params", &self.0.params).finish()
    }
}

impl fmt::Display for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.label, self.source.info.name)
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let _delay = ForkDelay::begin();
        self.check_whole_quarantine();
        Summary::get().inspect(|summary| summary.add(self));
        self.abandon_watched();
        let waits = self.abandon_pending();
        self.abandon_slabs();
        self.abandon_direct();
        if let Some(large) = &mut self.large {
            large.abandon();
        }
        self.source.close(waits.gates, &waits.holds);
    }
}
