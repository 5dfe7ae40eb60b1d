//! The streams that a trace's labels stand for.

use std::collections::BTreeMap;

use super::Fault;
use crate::{Context, Event, Result, Stream, StreamOrder, UsmPtr};

/// Each costs the driver memory, so a column of anything but stream labels has to be refused.
const MAX_STREAMS: usize = 1024;
/// A stream falls behind by one to two times this many allocations, which bounds its queue.
const LAG: u64 = 1 << 16;

struct Busy {
    stream: Stream,
    fills: u64,
    /// Where the stream was at the last multiple of [`LAG`].
    mark: Option<Event>,
}

pub(super) struct Streams {
    context: Context,
    device: usize,
    by_label: BTreeMap<u64, Busy>,
}

impl Streams {
    pub(super) fn new(context: Context, device: usize) -> Self {
        Self { context, device, by_label: BTreeMap::new() }
    }

    /// Creates the stream of a label, if that is new.
    pub(super) fn add(&mut self, label: Option<u64>) -> std::result::Result<(), Fault> {
        if let Some(label) = label.filter(|label| !self.by_label.contains_key(label)) {
            if self.by_label.len() == MAX_STREAMS {
                return Err(Fault::TooManyStreams(MAX_STREAMS));
            }
            let stream = self.context.create_stream(self.device, StreamOrder::InOrder)?;
            self.by_label.insert(label, Busy { stream, fills: 0, mark: None });
        }
        Ok(())
    }

    #[inline]
    pub(super) fn get(&self, label: Option<u64>) -> Option<&Stream> {
        self.by_label.get(&label?).map(|it| &it.stream)
    }

    /// Queues work on a new block, as a program would.
    ///
    /// # Safety
    ///
    /// The block has just been allocated on the stream of `label`.
    pub(super) unsafe fn use_block(&mut self, label: u64, block: UsmPtr) -> Result<()> {
        let has_queues = self.context.state().has_streams;
        let Some(busy) = self.by_label.get_mut(&label).filter(|_| has_queues) else {
            return Ok(());
        };
        // SAFETY: the caller's promise.
        unsafe { busy.stream.fill(block, 1, &[0]) }?;
        busy.fills += 1;
        if busy.fills.is_multiple_of(LAG) {
            busy.mark.replace(busy.stream.record()?).map_or(Ok(()), |it| it.synchronize())?;
        }
        Ok(())
    }

    /// Waits for the stream of `label`, or with none for all.
    pub(super) fn synchronize(&self, label: Option<u64>) -> Result<()> {
        let labels = label.map_or(0..=u64::MAX, |it| it..=it);
        self.by_label.range(labels).try_for_each(|(_, it)| it.stream.synchronize())
    }
}
