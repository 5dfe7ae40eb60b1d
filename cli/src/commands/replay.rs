//! `usmpool replay`: runs a trace through a pool.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, anyhow};
use serde::Serialize;
use usmpool::pools::ProviderCalls;
use usmpool::replay::{Replay, ReplayError, Report};
use usmpool::trace::TraceReader;
use usmpool::{Config, Memory, MemoryKind};

use crate::options::{self, DefaultsName, Device, Target};
use crate::output::{self, Table};
use crate::progress;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// CSV with the columns op, id and size: plain, xz or gzip, or - for standard input
    trace: PathBuf,
    #[command(flatten)]
    target: Target,
    /// The kind of memory
    #[arg(long, value_enum, default_value = "device")]
    kind: Kind,
    /// The defaults that the config string is applied on top of [default: tuned]
    #[arg(long, value_enum)]
    defaults: Option<DefaultsName>,
    /// The config string [default: from the environment]
    #[arg(long, value_name = "STRING", allow_hyphen_values = true)]
    #[arg(value_parser = options::config_string)]
    config: Option<String>,
    /// Tag every 4 KiB of each block, and check the tags before the free
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Device,
    Shared,
    Host,
}

impl From<Kind> for MemoryKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Device => Self::Device,
            Kind::Shared => Self::Shared,
            Kind::Host => Self::Host,
        }
    }
}

impl Args {
    fn config(&self) -> anyhow::Result<Config> {
        const VARIABLE: &str = "USMPOOL_CONFIG";
        match (&self.config, self.defaults) {
            (Some(text), defaults) => Ok(Config::parse(text, defaults.unwrap_or_default().into())?),
            (None, Some(defaults)) => {
                let text = env::var_os(VARIABLE).unwrap_or_default();
                Config::parse(&text.to_string_lossy(), defaults.into()).context(VARIABLE)
            }
            (None, None) => Ok(Config::from_env()?),
        }
    }
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let (config, kind) = (args.config()?, args.kind.into());
    let trace = TraceReader::open(&args.trace)?;
    let device = args.target.open()?;
    let context = device.context(config.clone()).with_context(|| device.to_string())?;

    let bar = progress::events(count_events(&args.trace));
    let outcome = Replay::new(context.default_pool(), Memory::of_kind(kind, 0))
        .verify(args.verify)
        .on_progress(|report| bar.set_position(report.events))
        .run(trace);
    drop(bar);
    let report = outcome.map_err(|error| match error {
        ReplayError::Trace(error) => anyhow!(error),
        error => anyhow!(error).context(format!("replaying {} on {device}", args.trace.display())),
    })?;

    let summary = Summary { device, kind, config, report, resident: peak_resident_bytes() };
    if args.json { output::json(&summary.json()) } else { output::line(summary.table()) }
}

/// Reads a file once more, to give the bar a length. A compressed trace is read in such large
/// pieces that the position in it would not do.
fn count_events(path: &Path) -> Option<u64> {
    if !io::stderr().is_terminal() || path.as_os_str() == "-" || !path.is_file() {
        return None;
    }
    let _spinner = progress::spinner("counting events");
    Some(TraceReader::open(path).ok()?.take_while(Result::is_ok).count() as u64)
}

/// Unlike `getrusage`, this leaves out what the parent process had before `exec`.
fn peak_resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    value.strip_suffix("kB")?.trim().parse::<usize>().ok()?.checked_mul(1024)
}

struct Summary {
    device: Device,
    kind: MemoryKind,
    config: Config,
    report: Report,
    resident: Option<usize>,
}

fn calls_by_type(calls: &ProviderCalls) -> [(&'static str, u64); 8] {
    [
        ("alloc", calls.alloc),
        ("free", calls.free),
        ("reserve", calls.reserve),
        ("unreserve", calls.unreserve),
        ("create", calls.create),
        ("map", calls.map),
        ("unmap", calls.unmap),
        ("release", calls.release),
    ]
}

impl Summary {
    fn table(&self) -> Table {
        let Self { report, .. } = self;
        let (stats, calls) = (&report.stats, &report.stats.calls);
        let mut table = Table::default();
        let mut row = |label, value: String| table.row(label, [value]);
        row("back end", self.device.to_string());
        row("kind", self.kind.to_string());
        row("events", report.events.to_string());
        row("allocations", report.allocations.to_string());
        row("peak live", output::bytes(report.peak_live_bytes));
        let ratio = report.footprint_ratio().map(|ratio| format!(" ({ratio:.3} x peak live)"));
        row("peak reserved", output::bytes(stats.peak_reserved) + &ratio.unwrap_or_default());
        row("driver allocations", calls.allocations().to_string());
        let made = calls_by_type(calls).into_iter().filter(|(_, count)| *count > 0);
        let made: Vec<_> = made.map(|(name, count)| format!("{count} {name}")).collect();
        row("driver calls", if made.is_empty() { "none".into() } else { made.join(", ") });
        row("modelled driver time", format!("{:.1?}", calls.modelled_time()));
        let [metadata, map] =
            [report.peak_metadata_bytes, report.pointer_map_bytes].map(output::bytes);
        row("metadata", format!("{metadata} (pointer map {map})"));
        if let Some(resident) = self.resident {
            row("peak resident", output::bytes(resident));
        }
        if let Some(ns) = report.ns_per_event() {
            let note = if report.verified { " (with writing and checking tags)" } else { "" };
            row("time per event", format!("{ns:.1} ns{note}"));
        }
        if report.verified {
            row("verified", "every tag was intact".into());
        }
        table
    }

    fn json(&self) -> ReplayJson<'_> {
        let Self { report, device, .. } = self;
        let calls = &report.stats.calls;
        let by_type = calls_by_type(calls).map(|(name, count)| (name.to_owned(), count.into()));
        ReplayJson {
            backend: device.backend.name(),
            device: device.number,
            device_name: device.name(),
            kind: self.kind.to_string(),
            config: self.config.to_string(),
            verified: report.verified,
            events: report.events,
            allocations: report.allocations,
            peak_live_bytes: report.peak_live_bytes,
            peak_reserved_bytes: report.stats.peak_reserved,
            provider_allocations: calls.allocations(),
            provider_calls: by_type.into_iter().collect(),
            modelled_driver_time_us: calls.modelled_time().as_micros(),
            metadata_bytes: report.peak_metadata_bytes,
            pointer_map_bytes: report.pointer_map_bytes,
            peak_resident_bytes: self.resident,
            ns_per_event: report.ns_per_event(),
        }
    }
}

/// Scripts depend on these names.
#[derive(Serialize)]
struct ReplayJson<'a> {
    backend: &'a str,
    device: usize,
    device_name: &'a str,
    kind: String,
    config: String,
    verified: bool,
    events: u64,
    allocations: u64,
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
    provider_allocations: u64,
    provider_calls: serde_json::Map<String, serde_json::Value>,
    modelled_driver_time_us: u128,
    metadata_bytes: usize,
    pointer_map_bytes: usize,
    peak_resident_bytes: Option<usize>,
    ns_per_event: Option<f64>,
}
