//! A trace on one stream: verified, and measured on a pool and on the driver's own allocators.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use usmpool::providers::{self, Allocation, DriverStream, ErrorKind, MemoryProvider};
use usmpool::trace::{Event, Op, TraceReader};
use usmpool::{
    AllocFlags, Config, Context, Memory, MemoryKind, ProviderError, Stream, StreamOrder, UsmBlock,
    UsmPool, UsmPtr,
};

use crate::loaded::LoadedTrace;
use crate::options::Device;

/// No granule is smaller, so a block has a sample in each of its granules.
const SAMPLE_STEP: usize = 2 << 20;
/// The samples that are queued before the stream is waited for.
const SAMPLES: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Allocator {
    Pool,
    /// Such as `cuMemAllocAsync`.
    Async,
    /// Such as `cuMemAlloc`.
    Plain,
}

impl Allocator {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::Async => "async",
            Self::Plain => "plain",
        }
    }
}

type AsyncAlloc = fn(&dyn DriverStream, usize) -> providers::Result<usize>;
type AsyncFree = unsafe fn(&dyn DriverStream, usize) -> providers::Result<()>;

/// One allocator on one stream.
struct Rig {
    allocator: Allocator,
    context: Context,
    stream: Stream,
    provider: Arc<dyn MemoryProvider>,
}

impl Rig {
    fn new(device: &Device, allocator: Allocator) -> anyhow::Result<Self> {
        let context = device.context(Config::default())?;
        let stream = context.create_stream(0, StreamOrder::InOrder)?;
        let provider =
            device.backend.provider(MemoryKind::Device, device.number, AllocFlags::NONE)?;
        Ok(Self { allocator, context, stream, provider })
    }

    fn driver_pool(&self) -> providers::Result<(&dyn DriverStream, AsyncAlloc, AsyncFree)> {
        match (self.context.backend().name(), self.stream.driver()) {
            #[cfg(feature = "cuda")]
            ("cuda", Some(on)) => {
                Ok((on, providers::cuda::Cuda::alloc_async, providers::cuda::Cuda::free_async))
            }
            #[cfg(feature = "hip")]
            ("hip", Some(on)) => {
                Ok((on, providers::hip::Hip::alloc_async, providers::hip::Hip::free_async))
            }
            _ => {
                Err(ProviderError::new(ErrorKind::Unsupported, "the driver has no pool of its own"))
            }
        }
    }

    fn alloc(&self, len: usize) -> usmpool::Result<Allocation> {
        let address = match self.allocator {
            Allocator::Pool => self
                .context
                .default_pool()
                .alloc_on(&self.stream, Memory::device(0), len, 0)?
                .address(),
            Allocator::Async => self.driver_pool().and_then(|(on, alloc, _)| alloc(on, len))?,
            Allocator::Plain => return Ok(self.provider.alloc(len, 0)?),
        };
        Ok(Allocation { address, len, handle: 0 })
    }

    /// # Safety
    ///
    /// The block is a live one of this rig. Only the stream uses it, and a plain one nothing.
    unsafe fn free(&self, block: Allocation) -> usmpool::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self.allocator {
                Allocator::Pool => self.stream.free(UsmPtr::from_address(block.address)),
                Allocator::Async => {
                    Ok(self.driver_pool().and_then(|(on, _, free)| free(on, block.address))?)
                }
                Allocator::Plain => Ok(self.provider.free(block)?),
            }
        }
    }

    /// Replays a trace, and then frees what it leaves. `visit` sees each block after its allocation
    /// and before its free, with the event that allocated it, and may queue work on it.
    fn replay(
        &self,
        trace: &LoadedTrace,
        mut visit: impl FnMut(Op, &Event, usize) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut slots: Vec<Option<(Event, Allocation)>> = Vec::new();
        let free =
            |slot: &mut Option<(Event, Allocation)>,
             visit: &mut dyn FnMut(Op, &Event, usize) -> anyhow::Result<()>| {
                let Some((event, block)) = slot.take() else { return Ok(()) };
                visit(Op::Free, &event, block.address)?;
                // SAFETY: the slot owned the block.
                anyhow::Ok(unsafe { self.free(block) }?)
            };
        for event in trace.events() {
            match event.op {
                Op::Alloc => {
                    let block = self.alloc(event.size)?;
                    slots.resize(slots.len().max(event.slot + 1), None);
                    slots[event.slot] = Some((event, block));
                    visit(Op::Alloc, &event, block.address)?;
                }
                Op::Free => free(&mut slots[event.slot], &mut visit)?,
                _ => self.stream.synchronize()?,
            }
        }
        slots.iter_mut().try_for_each(|slot| free(slot, &mut visit))?;
        Ok(self.stream.synchronize()?)
    }
}

fn load(path: &Path) -> anyhow::Result<LoadedTrace> {
    let trace = LoadedTrace::load(TraceReader::open(path)?)?;
    ensure!(trace.peak_live_bytes() > 0, "the trace allocates nothing");
    Ok(trace)
}

/// Fills each block with a tag, and copies samples of it out before its free. All of that is
/// queued, so the pool places blocks on a busy stream, and only stream order keeps them apart.
pub(super) fn verify(device: &Device, path: &Path) -> anyhow::Result<Value> {
    let (trace, rig) = (load(path)?, Rig::new(device, Allocator::Pool)?);
    // Of another pool, so that it is out of the tested one's hands.
    let witness = UsmPool::new(&rig.context, Config::default())?;
    let log = UsmBlock::new(&witness, Memory::device(0), SAMPLES, 0)?;
    let (mut expected, mut count) = (Vec::<(u8, u64)>::new(), 0);
    let mut compare = |expected: &mut Vec<(u8, u64)>| {
        let mut found = vec![0; expected.len()];
        rig.stream.synchronize()?;
        // SAFETY: the log is ours, and the copies to it have finished.
        unsafe { rig.context.read(&mut found, log.untracked_ptr()) }?;
        count += found.len();
        match expected.drain(..).zip(found).find(|((tag, _), found)| tag != found) {
            Some(((_, line), _)) => bail!("the block from line {line} was overwritten"),
            None => Ok(()),
        }
    };
    rig.replay(&trace, |op, event, address| {
        let (block, tag) = (UsmPtr::from_address(address), (event.line % 255 + 1) as u8);
        if op == Op::Alloc {
            // SAFETY: the block is the stream's.
            return Ok(unsafe { rig.stream.fill(block, event.size, &[tag]) }?);
        }
        for offset in (0..event.size - 1).step_by(SAMPLE_STEP).chain([event.size - 1]) {
            if expected.len() == SAMPLES {
                compare(&mut expected)?;
            }
            let entry = log.untracked_ptr().offset(expected.len());
            // SAFETY: likewise, and each byte of the log is written once before it is read.
            unsafe { rig.stream.copy(entry, block.offset(offset), 1) }?;
            expected.push((tag, event.line));
        }
        Ok(())
    })?;
    compare(&mut expected)?;
    Ok(json!({ "events": trace.len(), "samples": count }))
}

/// Replays once for the footprint, by the driver's count of free memory, and once more for the time.
pub(super) fn measure(device: &Device, path: &Path, allocator: Allocator) -> anyhow::Result<Value> {
    /// Asking is slow, so smaller allocations ask only now and then.
    const LARGE: usize = 1 << 20;
    let (trace, rig) = (load(path)?, Rig::new(device, allocator)?);
    // A plain free does not wait for work.
    let busy = rig.context.backend().streams().filter(|_| allocator != Allocator::Plain);
    let busy = busy.and(rig.stream.driver());
    if let Some(stream) = busy {
        // SAFETY: nobody captures it. The block is new, and its fill loads the driver's kernel for
        // that, whose memory is not the allocator's.
        unsafe {
            rig.stream.promise_graph_scopes();
            let block = rig.provider.alloc(1, 0)?;
            stream.fill(block.address, 1, &[0]).and(stream.synchronize())?;
            rig.provider.free(block)?;
        }
    }
    let free_bytes = || rig.context.memory_usage(0).map(|usage| usage.free);
    let before = free_bytes()?;
    let (mut least, mut allocations) = (before, 0_u64);
    rig.replay(&trace, |op, event, address| {
        if op == Op::Alloc {
            // SAFETY: the block is the stream's.
            busy.map(|stream| unsafe { stream.fill(address, 1, &[0]) }).transpose()?;
            if event.size >= LARGE || allocations.is_multiple_of(16) {
                least = least.min(free_bytes()?);
            }
            allocations += 1;
        }
        Ok(())
    })?;
    let stats = rig.context.default_pool().stats().of(Memory::device(0));
    let start = Instant::now();
    rig.replay(&trace, |_, _, _| Ok(()))?;
    Ok(json!({
        "ns_per_event": start.elapsed().as_nanos() as f64 / (2 * allocations) as f64,
        "peak_live_bytes": trace.peak_live_bytes(),
        "peak_taken_bytes": before.zip(least).map(|(before, least)| before - least),
        "peak_reserved_bytes": (allocator == Allocator::Pool).then_some(stats.peak_reserved),
    }))
}
