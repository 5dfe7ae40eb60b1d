//! The footprint and the driver work on real traces. All figures are counts, so they are exact.

#![cfg(feature = "trace")]

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use usmpool::providers::sim::{Call, Sim};
use usmpool::replay::{Replay, Report};
use usmpool::trace::{Event, TraceReader};
use usmpool::{Config, Context, Defaults, Memory};

const TRACES: [&str; 6] =
    ["gpt2_train", "distilgpt2_generate", "bert_infer", "gnn_train", "t5_generate", "scipy_solver"];

struct Run {
    sim: Sim,
    context: Context,
}

impl Run {
    fn new(config: &str, defaults: Defaults) -> Self {
        let (sim, config) = (Sim::new(), Config::parse(config, defaults).unwrap());
        Self { context: Context::with_devices(Arc::new(sim.clone()), &[0], config).unwrap(), sim }
    }

    /// Also holds the report against what the simulated driver itself has counted.
    fn replay(&self, events: &[Event]) -> Report {
        let check = |report: &Report| {
            let (ours, theirs) = (report.stats.calls, self.sim.calls());
            assert_eq!(
                [ours.alloc, ours.free, ours.reserve, ours.unreserve],
                [Call::Alloc, Call::Free, Call::Reserve, Call::Unreserve].map(|it| theirs[it])
            );
            assert_eq!(
                [ours.create, ours.map, ours.unmap, ours.release],
                [Call::Create, Call::Map, Call::Unmap, Call::Release].map(|it| theirs[it])
            );
            assert_eq!(ours.total(), theirs.total());
            let held = self.sim.outstanding();
            assert_eq!(report.stats.reserved, held.bytes);
            assert_eq!(report.stats.peak_reserved, held.peak_bytes);
        };
        let replay = Replay::new(self.context.default_pool(), Memory::device(0));
        let report = replay.on_progress(check).run(events.iter().copied().map(Ok)).unwrap();
        assert_eq!(self.sim.violations(), [""; 0]);
        report
    }
}

struct Measured {
    name: &'static str,
    events: Vec<Event>,
    ur: Report,
    tuned: Report,
    segments: Report,
    pytorch_ratio: f64,
    pytorch_allocations: u64,
    pytorch_expandable_ratio: f64,
}

fn measure(name: &'static str) -> Measured {
    let benches = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches");
    let reader = TraceReader::open(benches.join(format!("traces/{name}.csv.xz"))).unwrap();
    let events: Vec<_> = reader.map(Result::unwrap).collect();
    let peers = std::fs::read_to_string(benches.join("peers.csv")).unwrap();
    let peers: Vec<_> =
        peers.lines().find(|row| row.starts_with(name)).unwrap().split(',').collect();
    Measured {
        name,
        ur: Run::new("", Defaults::Ur).replay(&events),
        tuned: Run::new("", Defaults::Tuned).replay(&events),
        segments: Run::new("vmm=off", Defaults::Tuned).replay(&events),
        pytorch_ratio: peers[5].parse().unwrap(),
        pytorch_allocations: peers[6].parse().unwrap(),
        pytorch_expandable_ratio: peers[7].parse().unwrap(),
        events,
    }
}

static MEASURED: LazyLock<[Measured; 6]> = LazyLock::new(|| TRACES.map(measure));

fn ratio(report: &Report) -> f64 {
    report.footprint_ratio().unwrap()
}

fn mean_ratio(report: fn(&Measured) -> &Report) -> f64 {
    let product: f64 = MEASURED.iter().map(|trace| ratio(report(trace))).product();
    product.powf(1.0 / MEASURED.len() as f64)
}

#[test]
fn virtual_memory_wastes_at_most_three_percent() {
    let mean = mean_ratio(|trace| &trace.tuned);
    assert!(mean <= 1.03, "{mean}");
}

#[test]
fn virtual_memory_beats_expandable_segments_on_every_trace() {
    for trace in &*MEASURED {
        let ours = ratio(&trace.tuned);
        assert!(ours < trace.pytorch_expandable_ratio, "{}: {ours}", trace.name);
    }
}

#[test]
fn virtual_memory_takes_a_twentieth_of_the_driver_time_of_ur() {
    let total = |report: fn(&Measured) -> &Report| -> Duration {
        MEASURED.iter().map(|trace| report(trace).stats.calls.modelled_time()).sum()
    };
    let (tuned, ur) = (total(|trace| &trace.tuned), total(|trace| &trace.ur));
    assert!(tuned * 20 <= ur, "{tuned:?} against {ur:?}");
}

#[test]
fn segments_waste_at_most_fifteen_percent() {
    let mean = mean_ratio(|trace| &trace.segments);
    assert!(mean <= 1.15, "{mean}");
}

#[test]
fn segments_stay_within_three_percent_of_pytorch_on_every_trace() {
    for trace in &*MEASURED {
        let ours = ratio(&trace.segments);
        assert!(ours <= trace.pytorch_ratio * 1.03, "{}: {ours}", trace.name);
    }
}

#[test]
fn segments_take_no_more_allocations_than_pytorch() {
    let ours: u64 = MEASURED.iter().map(|trace| trace.segments.stats.calls.allocations()).sum();
    let theirs: u64 = MEASURED.iter().map(|trace| trace.pytorch_allocations).sum();
    assert!(ours <= theirs, "{ours} against {theirs}");
}

/// The pointer map is left to the command's tests, where each replay has a process to itself.
#[test]
fn a_pools_metadata_is_under_one_percent() {
    for trace in &*MEASURED {
        for report in [&trace.ur, &trace.tuned, &trace.segments] {
            let metadata = report.peak_metadata_bytes - report.pointer_map_bytes;
            assert!(metadata > 0 && metadata * 100 < report.stats.peak_reserved, "{}", trace.name);
        }
    }
}

/// A replay frees what it leaves live, so any start of a trace is a step that can be repeated.
#[test]
fn a_fixed_step_makes_few_calls_from_its_third_run_on() {
    for trace in &*MEASURED {
        for len in [trace.events.len() / 10, trace.events.len()] {
            let run = Run::new("", Defaults::Tuned);
            let step = || {
                let before = run.sim.calls();
                run.replay(&trace.events[..len]);
                run.sim.calls().since(&before)
            };
            let [first, _, third, fourth] = [step(), step(), step(), step()];
            let calls = third.total() + fourth.total();
            assert!(
                calls * 10 < first.total(),
                "{len} events of {}: {third:?}, {fourth:?}",
                trace.name
            );
        }
    }
}
