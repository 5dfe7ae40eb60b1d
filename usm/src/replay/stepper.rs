//! A replay that can be looked at between any two events.

use std::fmt;

use super::report::LiveBytes;
use super::targets::Target;
use super::{Blocks, ReplayError, Report};
use crate::trace::Event;
use crate::{Memory, PoolSnapshot, UsmPool};

/// A [`Replay`](super::Replay) that is given its events one at a time, and measures no time. It frees
/// the blocks that are still live when it is dropped.
pub struct Stepper {
    blocks: Blocks,
    live: Vec<LiveBytes>,
    report: Report,
}

impl Stepper {
    /// Takes memory as [`Replay::new`](super::Replay::new) describes.
    pub fn new(pool: &UsmPool, memory: Memory) -> Result<Self, ReplayError> {
        let blocks = Blocks::new(pool, memory, false)?;
        Ok(Self { blocks, live: Vec::new(), report: Report::default() })
    }

    /// Replays one event. One that fails is not counted.
    pub fn step(&mut self, event: &Event) -> Result<(), ReplayError> {
        let target = self.blocks.prepare(event)?;
        self.live.resize(self.blocks.targets.all.len(), LiveBytes::default());
        self.blocks.apply(event, target)?;
        self.report.count(event, &mut self.live[target]);
        Ok(())
    }

    /// The bytes of the live blocks, as they were asked for.
    pub fn live_bytes(&self) -> usize {
        self.report.live_bytes
    }

    /// The bytes that the trace's pools hold from the driver. It is cheap enough for every event.
    pub fn reserved_bytes(&self) -> usize {
        let pools = self.used_targets().filter_map(|it| self.blocks.targets.pool_of(it).ok());
        pools.map(|pool| pool.reserved()).sum()
    }

    /// The report on the events so far.
    pub fn report(&mut self) -> Result<&Report, ReplayError> {
        self.report.observe(&self.blocks.targets, &self.live).map_err(ReplayError::Setup)?;
        Ok(&self.report)
    }

    /// The pools that the trace has used, with the trace's device numbers.
    pub fn snapshot(&self) -> Vec<PoolSnapshot> {
        let targets = &self.blocks.targets;
        let pools = self.used_targets().filter_map(|target| {
            let snapshot = PoolSnapshot::new(targets.pool_of(target).ok()?, target.memory);
            Some(PoolSnapshot { device: targets.trace_device(target), ..snapshot })
        });
        pools.collect()
    }

    fn used_targets(&self) -> impl Iterator<Item = &Target> {
        let targets = self.blocks.targets.all.iter().zip(&self.live);
        targets.filter(|(_, live)| live.is_used()).map(|(target, _)| target)
    }
}

impl fmt::Debug for Stepper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stepper").field("events", &self.report.events).finish_non_exhaustive()
    }
}
