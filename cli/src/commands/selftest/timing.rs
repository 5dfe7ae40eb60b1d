//! Times a pooled allocation against the driver's own.

use std::time::{Duration, Instant};

use serde::Serialize;
use usmpool::{AllocFlags, Context, Memory};

use crate::options::Device;
use crate::output::{self, Table};

pub(super) const SIZES: [usize; 3] = [512, 1 << 20, 32 << 20];
/// Each figure is the best of this many rounds, of at least this length.
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_millis(2);

/// The nanoseconds of one allocation and its free.
#[derive(Serialize)]
pub(super) struct Timing {
    kind: String,
    size: usize,
    pooled_ns: f64,
    direct_ns: f64,
}

pub(super) fn measure(
    device: &Device,
    context: &Context,
    memory: Memory,
) -> anyhow::Result<Vec<Timing>> {
    let provider = device.backend.provider(memory.kind(), device.number, AllocFlags::NONE)?;
    let pool = context.default_pool();
    let timing = |size| {
        // SAFETY: the block is new and unused.
        let pooled_ns = time(|| unsafe { context.free(pool.alloc(memory, size, 0)?) })?;
        // SAFETY: the allocation is new and unused.
        let direct_ns = time(|| unsafe { provider.free(provider.alloc(size, 0)?) })?;
        Ok(Timing { kind: memory.kind().to_string(), size, pooled_ns, direct_ns })
    };
    SIZES.into_iter().filter(|&size| size <= provider.info().max_allocation).map(timing).collect()
}

pub(super) fn time<E>(pair: impl Fn() -> Result<(), E>) -> Result<f64, E> {
    // The first call makes the pool grow.
    pair()?;
    let (mut count, mut rounds, mut best) = (1_u32, 0, f64::INFINITY);
    while rounds < ROUNDS {
        let start = Instant::now();
        (0..count).try_for_each(|_| pair())?;
        let elapsed = start.elapsed();
        if elapsed < ROUND && count < 1 << 24 {
            count *= 2;
        } else {
            rounds += 1;
            best = best.min(elapsed.as_nanos() as f64 / f64::from(count));
        }
    }
    Ok(best)
}

pub(super) fn table(timings: &[Timing]) -> Table {
    let mut table = Table::default();
    table.row("allocate and free", ["pooled", "direct", "speed-up"]);
    for Timing { kind, size, pooled_ns, direct_ns } in timings {
        let speed_up = format!("{:.1} x", direct_ns / pooled_ns);
        let cells = [format!("{pooled_ns:.0} ns"), format!("{direct_ns:.0} ns"), speed_up];
        table.row(&format!("{kind}, {}", output::bytes(*size)), cells);
    }
    table
}
