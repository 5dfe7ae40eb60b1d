//! A replay that keeps its course over time, and the state of memory at its peak.

use usmpool::replay::{ReplayError, Report, Stepper};
use usmpool::trace::Event;
use usmpool::{Config, Memory, PoolSnapshot};

use crate::loaded::LoadedTrace;
use crate::testbed::Testbed;

/// About one for each pixel of a chart.
const MAX_SAMPLES: u64 = 800;

/// How one config fares on a trace. Its size does not grow with the number of events.
pub(super) struct Profile {
    /// The totals, with no time measured.
    pub(super) report: Report,
    /// Equally long intervals of the trace, at most `MAX_SAMPLES`.
    pub(super) samples: Vec<Sample>,
    /// The moment at which the most was reserved, and of several that with the most live bytes.
    /// After a `failure`, the moment of that.
    pub(super) peak: Moment,
    /// The allocation for which memory ran out. The replay ended there.
    pub(super) failure: Option<ReplayError>,
}

/// An interval of events. Bytes are those of all pools together.
#[derive(Default)]
pub(super) struct Sample {
    /// The events from the start of the trace to the end of the interval.
    pub(super) events: u64,
    /// The time from the trace's first timed event to the end of the interval, once there is one.
    pub(super) time_ns: Option<u64>,
    /// The most bytes live after any of its events, as they were asked for.
    pub(super) live: usize,
    /// The most bytes reserved after any of its events.
    pub(super) reserved: usize,
    /// The driver calls from the start of the trace to the end of the interval.
    pub(super) calls: u64,
}

/// The state of a replay between two events.
pub(super) struct Moment {
    /// The events before it.
    pub(super) events: u64,
    /// The bytes of the live blocks, as they were asked for.
    pub(super) live: usize,
    /// The pools that the trace has used, with the trace's device numbers.
    pub(super) pools: Vec<PoolSnapshot>,
}

impl Profile {
    /// Replays `trace` in a new pool, and then once more up to the peak. Events with no kind take
    /// device memory. `on_progress` is given the number of events since its last call, which add up
    /// to at most twice the trace's.
    pub(super) fn new(
        trace: &LoadedTrace,
        testbed: &Testbed,
        config: &Config,
        mut on_progress: impl FnMut(u64),
    ) -> Result<Self, ReplayError> {
        let interval = trace.len().div_ceil(MAX_SAMPLES);
        let start = || Stepper::new(testbed.context(config)?.default_pool(), Memory::device(0));
        let (mut run, mut clock, mut events) = (start()?, Clock::default(), 0_u64);
        let (mut samples, mut sample) = (Vec::<Sample>::new(), Sample::default());
        let (mut highest, mut peak_after, mut failure) = ((0, 0), 0, None);
        for event in trace.events() {
            match run.step(&event) {
                Ok(()) => events += 1,
                Err(error) if error.is_out_of_memory() => failure = Some(error),
                Err(error) => return Err(error),
            }
            clock.advance(&event);
            let (reserved, live) = (run.reserved_bytes(), run.live_bytes());
            if (reserved, live) > highest {
                (highest, peak_after) = ((reserved, live), events);
            }
            (sample.live, sample.reserved) = (sample.live.max(live), sample.reserved.max(reserved));
            if events.is_multiple_of(interval) || events == trace.len() || failure.is_some() {
                let (calls, time_ns) = (run.report()?.stats.calls.total(), clock.elapsed());
                on_progress(events - samples.last().map_or(0, |last| last.events));
                // A failure adds no event, so it may come just after the end of an interval.
                let earlier = samples.pop_if(|last| last.events == events).unwrap_or_default();
                sample.live = sample.live.max(earlier.live);
                sample.reserved = sample.reserved.max(earlier.reserved);
                samples.push(Sample { events, time_ns, calls, ..std::mem::take(&mut sample) });
            }
            if failure.is_some() {
                break;
            }
        }

        let report = run.report()?.clone();
        if failure.is_none() {
            // A real device may not have room for both pools.
            drop(run);
            (run, events) = (start()?, peak_after);
            for (count, event) in (1..=peak_after).zip(trace.events()) {
                run.step(&event)?;
                if count.is_multiple_of(interval) {
                    on_progress(interval);
                }
            }
        }
        let peak = Moment { events, live: run.live_bytes(), pools: run.snapshot() };
        Ok(Self { report, samples, peak, failure })
    }
}

/// The first and the latest time of a trace. Threads may log slightly out of order.
#[derive(Default)]
struct Clock(Option<(u64, u64)>);

impl Clock {
    fn advance(&mut self, event: &Event) {
        if let Some(time) = event.time_ns {
            let (_, latest) = self.0.get_or_insert((time, time));
            *latest = time.max(*latest);
        }
    }

    fn elapsed(&self) -> Option<u64> {
        self.0.map(|(first, latest)| latest - first)
    }
}
