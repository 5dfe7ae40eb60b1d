//! What a pool waits for, and what it does not, with streams that are slow or stand still.

// Every unsafe block here uses blocks of the test's own, or passes a call on.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use usmpool_pools::{
    GraphScope, Limit, Pool, PoolError, PoolOptions, Scope, Stream, StreamGroup, UseExtent,
};
use usmpool_providers::sim::Sim;
use usmpool_providers::{
    AllocFlags, Backend, Callback, DriverEvent, DriverStream, MemoryKind, NoDriverCalls, Result,
    StreamOrder, Streams,
};

use crate::support::*;

struct Rig {
    sim: Sim,
    group: StreamGroup,
}

impl Rig {
    fn on(sim: &Sim) -> Self {
        let group = StreamGroup::new(&(Arc::new(sim.clone()) as Arc<dyn Backend>));
        Self { sim: sim.clone(), group }
    }

    fn new() -> Self {
        Self::on(&Sim::new())
    }

    fn pool_of(&self, kind: MemoryKind, options: impl Into<PoolOptions>) -> Pool {
        let provider = self.sim.provider(kind, 0, AllocFlags::NONE).unwrap();
        Pool::new(provider, options.into().streams(self.group.clone())).unwrap()
    }

    fn pool(&self, options: impl Into<PoolOptions>) -> Pool {
        self.pool_of(MemoryKind::Device, options)
    }

    fn driver(&self) -> Arc<dyn DriverStream> {
        self.sim.create_stream(0, StreamOrder::InOrder).unwrap()
    }

    fn stream(&self) -> Stream {
        Stream::new(self.driver(), &self.group, 0)
    }

    fn slow_stream(&self) -> Stream {
        Stream::new(Arc::new(SlowStream(self.driver())), &self.group, 0)
    }

    /// Whether `work` ends while `stream` is stalled.
    fn ends_despite(&self, stream: &Stream, work: impl FnOnce() + Send) -> bool {
        let (handle, (ended, has_ended)) = (stream.driver().native_handle(), mpsc::channel());
        self.sim.stall(handle).unwrap();
        thread::scope(|scope| {
            scope.spawn(move || (work(), ended.send(())));
            let is_in_time = has_ended.recv_timeout(Duration::from_secs(3)).is_ok();
            self.sim.resume(handle).unwrap();
            is_in_time
        })
    }
}

fn limited(limit: &Limit) -> PoolOptions {
    PoolOptions::new(TUNED).limit(limit.clone())
}

fn fill(stream: &Stream, address: usize) {
    unsafe { stream.driver().fill(address, 512, &[7]) }.unwrap();
}

fn queued_fill(pool: &Pool, stream: &Stream, address: usize) {
    fill(stream, address);
    assert!(pool.record_use(address, stream, UseExtent::Queued));
}

fn free_on(stream: &Stream, address: usize) {
    unsafe { Scope::default().free_on(stream, address) }.unwrap();
}

/// As on a real driver, an event takes a moment to complete even on an idle stream.
struct SlowStream(Arc<dyn DriverStream>);
struct SlowEvent(Arc<dyn DriverEvent>, Instant, AtomicBool);

unsafe impl DriverEvent for SlowEvent {
    fn native_handle(&self) -> usize {
        self.0.native_handle()
    }

    fn is_complete(&self) -> Result<bool> {
        Ok((self.2.load(SeqCst) || Instant::now() >= self.1) && self.0.is_complete()?)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.synchronize().map(|()| self.2.store(true, SeqCst))
    }
}

unsafe impl DriverStream for SlowStream {
    fn order(&self) -> StreamOrder {
        self.0.order()
    }

    fn native_handle(&self) -> usize {
        self.0.native_handle()
    }

    fn record(&self) -> Result<Arc<dyn DriverEvent>> {
        let due = Instant::now() + Duration::from_millis(100);
        Ok(Arc::new(SlowEvent(self.0.record()?, due, false.into())))
    }

    fn wait(&self, event: &Arc<dyn DriverEvent>) -> Result<()> {
        event.synchronize()
    }

    unsafe fn copy(&self, dst: usize, src: usize, len: usize) -> Result<()> {
        unsafe { self.0.copy(dst, src, len) }
    }

    unsafe fn fill(&self, dst: usize, len: usize, pattern: &[u8]) -> Result<()> {
        unsafe { self.0.fill(dst, len, pattern) }
    }

    fn on_completion(&self, callback: Callback) -> Result<()> {
        self.0.on_completion(callback)
    }
}

#[test]
fn dropping_a_pool_waits_for_the_work_before_a_block_that_its_stream_took_again() {
    let outcomes = [TUNED, UMF].map(|params| {
        [512, 8 * MIB].map(|size| {
            let rig = Rig::new();
            let (pool, stream) = (rig.pool(params), rig.stream());
            let first = pool.alloc_on(&stream, size, 0).unwrap();
            fill(&stream, first);
            free_on(&stream, first);
            assert_eq!(pool.alloc_on(&stream, size, 0).unwrap(), first);
            drop(pool);
            rig.sim.violations()
        })
    });
    assert!(outcomes.iter().flatten().all(Vec::is_empty), "{outcomes:#?}");
}

#[test]
fn a_recorded_use_does_not_hide_a_transfer_on_the_same_stream() {
    let left = [true, false].map(|is_recorded_first| {
        let rig = Rig::new();
        let (pool, stream) = (rig.pool(TUNED), rig.stream());
        let block = pool.alloc(MIB, 0).unwrap();
        let record = || pool.record_use(block, &stream, UseExtent::UntilFreed);
        is_recorded_first.then(record);
        queued_fill(&pool, &stream, block);
        record();
        pool.wait_for_transfers(block).unwrap();
        rig.sim.pending(stream.driver().native_handle()).unwrap()
    });
    assert_eq!(left, [0, 0]);
}

#[test]
fn a_lent_block_stays_with_a_graph_of_another_context() {
    let sim = Sim::new();
    let (own, other) = (Rig::on(&sim), Rig::on(&sim));
    let (pool, stream) = (own.pool(TUNED), other.stream());
    let (block, handle) = (pool.alloc(MIB, 0).unwrap(), stream.expose().native_handle());
    let mut scope = GraphScope::begin([&stream]).unwrap();
    sim.begin_capture(handle).unwrap();
    pool.lend(block);
    fill(&stream, block);
    unsafe { Scope::default().free_owned(block) }.unwrap();
    let _graph = sim.end_capture(handle).unwrap();
    scope.end_capture();
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().pending, MIB);
}

#[test]
fn exhaustion_gets_a_lent_block_that_also_had_a_queued_fill() {
    let rig = Rig::new();
    let (pool, stream) = (rig.pool(limited(&Limit::new(24 * MIB))), rig.slow_stream());
    let block = pool.alloc(16 * MIB, 0).unwrap();
    pool.lend(block);
    queued_fill(&pool, &stream, block);
    unsafe { pool.free(block) }.unwrap();
    pool.alloc(16 * MIB, 0).unwrap();
}

#[test]
fn exhaustion_gets_a_block_that_two_streams_have_used() {
    let rig = Rig::new();
    let pool = rig.pool(limited(&Limit::new(24 * MIB)));
    let (quick, slow) = (rig.stream(), rig.slow_stream());
    let (block, handle) = (pool.alloc(16 * MIB, 0).unwrap(), quick.driver().native_handle());
    queued_fill(&pool, &quick, block);
    queued_fill(&pool, &slow, block);
    unsafe { pool.free(block) }.unwrap();
    rig.sim.stall(handle).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (thread::sleep(Duration::from_millis(30)), rig.sim.resume(handle)));
        pool.alloc(16 * MIB, 0).unwrap();
    });
}

#[test]
fn a_siblings_lost_device_does_not_end_a_recovery() {
    let (limit, healthy, lost) = (Limit::new(24 * MIB), Rig::new(), Rig::new());
    let (pool, sibling) = (healthy.pool(limited(&limit)), lost.pool(limited(&limit)));
    let (stream, theirs) = (healthy.slow_stream(), lost.stream());
    free_on(&theirs, sibling.alloc(MIB, 0).unwrap());
    lost.sim.lose_device(0).unwrap();
    free_on(&stream, pool.alloc(16 * MIB, 0).unwrap());
    pool.alloc(16 * MIB, 0).unwrap();
}

#[test]
fn a_request_that_cannot_fit_beside_the_live_blocks_waits_for_no_stream() {
    let rig = Rig::new();
    let (pool, stream) = (rig.pool(limited(&Limit::new(1024 * MIB))), rig.stream());
    pool.alloc(600 * MIB, 0).unwrap();
    free_on(&stream, pool.alloc(MIB, 0).unwrap());
    let ask = || assert!(matches!(pool.alloc(600 * MIB, 0), Err(PoolError::OutOfMemory(_))));
    assert!(rig.ends_despite(&stream, ask));
}

#[test]
fn a_request_for_more_pinned_memory_than_there_is_waits_for_no_stream() {
    let rig = Rig::new();
    let (pool, stream) = (rig.pool_of(MemoryKind::Host, TUNED), rig.stream());
    assert!(pool.info().total_memory.is_some_and(|total| total < 1 << 44));
    free_on(&stream, pool.alloc(MIB, 0).unwrap());
    assert!(rig.ends_despite(&stream, || assert!(pool.alloc(1 << 44, 0).is_err())));
}

#[test]
fn decay_makes_no_free_wait_for_a_busy_stream() {
    let (rig, mut params) = (Rig::new(), TUNED);
    params.decay = Some(Duration::from_millis(200));
    let (pool, stream) = (rig.pool(params), rig.stream());
    let [lent, busy, other] = [(); 3].map(|()| pool.alloc(MIB, 0).unwrap());
    pool.lend(lent);
    unsafe { pool.free(lent) }.unwrap();
    queued_fill(&pool, &stream, busy);
    thread::sleep(Duration::from_millis(300));
    assert!(rig.ends_despite(&stream, || unsafe { pool.free(other) }.unwrap()));
}

#[test]
fn a_block_forgets_the_streams_that_were_dropped_in_callbacks() {
    let rig = Rig::new();
    let pool = rig.pool(TUNED);
    let block = pool.alloc(MIB, 0).unwrap();
    for _ in 0..2000 {
        let stream = rig.stream();
        pool.record_use(block, &stream, UseExtent::UntilFreed);
        stream.synchronize().unwrap();
        let _callback = NoDriverCalls::enter();
        drop(stream);
    }
    pool.trim(0).unwrap();
    let left = rig.sim.outstanding().streams;
    assert!(left < 100, "{left} streams stay");
}
