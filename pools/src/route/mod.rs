//! Which heap serves a request, and what happens when its free memory cannot.

#![forbid(unsafe_code)]

mod decay;
mod recovery;

use std::time::Duration;

use usmpool_providers::{MemoryKind, ProviderError};

pub(crate) use decay::Decay;
pub use recovery::OutOfMemoryHandler;
use recovery::Recovery;

use crate::error::Refusal;
use crate::fork::while_blocked;
use crate::group::Trim;
use crate::heaps::{Heaps, Request};
use crate::ordered::{Effort, Ordered};
use crate::os::pthread::NoCancel;
use crate::params::MAX_SIZE;
use crate::{PoolError, PoolGroup, PoolParams, Stream, StreamGroup};

/// A stream that finishes nothing in this time counts as standing still.
const PATIENCE: Duration = Duration::from_secs(1);

/// Checks a request, and returns its alignment: 1 for the default.
#[inline]
pub(crate) fn check_request(size: usize, align: usize) -> Result<usize, PoolError> {
    match align.max(1) {
        align if !align.is_power_of_two() => Err(PoolError::InvalidAlignment(align)),
        _ if size == 0 => Err(PoolError::ZeroSize),
        align if size.saturating_add(align) > MAX_SIZE => Err(PoolError::SizeOverflow),
        align => Ok(align),
    }
}

pub(crate) struct Router {
    pub(crate) ordered: Ordered,
    pub(crate) params: PoolParams,
    pub(crate) decay: Option<Decay>,
    /// The others on its device, if the provider does not tell which that is.
    pub(crate) device_group: Option<PoolGroup>,
    pub(crate) on_out_of_memory: Option<OutOfMemoryHandler>,
}

impl Router {
    #[inline(always)]
    pub(crate) fn heaps(&self) -> &Heaps {
        &self.ordered.heaps
    }

    #[inline(always)]
    pub(crate) fn alloc(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Stream>,
    ) -> Result<usize, PoolError> {
        let (heaps, align) = (self.heaps(), check_request(size, align)?);
        let mut request = match (heaps.small.classes.for_request(size, align), &heaps.large) {
            (Some(class), _) => Request::Small(class),
            (None, Some(large)) if size <= self.params.max_poolable_size => {
                Request::Large(large, large.block(size, align))
            }
            (None, _) => Request::Direct { size, align },
        };
        if let Some(stream) = stream
            && let Some(address) = self.ordered.reuse_on(stream, &mut request)?
        {
            return Ok(address);
        }
        let address = match heaps.try_alloc(request) {
            Some(address) => address,
            None => self.alloc_missed(request, size, stream)?,
        };
        stream.inspect(|stream| self.ordered.note_allocated_on(stream, address));
        Ok(address)
    }

    /// Serves a request that the free memory cannot: from pending blocks, else by growing.
    #[cold]
    fn alloc_missed(
        &self,
        request: Request<'_>,
        size: usize,
        stream: Option<&Stream>,
    ) -> Result<usize, PoolError> {
        let (ordered, heaps) = (&self.ordered, self.heaps());
        self.recover(size, |is_pressed| {
            if !is_pressed {
                self.let_streams_catch_up(request);
            }
            let reused = ordered.alloc_from_pending(request, stream, is_pressed);
            reused.map_or_else(|| heaps.grow(request, is_pressed), Ok)
        })
    }

    /// The only waits of an allocation that is not short of memory. Each ends if no work does.
    fn let_streams_catch_up(&self, request: Request<'_>) {
        let (ordered, Heaps { source, large, .. }) = (&self.ordered, self.heaps());
        if source.info.kind == MemoryKind::Host && !source.info.is_pageable {
            ordered.mark_progress();
            if source.reserved() > self.params.max_pending_pinned {
                ordered.wait_for_progress(self.params.max_pending_pinned, PATIENCE);
            }
        }
        if matches!(request, Request::Large(..))
            && large.as_ref().is_some_and(|it| it.take_end_of_tight_run())
        {
            // A failure shows if the request then needs the memory.
            let events = ordered.awaited_events().unwrap_or_default();
            events.iter().for_each(|event| drop(while_blocked(|| event.synchronize())));
            let _ = self.trim_to(0);
        }
    }

    /// Makes the initial reservation.
    pub(crate) fn prefill(&self) -> Result<(), PoolError> {
        let (bytes @ 1.., Some(large)) = (self.params.initial, &self.heaps().large) else {
            return Ok(());
        };
        self.recover(bytes, |_| large.prefill(bytes))
    }

    /// Runs `attempt`, and on exhaustion runs it again after each step that may make room. Its
    /// argument says whether the pool is under that pressure.
    fn recover<T>(
        &self,
        requested: usize,
        attempt: impl Fn(bool) -> Result<T, Refusal>,
    ) -> Result<T, PoolError> {
        let _no_cancel = NoCancel::begin();
        self.ordered.streams.notice_ended_captures();
        attempt(false)
            .or_else(|refusal| Recovery::new(self, requested, &|| attempt(true)).run(refusal))
    }

    /// Ends a period of decay, if one is due. The pools of its context that have gone quiet follow.
    #[inline(always)]
    pub(crate) fn tick(&self) {
        if self.decay.as_ref().is_some_and(Decay::is_due) && self.end_period() {
            self.ordered.streams.pools().trim(Trim::Decayed);
        }
    }

    /// Returns whether it did.
    #[cold]
    fn end_period(&self) -> bool {
        let (ordered, _no_cancel) = (&self.ordered, NoCancel::begin());
        ordered.streams.notice_ended_captures();
        let decay = self.decay.as_ref().filter(|_| ordered.heaps.source.may_give_back());
        let Some((decay, periods)) = decay.and_then(|it| Some((it, it.periods_passed()?))) else {
            return false;
        };
        tracing::debug!(pool = ordered.heaps.source.name, "decay");
        // A lost device shows at the next allocation that needs it.
        let _ = (
            ordered.release_gathered(StreamGroup::is_nearly_idle),
            ordered.collect(Effort::Thorough),
        );
        // A call in the second period would have ended the first, so nothing happened in it.
        ordered.heaps.decay(decay.threshold, self.params.initial, periods > 1);
        true
    }

    /// Gives back idle memory until at most `keep` bytes are left.
    pub(crate) fn trim_to(&self, keep: usize) -> Result<(), ProviderError> {
        tracing::debug!(pool = self.heaps().source.name, keep, "trim");
        let collected = self.ordered.collect(Effort::Thorough);
        self.ordered.empty_quarantine();
        self.ordered.forget_cheap_growth();
        collected.and(self.heaps().trim(keep))
    }

    pub(crate) fn trim(&self, what: Trim) -> Result<(), ProviderError> {
        let (ordered, heaps) = (&self.ordered, self.heaps());
        match what {
            Trim::Owed => heaps.source.settle(),
            Trim::OverIdleLimit if heaps.has_idle_limit => ordered.collect(Effort::Known),
            Trim::Decayed => Ok(_ = self.end_period()),
            // Otherwise a program that goes from one capture to the next would never get back the
            // blocks of its earlier graphs.
            Trim::BeforeCapture if heaps.source.may_give_back() => {
                ordered.release_gathered_if_many();
                ordered.collect(Effort::Quick)
            }
            Trim::Idle => self.trim_to(0),
            Trim::AfterDeviceWait => ordered.release_gathered(|_| true).map(drop),
            Trim::OverIdleLimit | Trim::BeforeCapture => Ok(()),
        }
    }
}
