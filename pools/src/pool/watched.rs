//! The way of every block through a pool that is being recorded or debugged.
//!
//! Such a pool's fast paths find nothing, so other pools pay for none of this.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use parking_lot::Mutex;
use usmpool_providers::ProviderInfo;

use super::debug::Debugger;
use super::{After, Block, Core, check_request};
use crate::map::Span;
use crate::nesting::Nesting;
use crate::watch::recorder::{Recorder, Row};
use crate::{PoolError, PoolParams, Stream};

pub(super) struct Watch {
    recorder: Option<&'static Recorder>,
    pub(super) debugger: Option<Debugger>,
    /// By the address that the caller was given.
    pub(super) blocks: Mutex<BTreeMap<usize, Watched>>,
}

/// A block as its caller sees it.
#[derive(Clone, Copy)]
pub(super) struct Watched {
    pub(super) address: usize,
    pub(super) size: usize,
    /// Where the pool's own block starts: at the guard zone, if there is one.
    pub(super) base: usize,
    pub(super) align: usize,
    pub(super) id: Option<NonZeroU64>,
    /// Whether its guard zones hold their pattern.
    pub(super) is_painted: bool,
    /// It stays in the table until its work has ended and it has been examined.
    pub(super) is_freed: bool,
}

impl Watch {
    pub(super) fn new(params: &PoolParams, info: &ProviderInfo) -> Option<Box<Self>> {
        let (recorder, debugger) = (Recorder::get(), Debugger::new(params, info));
        (recorder.is_some() || debugger.is_some())
            .then(|| Box::new(Self { recorder, debugger, blocks: Mutex::default() }))
    }

    /// The live block that holds `address`.
    fn live_at(&self, address: usize) -> Option<Watched> {
        let block = *self.blocks.lock().range(..=address).next_back()?.1;
        (!block.is_freed && address - block.address < block.size).then_some(block)
    }
}

impl Core {
    pub(super) fn debugger(&self) -> Option<&Debugger> {
        self.watch.as_ref()?.debugger.as_ref()
    }

    #[cold]
    pub(super) fn alloc_detour(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Stream>,
    ) -> Result<usize, PoolError> {
        self.check_not_forked()?;
        let alloc = |size| match stream {
            Some(stream) => self.alloc_ordered(stream, size, align),
            None => self.alloc_plain(size, align),
        };
        let Some(watch) = &self.watch else { return alloc(size) };
        let unit = check_request(size, align)?.max(self.classes.alignment);
        let guard = watch.debugger.as_ref().map_or(0, Debugger::guard);
        let front = guard.next_multiple_of(unit);
        let base = alloc((size + guard).saturating_add(front))?;
        let address = base + front;
        let mut block =
            Watched { address, size, base, align, id: None, is_painted: false, is_freed: false };
        if let Some(debugger) = &watch.debugger {
            block.is_painted = self.dress(debugger, &block);
        }
        // What a pool on top of this one takes for itself is not the program's work.
        if let Some(recorder) = watch.recorder.filter(|_| Nesting::depth() == 0) {
            block.id = recorder.alloc(self.row(&block, stream));
        }
        watch.blocks.lock().insert(address, block);
        Ok(address)
    }

    #[cold]
    pub(super) fn free_detour(
        &self,
        span: &'static Span,
        address: usize,
        after: After<'_>,
    ) -> Result<(), PoolError> {
        self.check_not_forked()?;
        let Some(watch) = &self.watch else { return self.free_by(span, address, after) };
        let mut blocks = watch.blocks.lock();
        let Some(block) = blocks.get_mut(&address).filter(|block| !block.is_freed) else {
            drop(blocks);
            return Err(match self.find_block(address) {
                Some(Block { base, .. }) if base != address => {
                    PoolError::InteriorPointer { address, base }
                }
                _ => PoolError::DoubleFree(address),
            });
        };
        let live = *block;
        block.is_freed = true;
        let outcome = if watch.debugger.is_some() {
            drop(blocks);
            self.free_examined(span, live.base, after)
        } else {
            blocks.remove(&address);
            drop(blocks);
            // A provider that refuses a block leaves it live.
            let restore = |_: &_| _ = watch.blocks.lock().insert(address, live);
            Ok(self.free_by(span, address, after).inspect_err(restore)?)
        };
        let stream = if let After::Stream(stream) = after { Some(stream) } else { None };
        self.record_free(watch, &live, stream);
        outcome
    }

    /// In debug mode, a block is exactly as long as was asked.
    pub(super) fn debugged_block_at(&self, address: usize) -> Option<Block> {
        let block = self.watch.as_ref()?.live_at(address)?;
        Some(Block { base: block.address, size: block.size })
    }

    /// Ends the live blocks of a pool that is being dropped.
    pub(super) fn abandon_watched(&self) {
        let Some(watch) = &self.watch else { return };
        let blocks = std::mem::take(&mut *watch.blocks.lock());
        for block in blocks.values().filter(|block| !block.is_freed) {
            self.record_free(watch, block, None);
        }
        if let Some(debugger) = &watch.debugger {
            debugger.abandon(blocks.into_values());
        }
    }

    fn record_free(&self, watch: &Watch, block: &Watched, stream: Option<&Stream>) {
        if let (Some(recorder), Some(id)) = (watch.recorder, block.id) {
            recorder.free(id, self.row(block, stream));
        }
    }

    fn row(&self, block: &Watched, stream: Option<&Stream>) -> Row {
        let stream = stream.map(|stream| stream.driver().native_handle());
        Row { label: self.label, size: block.size, align: block.align, stream }
    }
}
