//! Blocks that come straight from the provider.

#![forbid(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use slab::Slab;
use usmpool_providers::ProviderError;

use crate::error::Refusal;
use crate::map::{self, MARKED, NOT_LIVE, Owner, Role, SLOW, Span, SpanLayout};
use crate::source::{Extent, Holding, Source};
use crate::util::{Headroom, SpinLock, align_up};
use crate::{Block, HeldRange, Origin, PoolError, PoolStats, RunState};

struct Record {
    span: &'static Span,
    extent: Extent,
    /// As in a state word.
    state: u16,
}

impl Record {
    fn block(&self) -> Block {
        Block { base: self.extent.address, size: self.span.range().len() }
    }
}

/// Names a block until it has gone back to the provider.
pub(crate) type DirectKey = usize;

pub(crate) struct DirectHeap {
    records: SpinLock<Slab<Record>>,
    source: Arc<Source>,
    owner: Owner,
}

impl DirectHeap {
    pub(crate) fn new(source: Arc<Source>, owner: Owner) -> Self {
        Self { records: SpinLock::default(), source, owner }
    }

    pub(crate) fn alloc(&self, size: usize, align: usize) -> Result<Block, Refusal> {
        let info = &self.source.info;
        let size = align_up(size, info.cache_line);
        Headroom::check_for(&self.records.lock())?;
        let extent = self.source.alloc(size, align.max(info.cache_line))?;
        let size = align_up(size, info.min_page_size).min(extent.len());
        Ok(self.track(extent, size)?)
    }

    /// Frees a block and returns its size, unless it is marked. If the provider refuses, it stays live.
    pub(crate) fn free(&self, span: &Span, address: usize) -> Result<Option<usize>, PoolError> {
        let retire = |state| if state == MARKED { MARKED } else { NOT_LIVE };
        let (key, size, false) = self.change(span, address, retire)? else { return Ok(None) };
        let extent = self.untrack(key);
        if !self.source.may_give_back() {
            self.source.owe(Holding::Extent(extent));
        } else if let Err(error) = self.source.free(&extent) {
            self.track(extent, size)?;
            return Err(error.into());
        }
        Ok(Some(size))
    }

    /// Takes a live block out of use. Returns its key, its size and whether it was marked.
    pub(crate) fn retire(
        &self,
        span: &Span,
        address: usize,
    ) -> Result<(DirectKey, usize, bool), PoolError> {
        self.change(span, address, |_| NOT_LIVE)
    }

    pub(crate) fn revive(&self, key: DirectKey) {
        self.records.lock()[key].state = SLOW;
    }

    /// Gives back a retired block.
    pub(crate) fn release(&self, key: DirectKey) {
        self.source.give_back(Holding::Extent(self.untrack(key)));
    }

    /// Marks the live block that holds `address`, and returns its start.
    pub(crate) fn mark(&self, span: &Span, address: usize) -> Option<usize> {
        let base = self.block_at(span, address)?.base;
        self.change(span, base, |_| MARKED).ok().map(|_| base)
    }

    pub(crate) fn block_at(&self, span: &Span, address: usize) -> Option<Block> {
        live_record(&mut self.records.lock(), span, address).map(|(_, record)| record.block())
    }

    fn change(
        &self,
        span: &Span,
        address: usize,
        change: impl FnOnce(u16) -> u16,
    ) -> Result<(DirectKey, usize, bool), PoolError> {
        match live_record(&mut self.records.lock(), span, address) {
            Some((key, record)) if record.extent.address == address => {
                let was_marked = record.state == MARKED;
                record.state = change(record.state);
                Ok((key, record.block().size, was_marked))
            }
            other => Err(PoolError::bad_free(address, other.map(|(_, it)| it.extent.address))),
        }
    }

    fn track(&self, extent: Extent, size: usize) -> Result<Block, ProviderError> {
        let base = extent.address;
        match map::register(self.owner, SpanLayout::whole(Role::Direct, base, size)) {
            Ok(span) => {
                span.set_record(self.records.lock().insert(Record { span, extent, state: SLOW }));
                Ok(Block { base, size })
            }
            Err(error) => {
                self.source.give_back(Holding::Extent(extent));
                Err(error)
            }
        }
    }

    fn untrack(&self, key: DirectKey) -> Extent {
        let record = self.records.lock().remove(key);
        map::unregister(record.span);
        record.extent
    }

    pub(crate) fn add_stats(&self, stats: &mut PoolStats) {
        let records = self.records.lock();
        stats.live_blocks += records.iter().filter(|(_, it)| it.state != NOT_LIVE).count();
        stats.metadata +=
            records.capacity() * size_of::<Record>() + records.len() * size_of::<Span>();
    }

    pub(crate) fn snapshot(&self, ranges: &mut Vec<HeldRange>) {
        for (_, record) in self.records.lock().iter() {
            let mut block = HeldRange::new(record.extent.address, Origin::Direct);
            let state = if record.state == NOT_LIVE { RunState::Pending } else { RunState::Live };
            block.push(state, record.block().size);
            ranges.push(record.extent.around(&block));
        }
    }

    /// Leaves every block to be given back, whether or not it is live.
    pub(crate) fn abandon(&self) {
        for (_, record) in std::mem::take(&mut *self.records.lock()) {
            map::unregister(record.span);
            self.source.owe(Holding::Extent(record.extent));
        }
    }
}

/// The live block that holds `address`, in the span that a lookup has found a moment ago.
fn live_record<'a>(
    records: &'a mut Slab<Record>,
    span: &Span,
    address: usize,
) -> Option<(DirectKey, &'a mut Record)> {
    let key = span.record();
    let record = records.get_mut(key).filter(|it| ptr::eq(it.span, span))?;
    (record.state != NOT_LIVE && span.range().contains(&address)).then_some((key, record))
}
