//! What the tests share.

mod model;
mod spy;
mod subject;

use std::process::{Command, Output};
use std::sync::Arc;

use usmpool_pools::{OutOfMemory, Pool, PoolError, PoolOptions, PoolParams};
use usmpool_providers::sim::{Sim, SimOptions};
use usmpool_providers::system::System;
use usmpool_providers::{AllocFlags, Backend, MemoryKind, MemoryProvider};

pub(crate) use model::{Model, random_size};
pub(crate) use spy::{Spy, stacked_on};
pub(crate) use subject::Subject;
pub(crate) use usmpool_test_support::{Alone, alone, succeeds_in_child};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;
pub(crate) const GRANULE: usize = 2 * MIB;

pub(crate) const TUNED: PoolParams = PoolParams::TUNED;
pub(crate) const SEGMENTS: PoolParams = {
    let mut params = TUNED;
    params.vmm = false;
    params
};
/// Unified Runtime's defaults for device memory.
pub(crate) const UMF: PoolParams = PoolParams::size_classes(4 * MIB, 4, 64 * KIB);
/// Size classes for requests of any size.
pub(crate) const ALL_CLASSES: PoolParams = PoolParams::size_classes(usize::MAX, 4, 64 * KIB);
pub(crate) const POOLING: [PoolParams; 3] = [TUNED, SEGMENTS, ALL_CLASSES];
pub(crate) const EVERY_DESIGN: [PoolParams; 4] = [TUNED, SEGMENTS, UMF, PoolParams::PASS_THROUGH];

/// `count`, times `USMPOOL_TEST_SCALE`.
pub(crate) fn scaled(count: u64) -> u64 {
    count * std::env::var("USMPOOL_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

pub(crate) fn with(mut params: PoolParams, change: impl FnOnce(&mut PoolParams)) -> PoolParams {
    change(&mut params);
    params
}

pub(crate) fn sim() -> SimOptions {
    SimOptions::default()
}

pub(crate) fn device(sim: &Sim) -> Arc<dyn MemoryProvider> {
    sim.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap()
}

pub(crate) fn system() -> Arc<dyn MemoryProvider> {
    System::new().provider(MemoryKind::Host, 0, AllocFlags::NONE).unwrap()
}

/// A pool on a simulated device of its own.
pub(crate) fn pool_on(shape: SimOptions, options: impl Into<PoolOptions>) -> (Sim, Pool) {
    let sim = Sim::with_options(shape).unwrap();
    let pool = Pool::new(device(&sim), options).unwrap();
    (sim, pool)
}

pub(crate) fn try_free(pool: &Pool, address: usize) -> Result<(), PoolError> {
    // SAFETY: the tests pass only blocks that they are done with, and addresses of no live block.
    unsafe { pool.free(address) }
}

#[track_caller]
pub(crate) fn free(pool: &Pool, address: usize) {
    try_free(pool, address).unwrap();
}

#[track_caller]
pub(crate) fn alloc_many(pool: &Pool, count: usize, size: usize) -> Vec<usize> {
    (0..count).map(|_| pool.alloc(size, 0)).collect::<Result<_, _>>().unwrap()
}

#[track_caller]
pub(crate) fn free_all(pool: &Pool, addresses: impl IntoIterator<Item = usize>) {
    addresses.into_iter().try_for_each(|address| try_free(pool, address)).unwrap();
}

/// Allocates `count` blocks, and then frees them.
#[track_caller]
pub(crate) fn burst(pool: &Pool, count: usize, size: usize) {
    free_all(pool, alloc_many(pool, count, size));
}

#[track_caller]
pub(crate) fn exhaustion(outcome: Result<usize, PoolError>) -> OutOfMemory {
    match outcome {
        Err(PoolError::OutOfMemory(failure)) => *failure,
        other => panic!("expected exhaustion, and got {other:?}"),
    }
}

/// The simulation was never misused, and has everything back.
#[track_caller]
pub(crate) fn assert_clean(sim: &Sim) {
    assert_eq!(sim.violations(), [""; 0]);
    let left = sim.outstanding();
    assert_eq!((left.bytes, left.reservations), (0, 0), "{left:?}");
}

/// Runs the test's one `program` in a fresh process, which `prepare` sets up.
pub(crate) fn run_alone(
    prepare: impl FnOnce(&mut Command),
    program: impl FnOnce(),
) -> Option<Output> {
    Alone::new().prepare(prepare).at_first_call().output(program)
}
