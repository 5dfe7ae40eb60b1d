//! A buffer that queued work is using.

use std::fmt;

use super::{Event, Stream};
use crate::{Error, Result};

/// Owns a buffer until the copy that uses it has finished.
///
/// Dropping it does not wait: the buffer is freed, and its memory stays pending until the copy
/// ends. Forgetting it leaks the buffer. Either way, safe code cannot reach the memory meanwhile:
///
/// ```compile_fail,E0382
/// # use usmpool::{HostBuffer, StreamBuffer};
/// fn peek(device: &StreamBuffer<u32>, host: HostBuffer<u32>) -> u32 {
///     std::mem::forget(device.download(host));
///     host[0]
/// }
/// ```
///
/// The source of an upload cannot be overwritten,
///
/// ```compile_fail,E0382
/// # use usmpool::{HostBuffer, StreamBuffer};
/// fn overwrite(device: &mut StreamBuffer<u32>, mut host: HostBuffer<u32>) {
///     let upload = device.upload(host);
///     host[0] = 1;
/// }
/// ```
///
/// the operation gives no view of its buffer,
///
/// ```compile_fail,E0608
/// fn peek(download: &usmpool::InFlight<usmpool::HostBuffer<u32>>) -> u32 {
///     download[0]
/// }
/// ```
///
/// and a callback cannot borrow what may be gone when it runs.
///
/// ```compile_fail,E0373
/// fn dangle(download: usmpool::InFlight<usmpool::HostBuffer<u32>>) {
///     let mut first = 0;
///     download.then(|host| first = host.unwrap()[0]);
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping it frees the buffer"]
pub struct InFlight<B> {
    buffer: B,
    stream: Stream,
    done: Result<Event>,
}

impl<B> InFlight<B> {
    /// All work that uses `buffer` has been queued on `stream`, and noted as a use of its block.
    pub(super) fn new(buffer: B, stream: &Stream) -> Self {
        Self { buffer, stream: stream.clone(), done: stream.record() }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_complete(&self) -> Result<bool> {
        self.done.as_ref().map_err(Error::clone)?.is_complete()
    }

    /// Blocks until the copy has finished, and returns the buffer.
    pub fn wait(self) -> Result<B> {
        self.done.map_or_else(|_| self.stream.synchronize(), |event| event.synchronize())?;
        Ok(self.buffer)
    }

    /// Hands the buffer to `callback` once all work queued on the stream so far has finished, under
    /// the rules of [`Stream::on_completion`]. It does not block.
    pub fn then(self, callback: impl FnOnce(Result<B>) + Send + 'static) -> Result<()>
    where
        B: Send + 'static,
    {
        let buffer = self.buffer;
        self.stream.on_completion(move |outcome| callback(outcome.map(|()| buffer)))
    }
}

/// A copy that could not be queued, with the buffer that it was given.
#[derive(Debug)]
#[non_exhaustive]
pub struct NotQueued<B> {
    /// Why not.
    pub error: Error,
    /// The buffer, unchanged. After a driver's error it is freed instead, since a part of the copy
    /// may be queued.
    pub buffer: Option<Box<B>>,
}

impl<B> fmt::Display for NotQueued<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: fmt::Debug> std::error::Error for NotQueued<B> {}

impl<B> From<NotQueued<B>> for Error {
    fn from(failure: NotQueued<B>) -> Self {
        failure.error
    }
}
