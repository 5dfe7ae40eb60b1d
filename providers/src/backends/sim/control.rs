//! Running queued work, and a test's controls over when that happens.

use parking_lot::MutexGuard;

use super::queue::{Operation, Point, StreamId, Work};
use super::refusal::{Checked, error};
use super::{Locked, Sim};
use crate::traits::{ErrorKind, Result, run_callback};

fn execute(state: &mut Locked<'_>, operation: Operation) {
    // SAFETY: whoever queued the work keeps its ranges valid, and sim frees none of them meanwhile.
    unsafe {
        match operation {
            Operation::Work(Work::Copy { dst, src, len }) => _ = state.memory.copy(dst, src, len),
            Operation::Work(Work::Fill { dst, len, pattern }) => {
                _ = state.memory.fill(dst, len, &pattern);
            }
            Operation::Callback(callback) => {
                MutexGuard::unlocked(state, || run_callback(callback, Ok(())));
            }
            Operation::Wait(_) | Operation::Record => {}
        }
    }
}

/// Runs one operation that brings a stream forward, if there is one.
pub(super) fn step_towards(state: &mut Locked<'_>, id: StreamId) -> bool {
    state.queues.take_towards(id).map(|operation| execute(state, operation)).is_some()
}

/// Controls for tests. They are not driver calls, so they are not counted and no fault hits them.
///
/// A stream is named by its [`native_handle`](crate::DriverStream::native_handle), which keeps
/// working after the stream is dropped, until a new stream gets that handle. A number that was
/// never a handle is an [`ErrorKind::InvalidArgument`].
impl Sim {
    /// Runs up to `count` operations of a stream, even a stalled one, and returns how many ran.
    /// It stops at a wait for an event that is not complete.
    pub fn advance(&self, stream: usize, count: usize) -> Result<usize> {
        self.control(stream, |state, id| {
            let mut run_one = || state.queues.take(id).map(|operation| execute(state, operation));
            Ok((0..count).map_while(|_| run_one()).count())
        })
    }

    /// How many copies, fills, waits, records and callbacks a stream has yet to run.
    pub fn pending(&self, stream: usize) -> Result<usize> {
        self.control(stream, |state, id| {
            Ok(state.queues.by_id.get(&id).map_or(0, |queue| queue.pending()))
        })
    }

    /// Holds a stream up, as a long kernel would. Polls make no progress, and a synchronize blocks
    /// until another thread lets the work finish or loses the device.
    pub fn stall(&self, stream: usize) -> Result<()> {
        self.control(stream, |state, id| {
            state.queues.by_id.entry(id).and_modify(|queue| queue.stalled = true);
            Ok(())
        })
    }

    /// Undoes [`stall`](Self::stall), also for dropped streams that had this handle. It runs nothing.
    pub fn resume(&self, stream: usize) -> Result<()> {
        self.control(stream, |state, _| {
            let queues = state.queues.by_id.values_mut();
            queues.filter(|queue| queue.handle == stream).for_each(|queue| queue.stalled = false);
            Ok(())
        })
    }

    /// Resumes every stream, dropped ones included, and runs all queued work.
    pub fn finish_all(&self) {
        let _ = self.with_state(|state| {
            state.queues.by_id.values_mut().for_each(|queue| queue.stalled = false);
            self.0.progress.notify_all();
            for id in state.queues.by_id.keys().copied().collect::<Vec<_>>() {
                while step_towards(state, id) {}
            }
        });
    }

    /// From now on, every call for `device` fails with [`ErrorKind::DeviceLost`], frees included.
    /// Its queued work never runs, and pending callbacks get that error before this returns. A
    /// stream of another device that waits for the lost work fails too.
    pub fn lose_device(&self, device: usize) -> Result<()> {
        self.check_device(device)?;
        let callbacks = self.with_state(|state| {
            state.lost[device] = true;
            state.queues.fail_device(device)
        })?;
        self.0.progress.notify_all();
        for callback in callbacks {
            run_callback(
                callback,
                Err(error(ErrorKind::DeviceLost, format!("device {device} is lost"))),
            );
        }
        Ok(())
    }

    pub(super) fn control<T>(
        &self,
        stream: usize,
        body: impl FnOnce(&mut Locked<'_>, StreamId) -> Checked<T>,
    ) -> Result<T> {
        let result =
            self.with_state(|state| state.queues.holder(stream).and_then(|id| body(state, id)))?;
        self.0.progress.notify_all();
        result.map_err(|refusal| error(refusal.kind, refusal.why))
    }

    pub(super) fn run_until(&self, state: &mut Locked<'_>, point: Point) -> Checked<()> {
        while !state.queues.is_reached(point)? {
            if !step_towards(state, point.stream) {
                self.0.progress.wait(state);
            }
        }
        Ok(())
    }
}
