//! What the page's script is given.

use serde::Serialize;
use usmpool::Config;
use usmpool::trace::Skipped;

use super::map::{self, PoolMap};
use super::profile::Profile;
use crate::loaded::LoadedTrace;
use crate::output;

#[derive(Serialize)]
pub(super) struct PageData {
    version: &'static str,
    trace: String,
    device: String,
    events: u64,
    peak_live: usize,
    skipped: String,
    /// Each bin's upper bound, allocations and bytes at the peak.
    sizes: Vec<(usize, u64, usize)>,
    pub(super) configs: Vec<ConfigData>,
}

#[derive(Serialize)]
pub(super) struct ConfigData {
    name: String,
    string: String,
    failure: Option<String>,
    peak_reserved: usize,
    calls: serde_json::Map<String, serde_json::Value>,
    total_calls: u64,
    modelled_time_us: u128,
    /// Each sample's events, time, live bytes, reserved bytes and calls.
    samples: Vec<(u64, Option<u64>, usize, usize, u64)>,
    peak: PeakData,
}

#[derive(Serialize)]
struct PeakData {
    events: u64,
    live: usize,
    pools: Vec<PoolMap>,
}

impl PageData {
    pub(super) fn new(name: String, device: String, trace: &LoadedTrace, skipped: Skipped) -> Self {
        let sizes = trace.sizes().into_iter();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            trace: name,
            device,
            events: trace.len(),
            peak_live: trace.peak_live_bytes(),
            skipped: skipped.to_string(),
            sizes: sizes.map(|bin| (bin.up_to, bin.allocations, bin.bytes_at_peak)).collect(),
            configs: Vec::new(),
        }
    }
}

impl ConfigData {
    pub(super) fn new(name: String, config: &Config, profile: &Profile) -> Self {
        let Profile { report, samples, peak, failure } = profile;
        let calls = &report.stats.calls;
        let at_once = samples.iter().map(|sample| sample.reserved).max().unwrap_or(0);
        Self {
            name,
            string: config.to_string(),
            failure: failure.as_ref().map(ToString::to_string),
            // Several pools may peak at different moments, so the sum of their peaks would not do.
            peak_reserved: if report.pools.len() > 1 {
                at_once
            } else {
                report.stats.peak_reserved
            },
            calls: output::calls_json(calls),
            total_calls: calls.total(),
            modelled_time_us: calls.modelled_time().as_micros(),
            samples: Vec::from_iter(
                samples.iter().map(|it| (it.events, it.time_ns, it.live, it.reserved, it.calls)),
            ),
            peak: PeakData { events: peak.events, live: peak.live, pools: map::of(&peak.pools) },
        }
    }

    pub(super) fn summary(&self) -> String {
        let Self { name, total_calls, .. } = self;
        match &self.failure {
            Some(failure) => format!("{name}: ran out of memory at {failure}"),
            None => {
                let peak = output::bytes(self.peak_reserved);
                format!("{name}: peak reserved {peak}, driver calls {total_calls}")
            }
        }
    }
}
