//! What criterion's means do not show: growth with size and length, idle costs, and tail latency.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use usmpool::pools::pointer_map_bytes;
use usmpool::{Defaults, UsmPool};
use usmpool_benches::{Table, bundled_traces, trace_name};

use crate::allocators::{Allocator, Mimalloc, Usmpool};
use crate::umf::Umf;
use crate::workloads::{Action, Crowded, Plan, Sizes, Trace, Workload};

const SMALL: Sizes = Sizes(8, 4096);

pub(crate) fn run() -> anyhow::Result<()> {
    // First, while no peer carries what a million blocks have left behind.
    let latency = latency();
    print!("{}{}{}{latency}", live_blocks(), trace_length()?, idle());
    Ok(())
}

fn metadata(pool: &UsmPool) -> f64 {
    pool.stats().pools.iter().map(|(_, stats)| stats.metadata as f64).sum()
}

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut values = [(); 7].map(|()| measure());
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn ns_per_pair(workload: &impl Workload, allocator: &impl Allocator) -> f64 {
    let mut time = workload.prepare(allocator);
    median(|| time(1).as_nanos() as f64 / workload.pairs() as f64)
}

/// Two measurements of time and metadata, and how the second compares.
fn growth([(ns, bytes), (later_ns, later_bytes)]: [(f64, f64); 2]) -> [Option<String>; 6] {
    let ratio = |later: f64, first: f64| format!("{:.2}", later / first);
    let (time, size) = (|ns| format!("{ns:.1}"), |bytes: f64| format!("{:.0}", bytes / 1024.0));
    let times = [time(ns), time(later_ns), ratio(later_ns, ns)];
    let sizes = [size(bytes), size(later_bytes), ratio(later_bytes, bytes)];
    std::array::from_fn(|at| [&times, &sizes][at / 3].get(at % 3).cloned())
}

fn live_blocks() -> Table {
    let headings =
        ["ns, 100,000 live", "1,000,000", "Ratio", "Metadata KiB, 100,000", "1,000,000", "Ratio"];
    let mut table = Table::new("Replacing a random block", headings);
    for (label, resident) in
        [("8 B to 4 KiB", SMALL), ("20 to 100 KiB", Sizes(20 << 10, 100 << 10))]
    {
        let measure = |live| {
            let allocator = Usmpool::on_sim("");
            let ns = ns_per_pair(&Crowded { live, resident, action: Action::Churn }, &allocator);
            (ns, metadata(allocator.pool()))
        };
        table.row(label, growth([100_000, 1_000_000].map(measure)));
    }
    let peers: [(_, &dyn Fn(Crowded) -> f64); 2] = [
        ("8 B to 4 KiB on UMF", &|work| ns_per_pair(&work, &Umf::new())),
        ("8 B to 4 KiB on mimalloc", &|work| ns_per_pair(&work, &Mimalloc)),
    ];
    for (label, time) in peers {
        let measure = |live| (time(Crowded { live, resident: SMALL, action: Action::Churn }), 1.0);
        let mut cells = growth([100_000, 1_000_000].map(measure));
        cells[3..].fill(None);
        table.row(label, cells);
    }
    table
}

fn trace_length() -> anyhow::Result<Table> {
    let headings = ["ns, once", "Ten times", "Ratio", "Metadata KiB, once", "Ten times", "Ratio"];
    let mut table = Table::new("Trace, on a new pool", headings);
    for path in bundled_traces()? {
        let trace = Trace::read(&path, 1)?;
        let measure = |passes| {
            let mut bytes = 0.0;
            let ns = median(|| {
                let allocator = Usmpool::on_sim("");
                let elapsed = trace.prepare(&allocator)(passes);
                bytes = metadata(allocator.pool());
                elapsed.as_nanos() as f64 / (passes * trace.pairs()) as f64
            });
            (ns, bytes)
        };
        table.row(&format!("`{}`", trace_name(&path)), growth([1, 10].map(measure)));
    }
    Ok(table)
}

fn idle() -> Table {
    const COUNT: usize = 1000;
    let allocator = Usmpool::on_sim("");
    let mut table = Table::new("Beside 1,000 idle", ["Metadata KiB each", "ns for a pair"]);
    let pair = Crowded { live: 100, resident: SMALL, action: Action::Pair(512) };
    let mut row = |label, bytes: Option<f64>| {
        let each = bytes.map(|bytes| format!("{:.1}", bytes / 1024.0 / COUNT as f64));
        table.row(label, [each, Some(format!("{:.1}", ns_per_pair(&pair, &allocator)))]);
    };
    // SAFETY: the block is new.
    let touch = |it: &Usmpool| [512, 1 << 20].map(|size| unsafe { it.free(it.alloc(size)) });
    touch(&allocator);
    row("Nothing", None);

    let map_before = pointer_map_bytes();
    let pools: Vec<_> =
        (0..COUNT).map(|_| allocator.sibling()).inspect(|it| _ = touch(it)).collect();
    let own: f64 = pools.iter().map(|it| metadata(it.pool())).sum();
    row("Pools", Some(own + (pointer_map_bytes() - map_before) as f64));
    drop(pools);

    let (before, turn) = (metadata(allocator.pool()), Barrier::new(COUNT + 1));
    thread::scope(|scope| {
        (0..COUNT).for_each(|_| _ = scope.spawn(|| (touch(&allocator), turn.wait(), turn.wait())));
        turn.wait();
        row("Threads", Some(metadata(allocator.pool()) - before));
        turn.wait();
    });
    table
}

/// Times each pair of `mixed_4k` by itself.
fn latency() -> Table {
    const STEPS: usize = 1 << 21;
    const LIVE: usize = 10_000;
    fn percentiles(mut step: impl FnMut(usize, usize)) -> [Option<String>; 4] {
        let plan = Plan::new(0, STEPS, LIVE, SMALL);
        plan.steps().for_each(|(slot, size)| step(slot, size));
        let timed = |(slot, size)| {
            let start = Instant::now();
            step(slot, size);
            start.elapsed().as_nanos()
        };
        let mut times: Vec<_> = plan.steps().map(timed).collect();
        times.sort_unstable();
        [5000, 9900, 9990, 9999].map(|share| Some(times[STEPS * share / 10_000].to_string()))
    }
    fn of(allocator: impl Allocator) -> [Option<String>; 4] {
        let mut blocks: Vec<_> = (0..LIVE).map(|_| allocator.alloc(8)).collect();
        percentiles(|slot, size| {
            // SAFETY: the block is live, and is replaced at once.
            unsafe { allocator.free_by_pointer(blocks[slot]) };
            blocks[slot] = allocator.alloc(size);
        })
    }
    let mut table =
        Table::new("ns for one pair, with the clock's", ["p50", "p99", "p99.9", "p99.99"]);
    table.row("The clock alone", percentiles(|slot, _| _ = black_box(slot)));
    table.row("UMF", of(Umf::new()));
    table.row("mimalloc", of(Mimalloc));
    table.row("usmpool `ur`", of(Usmpool::on_untouchable_pages(Defaults::Ur)));
    table.row("usmpool `tuned`", of(Usmpool::on_untouchable_pages(Defaults::Tuned)));
    table
}
