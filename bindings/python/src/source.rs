//! A pool, with the CUDA or HIP streams that its users share.

use std::collections::BTreeMap;
use std::sync::Arc;

use usmpool::pools::ForkSafeLock;
use usmpool::providers::open_backend;
use usmpool::{
    Context, Error, Memory, MemoryKind, PoolDescriptor, Result, Stream, StreamOrder, UsmPool,
};

use crate::gil::Owned;

/// The null stream. It waits for the device's blocking streams, and they wait for it.
pub(crate) const DEFAULT_STREAM: usize = 0;
/// Its other handle.
pub(crate) const LEGACY_STREAM: usize = 1;
/// Each thread's own blocking stream.
pub(crate) const PER_THREAD_STREAM: usize = 2;

/// What the pools of PyTorch and CuPy give, and so what their users assume.
pub(crate) const GPU_ALIGNMENT: usize = 512;

/// By handle, then the context's number of the device.
type Streams = BTreeMap<(usize, usize), Stream>;

pub(crate) type SharedSource = Arc<Owned<Source>>;

pub(crate) struct Source {
    /// Only streams that are never destroyed: the default ones, and PyTorch's.
    streams: ForkSafeLock<Streams>,
    pub(crate) context: Context,
    /// The back end's number of each of the context's devices, which is the one that Python uses.
    pub(crate) ordinals: Vec<usize>,
}

impl Source {
    pub(crate) fn open(
        backend: &str,
        devices: Option<Vec<usize>>,
        descriptor: PoolDescriptor,
    ) -> Result<SharedSource> {
        let backend = open_backend(backend)?;
        let count = backend.devices().len();
        // Nothing says yet which of several the program will use.
        let descriptor = descriptor.reserve_on_first_use(devices.is_none() && count > 1);
        let ordinals = devices.unwrap_or_else(|| (0..count).collect());
        let context = Context::with_devices(backend, &ordinals, descriptor)?;
        Ok(Arc::new(Owned::new(
            Self { streams: ForkSafeLock::default(), context: context.clone(), ordinals },
            &context,
        )))
    }

    /// The context's number of the back end's device `ordinal`.
    pub(crate) fn number_of(&self, ordinal: usize) -> Result<usize> {
        let count = self.context.backend().devices().len();
        self.ordinals.iter().position(|&it| it == ordinal).ok_or(match ordinal < count {
            true => Error::InvalidArgument("the device is not among the pool's `devices`"),
            false => Error::NoSuchDevice { device: ordinal, count },
        })
    }

    /// Memory of `kind` on the back end's device `ordinal`, or else on the pool's first.
    pub(crate) fn memory(&self, kind: MemoryKind, ordinal: Option<usize>) -> Result<Memory> {
        let ordinal = ordinal.filter(|_| kind != MemoryKind::Host);
        Ok(Memory::of_kind(kind, ordinal.map_or(Ok(0), |it| self.number_of(it))?))
    }

    /// The back end's number of the device that `memory` is on.
    pub(crate) fn ordinal_of(&self, memory: Memory) -> Option<usize> {
        self.ordinals.get(memory.device_number()?).copied()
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
