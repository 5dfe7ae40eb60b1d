//! The recorded uses of a live block.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::pending::Waits;
use crate::UseExtent;
use crate::hold::HoldState;
use crate::stream::{Gate, Timeline};

#[derive(Default)]
pub(super) struct Uses {
    streams: Vec<StreamUse>,
    holds: Vec<Arc<HoldState>>,
}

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
    pub(super) fn into_waits(self) -> Waits {
        let mut holds = self.holds;
        let gate = |StreamUse { timeline, extent, mut batch }| {
            if extent == UseExtent::UntilFreed {
                // Any kernel of the stream may have used the block, in any capture since.
                let lanes = timeline.lanes.lock();
                holds.extend(lanes.graphs_since(batch).cloned());
                batch = lanes.batch;
            }
            Gate::Batch(timeline, batch)
        };
        Waits { gates: self.streams.into_iter().map(gate).collect(), holds }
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
        self.holds.retain(|known| !known.is_released() && !Arc::ptr_eq(known, &hold));
        self.holds.push(hold);
    }
}
