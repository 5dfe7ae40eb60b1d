//! What each driver call costs that pools make, and that `sim` stands in for.

use std::time::Instant;

use serde_json::{Value, json};
use usmpool::providers::{self, MemoryProvider, VirtualMemory};
use usmpool::{AllocFlags, MemoryKind, StreamOrder};

use crate::options::Device;

const ROUNDS: usize = 33;
const SIZES: [usize; 2] = [2 << 20, 32 << 20];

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

pub(super) fn measure(device: &Device) -> anyhow::Result<Value> {
    let provider = device.backend.provider(MemoryKind::Device, device.number, AllocFlags::NONE)?;
    let (memory, mut samples) = (provider.virtual_memory(), Samples::default());
    for size in SIZES.into_iter().flat_map(|size| [size; ROUNDS]) {
        samples.allocation(&*provider, size)?;
        if let Some(memory) = memory {
            samples.granule(memory, size.next_multiple_of(memory.granularity()))?;
        }
    }
    if let Some(streams) = device.backend.streams() {
        let create = || streams.create_stream(device.number, StreamOrder::InOrder);
        let (stream, other) = (create()?, create()?);
        for _ in 0..ROUNDS {
            let event = samples.time("record", 0, || stream.record())?;
            samples.time("poll", 0, || event.is_complete())?;
            samples.time("wait", 0, || other.wait(&event))?;
            samples.time("synchronize", 0, || other.synchronize())?;
        }
    }
    let calls = samples.0.into_iter().map(|((call, size), mut samples)| {
        samples.sort_by(f64::total_cmp);
        json!({ "call": call, "size": size, "median_us": samples[samples.len() / 2] })
    });
    Ok(
        json!({ "granularity": memory.map(VirtualMemory::granularity), "calls": Vec::from_iter(calls) }),
    )
}
