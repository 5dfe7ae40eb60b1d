//! Freed blocks that queued work may still use, and their return once it has finished.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use slab::Slab;
use usmpool_providers::ProviderError;

use super::Core;
use super::uses::Uses;
use crate::StreamGroup;
use crate::hold::{HoldState, keep_in_force};
use crate::large::Placed;
use crate::map::Chunk;
use crate::stream::{Gate, Timeline};

/// One collection stops polling after this many gated blocks that are not ready.
pub(super) const POLL_BUDGET: usize = 32;

/// A block that is neither live nor free.
#[derive(Clone, Copy)]
pub(super) enum Retired {
    Chunk(Chunk),
    Large(Placed),
}

impl Retired {
    pub(super) fn address(self) -> usize {
        match self {
            Self::Chunk(chunk) => chunk.address,
            Self::Large(block) => block.address,
        }
    }

    pub(super) fn size(self) -> usize {
        match self {
            Self::Chunk(chunk) => chunk.size(),
            Self::Large(block) => block.len,
        }
    }
}

/// All that has to end before a block's memory is reused.
#[derive(Default)]
pub(super) struct Waits {
    pub(super) gates: Vec<Gate>,
    pub(super) holds: Vec<Arc<HoldState>>,
}

impl Waits {
    /// Forgets what is known to have ended, and returns whether that is everything.
    pub(super) fn is_over(&mut self) -> bool {
        self.gates.retain(|gate| !gate.is_known_open());
        keep_in_force(&mut self.holds);
        self.gates.is_empty() && self.holds.is_empty()
    }
}

/// The blocks under one hold, each with what else it waits for.
struct HeldBlocks {
    hold: Arc<HoldState>,
    blocks: Vec<(Retired, Waits)>,
    bytes: usize,
}

/// Its locks come before the large-block pool's books. `uses` comes before a stream's lanes, and the
/// others after.
#[derive(Default)]
pub(super) struct Pending {
    /// Whether a block has ever been pending.
    is_used: AtomicBool,
    /// The streams that have a lane for this pool. Blocks that wait for one stream are there.
    streams: Mutex<Slab<Arc<Timeline>>>,
    /// Blocks that wait for an event, or for several streams.
    pub(super) gated: Mutex<VecDeque<(Retired, Vec<Gate>)>>,
    /// Blocks under holds. Each is under a device fence only when it has no other left.
    held: Mutex<Vec<HeldBlocks>>,
    /// By the block's address. A block is marked exactly while it is in here.
    pub(super) uses: Mutex<HashMap<usize, Uses>>,
}

impl Pending {
    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub(super) fn streams(&self) -> Vec<Arc<Timeline>> {
        self.streams.lock().iter().map(|(_, timeline)| timeline.clone()).collect()
    }

    /// The bytes under device fences, and the groups of those fences.
    pub(super) fn gathered(&self) -> (usize, Vec<StreamGroup>) {
        let (mut bytes, mut groups) = (0, Vec::<StreamGroup>::new());
        for held in self.held.lock().iter() {
            let Some(group) = held.hold.devices() else { continue };
            bytes += held.bytes;
            groups.extend((!groups.iter().any(|it| it.is(group))).then(|| group.clone()));
        }
        (bytes, groups)
    }

    pub(super) fn register(&self, timeline: &Arc<Timeline>) -> usize {
        self.is_used.store(true, Relaxed);
        self.streams.lock().insert(timeline.clone())
    }
}

impl Core {
    /// Keeps a block until all that it waits for has ended.
    pub(super) fn park(&self, block: Retired, mut waits: Waits) {
        waits.is_over();
        self.pending.is_used.store(true, Relaxed);
        if let Some(hold) = waits.holds.pop() {
            let mut held = self.pending.held.lock();
            match held.iter_mut().rfind(|known| Arc::ptr_eq(&known.hold, &hold)) {
                Some(known) => {
                    known.blocks.push((block, waits));
                    known.bytes += block.size();
                }
                None => held.push(HeldBlocks {
                    hold,
                    blocks: vec![(block, waits)],
                    bytes: block.size(),
                }),
            }
            return;
        }
        match (&waits.gates[..], self.debugger()) {
            ([], None) => self.release_retired(block),
            // It prints and counts what it finds.
            ([], Some(_)) if self.can_examine() => drop(self.examine(block)),
            ([Gate::Batch(timeline, _)], None) => self.park_on(timeline, block),
            _ => self.pending.gated.lock().push_back((block, waits.gates)),
        }
    }

    /// Puts a block in the current batch of a stream.
    pub(super) fn park_on(&self, timeline: &Arc<Timeline>, block: Retired) {
        let mut lanes = timeline.lanes.lock();
        let batch = lanes.batch;
        let lane = lanes.open(self.owner.pool, || self.pending.register(timeline));
        lane.newest = batch;
        match (block, &self.large) {
            (Retired::Chunk(chunk), _) => lane.push(chunk, batch),
            (Retired::Large(block), Some(large)) => large.park(block.node, lane.key, batch),
            (Retired::Large(_), None) => {}
        }
    }

    pub(super) fn release_retired(&self, block: Retired) {
        match (block, &self.large) {
            (Retired::Chunk(chunk), _) => self.release_chunks(&[chunk]),
            (Retired::Large(block), Some(large)) => large.free_held(block.node),
            (Retired::Large(_), None) => {}
        }
    }

    /// Frees pending chunks, past the thread caches.
    fn release_chunks(&self, chunks: &[Chunk]) {
        let mut surplus = Vec::new();
        for run in chunks.chunk_by(|a, b| a.span.class() == b.span.class()) {
            run.iter().for_each(|chunk| chunk.settle());
            match self.classes.by_number(run[0].span.class()) {
                Some(class) if class.is_chunked() => {
                    class.slabs.lock().put(class, run, &self.idle_limit, &mut surplus)
                }
                Some(class) => run.iter().for_each(|&chunk| self.return_chunk(class, chunk)),
                None => run.iter().for_each(|&chunk| self.release_direct(chunk)),
            }
        }
        self.release_slabs(surplus);
    }

    /// Frees the pending blocks whose work has finished, and returns whether any could have been
    /// pending. It polls the driver where that is allowed, and goes on after an error.
    pub(super) fn collect(&self, is_thorough: bool) -> Result<bool, ProviderError> {
        if !self.pending.is_used() {
            return Ok(false);
        }
        self.collect_held();
        let mut outcome = self.collect_gated(if is_thorough { usize::MAX } else { POLL_BUDGET });
        for timeline in self.pending.streams() {
            outcome = outcome.and(self.collect_lane(&timeline));
        }
        outcome.map(|()| true)
    }

    /// Moves on the blocks whose holds have been released.
    pub(super) fn collect_held(&self) {
        let released: Vec<_> =
            self.pending.held.lock().extract_if(.., |it| it.hold.is_released()).collect();
        for HeldBlocks { hold, blocks, .. } in released {
            for (block, mut waits) in blocks {
                waits.holds.extend(hold.in_force().cloned());
                self.park(block, waits);
            }
        }
    }

    fn collect_lane(&self, timeline: &Arc<Timeline>) -> Result<(), ProviderError> {
        let outcome = match self.newest_pending(timeline) {
            Some(newest) if self.source.may_give_back() => timeline.poll(newest).map(drop),
            _ => Ok(()),
        };
        let completed = timeline.completed();
        let mut lanes = timeline.lanes.lock();
        let Some(lane) = lanes.of(self.owner.pool) else { return outcome };
        let (key, chunks) = (lane.key, lane.take_completed(completed));
        if let Some(large) = &self.large {
            large.free_completed(key, completed);
        }
        // Closing a drained lane keeps streams that come and go from piling up.
        if lane.newest <= completed {
            lanes.close(self.owner.pool);
            self.pending.streams.lock().remove(key);
        }
        drop(lanes);
        self.release_chunks(&chunks);
        self.large.iter().for_each(|large| large.obey_idle_limit());
        outcome
    }

    /// The batch of a stream's latest free, or `None` if nothing is pending on it.
    fn newest_pending(&self, timeline: &Timeline) -> Option<u64> {
        let mut lanes = timeline.lanes.lock();
        let lane = lanes.of(self.owner.pool)?;
        let has_large = self.large.as_ref().is_some_and(|large| large.has_pending(lane.key));
        if !has_large && lane.chunks().next().is_none() {
            // All of it was reused, so there is nothing to wait for.
            lane.newest = 0;
            return None;
        }
        Some(lane.newest)
    }

    fn collect_gated(&self, mut budget: usize) -> Result<(), ProviderError> {
        let may_poll = self.source.may_give_back();
        let (count, mut outcome) = (self.pending.gated.lock().len(), Ok(()));
        for _ in 0..count {
            let Some((block, mut gates)) = self.pending.gated.lock().pop_front() else { break };
            gates.retain(|gate| {
                let polled = if may_poll { gate.poll() } else { Ok(gate.is_known_open()) };
                !polled.unwrap_or_else(|error| {
                    outcome = outcome.clone().and(Err(error));
                    false
                })
            });
            budget -= usize::from(!gates.is_empty());
            self.park(block, Waits { gates, holds: Vec::new() });
            if budget == 0 {
                break;
            }
        }
        outcome
    }

    /// What the pending blocks wait for, holds aside.
    pub(super) fn closed_gates(&self) -> Vec<Gate> {
        let lane = |timeline: Arc<Timeline>| {
            self.newest_pending(&timeline).map(|newest| Gate::Batch(timeline.clone(), newest))
        };
        let mut gates: Vec<_> = self.pending.streams().into_iter().filter_map(lane).collect();
        gates.extend(self.pending.gated.lock().iter().flat_map(|(_, gates)| gates.clone()));
        gates
    }

    /// Every pending block that is not in the large-block pool's lists.
    pub(super) fn for_each_pending(&self, mut visit: impl FnMut(Retired)) {
        for timeline in self.pending.streams() {
            let mut lanes = timeline.lanes.lock();
            let chunks = lanes.of(self.owner.pool).into_iter().flat_map(|lane| lane.chunks());
            chunks.for_each(|chunk| visit(Retired::Chunk(chunk)));
        }
        self.pending.gated.lock().iter().for_each(|(block, _)| visit(*block));
        self.debugger().inspect(|debugger| debugger.for_each_quarantined(&mut visit));
        let holds = self.pending.held.lock();
        holds.iter().flat_map(|held| &held.blocks).for_each(|(block, _)| visit(*block));
    }

    /// Forgets every pending block, for a pool that is being dropped. Returns what has to end before
    /// its memory goes, the recorded uses of live blocks included.
    pub(super) fn abandon_pending(&mut self) -> Waits {
        let mut all = Waits { gates: self.closed_gates(), holds: Vec::new() };
        let pending = std::mem::take(&mut self.pending);
        pending.streams().iter().for_each(|it| it.lanes.lock().close(self.owner.pool));
        let held = pending.held.into_inner();
        all.holds.extend(held.iter().map(|it| it.hold.clone()));
        let freed = held.into_iter().flat_map(|it| it.blocks).map(|(_, waits)| waits);
        let live = pending.uses.into_inner().into_values();
        for waits in freed.chain(live.map(|uses| uses.into_waits(&self.source.streams))) {
            all.gates.extend(waits.gates);
            all.holds.extend(waits.holds);
        }
        all
    }
}
