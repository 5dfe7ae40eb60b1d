//! Replays traces on `sim`, and prints their footprint beside the peers' as Markdown.

mod peers;
mod plot;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use clap::Parser;
use usmpool::providers::sim::Sim;
use usmpool::replay::Replay;
use usmpool::trace::TraceReader;
use usmpool::{Config, Context, Defaults, Memory};
use usmpool_benches::{Table, bundled_traces, geometric_mean, trace_name};

/// Replays traces on the simulated device, and prints their footprint beside the peers'.
#[derive(Parser)]
struct Args {
    /// The trace files [default: those in benches/traces]
    traces: Vec<PathBuf>,
    /// Also writes a plot to this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

/// usmpool's configs, and then the peers in the order of `peers.csv`.
const ALLOCATORS: [&str; 8] = [
    "usmpool, busy stream",
    "usmpool, plain calls",
    "usmpool, vmm=off",
    "usmpool, ur defaults",
    "UMF, ur defaults",
    "UMF, pooling everything",
    "PyTorch (model)",
    "PyTorch, expandable (model)",
];
/// A string, its defaults, and the stream for events that have none.
type Setup = (&'static str, Defaults, Option<u64>);
const CONFIGS: [Setup; 4] = [
    ("", Defaults::Tuned, Some(0)),
    ("", Defaults::Tuned, None),
    ("vmm=off", Defaults::Tuned, None),
    ("", Defaults::Ur, None),
];

#[derive(Clone, Copy)]
struct Figure {
    /// Peak reserved bytes over peak live bytes.
    ratio: f64,
    allocations: u64,
    driver_time: Option<Duration>,
}

struct Row {
    label: String,
    figures: [Option<Figure>; ALLOCATORS.len()],
}

fn replay(path: &Path, (config, defaults, stream): Setup) -> anyhow::Result<Figure> {
    let config = Config::parse(config, defaults)?;
    let context = Context::with_devices(Arc::new(Sim::new()), &[0], config)?;
    let replay = Replay::new(context.default_pool(), Memory::device(0));
    let report = replay.run(TraceReader::open(path)?.with_default_stream(stream))?;
    let calls = report.stats.calls;
    Ok(Figure {
        ratio: report.footprint_ratio().context("the trace allocates nothing")?,
        allocations: calls.allocations(),
        driver_time: Some(calls.modelled_time()),
    })
}

fn measure(path: &Path) -> anyhow::Result<Row> {
    let label = trace_name(path);
    let mut figures = Vec::new();
    for config in CONFIGS {
        figures.push(replay(path, config).with_context(|| format!("replaying {label}"))?);
    }
    figures.extend(peers::figures(&label)?);
    Ok(Row { label, figures: std::array::from_fn(|column| figures.get(column).copied()) })
}

/// The geometric mean of the ratios, and the sums of the rest, for each column that has no gap.
fn overall(rows: &[Row]) -> Row {
    let figures = std::array::from_fn(|column| {
        let figures: Vec<_> = rows.iter().map(|row| row.figures[column]).collect::<Option<_>>()?;
        Some(Figure {
            ratio: geometric_mean(figures.iter().map(|figure| Some(figure.ratio)))?,
            allocations: figures.iter().map(|figure| figure.allocations).sum(),
            driver_time: figures.iter().map(|figure| figure.driver_time).sum(),
        })
    });
    Row { label: "all traces".into(), figures }
}

fn table(rows: &[Row], corner: &str, columns: usize, cell: fn(Figure) -> Option<String>) -> Table {
    let mut table = Table::new(corner, ALLOCATORS[..columns].iter().copied());
    for row in rows {
        table.row(&row.label, row.figures[..columns].iter().map(|figure| figure.and_then(cell)));
    }
    table
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let traces = if args.traces.is_empty() { bundled_traces()? } else { args.traces };
    let mut rows = traces.iter().map(|path| measure(path)).collect::<anyhow::Result<Vec<_>>>()?;
    rows.push(overall(&rows));

    println!("The last rows give the geometric mean of the ratios, and the sums of the rest.\n");
    let all = ALLOCATORS.len();
    let tables = [
        table(&rows, "Peak reserved ÷ peak live", all, |it| Some(format!("{:.3}", it.ratio))),
        table(&rows, "Driver allocations", all, |it| Some(it.allocations.to_string())),
        table(&rows, "Modelled driver time, ms", CONFIGS.len(), |it| {
            Some(format!("{:.1}", it.driver_time?.as_secs_f64() * 1e3))
        }),
    ];
    tables.iter().for_each(|table| print!("{table}"));
    if let Some(path) = args.plot {
        let svg = plot::Plot(&rows).to_string();
        fs::write(&path, svg).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
