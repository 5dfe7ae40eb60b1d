//! The checks that go through a `UsmPool`.

use std::io::Cursor;

use anyhow::ensure;
use usmpool::config::PoolKind;
use usmpool::providers::ErrorKind;
use usmpool::providers::conformance::Outcome;
use usmpool::replay::{Fault, Replay, ReplayError};
use usmpool::trace::TraceReader;
use usmpool::{Config, Context, Defaults, Memory, MemoryKind};

use super::Check;
use crate::options::Device;

/// Runs `step` on each kind of memory that the device has, in a new pool that ignores the
/// environment, and pools shared memory too.
pub(super) fn on_each_kind(
    name: &'static str,
    device: &Device,
    mut step: impl FnMut(&Context, Memory) -> anyhow::Result<()>,
) -> Check {
    let (mut passed, mut skipped, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for kind in [MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host] {
        let mut attempt = || {
            let config = Config::builder(Defaults::Tuned);
            let config = config.max_poolable_size(PoolKind::Shared, usize::MAX).build()?;
            step(&device.context(config)?, Memory::of_kind(kind, 0))
        };
        match attempt() {
            Ok(()) => passed.push(kind.to_string()),
            Err(error) if is_unsupported(&error) => skipped.push(format!("{kind}: {error}")),
            Err(error) => failed.push(format!("{kind}: {error:#}")),
        }
    }
    let (result, parts) = match (failed.is_empty(), passed.is_empty()) {
        (false, _) => (Outcome::Failed, failed),
        (true, true) => (Outcome::Skipped, skipped),
        (true, false) => {
            let skipped = skipped.iter().map(|part| format!("skipped {part}"));
            (Outcome::Passed, [passed.join(", ")].into_iter().chain(skipped).collect())
        }
    };
    Check { name, result, detail: parts.join("; ") }
}

/// A driver may say so when it is opened, or only when it is asked for the memory.
fn is_unsupported(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref() {
        Some(
            ReplayError::Setup(error) | ReplayError::Event { fault: Fault::Refused(error), .. },
        ) => Some(error),
        _ => error.downcast_ref(),
    };
    let cause = cause.and_then(usmpool::Error::provider_error).or(error.downcast_ref());
    cause.is_some_and(|cause| cause.kind() == ErrorKind::Unsupported)
}

/// Replays a short trace with verification, and sees that a trim then gives everything back.
pub(super) fn verify(context: &Context, memory: Memory) -> anyhow::Result<()> {
    let pool = context.default_pool();
    Replay::new(pool, memory).verify(true).run(TraceReader::new(Cursor::new(trace()))?)?;
    pool.trim(0)?;
    let left = pool.stats().reserved();
    ensure!(left == 0, "{left} bytes are still reserved after a trim");
    Ok(())
}

/// Blocks of 1 byte to 8 MiB, of which every other one is freed. The last block fits no hole, so a
/// pool with virtual memory moves granules for it. About 50 MiB are live at most.
fn trace() -> String {
    let sizes: Vec<usize> = (0..=23).flat_map(|bits| [1 << bits, (1 << bits) + bits]).collect();
    let mut rows = vec!["op,id,size".to_owned()];
    rows.extend(sizes.iter().enumerate().map(|(id, size)| format!("a,{id},{size}")));
    rows.extend((0..sizes.len()).step_by(2).map(|id| format!("f,{id},")));
    rows.push(format!("a,{},{}", sizes.len(), 24 << 20));
    rows.join("\n")
}
