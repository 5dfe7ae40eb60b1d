//! The streams that a trace's labels stand for.

use std::collections::BTreeMap;

use super::Fault;
use crate::{Context, Result, Stream, StreamOrder};

/// Each costs the driver memory, so a column of anything but stream labels has to be refused.
const MAX_STREAMS: usize = 1024;

pub(super) struct Streams {
    context: Context,
    device: usize,
    by_label: BTreeMap<u64, Stream>,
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
            self.by_label.insert(label, stream);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn get(&self, label: Option<u64>) -> Option<&Stream> {
        self.by_label.get(&label?)
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.by_label.values().try_for_each(Stream::synchronize)
    }
}
