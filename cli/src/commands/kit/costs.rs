//! What each driver call costs that pools make, and that `sim` stands in for.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use usmpool::providers::{
    self, Advice, ErrorKind, MemoryProvider, Placement, Streams, VirtualMemory,
};
use usmpool::{AllocFlags, MemoryKind, StreamOrder};

use crate::options::Device;

const ROUNDS: usize = 33;
const SIZES: [usize; 2] = [2 << 20, 32 << 20];
/// Of a transfer or a hint.
const LEN: usize = SIZES[0];

/// A call that the driver lacks only has no row.
fn unless_unsupported(error: providers::ProviderError) -> providers::Result<()> {
    if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) }
}

/// The microseconds of each call, by its name and size, in the order of their first use.
#[derive(Default)]
struct Samples(Vec<((&'static str, usize), Vec<f64>)>);

impl Samples {
    fn time<T>(
        &mut self,
        name: &'static str,
        size: usize,
        call: impl FnOnce() -> providers::Result<T>,
    ) -> providers::Result<T> {
        let start = Instant::now();
        let value = call()?;
        let micros = start.elapsed().as_secs_f64() * 1e6;
        match self.0.iter_mut().find(|(key, _)| *key == (name, size)) {
            Some((_, samples)) => samples.push(micros),
            None => self.0.push(((name, size), vec![micros])),
        }
        Ok(value)
    }

    fn allocation(&mut self, provider: &dyn MemoryProvider, size: usize) -> providers::Result<()> {
        let allocation = self.time("alloc", size, || provider.alloc(size, 0))?;
        // SAFETY: it is new and unused.
        self.time("free", size, || unsafe { provider.free(allocation) })
    }

    /// Blocking transfers and hints, on the two halves of a block.
    fn operations(&mut self, provider: &dyn MemoryProvider, at: usize) -> providers::Result<()> {
        let mut bytes = vec![0; LEN];
        // SAFETY: the block is ours, and each call has finished when it returns.
        unsafe {
            if let Some(hints) = provider.hints() {
                self.time("prefetch", LEN, || hints.prefetch(at, LEN, Placement::Device))
                    .or_else(unless_unsupported)?;
                self.time("advise", LEN, || hints.advise(at, LEN, Advice::PreferDevice))
                    .or_else(unless_unsupported)?;
            }
            let is_device = provider.info().kind == MemoryKind::Device;
            let Some(transfer) = provider.transfer().filter(|_| is_device) else { return Ok(()) };
            self.time("write", LEN, || transfer.write(at, &bytes))?;
            self.time("fill", LEN, || transfer.fill(at, LEN, &[1]))?;
            self.time("copy", LEN, || transfer.copy(at + LEN, at, LEN))?;
            self.time("read", LEN, || transfer.read(&mut bytes, at))
        }
    }

    /// Queues work on a block, and waits for it.
    fn stream(&mut self, streams: &dyn Streams, device: usize, at: usize) -> providers::Result<()> {
        let create = || streams.create_stream(device, StreamOrder::InOrder);
        let (stream, other) = (self.time("create_stream", 0, create)?, create()?);
        // SAFETY: the block is ours, and is freed only after the waits below have succeeded.
        unsafe {
            self.time("queue_fill", LEN, || stream.fill(at, LEN, &[1]))?;
            self.time("queue_copy", LEN, || stream.copy(at + LEN, at, LEN))?;
        }
        self.time("queue_callback", 0, || stream.on_completion(Box::new(drop)))
            .or_else(unless_unsupported)?;
        // The waits that are timed then measure the driver, and not the work.
        stream.synchronize()?;
        self.time("is_capturing", 0, || stream.is_capturing())?;
        let event = self.time("record", 0, || stream.record())?;
        self.time("poll", 0, || event.is_complete())?;
        self.time("wait", 0, || other.wait(&event))?;
        self.time("synchronize_stream", 0, || other.synchronize())?;
        self.time("synchronize_event", 0, || event.synchronize())?;
        let Some(devices) = streams.device_wait() else { return Ok(()) };
        self.time("synchronize_device", 0, || devices.synchronize_devices())
    }

    fn granule(&mut self, memory: &dyn VirtualMemory, len: usize) -> providers::Result<()> {
        let range = self.time("reserve", len, || memory.reserve(2 * len))?;
        let mut granule = self.time("create", len, || memory.create(len))?;
        // SAFETY: the range and the granule are new and unused, and each step is undone in turn.
        unsafe {
            self.time("map", len, || memory.map(&mut granule, range))?;
            if let Some(aliasing) = memory.aliasing() {
                self.time("map_alias", len, || aliasing.map_alias(&granule, range + len))?;
                self.time("unmap_alias", len, || aliasing.unmap_alias(&granule, range + len))?;
            }
            self.time("unmap", len, || memory.unmap(&mut granule, range))?;
            self.time("release", len, || memory.release(&granule))?;
            self.time("unreserve", len, || memory.unreserve(range, 2 * len))
        }
    }
}

fn sample(
    device: &Device,
    provider: &Arc<dyn MemoryProvider>,
    samples: &mut Samples,
) -> providers::Result<()> {
    let memory = provider.virtual_memory();
    for size in SIZES.into_iter().flat_map(|size| [size; ROUNDS]) {
        samples.allocation(&**provider, size)?;
        if let Some(memory) = memory {
            samples.granule(memory, size.next_multiple_of(memory.granularity()))?;
        }
    }
    let shared = device.backend.provider(MemoryKind::Shared, device.number, AllocFlags::NONE);
    for provider in [provider.clone()].into_iter().chain(shared) {
        let block = provider.alloc(2 * LEN, 0)?;
        let is_device = provider.info().kind == MemoryKind::Device;
        for _ in 0..ROUNDS {
            samples.operations(&*provider, block.address)?;
            if let Some(streams) = device.backend.streams().filter(|_| is_device) {
                samples.stream(streams, device.number, block.address)?;
            }
        }
        // SAFETY: its work has finished.
        unsafe { provider.free(block) }?;
    }
    for _ in 0..ROUNDS {
        samples.time("memory_usage", 0, || device.backend.memory_usage(device.number))?;
    }
    Ok(())
}

pub(super) fn measure(device: &Device) -> anyhow::Result<Value> {
    let provider = device.backend.provider(MemoryKind::Device, device.number, AllocFlags::NONE)?;
    let (memory, mut samples) = (provider.virtual_memory(), Samples::default());
    // The calls before a failing one keep their figures.
    let failed = sample(device, &provider, &mut samples).err().map(|error| error.to_string());
    let calls = samples.0.into_iter().map(|((call, size), mut samples)| {
        samples.sort_by(f64::total_cmp);
        json!({ "call": call, "size": size, "median_us": samples[samples.len() / 2] })
    });
    let granularity = memory.map(VirtualMemory::granularity);
    Ok(json!({ "granularity": granularity, "calls": Vec::from_iter(calls), "failed": failed }))
}
