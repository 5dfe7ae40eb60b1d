//! A pool under test, with a view of what lies below it.

use std::sync::Arc;

use usmpool_pools::{Pool, PoolOptions, PoolParams, Scope};
use usmpool_providers::sim::{Piece, Sim, SimOptions};
use usmpool_providers::{Allocation, MemoryProvider};

use super::{Spy, assert_clean, device, stacked_on, system};

pub(crate) struct Subject {
    pub(crate) pool: Pool,
    /// Holds `pool`, and any pool below it.
    pub(crate) scope: Scope,
    /// The pool's provider.
    pub(crate) spy: Arc<Spy>,
    /// Where the memory comes from in the end, for reading and writing it.
    pub(crate) memory: Arc<dyn MemoryProvider>,
    pub(crate) is_stacked: bool,
    sim: Option<Sim>,
    /// Whether other pools use `sim` too.
    is_sharing: bool,
    /// The range of a pool that has no provider.
    range: Option<Allocation>,
}

impl Subject {
    pub(crate) fn on_sim(shape: SimOptions, options: impl Into<PoolOptions>) -> Self {
        Self::on_wrapped_sim(shape, Spy::new, options)
    }

    pub(crate) fn on_wrapped_sim(
        shape: SimOptions,
        wrap: impl FnOnce(Arc<dyn MemoryProvider>) -> Spy,
        options: impl Into<PoolOptions>,
    ) -> Self {
        let sim = Sim::with_options(shape).unwrap();
        Self::new(wrap(device(&sim)), device(&sim), Some(sim), Scope::default().child(), options)
    }

    /// One of several pools on `sim`, which the caller checks at the end.
    pub(crate) fn sharing(sim: &Sim, options: impl Into<PoolOptions>) -> Self {
        let (spy, scope) = (Spy::new(device(sim)), Scope::default().child());
        Self { is_sharing: true, ..Self::new(spy, device(sim), Some(sim.clone()), scope, options) }
    }

    pub(crate) fn on_system(options: impl Into<PoolOptions>) -> Self {
        Self::new(Spy::new(system()), system(), None, Scope::default().child(), options)
    }

    pub(crate) fn stacked(upper: PoolParams, lower: PoolParams) -> Self {
        let (sim, scope) = (Sim::new(), Scope::default().child());
        let lower = Pool::new(device(&sim), PoolOptions::new(lower).scope(scope)).unwrap();
        let spy = Spy::new(stacked_on(Arc::new(lower)));
        Self { is_stacked: true, ..Self::new(spy, device(&sim), Some(sim), scope, upper) }
    }

    /// A pool over `len` bytes that start `skew` bytes after an aligned address.
    pub(crate) fn over_range(skew: usize, len: usize) -> Self {
        let (sim, scope) = (Sim::new(), Scope::default().child());
        let memory = device(&sim);
        let range = memory.alloc(skew + len, 0).unwrap();
        let options = PoolOptions::new(PoolParams::TUNED).scope(scope);
        // SAFETY: the range is freed after the pool is dropped, and nothing else uses it.
        let pool =
            unsafe { Pool::over_range(range.address + skew, len, memory.info().clone(), options) };
        let spy = Arc::new(Spy::new(memory.clone()));
        Self {
            pool: pool.unwrap(),
            scope,
            spy,
            memory,
            is_stacked: false,
            sim: Some(sim),
            is_sharing: false,
            range: Some(range),
        }
    }

    fn new(
        spy: Spy,
        memory: Arc<dyn MemoryProvider>,
        sim: Option<Sim>,
        scope: Scope,
        options: impl Into<PoolOptions>,
    ) -> Self {
        let spy = Arc::new(spy);
        let pool = Pool::new(spy.clone(), options.into().scope(scope)).unwrap();
        Self { pool, scope, spy, memory, is_stacked: false, sim, is_sharing: false, range: None }
    }

    /// The memory behind a range. Only `sim` has aliases.
    pub(crate) fn pieces(&self, address: usize, len: usize) -> Vec<Piece> {
        let plain = Piece { granule: None, offset: address, home: address, len };
        self.sim.as_ref().map_or(vec![plain], |sim| sim.pieces(address, len))
    }

    /// The pool's account of its provider is the provider's own.
    #[track_caller]
    pub(crate) fn assert_books_agree(&self) {
        let (stats, seen) = (self.pool.stats(), self.spy.seen());
        if self.range.is_none() {
            assert_eq!((stats.reserved, stats.calls), (seen.bytes, seen.calls));
        }
        assert!(stats.used + stats.idle + stats.cached <= stats.reserved, "{stats:?}");
    }

    /// With no live block, a trim gives everything back.
    #[track_caller]
    pub(crate) fn assert_trims_to_nothing(&self) {
        self.pool.trim(0).unwrap();
        let (stats, seen) = (self.pool.stats(), self.spy.seen());
        let held = [stats.used, stats.live_blocks, stats.cached, stats.idle, stats.reserved];
        assert_eq!((held, seen.bytes, seen.ranges), ([0; 5], 0, 0), "{stats:?}");
        self.assert_books_agree();
    }

    /// Drops the pool, which has to give everything back.
    #[track_caller]
    pub(crate) fn finish(self) {
        drop(self.pool);
        assert_eq!((self.spy.seen().bytes, self.spy.seen().ranges), (0, 0));
        drop(self.spy);
        if let Some(range) = self.range {
            // SAFETY: its pool is gone.
            unsafe { self.memory.free(range) }.unwrap();
        }
        self.sim.iter().filter(|_| !self.is_sharing).for_each(assert_clean);
    }
}
