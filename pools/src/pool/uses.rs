//! The recorded uses of a live block.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::pending::Waits;
use crate::hold::{HoldState, keep_in_force};
use crate::stream::{Gate, Timeline};
use crate::{StreamGroup, UseExtent};

#[derive(Clone, Default)]
pub(super) struct Uses {
    streams: Vec<StreamUse>,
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
                    && self.timeline.lanes.lock().graphs_since(self.batch).next().is_none()
            }
        }
    }
}

impl Uses {
    /// What a free of the block has to wait for, as of now.
    pub(super) fn into_waits(self, group: &StreamGroup) -> Waits {
        let mut holds = self.holds;
        if let Some(moment) = self.lent {
            holds.push(group.device_fence());
            group.captures().graphs_since(moment, &mut holds);
        }
        let gate = |StreamUse { timeline, extent, mut batch }| {
            if extent == UseExtent::UntilFreed {
                // Any kernel of the stream may have used the block, in any capture since.
                let lanes = timeline.lanes.lock();
                holds.extend(lanes.graphs_since(batch).cloned());
                batch = lanes.batch;
                // A block that has lived in this capture alone has met no work but the graph's.
                if lanes
                    .graph
                    .as_ref()
                    .zip(self.origin.as_ref())
                    .is_some_and(|(a, b)| Arc::ptr_eq(a, b))
                {
                    return None;
                }
            }
            Some(Gate::Batch(timeline, batch))
        };
        Waits { gates: self.streams.into_iter().filter_map(gate).collect(), holds }
    }

    /// Asks the streams whose kernels may use the block whether they are being captured.
    pub(super) fn notice_captures(&self, group: &StreamGroup) {
        if self.is_lent() {
            return group.notice_captures();
        }
        // A stream that cannot answer runs no graph.
        let open = self.streams.iter().filter(|it| it.extent == UseExtent::UntilFreed);
        open.for_each(|it| drop(it.timeline.notice_capture()));
    }

    /// What opens when the uses that are known to be queued have finished.
    pub(super) fn transfers(&self) -> Vec<Gate> {
        let queued = self.streams.iter().filter(|it| it.extent == UseExtent::Queued);
        queued.map(|it| Gate::Batch(it.timeline.clone(), it.batch)).collect()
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
        // A long-lived block would otherwise keep every stream that it ever met.
        self.streams.retain(|known| !known.is_over());
        match self.streams.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, timeline)) {
            Some(known) if known.extent == UseExtent::UntilFreed => {}
            Some(known) => (known.extent, known.batch) = (extent, batch.max(known.batch)),
            None => self.streams.push(StreamUse { timeline: timeline.clone(), extent, batch }),
        }
    }

    pub(super) fn add_hold(&mut self, hold: Option<Arc<HoldState>>) {
        let Some(hold) = hold else { return };
        self.holds.push(hold);
        keep_in_force(&mut self.holds);
    }
}
