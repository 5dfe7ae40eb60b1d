//! The footprint of real traces and of made-up programs on busy streams. All figures are counts.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::LazyLock;

use usmpool::trace::{Op, TraceReader};

use crate::*;

/// A slot with the size that it gets, or with 0 where its block is freed.
type Step = (usize, usize);

const NAMES: [&str; 6] =
    ["gpt2_train", "distilgpt2_generate", "bert_infer", "gnn_train", "t5_generate", "scipy_solver"];

static TRACES: LazyLock<[Vec<Step>; 6]> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/traces");
    NAMES.map(|name| {
        let events = TraceReader::open(folder.join(format!("{name}.csv.xz"))).unwrap();
        events
            .map(Result::unwrap)
            .map(|it| (it.slot, if it.op == Op::Alloc { it.size } else { 0 }))
            .collect()
    })
});

/// Builds the steps of a made-up program.
#[derive(Default)]
struct Program(Vec<Step>);

impl Program {
    fn take(&mut self, size: usize) -> usize {
        self.0.push((self.0.len(), size));
        self.0.len() - 1
    }

    fn give(&mut self, slots: impl IntoIterator<Item = usize>) {
        self.0.extend(slots.into_iter().map(|slot| (slot, 0)));
    }
}

fn peak_live(steps: &[Step]) -> usize {
    let (mut sizes, mut live) = (vec![0; steps.len()], 0);
    let after = |&(slot, size): &Step| {
        live = live + size - std::mem::replace(&mut sizes[slot], size);
        live
    };
    steps.iter().map(after).max().unwrap()
}

/// Deals the blocks out to `streams`, which run only when the pool waits, and frees them all in the
/// end. With no stream, the calls are plain. Returns whether every request was served.
fn replay(rig: &Rig, streams: &[Stream], steps: &[Step]) -> bool {
    let (mut slots, mut turns) = (vec![None; steps.len()], streams.iter().cycle());
    let free = |(ptr, stream): (UsmPtr, Option<&Stream>)| match stream {
        Some(stream) => rig.free_on(stream, ptr),
        None => unsafe { rig.pool.free(ptr) }.unwrap(),
    };
    let is_complete = steps.iter().all(|&(slot, size)| {
        slots[slot].take().map(free).is_some() || {
            let stream = turns.next();
            let on_stream =
                |it| rig.pool.alloc_on(it, DEVICE, size, 0).inspect(|&ptr| kernel(it, ptr, 1, 1));
            let ptr = stream.map_or_else(|| rig.pool.alloc(DEVICE, size, 0), on_stream);
            ptr.map(|ptr| slots[slot] = Some((ptr, stream))).is_ok()
        }
    });
    slots.into_iter().flatten().for_each(free);
    is_complete
}

fn busy_streams(rig: &Rig, count: usize) -> Vec<Stream> {
    (0..count).map(|_| rig.stream()).inspect(|it| unsafe { it.promise_graph_scopes() }).collect()
}

/// Peak reserved bytes divided by peak live bytes, and the calls of the provider.
fn measure(config: &str, streams: usize, steps: &[Step]) -> (f64, u64) {
    let mut measured = (0.0, 0);
    on_sim(config, |rig| {
        assert!(replay(rig, &busy_streams(rig, streams), steps), "out of memory with {config:?}");
        let stats = rig.pool.stats().of(DEVICE);
        measured = (stats.peak_reserved as f64 / peak_live(steps) as f64, stats.calls.total());
    });
    println!("{config:?} on {streams} streams: {measured:.3?}");
    measured
}

fn mean_of_traces(config: &str, streams: usize) -> f64 {
    let product: f64 = TRACES.iter().map(|steps| measure(config, streams, steps).0).product();
    product.powf(1.0 / TRACES.len() as f64)
}

#[test]
fn a_busy_stream_wastes_at_most_four_percent() {
    assert!(mean_of_traces("", 1) <= 1.04);
}

#[test]
fn four_busy_streams_waste_at_most_eight_percent() {
    assert!(mean_of_traces("", 4) <= 1.08);
}

#[test]
fn a_busy_stream_without_second_mappings_wastes_at_most_nine_percent() {
    assert!(mean_of_traces("alias=off", 1) <= 1.09);
}

#[test]
fn segments_on_a_busy_stream_stay_near_those_of_plain_calls() {
    for steps in &*TRACES {
        assert!(measure("vmm=off", 1, steps).0 <= 1.1 * measure("vmm=off", 0, steps).0);
    }
}

#[test]
fn each_trace_fits_in_five_percent_more_than_it_uses() {
    for (steps, streams) in TRACES.iter().flat_map(|steps| [(steps, 0), (steps, 1)]) {
        let limit = peak_live(steps) / 20 * 21;
        assert!(measure(&format!("limit={limit}"), streams, steps).0 <= 1.05);
    }
}

#[test]
fn small_blocks_between_large_ones_do_not_use_up_the_device() {
    let mut program = Program::default();
    let large: Vec<_> =
        (0..2000).map(|_| (program.take(32 * MIB), program.take(MIB / 4)).0).collect();
    program.give(large);
    (0..60).for_each(|_| _ = program.take(1024 * MIB));
    for streams in [0, 1] {
        assert!(measure("limit=80G", streams, &program.0).0 <= 1.03);
    }
}

#[test]
fn a_block_that_keeps_growing_costs_only_what_it_grows_by() {
    let mut program = Program::default();
    (2..3000)
        .fold(program.take(MIB), |old, step| (program.take(step * MIB), program.give([old])).0);
    for streams in [0, 1] {
        let (ratio, calls) = measure("", streams, &program.0);
        assert!(ratio <= 1.03 && calls <= 10_000);
    }
}

#[test]
fn sizes_that_never_repeat_cost_calls_by_the_pools_size_and_not_by_the_length_of_the_run() {
    let (mut program, mut queue, mut rng) =
        (Program::default(), VecDeque::new(), fastrand::Rng::with_seed(1));
    for _ in 0..50_000 {
        queue.push_back(program.take(rng.usize(8 * MIB..256 * MIB)));
        program.give(queue.drain(..queue.len().saturating_sub(64)));
    }
    for (config, streams) in [("", 0), ("", 1), ("alias=off", 0)] {
        let (ratio, calls) = measure(config, streams, &program.0);
        assert!(ratio <= 1.2 && calls <= 20_000);
    }
}

#[test]
fn slabs_that_few_blocks_survive_in_cost_no_more_on_a_stream() {
    let (mut program, mut rng) = (Program::default(), fastrand::Rng::with_seed(1));
    for size in (1..=32).map(|step| 512 * step) {
        let blocks: Vec<_> = (0..16 * MIB / size).map(|_| program.take(size)).collect();
        program.give(blocks.into_iter().filter(|_| rng.usize(..50) > 0));
    }
    assert!(measure("", 1, &program.0).0 <= measure("", 0, &program.0).0);
}

#[test]
fn what_fitted_once_fits_again() {
    for (seed, (config, streams)) in
        (0..20).flat_map(|it| [("vmm=off", 0), ("vmm=on", 1), ("vmm=off", 1)].map(|way| (it, way)))
    {
        let (mut program, mut live, mut rng) =
            (Program::default(), Vec::new(), fastrand::Rng::with_seed(seed));
        live.push(program.take(MIB));
        for _ in 0..300 {
            let most = 1 << rng.u32(12..27);
            live.push(program.take(rng.usize(1..most)));
            if rng.usize(..100) < 80 && live.len() > 20 {
                program.give([live.swap_remove(rng.usize(..live.len()))]);
            }
        }
        let mut limits = (peak_live(&program.0) / MIB..).step_by(2);
        let runs = limits.find_map(|limit| {
            let rig = Rig::new(&format!("{config};limit={limit}M"));
            let streams = busy_streams(&rig, streams);
            let run = || replay(&rig, &streams, &program.0);
            run().then(|| [run(), run()])
        });
        assert_eq!(runs, Some([true; 2]), "seed {seed} with {config:?} on {streams} streams");
    }
}
