//! Freed blocks that queued work may still use, and their return once it has finished.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use slab::Slab;
use usmpool_providers::ProviderError;

use super::StreamGroup;
use super::fence::Fence;
use super::free_list::FreeList;
use super::hold::{HoldState, Released, groups_behind};
use super::state::StreamState;
use super::timeline::Timeline;
use super::uses::Waits;
use crate::PoolError;
use crate::heaps::{BlockKey, Heaps, Retired};
use crate::map::Chunk;
use crate::small::{Class, Threads};
use crate::util::{Headroom, SpinLock};

/// A quick collection polls this many streams, and stops at this many fenced blocks that are not
/// ready. Its cost then does not grow with what is stalled.
const POLLED_STREAMS: usize = 16;
pub(super) const POLLED_BLOCKS: usize = 32;

/// How much a collection does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// It asks the driver nothing.
    Known,
    Quick,
    /// It polls everything, and reaches into every thread's cache.
    Thorough,
}

/// Takes the blocks whose work has ended, in place of their heaps.
pub(crate) trait Quarantine: Send + Sync {
    /// Whether it can look at a block on this thread, now.
    fn can_admit(&self) -> bool;

    /// The error is what it has found wrong with the block.
    fn admit(&self, heaps: &Heaps, block: Retired) -> Result<(), PoolError>;

    fn release_all(&self, heaps: &Heaps);

    fn blocks(&self) -> Vec<Retired>;
}

/// The streams that have a free list for the pool.
#[derive(Default)]
struct Streams {
    keys: Slab<()>,
    by_key: BTreeMap<usize, Arc<Timeline>>,
    /// Where the next quick collection starts.
    cursor: usize,
}

/// The blocks under one hold, each with what else it waits for.
struct HeldBlocks {
    hold: Arc<HoldState>,
    blocks: Vec<(Retired, Waits)>,
    bytes: usize,
}

/// Device holds come first.
type HoldKey = (bool, usize);

/// Its locks come after a stream's, and before the large-block pool's.
#[derive(Default)]
pub(super) struct Pending {
    /// Whether a block has ever been pending.
    is_used: AtomicBool,
    /// Blocks that wait for one stream are in its free list.
    streams: SpinLock<Streams>,
    /// Blocks that wait for an event, or for several streams.
    pub(super) fenced: Mutex<VecDeque<(Retired, Vec<Fence>)>>,
    /// Blocks under holds. Each is under a device hold only when it has no other left.
    held: Mutex<BTreeMap<HoldKey, HeldBlocks>>,
    released: Arc<Released>,
    pub(super) quarantine: Option<Arc<dyn Quarantine>>,
}

impl Pending {
    pub(super) fn new(quarantine: Option<Arc<dyn Quarantine>>) -> Self {
        Self { quarantine, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    #[inline]
    pub(super) fn note_used(&self) {
        if !self.is_used() {
            self.is_used.store(true, Relaxed);
        }
    }

    /// The streams that have a free list, with its key. Unless `effort` is thorough, only the next few.
    pub(super) fn streams(&self, effort: Effort) -> Vec<(usize, Arc<Timeline>)> {
        let Streams { by_key, cursor, .. } = &mut *self.streams.lock();
        let count = if effort == Effort::Thorough { by_key.len() } else { POLLED_STREAMS };
        Headroom::insist(2 * count * size_of::<[usize; 2]>());
        let from = if by_key.len() > count { *cursor } else { 0 };
        let next = by_key.range(from..).chain(by_key.range(..from)).take(count);
        next.map(|(&key, timeline)| (key, timeline.clone())).collect()
    }

    /// The bytes under device holds, and the groups of those holds.
    pub(super) fn gathered(&self) -> (usize, Vec<StreamGroup>) {
        let held = self.held.lock();
        let gathered = || held.range(..(true, 0)).map(|(_, blocks)| blocks);
        let holds: Vec<_> = gathered().map(|it| it.hold.clone()).collect();
        (gathered().map(|it| it.bytes).sum(), groups_behind(&holds))
    }

    /// The pool's free list on a stream, which is made if need be.
    #[inline]
    pub(super) fn open<'a>(
        &self,
        heaps: &Heaps,
        (timeline, state): (&Arc<Timeline>, &'a mut StreamState),
    ) -> &'a mut FreeList {
        state.open(heaps.owner.pool, || {
            self.note_used();
            let mut streams = self.streams.lock();
            Headroom::insist(2 * streams.keys.len() * size_of::<[usize; 2]>());
            let key = streams.keys.insert(());
            streams.by_key.insert(key, timeline.clone());
            key
        })
    }

    /// Keeps a block until all that it waits for has ended. If that is so already, the error is what
    /// the quarantine has found.
    pub(super) fn park(
        &self,
        heaps: &Heaps,
        block: Retired,
        mut waits: Waits,
    ) -> Result<(), PoolError> {
        waits.forget_ended();
        self.note_used();
        if let Some(hold) = waits.holds.pop() {
            let key = (hold.devices().is_none(), Arc::as_ptr(&hold).addr());
            let mut held = self.held.lock();
            let held = held.entry(key).or_insert_with(|| {
                hold.report_to(&self.released);
                HeldBlocks { hold, blocks: Vec::new(), bytes: 0 }
            });
            Headroom::push(&mut held.blocks, (block, waits));
            held.bytes += block.size;
            return Ok(());
        }
        match (&waits.fences[..], &self.quarantine) {
            ([], None) => heaps.release(block),
            ([], Some(quarantine)) if quarantine.can_admit() => {
                return quarantine.admit(heaps, block);
            }
            ([Fence::Batch(timeline, _)], None) => self.park_on(heaps, timeline, block),
            _ => {
                let mut fenced = self.fenced.lock();
                if fenced.len() == fenced.capacity() {
                    Headroom::insist(2 * fenced.len() * size_of::<(Retired, Vec<Fence>)>());
                }
                fenced.push_back((block, waits.fences));
            }
        }
        Ok(())
    }

    /// Puts a block in the current batch of a stream.
    pub(super) fn park_on(&self, heaps: &Heaps, timeline: &Arc<Timeline>, block: Retired) {
        let mut state = timeline.lock();
        let (list, batch) = (self.open(heaps, (timeline, &mut state)), timeline.tag.batch());
        match (block.key, &heaps.large) {
            (BlockKey::Large(node), Some(large)) => large.park(node, list.key, batch),
            _ => list.push(block, batch),
        }
    }

    /// Moves chunks from a magazine to their stream's free list.
    pub(super) fn park_chunks(
        &self,
        heaps: &Heaps,
        timeline: &Arc<Timeline>,
        (class, chunks): (&Class, &[(Chunk, u64)]),
    ) {
        let mut state = timeline.lock();
        let list = self.open(heaps, (timeline, &mut state));
        chunks.iter().for_each(|&(chunk, batch)| list.push(Retired::small(class, chunk), batch));
    }

    fn empty_magazines(&self, heaps: &Heaps, threads: Threads) {
        heaps.small.visit_pending((threads, true), |stream, class, chunks| {
            if let Ok(timeline) = stream.clone().downcast() {
                self.park_chunks(heaps, &timeline, (class, chunks));
            }
        });
    }

    /// Frees the pending blocks whose work has finished. It polls the driver where that is allowed,
    /// and goes on after an error.
    pub(super) fn collect(&self, heaps: &Heaps, effort: Effort) -> Result<(), ProviderError> {
        if !self.is_used() {
            return Ok(());
        }
        match effort {
            Effort::Known => {}
            Effort::Quick => self.empty_magazines(heaps, Threads::Own),
            Effort::Thorough => self.empty_magazines(heaps, Threads::All),
        }
        self.collect_held(heaps);
        let may_poll = effort != Effort::Known && heaps.source.may_give_back();
        let budget = if effort == Effort::Thorough { usize::MAX } else { POLLED_BLOCKS };
        let mut outcome = self.collect_fenced(heaps, budget, may_poll);
        for (key, timeline) in self.streams(effort) {
            if let Some(newest) = self.newest_batch(heaps, &timeline).filter(|_| may_poll) {
                outcome = outcome.and(timeline.poll(newest).map(drop));
            }
            self.collect_completed(heaps, &timeline);
            self.streams.lock().cursor = key + 1;
        }
        outcome
    }

    /// Moves on the blocks whose holds have been released.
    pub(super) fn collect_held(&self, heaps: &Heaps) {
        let released = std::mem::take(&mut *self.released.lock());
        for key in released.into_iter().flat_map(|address| [(false, address), (true, address)]) {
            let taken =
                self.held.lock().extract_if(key..=key, |_, it| it.hold.is_released()).next();
            let Some((_, HeldBlocks { hold, blocks, .. })) = taken else { continue };
            for (block, mut waits) in blocks {
                waits.holds.extend(hold.in_force().cloned());
                // The quarantine prints and counts what it finds.
                let _ = self.park(heaps, block, waits);
            }
        }
    }

    /// Frees the blocks of a stream's free list whose batches are known to have ended.
    pub(super) fn collect_completed(&self, heaps: &Heaps, timeline: &Timeline) {
        let (pool, completed) = (heaps.owner.pool, timeline.completed());
        let pop = || timeline.lock().list(pool)?.pop_completed(completed);
        std::iter::from_fn(pop).for_each(|block| heaps.release(block));
        let mut state = timeline.lock();
        let Some(list) = state.list(pool) else { return };
        let (key, mut _closed) = (list.key, None);
        heaps.large.iter().for_each(|large| large.free_completed(key, completed));
        // Closing an empty list keeps streams that come and go from piling up.
        if newest_in(heaps, list).is_none() {
            state.close(pool);
            let mut streams = self.streams.lock();
            streams.keys.remove(key);
            _closed = streams.by_key.remove(&key);
        }
        drop(state);
        heaps.large.iter().for_each(|large| large.obey_idle_limit());
    }

    /// The batch of the latest block in a stream's free list.
    fn newest_batch(&self, heaps: &Heaps, timeline: &Timeline) -> Option<u64> {
        newest_in(heaps, timeline.lock().list(heaps.owner.pool)?)
    }

    fn collect_fenced(
        &self,
        heaps: &Heaps,
        mut budget: usize,
        may_poll: bool,
    ) -> Result<(), ProviderError> {
        let (count, mut outcome) = (self.fenced.lock().len(), Ok(()));
        for _ in 0..count {
            let Some((block, mut fences)) = self.fenced.lock().pop_front() else { break };
            fences.retain(|fence| {
                let polled = if may_poll { fence.poll() } else { Ok(fence.is_known_passed()) };
                !polled.unwrap_or_else(|error| {
                    outcome = outcome.clone().and(Err(error));
                    false
                })
            });
            budget -= usize::from(!fences.is_empty());
            // The quarantine prints and counts what it finds.
            let _ = self.park(heaps, block, Waits { fences, holds: Vec::new() });
            if budget == 0 {
                break;
            }
        }
        outcome
    }

    /// What the pending blocks wait for, holds aside.
    pub(super) fn fences(&self, heaps: &Heaps) -> Vec<Fence> {
        if !self.is_used() {
            return Vec::new();
        }
        self.empty_magazines(heaps, Threads::All);
        let fence = |(_, timeline): (usize, Arc<Timeline>)| {
            self.newest_batch(heaps, &timeline).map(|newest| Fence::Batch(timeline.clone(), newest))
        };
        let mut fences: Vec<_> =
            self.streams(Effort::Thorough).into_iter().filter_map(fence).collect();
        fences.extend(self.fenced.lock().iter().flat_map(|(_, fences)| fences.clone()));
        fences
    }

    /// Visits every pending block that is not in the large-block pool's lists. Returns the host memory
    /// that their records take.
    pub(super) fn for_each(&self, heaps: &Heaps, mut visit: impl FnMut(Retired)) -> usize {
        if !self.is_used() {
            return 0;
        }
        heaps.small.visit_pending((Threads::All, false), |_, class, chunks| {
            chunks.iter().for_each(|&(chunk, _)| visit(Retired::small(class, chunk)));
        });
        let mut bytes = 0;
        for (_, timeline) in self.streams(Effort::Thorough) {
            if let Some(list) = timeline.lock().list(heaps.owner.pool) {
                list.blocks().for_each(&mut visit);
                bytes += list.heap_bytes();
            }
        }
        self.quarantine.iter().flat_map(|it| it.blocks()).for_each(&mut visit);
        let (fenced, held) = (self.fenced.lock(), self.held.lock());
        let held = held.values().flat_map(|it| &it.blocks).map(|(block, _)| *block);
        for block in fenced.iter().map(|(block, _)| *block).chain(held) {
            visit(block);
            bytes += size_of::<(Retired, Waits, Fence)>();
        }
        bytes
    }

    /// Forgets every pending block, for a pool that is being dropped. Returns what they wait for.
    pub(super) fn abandon(&self, heaps: &Heaps) -> Waits {
        let mut all = Waits { fences: self.fences(heaps), holds: Vec::new() };
        self.streams(Effort::Thorough).iter().for_each(|(_, it)| it.lock().close(heaps.owner.pool));
        for HeldBlocks { hold, blocks, .. } in std::mem::take(&mut *self.held.lock()).into_values()
        {
            all.holds.push(hold);
            blocks.into_iter().for_each(|(_, waits)| all.add(waits));
        }
        all
    }
}

fn newest_in(heaps: &Heaps, list: &FreeList) -> Option<u64> {
    list.newest_batch().max(heaps.large.as_ref().and_then(|large| large.newest_batch(list.key)))
}
