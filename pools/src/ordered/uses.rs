//! The recorded uses of a live block, and what its free therefore has to wait for.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::StreamGroup;
use super::fence::Fence;
use super::hold::{HoldState, keep_in_force};
use super::timeline::Timeline;

/// How long a stream may use a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UseExtent {
    /// In the work queued so far.
    Queued,
    /// In any work queued before the block is freed.
    UntilFreed,
}

/// All that has to end before a block's memory is reused.
#[derive(Default)]
pub(super) struct Waits {
    pub(super) fences: Vec<Fence>,
    pub(super) holds: Vec<Arc<HoldState>>,
}

impl Waits {
    pub(super) fn forget_ended(&mut self) {
        self.fences.retain(|fence| !fence.is_known_passed());
        keep_in_force(&mut self.holds);
    }

    pub(super) fn add(&mut self, other: Self) {
        self.fences.extend(other.fences);
        self.holds.extend(other.holds);
    }
}

#[derive(Clone, Default)]
pub(super) struct Uses {
    streams: Vec<StreamUse>,
    /// How many streams were left when those that have been dropped were last polled.
    polled_len: usize,
    holds: Vec<Arc<HoldState>>,
    /// The graph in whose capture it was allocated.
    origin: Option<Arc<HoldState>>,
    /// When its address was lent, by the clock of the group's captures.
    lent: Option<u64>,
}

#[derive(Clone)]
struct StreamUse {
    timeline: Arc<Timeline>,
    extent: UseExtent,
    /// The last batch of queued uses, or the first of one that lasts until the free.
    batch: u64,
}

impl StreamUse {
    fn is_over(&self) -> bool {
        match self.extent {
            UseExtent::Queued => self.timeline.completed() >= self.batch,
            UseExtent::UntilFreed => {
                self.timeline.has_ended()
                    && self.timeline.lock().graphs_since(self.batch).next().is_none()
            }
        }
    }
}

impl Uses {
    /// What a free of the block has to wait for, as of now.
    pub(super) fn into_waits(self, group: &StreamGroup) -> Waits {
        let mut holds = self.holds;
        if let Some(moment) = self.lent {
            holds.push(group.device_hold());
            group.captures().graphs_since(moment, &mut holds);
        }
        let fence = |StreamUse { timeline, extent, mut batch }| {
            if extent == UseExtent::UntilFreed {
                // Any kernel of the stream may have used the block, in any capture since.
                let mut state = timeline.lock();
                holds.extend(state.graphs_since(batch).cloned());
                batch = timeline.tag.batch();
                // A block that has lived in this capture alone has met no work but the graph's.
                if state
                    .take_certain_graph()
                    .zip(self.origin.as_ref())
                    .is_some_and(|(a, b)| Arc::ptr_eq(a, b))
                {
                    return None;
                }
            }
            Some(Fence::Batch(timeline, batch))
        };
        Waits { fences: self.streams.into_iter().filter_map(fence).collect(), holds }
    }

    /// Asks the streams whose kernels may use the block whether they are being captured.
    pub(super) fn notice_captures(&self, group: &StreamGroup) {
        if self.is_lent() {
            group.notice_captures();
        }
        // A stream that cannot answer runs no graph.
        let open = self.streams.iter().filter(|it| it.extent == UseExtent::UntilFreed);
        open.for_each(|it| drop(it.timeline.prepare_free()));
    }

    /// What passes when the uses that are known to be queued have finished.
    pub(super) fn transfers(&self) -> Vec<Fence> {
        let queued = self.streams.iter().filter(|it| it.extent == UseExtent::Queued);
        queued.map(|it| Fence::Batch(it.timeline.clone(), it.batch)).collect()
    }

    pub(super) fn allocated_for(&mut self, graph: Arc<HoldState>) {
        self.origin = Some(graph.clone());
        self.add_hold(Some(graph));
    }

    pub(super) fn is_lent(&self) -> bool {
        self.lent.is_some()
    }

    pub(super) fn lend(&mut self, moment: u64) {
        self.lent.get_or_insert(moment);
    }

    /// Notes a use on a stream that is at `batch`.
    pub(super) fn add_stream(&mut self, timeline: &Arc<Timeline>, batch: u64, extent: UseExtent) {
        match self.streams.iter_mut().rfind(|known| Arc::ptr_eq(&known.timeline, timeline)) {
            Some(known) if known.extent == UseExtent::UntilFreed => {}
            Some(known) => (known.extent, known.batch) = (extent, batch.max(known.batch)),
            None => self.streams.push(StreamUse { timeline: timeline.clone(), extent, batch }),
        }
    }

    /// A long-lived block would keep every stream that it ever met. So each time that their number
    /// has doubled, this gives those that have been dropped, to be polled and then forgotten.
    pub(super) fn streams_to_poll(&self) -> Option<Vec<Arc<Timeline>>> {
        let dropped = self.streams.iter().map(|it| &it.timeline).filter(|it| it.is_dropped());
        (self.streams.len() > 2 * self.polled_len + 4).then(|| dropped.cloned().collect())
    }

    pub(super) fn forget_ended_streams(&mut self) {
        self.streams.retain(|known| !known.is_over());
        self.polled_len = self.streams.len();
    }

    pub(super) fn add_hold(&mut self, hold: Option<Arc<HoldState>>) {
        let Some(hold) = hold else { return };
        self.holds.push(hold);
        keep_in_force(&mut self.holds);
    }
}
