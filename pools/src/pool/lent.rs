//! Blocks whose address was lent to work that the pool cannot see.
//!
//! Once freed, they *gather* under the device fence. The pool synchronises the devices only when
//! that saves a good deal of memory, so the cost is shared among many blocks.

#![forbid(unsafe_code)]

use usmpool_providers::{ErrorKind, NoDriverCalls, ProviderError};

use super::uses::Uses;
use super::{Core, Pool};
use crate::{ForkDelay, StreamGroup};

/// A pool grows by this much, or by this fraction of itself, rather than wait for the devices.
const LEAST_GATHERED: usize = 32 << 20;
const GATHERED_FRACTION: usize = 16;

impl Pool {
    /// Notes that work on any stream may use the live block that holds `address`, until it is freed.
    /// Its memory then waits for the devices, and for the graphs that were captured meanwhile.
    pub fn lend(&self, address: usize) {
        let (core, streams) = (&*self.0, &self.0.source.streams);
        let _delay = ForkDelay::begin();
        if core.check_not_forked().is_err()
            || core.with_uses(address, |it| it.is_lent()) == Some(true)
        {
            return;
        }
        streams.note_loan();
        streams.notice_captures();
        let now = streams.captures().now();
        core.mark(address, |uses| uses.lend(now));
    }

    /// Blocks until the work that may use the live block that holds `address` has finished: its
    /// recorded uses and, if it is lent or in a graph, all work on the devices.
    ///
    /// It does nothing in a stream callback, which only follows the work of its own stream.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the wait would ruin a graph capture.
    pub fn wait_for_uses(&self, address: usize) -> Result<(), ProviderError> {
        let (core, _delay) = (&*self.0, ForkDelay::begin());
        if NoDriverCalls::is_active() {
            return Ok(());
        }
        let Some(uses) = core.with_uses(address, Clone::clone) else { return Ok(()) };
        core.check_not_forked()?;
        let (is_lent, waits) = (uses.is_lent(), uses.into_waits(&core.source.streams));
        let groups = core.source.groups_to_wait_for(&waits.holds);
        groups.iter().try_for_each(|group| match group.synchronize() {
            // While it is being captured, a graph has no launches.
            Err(error) if error.kind() == ErrorKind::Unsupported && !is_lent => Ok(()),
            outcome => outcome,
        })?;
        waits.gates.iter().try_for_each(|gate| gate.synchronize())
    }

    /// As [`wait_for_uses`](Self::wait_for_uses), for the block's queued copies and fills alone.
    pub fn wait_for_transfers(&self, address: usize) -> Result<(), ProviderError> {
        let _delay = ForkDelay::begin();
        let gates =
            self.0.with_uses(address, Uses::transfers).filter(|_| !NoDriverCalls::is_active());
        gates.iter().flatten().try_for_each(|gate| gate.synchronize())
    }
}

impl Core {
    /// Does what the capture will forbid. Otherwise a program that goes from one capture to the next
    /// would never get back the blocks of its earlier graphs.
    pub(crate) fn prepare_for_capture(&self) {
        if self.source.may_give_back() && self.check_not_forked().is_ok() {
            // A lost device shows at the next allocation that needs it.
            let _ = (self.release_gathered_if_many(), self.collect(false));
        }
    }

    /// Frees the gathered blocks if the pool should not grow in their stead. Returns whether it did.
    pub(super) fn release_gathered_if_many(&self) -> bool {
        self.collect_held();
        let many = LEAST_GATHERED.max(self.source.reserved() / GATHERED_FRACTION);
        // After an error the blocks stay pending, and the pool grows.
        self.pending.gathered().0 >= many && self.release_gathered(|_| true) == Ok(true)
    }

    /// Waits for the devices and frees the gathered blocks, if there are any and that is allowed now.
    /// Returns whether it did. It leaves out the groups that are not `worth_waiting_for`.
    pub(super) fn release_gathered(
        &self,
        worth_waiting_for: fn(&StreamGroup) -> bool,
    ) -> Result<bool, ProviderError> {
        if !self.pending.is_used() {
            return Ok(false);
        }
        self.collect_held();
        let (mut outcome, groups) = (Ok(false), self.pending.gathered().1);
        for group in groups.into_iter().filter(worth_waiting_for) {
            match group.synchronize() {
                Ok(()) => outcome = outcome.map(|_| true),
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.collect_held();
        outcome
    }
}
