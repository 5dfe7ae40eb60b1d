//! Replaying traces: the counts, the errors, and what verification catches.

#![cfg(feature = "trace")]

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use usmpool::providers::sim::{Call, Sim, SimOptions};
use usmpool::providers::system::System;
use usmpool::providers::{
    self, Allocation, Backend, DeviceInfo, MemoryProvider, MemoryUsage, ProviderInfo, Transfer,
};
use usmpool::replay::{Fault, Replay, ReplayError, Report};
use usmpool::trace::TraceReader;
use usmpool::{AllocFlags, Config, Context, Memory, MemoryKind, UsmPtr};

fn context(backend: impl Backend + 'static, config: &str) -> Context {
    Context::with_devices(Arc::new(backend), &[0], config.parse::<Config>().unwrap()).unwrap()
}

fn trace(rows: &str) -> TraceReader<'static> {
    TraceReader::new(std::io::Cursor::new(format!("op,id,size\n{rows}"))).unwrap()
}

fn verified(context: &Context, kind: MemoryKind, rows: &str) -> Result<Report, ReplayError> {
    let replay = Replay::new(context.default_pool(), Memory::of_kind(kind, 0));
    let outcome = replay.verify(true).run(trace(rows));
    assert_eq!(context.default_pool().stats().used(), 0, "a replay frees what it took");
    outcome
}

fn fault(outcome: Result<Report, ReplayError>) -> (u64, u64, Fault) {
    match outcome {
        Err(ReplayError::Event { line, id, fault, .. }) => (line, id, fault),
        other => panic!("{other:?}"),
    }
}

const MIXED: &str = "a,1,1\na,2,7\na,3,4097\nf,2,\na,2,9000001\na,4,8\nf,3,\nf,2,\n";

#[test]
fn every_kind_of_memory_verifies() {
    for kind in MemoryKind::ALL {
        for context in
            [context(Sim::new(), ""), context(System::new(), ""), context(Sim::new(), "0")]
        {
            let report = verified(&context, kind, MIXED).unwrap();
            assert_eq!((report.events, report.allocations, report.verified), (8, 5, true));
            assert_eq!((report.peak_live_bytes, report.live_bytes), (9_004_107, 9));
            assert_eq!(report.stats.live_blocks, 2);
        }
    }
}

#[test]
fn an_empty_trace_has_no_averages() {
    let report = verified(&context(Sim::new(), ""), MemoryKind::Device, "").unwrap();
    assert_eq!((report.events, report.ns_per_event(), report.footprint_ratio()), (0, None, None));
}

#[test]
fn events_are_read_in_batches_and_progress_follows() {
    let rows = (0..10_000).fold(String::new(), |mut rows, id| {
        writeln!(rows, "a,{id},100\nf,{id},").unwrap();
        rows
    });
    let (context, read, mut seen) = (context(Sim::new(), ""), AtomicUsize::new(0), Vec::new());
    let events = trace(&rows).inspect(|_| _ = read.fetch_add(1, Relaxed));
    let report = Replay::new(context.default_pool(), Memory::device(0))
        .on_progress(|report| seen.push((report.events, read.load(Relaxed) as u64)))
        .run(events)
        .unwrap();
    assert_eq!((report.events, report.peak_live_bytes), (20_000, 100));
    assert!(seen.len() > 2 && seen.iter().all(|(replayed, read)| replayed == read), "{seen:?}");
    assert_eq!(seen.last(), Some(&(20_000, 20_000)));
}

#[test]
fn the_error_is_that_of_the_earliest_line() {
    let context = context(Sim::new(), "limit=8M");
    let error = verified(&context, MemoryKind::Device, "a,1,5\nx,2,5\na,3,9000000\n").unwrap_err();
    assert!(matches!(error, ReplayError::Trace(_)) && error.to_string().starts_with("line 3: "));

    let outcome = verified(&context, MemoryKind::Device, "a,1,5\na,3,9000000\nx,2,5\n");
    let message = outcome.as_ref().unwrap_err().to_string();
    assert!(message.starts_with("line 3: id 3: cannot allocate 9000000 bytes"), "{message}");
    assert!(matches!(fault(outcome), (3, 3, Fault::Refused(error)) if error.is_out_of_memory()));
}

#[test]
fn a_missing_device_is_an_error_before_any_event() {
    let context = context(Sim::new(), "");
    let outcome = Replay::new(context.default_pool(), Memory::device(1)).run(trace(""));
    assert!(matches!(outcome, Err(ReplayError::Setup(usmpool::Error::NoSuchDevice { .. }))));
}

fn recording(rows: &str) -> TraceReader<'static> {
    let text = format!("op,id,size,kind,device,alignment\n{rows}");
    TraceReader::new(std::io::Cursor::new(text)).unwrap()
}

#[test]
fn alignment_is_honoured() {
    let context = context(Sim::new(), "");
    let replay = Replay::new(context.default_pool(), Memory::device(0));
    let report = replay.run(recording("a,1,8,,,4096\na,2,8,,,\n")).unwrap();
    assert_eq!(report.stats.used, 4096 + 512);
}

#[test]
fn each_device_of_a_trace_has_its_own_pool_on_the_next_device() {
    let sim = Sim::with_options(SimOptions::default().devices(2)).unwrap();
    let context = context(sim.clone(), "");
    let rows = "a,1,2097152,,7,\nf,1\na,1,4194304,,0,\nf,1\na,1,8388608,,5,\nf,1\na,1,1,,7,\n";
    let taken = |device| sim.memory_usage(device).map(|it| it.total.unwrap() - it.free.unwrap());
    let mut on_devices = [0; 2];
    let report = Replay::new(context.default_pool(), Memory::device(0))
        .on_progress(|_| on_devices = [0, 1].map(|device| taken(device).unwrap() >> 20))
        .run(recording(rows))
        .unwrap();
    let pools = report.pools.iter().map(|it| (it.device, it.stats.peak_reserved >> 20));
    assert_eq!(Vec::from_iter(pools), [(Some(7), 2), (Some(0), 4), (Some(5), 8)]);
    assert_eq!((report.peak_live_bytes >> 20, report.stats.peak_reserved >> 20), (8, 14));
    assert_eq!(on_devices, [2 + 8, 4]);

    let rows = String::from_iter((0..300).map(|device| format!("a,{device},1,,{device},\n")));
    let outcome = Replay::new(context.default_pool(), Memory::device(0)).run(recording(&rows));
    assert_eq!(fault(outcome), (258, 256, Fault::TooManyDevices(256)));
}

#[test]
fn altered_events_are_refused() {
    let context = context(Sim::new(), "");
    let events: Vec<_> = trace("a,1,5\nf,1,\n").map(Result::unwrap).collect();
    let (alloc, free) = (events[0], events[1]);
    let (mut far, mut resized) = (alloc, free);
    (far.slot, resized.size) = (usize::MAX, 6);
    for events in [&[alloc, alloc][..], &[alloc, free, free], &[far], &[alloc, resized]] {
        let replay = Replay::new(context.default_pool(), Memory::device(0));
        assert_eq!(fault(replay.run(events.iter().copied().map(Ok))).2, Fault::Inconsistent);
    }
    assert_eq!(context.default_pool().stats().used(), 0);
}

#[test]
fn a_stray_write_to_any_page_of_host_memory_is_caught() {
    const SIZE: usize = 3 * 4096 + 100;
    // 64 events end a batch, after which the block is live and tagged.
    let rows = format!("a,7,{SIZE}\n{}f,7,\n", "a,1,1\nf,1,\n".repeat(40));
    for (stray, offset) in [(0, 0), (4096, 4096), (8199, 8192), (SIZE - 1, SIZE - 8)] {
        let backend = Flawed::new(System::new(), "system", |address, _| address);
        let (first, context) = (backend.first.clone(), context(backend, "0"));
        let damage = |_: &Report| {
            let byte = UsmPtr::from_address(first.load(Relaxed) + stray).as_ptr::<u8>();
            // SAFETY: the first block is live, and the replay is between two events.
            unsafe { *byte = !*byte };
        };
        let replay = Replay::new(context.default_pool(), Memory::host()).verify(true);
        let found = fault(replay.on_progress(damage).run(trace(&rows)));
        assert_eq!(found, (83, 7, Fault::Overwritten { allocated_on: 2, offset }));
    }
}

/// Under another name, `sim` is treated as a GPU is.
const NAMES: [&str; 2] = ["sim", "gpu"];

#[test]
fn a_gpu_gets_bulk_copies_and_sim_single_tags() {
    let writes = NAMES.map(|name| {
        let sim = Sim::with_options(SimOptions::default().alignment(4 << 20)).unwrap();
        let context = context(Flawed::new(sim.clone(), name, |address, _| address), "0");
        verified(&context, MemoryKind::Device, "a,1,10485760\n").unwrap();
        assert_eq!(sim.calls()[Call::Write], sim.calls()[Call::Read]);
        sim.calls()[Call::Write]
    });
    assert_eq!(writes, [2561, 3]);
}

#[test]
fn memory_handed_out_twice_under_two_addresses_is_caught() {
    for name in NAMES {
        for (rows, line) in [("a,1,3\na,2,3\nf,2,\nf,1,\n", 5), ("a,1,70000\na,2,70000\n", 2)] {
            let backend = Flawed::new(Sim::new(), name, |address, _| address).aliased();
            let found = fault(verified(&context(backend, "0"), MemoryKind::Device, rows));
            assert_eq!(found, (line, 1, Fault::Overwritten { allocated_on: 2, offset: 0 }));
        }
    }
}

#[test]
fn a_block_between_the_tags_of_another_is_caught() {
    let inside_first = |address, first| if address == first { first } else { first + 1024 };
    let context = context(Flawed::new(Sim::new(), "sim", inside_first), "0");
    let replay = Replay::new(context.default_pool(), Memory::device(0)).verify(true);
    let found = fault(replay.run(trace("a,1,1048576\na,2,16\n")));
    assert_eq!(found, (3, 2, Fault::Overlap { other_line: 2 }));
}

/// A back end whose providers may break their contract.
struct Flawed<B> {
    inner: B,
    name: &'static str,
    /// What to hand out, given the true address and that of the first allocation.
    address: fn(usize, usize) -> usize,
    /// Whether all allocations show the memory of the first.
    aliased: bool,
    first: Arc<AtomicUsize>,
}

impl<B> Flawed<B> {
    fn new(inner: B, name: &'static str, address: fn(usize, usize) -> usize) -> Self {
        Self { inner, name, address, aliased: false, first: Arc::default() }
    }

    fn aliased(self) -> Self {
        Self { aliased: true, ..self }
    }
}

// SAFETY: not sound in general, but only simulated device memory is ever made to overlap.
unsafe impl<B: Backend> Backend for Flawed<B> {
    fn name(&self) -> &str {
        self.name
    }

    fn devices(&self) -> &[DeviceInfo] {
        self.inner.devices()
    }

    fn memory_usage(&self, device: usize) -> providers::Result<MemoryUsage> {
        self.inner.memory_usage(device)
    }

    fn provider(
        &self,
        kind: MemoryKind,
        device: usize,
        flags: AllocFlags,
    ) -> providers::Result<Arc<dyn MemoryProvider>> {
        let inner = self.inner.provider(kind, device, flags)?;
        let Self { name, address, aliased, .. } = *self;
        let flawed = Flawed { inner, name, address, aliased, first: self.first.clone() };
        Ok(Arc::new(FlawedProvider { flawed, allocations: Default::default() }))
    }
}

struct FlawedProvider {
    flawed: Flawed<Arc<dyn MemoryProvider>>,
    /// The true ones, by handle.
    allocations: std::sync::Mutex<Vec<Allocation>>,
}

impl FlawedProvider {
    fn resolve(&self, address: usize) -> (&dyn Transfer, usize) {
        let all = self.allocations.lock().unwrap();
        let holder = all.iter().find(|it| (it.address..it.address + it.len).contains(&address));
        let base = holder.unwrap().address;
        let shown = if self.flawed.aliased { all[0].address } else { base };
        (self.flawed.inner.transfer().unwrap(), shown + (address - base))
    }
}

// SAFETY: as for the back end.
unsafe impl MemoryProvider for FlawedProvider {
    fn info(&self) -> &ProviderInfo {
        self.flawed.inner.info()
    }

    fn alloc(&self, size: usize, align: usize) -> providers::Result<Allocation> {
        let real = self.flawed.inner.alloc(size, align)?;
        let mut all = self.allocations.lock().unwrap();
        all.push(real);
        self.flawed.first.store(all[0].address, Relaxed);
        let address = (self.flawed.address)(real.address, all[0].address);
        Ok(Allocation { address, len: real.len, handle: all.len() - 1 })
    }

    unsafe fn free(&self, allocation: Allocation) -> providers::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.flawed.inner.free(self.allocations.lock().unwrap()[allocation.handle]) }
    }

    fn transfer(&self) -> Option<&dyn Transfer> {
        Some(self)
    }
}

impl Transfer for FlawedProvider {
    unsafe fn write(&self, dst: usize, src: &[u8]) -> providers::Result<()> {
        let (transfer, dst) = self.resolve(dst);
        // SAFETY: `sim` checks the range.
        unsafe { transfer.write(dst, src) }
    }

    unsafe fn read(&self, dst: &mut [u8], src: usize) -> providers::Result<()> {
        let (transfer, src) = self.resolve(src);
        // SAFETY: `sim` checks the range.
        unsafe { transfer.read(dst, src) }
    }
}
