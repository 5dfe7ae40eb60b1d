//! A pool's part in a fork.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{ErrorKind, ProviderError};

use super::Core;
use crate::cache::{Magazine, PerThread, ThreadCache};

impl Core {
    pub(crate) fn caches(&self) -> &PerThread<ThreadCache> {
        &self.caches
    }

    /// A pool that holds memory of the parent's refuses everything from now on. Its magazines lose
    /// their room, so that the fast paths get to the check.
    pub(crate) fn resume_in_child(&self) {
        let is_forked = !self.source.info.survives_fork && self.source.reserved() > 0;
        self.is_forked.fetch_or(is_forked, Relaxed);
        self.is_detoured.fetch_or(is_forked, Relaxed);
        self.caches.resume_in_child(|cache| {
            if is_forked {
                cache.magazines.fill_with(Magazine::default);
            }
        });
    }

    pub(super) fn check_not_forked(&self) -> Result<(), ProviderError> {
        if self.is_forked.load(Relaxed) {
            return Err(ProviderError::new(ErrorKind::Forked, format!("{self} is the parent's")));
        }
        Ok(())
    }
}
