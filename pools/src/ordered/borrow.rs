//! Taking a block whose work has not finished, behind a wait that is queued on the new stream.

#![forbid(unsafe_code)]

use std::sync::Arc;

use usmpool_providers::ProviderError;

use super::Stream;
use super::fence::Fence;
use super::free_list::DIRECT;
use super::pending::{Effort, POLLED_BLOCKS, Pending};
use super::timeline::Timeline;
use crate::heaps::{Heaps, Request, Retired};
use crate::large::{self, LargeHeap, Work};

/// How many of a stream's newest direct blocks are compared.
const DIRECT_SCAN: usize = 64;

/// The block's address, if there was one to take.
type Taken = Result<Option<usize>, ProviderError>;

/// One request of one stream.
pub(super) struct Borrower<'a> {
    pub(super) heaps: &'a Heaps,
    pub(super) pending: &'a Pending,
    pub(super) stream: &'a Stream,
    pub(super) request: Request<'a>,
    pub(super) is_pressed: bool,
}

impl Borrower<'_> {
    /// Takes a block that is pending elsewhere, and makes the stream wait for its work.
    pub(super) fn borrow(&self) -> Taken {
        let lenders =
            self.pending.streams(if self.is_pressed { Effort::Thorough } else { Effort::Quick });
        let taken = match self.request {
            Request::Small(class) => lenders
                .iter()
                .find_map(|it| self.borrow_chunks(it, class.number).transpose())
                .transpose()?,
            Request::Large(large, request) => self.borrow_large(&lenders, large, request)?,
            Request::Direct { .. } => self.borrow_direct()?,
        };
        taken.map_or_else(|| self.borrow_fenced(), |address| Ok(Some(address)))
    }

    fn follow(&self, lender: &Arc<Timeline>, batch: u64) -> Result<bool, ProviderError> {
        Fence::Batch(lender.clone(), batch).hold_back(self.stream)
    }

    fn keep(&self, block: Retired) {
        self.pending.park_on(self.heaps, self.stream.timeline(), block, None);
    }

    /// One wait covers all of a class's chunks in a batch, so an in-order stream takes the older
    /// half of them, and finds the next ones without a driver call.
    fn borrow_chunks(&self, lender: &Arc<Timeline>, class: u32) -> Taken {
        let pool = self.heaps.owner.pool;
        let oldest = || Some(lender.lock().list(pool)?.queue(class)?.front()?.1);
        let Some(batch) = oldest() else { return Ok(None) };
        if !self.follow(lender, batch)? {
            return Ok(None);
        }
        let mut state = lender.lock();
        let Some(queue) = state.list(pool).and_then(|list| list.queue(class)) else {
            return Ok(None);
        };
        let covered = queue.partition_point(|(_, freed_in)| *freed_in <= batch);
        let is_in_order = self.stream.timeline().is_in_order;
        let count = if is_in_order { covered.div_ceil(2) } else { covered.min(1) };
        let mut taken: Vec<_> = queue.drain(..count).map(|(block, _)| block).collect();
        drop(state);
        let first = taken.pop();
        taken.into_iter().for_each(|block| self.keep(block));
        Ok(first.map(|block| self.heaps.revive(block, self.request)))
    }

    /// The block can span the memory of several streams, and free or new memory too.
    fn borrow_large(
        &self,
        lenders: &[Arc<Timeline>],
        large: &LargeHeap,
        request: large::Request,
    ) -> Taken {
        let offered: Vec<_> =
            lenders.iter().map(|it| Work { stream: it.tag.id(), batch: u64::MAX }).collect();
        let mut followed = Vec::new();
        for work in large.worth_following(request, &offered, self.is_pressed) {
            let Some(lender) = lenders.iter().find(|it| it.tag.id() == work.stream) else {
                continue;
            };
            followed.extend(self.follow(lender, work.batch)?.then_some(work));
        }
        // After a failure, the pool tries without them and says what is wrong.
        let placed =
            (!followed.is_empty()).then(|| large.grow(request, &followed, self.is_pressed).ok());
        Ok(placed.flatten().map(|placed| self.heaps.count_placed(placed)))
    }

    /// Takes a block that would go back to the driver, if its work is the stream's own or has only
    /// events to wait for. Otherwise a stream that lags would keep one for each request.
    fn borrow_direct(&self) -> Taken {
        let own = self.stream.timeline();
        let take_shortest = || {
            let mut state = own.lock();
            let queue = state.list(self.heaps.owner.pool)?.queue(DIRECT)?;
            let newest = queue.iter().enumerate().rev().take(DIRECT_SCAN);
            let (at, _) =
                newest.filter(|it| it.1.0.suits(self.request)).min_by_key(|it| it.1.0.size)?;
            queue.remove(at)
        };
        let Some((block, batch)) = take_shortest() else { return Ok(None) };
        match self.follow(own, batch) {
            Ok(true) => Ok(Some(self.heaps.revive(block, self.request))),
            outcome => (self.keep(block), outcome.map(|_| None)).1,
        }
    }

    /// Takes the first fenced block that suits, among the first few.
    fn borrow_fenced(&self) -> Taken {
        let mut fenced = self.pending.fenced.lock();
        let at = fenced.iter().take(POLLED_BLOCKS).position(|(block, _)| block.suits(self.request));
        let Some((block, fences)) = at.and_then(|at| fenced.remove(at)) else { return Ok(None) };
        drop(fenced);
        match fences.iter().try_fold(true, |all, fence| Ok(all && fence.hold_back(self.stream)?)) {
            Ok(true) => Ok(Some(self.heaps.revive(block, self.request))),
            outcome => {
                (self.pending.fenced.lock().push_front((block, fences)), outcome.map(|_| None)).1
            }
        }
    }
}
