//! A pool, with the CUDA or HIP streams that its users share.

use std::collections::BTreeMap;
use std::sync::Arc;

use usmpool::pools::ForkSafeLock;
use usmpool::providers::open_backend;
use usmpool::{Context, PoolDescriptor, Result, Stream, StreamOrder, UsmPool};

use crate::gil::Owned;

/// The null stream. It waits for the device's blocking streams, and they wait for it.
pub(crate) const DEFAULT_STREAM: usize = 0;
/// Its other handle.
pub(crate) const LEGACY_STREAM: usize = 1;
/// Each thread's own blocking stream.
pub(crate) const PER_THREAD_STREAM: usize = 2;

/// What the CUDA and HIP allocators promise, and so what their users assume.
pub(crate) const GPU_ALIGNMENT: usize = 256;

/// By handle, then device.
type Streams = BTreeMap<(usize, usize), Stream>;

pub(crate) type SharedSource = Arc<Owned<Source>>;

pub(crate) struct Source {
    /// Only streams that are never destroyed: the default ones, and PyTorch's.
    streams: ForkSafeLock<Streams>,
    pub(crate) context: Context,
}

impl Source {
    pub(crate) fn open(backend: &str, descriptor: PoolDescriptor) -> Result<SharedSource> {
        let backend = open_backend(backend)?;
        // With all of them, a device's number is its CUDA or HIP ordinal.
        let devices: Vec<_> = (0..backend.devices().len()).collect();
        let context = Context::with_devices(backend, &devices, descriptor)?;
        Ok(Arc::new(Owned::new(
            Self { streams: ForkSafeLock::default(), context: context.clone() },
            &context,
        )))
    }

    pub(crate) fn pool(&self) -> &UsmPool {
        self.context.default_pool()
    }

    pub(crate) fn backend(&self) -> &str {
        self.context.backend().name()
    }

    pub(crate) fn is_cuda_or_hip(&self) -> bool {
        matches!(self.backend(), "cuda" | "hip")
    }

    pub(crate) fn default_stream(&self, device: usize) -> Result<Stream> {
        // SAFETY: every device has it, for ever.
        unsafe { self.lasting_stream(device, DEFAULT_STREAM) }
    }

    /// The one wrapper of a stream, so that all its users reuse each other's blocks at once.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of that device, and is never destroyed.
    pub(crate) unsafe fn lasting_stream(&self, device: usize, handle: usize) -> Result<Stream> {
        let key = (if handle == LEGACY_STREAM { DEFAULT_STREAM } else { handle }, device);
        if let Some(stream) = self.streams.read().get(&key) {
            return Ok(stream.clone());
        }
        // SAFETY: the caller's promise is the same.
        let stream = unsafe { self.context.adopt_stream(device, key.0, StreamOrder::InOrder) }?;
        if key.0 == DEFAULT_STREAM {
            // SAFETY: it cannot be captured at all.
            unsafe { stream.promise_graph_scopes() };
        }
        // The loser of a race is dropped outside the lock.
        Ok(self.streams.write().entry(key).or_insert_with(|| stream.clone()).clone())
    }

    /// The lasting streams with this handle. Only the default stream's can name several.
    pub(crate) fn known_streams(&self, handle: usize) -> Vec<Stream> {
        self.streams
            .read()
            .range((handle, 0)..=(handle, usize::MAX))
            .map(|(_, it)| it.clone())
            .collect()
    }

    /// The devices that have a lasting stream, perhaps more than once.
    pub(crate) fn devices_in_use(&self) -> Vec<usize> {
        self.streams.read().keys().map(|&(_, device)| device).collect()
    }

    /// A trim leaves the blocks that wait for a stream, so this waits for the streams first.
    pub(crate) fn trim(&self, keep_bytes: usize) -> Result<()> {
        let streams: Vec<_> = self.streams.read().values().cloned().collect();
        let waited = streams.iter().try_for_each(Stream::synchronize);
        waited.and(self.pool().trim(keep_bytes))
    }
}
