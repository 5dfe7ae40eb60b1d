//! Blocks that come straight from the provider.

#![forbid(unsafe_code)]

use usmpool_providers::ProviderError;

use super::Core;
use crate::error::Refusal;
use crate::map::{self, Chunk, Role};
use crate::source::{Extent, Holding};
use crate::util::{Headroom, align_up};

impl Core {
    pub(super) fn alloc_direct(&self, size: usize, align: usize) -> Result<usize, Refusal> {
        let info = &self.source.info;
        let size = align_up(size, info.cache_line);
        Headroom::check_for(&self.direct.lock())?;
        let extent = self.source.alloc(size, align.max(info.cache_line))?;
        let size = align_up(size, info.min_page_size).min(extent.len());
        let address = self.track_direct(extent, size)?;
        self.note_allocated(size);
        Ok(address)
    }

    /// Frees a claimed block. If the provider refuses, the block is live again.
    pub(super) fn free_direct(&self, chunk: Chunk) -> Result<(), ProviderError> {
        let size = chunk.size();
        let extent = self.untrack_direct(chunk);
        if !self.source.may_give_back() {
            self.source.owe(Holding::Extent(extent));
        } else if let Err(error) = self.source.free(&extent) {
            self.track_direct(extent, size)?;
            return Err(error);
        }
        self.note_freed(size);
        Ok(())
    }

    /// Gives back a block whose free was accepted earlier.
    pub(super) fn release_direct(&self, chunk: Chunk) {
        self.source.give_back(Holding::Extent(self.untrack_direct(chunk)));
    }

    fn untrack_direct(&self, chunk: Chunk) -> Extent {
        let (span, extent) = self.direct.lock().remove(chunk.span.record());
        map::unregister(span);
        extent
    }

    fn track_direct(&self, extent: Extent, size: usize) -> Result<usize, ProviderError> {
        match map::register(self.owner, Role::Direct, extent.address, size, 1) {
            Ok(span) => {
                span.set_record(self.direct.lock().insert((span, extent)));
                Ok(span.chunk(0).activate())
            }
            Err(error) => {
                self.source.give_back(Holding::Extent(extent));
                Err(error)
            }
        }
    }

    /// Gives up every direct block, for a pool that is being dropped.
    pub(super) fn abandon_direct(&mut self) {
        for (span, extent) in self.direct.get_mut().drain() {
            span.free_all_chunks();
            map::unregister(span);
            self.source.owe(Holding::Extent(extent));
        }
    }
}
