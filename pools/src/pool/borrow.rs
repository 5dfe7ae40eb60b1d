//! Taking a block whose work has not finished, behind a wait that is queued on the new stream.

#![forbid(unsafe_code)]

use std::sync::Arc;

use usmpool_providers::ProviderError;

use super::Core;
use super::pending::{POLL_BUDGET, Retired};
use crate::Stream;
use crate::class::Class;
use crate::map::Role;
use crate::stream::{Gate, Timeline};

/// Whether a block can serve a request as it is, with at most half of it unused.
fn fits_whole(block: Retired, size: usize, align: usize) -> bool {
    (size..=size * 2).contains(&block.size()) && block.address().is_multiple_of(align)
}

impl Core {
    /// Takes a block that is pending elsewhere, and makes `stream` wait for its work.
    pub(super) fn alloc_behind_wait(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        // Debug mode has to examine a block between two uses.
        if !self.source.may_give_back() || self.debugger().is_some() {
            return Ok(None);
        }
        let class = self.classes.for_request(size, align);
        if class.is_none() && self.large_for(size).is_none() {
            return self.borrow_direct(stream, size, align);
        }
        for timeline in self.pending.streams() {
            let address = match class {
                Some(class) => self.borrow_chunks(stream, &timeline, class)?,
                None => self.borrow_large(stream, &timeline, size, align)?,
            };
            if address.is_some() {
                return Ok(address);
            }
        }
        let suits = |block: &Retired| match (block, class) {
            (Retired::Chunk(chunk), Some(class)) => chunk.span.class() == class.number as usize,
            (Retired::Large(_), None) => fits_whole(*block, size, align),
            _ => false,
        };
        match self.borrow_gated(stream, suits)? {
            None if class.is_none() => self.borrow_from_several(stream, size, align),
            address => Ok(address),
        }
    }

    /// One wait covers all of a class's chunks in a batch, so an in-order stream takes the older
    /// half of them, and finds the next ones without a driver call.
    fn borrow_chunks(
        &self,
        stream: &Stream,
        lender: &Arc<Timeline>,
        class: &Class,
    ) -> Result<Option<usize>, ProviderError> {
        let (pool, number, own) = (self.owner.pool, class.number, stream.timeline());
        let oldest = || Some(lender.lanes.lock().of(pool)?.queue(number)?.front()?.1);
        let Some(batch) = oldest() else { return Ok(None) };
        if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
            return Ok(None);
        }
        let mut lanes = lender.lanes.lock();
        let Some(queue) = lanes.of(pool).and_then(|lane| lane.queue(number)) else {
            return Ok(None);
        };
        let covered = queue.partition_point(|(_, freed_in)| *freed_in <= batch);
        let count = if own.is_in_order { covered.div_ceil(2) } else { covered.min(1) };
        let mut taken: Vec<_> = queue.drain(..count).map(|(chunk, _)| chunk).collect();
        drop(lanes);
        let first = taken.pop();
        taken.into_iter().for_each(|chunk| self.park_on(own, Retired::Chunk(chunk)));
        Ok(first.map(|chunk| self.revive_chunk(chunk)))
    }

    fn borrow_large(
        &self,
        stream: &Stream,
        lender: &Arc<Timeline>,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        let Some(large) = self.large_for(size) else { return Ok(None) };
        let (pool, request) = (self.owner.pool, large.block(size, align));
        // A lane's key is the stream's only while its lock is held.
        let needed =
            lender.lanes.lock().of(pool).and_then(|it| large.batch_needed(it.key, request));
        let Some(batch) = needed else { return Ok(None) };
        if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
            return Ok(None);
        }
        let placed =
            lender.lanes.lock().of(pool).and_then(|it| large.alloc_after(it.key, batch, request));
        Ok(placed.map(|placed| self.note_placed(placed)))
    }

    /// Moves neighbours that are pending on different streams to `stream`, where they merge.
    fn borrow_from_several(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        let Some(large) = self.large_for(size) else { return Ok(None) };
        let Some(pieces) = large.pieces_for(large.block(size, align)) else { return Ok(None) };
        let (pool, own) = (self.owner.pool, stream.timeline());
        for lender in self.pending.streams() {
            let key = lender.lanes.lock().of(pool).map(|lane| lane.key);
            let lent = || pieces.iter().filter(|piece| Some(piece.lane) == key);
            let Some(batch) = lent().map(|piece| piece.batch).max() else { continue };
            if !Gate::Batch(lender.clone(), batch).hold_back(stream)? {
                return Ok(None);
            }
            let mut lanes = lender.lanes.lock();
            let is_same_lane = lanes.of(pool).map(|lane| lane.key) == key;
            let taken: Vec<_> =
                lent().filter(|_| is_same_lane).filter_map(|it| large.take_piece(it)).collect();
            drop(lanes);
            taken.into_iter().for_each(|block| self.park_on(own, Retired::Large(block)));
        }
        self.borrow_large(stream, own, size, align)
    }

    /// Takes a block that would go back to the driver, if its work is the stream's own or has only
    /// events to wait for. Otherwise a stream that lags would keep one for each request.
    fn borrow_direct(
        &self,
        stream: &Stream,
        size: usize,
        align: usize,
    ) -> Result<Option<usize>, ProviderError> {
        if !self.params.reuses_direct_blocks {
            return Ok(None);
        }
        let suits = |block: &Retired| {
            matches!(block, Retired::Chunk(chunk) if chunk.span.role() == Role::Direct)
                && fits_whole(*block, size, align)
        };
        let own = stream.timeline();
        let mut lanes = own.lanes.lock();
        let taken = lanes
            .of(self.owner.pool)
            .and_then(|lane| lane.take_direct(|it| suits(&Retired::Chunk(it))));
        drop(lanes);
        let Some((chunk, batch)) = taken else { return self.borrow_gated(stream, suits) };
        match Gate::Batch(own.clone(), batch).hold_back(stream) {
            Ok(true) => Ok(Some(self.revive_chunk(chunk))),
            outcome => {
                self.park_on(own, Retired::Chunk(chunk));
                outcome.map(|_| None)
            }
        }
    }

    /// Takes the first gated block that `suits`, among the first few.
    fn borrow_gated(
        &self,
        stream: &Stream,
        suits: impl Fn(&Retired) -> bool,
    ) -> Result<Option<usize>, ProviderError> {
        let mut gated = self.pending.gated.lock();
        let found = gated
            .iter()
            .take(POLL_BUDGET)
            .position(|(block, _)| suits(block))
            .and_then(|at| gated.remove(at));
        drop(gated);
        let Some((block, gates)) = found else { return Ok(None) };
        let is_ordered =
            gates.iter().try_fold(true, |all, gate| Ok(all && gate.hold_back(stream)?));
        match (is_ordered, block, &self.large) {
            (Ok(true), Retired::Chunk(chunk), _) => Ok(Some(self.revive_chunk(chunk))),
            (Ok(true), Retired::Large(block), Some(large)) => {
                Ok(Some(self.note_placed(large.revive(block.node))))
            }
            (outcome, ..) => {
                self.pending.gated.lock().push_front((block, gates));
                outcome.map(|_| None)
            }
        }
    }
}
