//! The footprint of real traces on streams. All figures are counts, so they are exact.

use std::path::Path;

use usmpool::trace::{Event, Op, TraceReader};

use crate::*;

const TRACES: [&str; 6] =
    ["gpt2_train", "distilgpt2_generate", "bert_infer", "gnn_train", "t5_generate", "scipy_solver"];

/// Peak reserved bytes, with the blocks dealt out to `streams` streams, or to none. Each stream
/// finishes its work every `lag` events, and not before.
fn peak(events: &[Event], streams: usize, lag: usize) -> f64 {
    let rig = Rig::new("");
    let streams: Vec<_> = (0..streams).map(|_| rig.stalled_stream()).collect();
    let mut slots = vec![UsmPtr::from_address(0); events.len()];
    for (number, event) in events.iter().enumerate() {
        let slot = &mut slots[event.slot];
        match (event.op, streams.get(event.id as usize % streams.len().max(1))) {
            (Op::Alloc, Some(stream)) => *slot = rig.alloc_on(stream, event.size),
            (Op::Free, Some(stream)) => rig.free_on(stream, *slot),
            (Op::Alloc, None) => *slot = rig.pool.alloc(DEVICE, event.size, 0).unwrap(),
            (Op::Free, None) => unsafe { rig.pool.free(*slot) }.unwrap(),
            (op, _) => panic!("unexpected {op:?}"),
        }
        if number % lag == 0 {
            rig.sim.finish_all();
            streams.iter().filter(|_| lag > 1).for_each(|it| rig.sim.stall(handle(it)).unwrap());
        }
    }
    rig.sim.finish_all();
    rig.pool.stats().of(DEVICE).peak_reserved as f64
}

#[test]
fn streams_cost_little_memory() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/traces");
    let read = |name| TraceReader::open(folder.join(format!("{name}.csv.xz"))).unwrap();
    let traces: [Vec<_>; 6] = TRACES.map(|name| read(name).map(Result::unwrap).collect());
    let plain = traces.each_ref().map(|events| peak(events, 0, usize::MAX));
    for (streams, lag, most) in [(1, 1, 1.1), (1, 200, 1.2), (4, 200, 1.3)] {
        let ratio = |(events, plain): (&Vec<_>, _)| peak(events, streams, lag) / plain;
        let ratios: Vec<_> = traces.iter().zip(plain).map(ratio).collect();
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        println!("{streams} streams, lag {lag}: {mean:.2} of {ratios:.2?}");
        assert!(mean <= most);
    }
}
