//! Seeded random schedules of stream-ordered work, under a happens-before checker.
//!
//! A schedule is a correct program, so any two unordered uses of a byte are the pool's doing.

mod graphs;
mod order;
mod owners;
mod program;
mod watched;

use std::sync::Arc;

use usmpool::providers::{Backend, DriverStream};
use usmpool::{Config, Defaults, Memory};

/// What a schedule can do to a driver.
pub trait Rig: Send + Sync {
    /// Holds back the work that is queued on a stream from now on.
    fn stall(&self, stream: &dyn DriverStream);

    /// Ends all stalls, those of dropped streams too.
    fn resume_all(&self);

    /// Called before memory goes back to the driver.
    fn before_free(&self) {}

    /// Called before a copy is queued.
    fn before_copy(&self, _dst: usize, _src: usize) {}

    /// Lets some work finish without telling the host.
    fn advance(&self, _stream: usize, _count: usize) {}

    /// Runs the queued work, where that does not happen by itself.
    fn finish(&self) {}

    /// Makes the `nth` next call fail with a passing error.
    fn inject(&self, _nth: usize) {}

    /// Calls off the failures that are still to come.
    fn stop_failing(&self) {}

    /// Captures what `work` queues on a stream of `device`, unless the driver has no graphs.
    fn capture(&self, _device: usize, _stream: usize, _work: &mut dyn FnMut()) -> Option<Graph> {
        None
    }
}

/// Launches a captured graph on a stream of its device. Dropping it destroys the graph.
pub type Graph = Box<dyn Fn(usize)>;

/// A way of being wrong, for showing that the checker notices. Only `sim` survives these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A free on a stream is a plain free.
    FreesAtOnce,
    /// Other streams' uses are not recorded.
    ForgetsUses,
    /// The waits that the pool inserts never reach the driver.
    SkipsWaits,
    /// The pool takes any event for complete.
    IgnoresPolls,
    /// An owner that has lent its address is freed as any other.
    ForgetsLoans,
    /// Only the first device is waited for.
    WaitsForOneDevice,
    /// The host side of a queued copy is no use of its block.
    ForgetsHostSide,
    /// A capture with no scope is not noticed.
    IgnoresCaptures,
    /// A dropped scope's blocks do not wait for its launches.
    ForgetsLaunches,
    /// Where a new granule belongs, one that is in use is mapped again.
    SharesGranules,
}

/// One run.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Decides every step.
    pub seed: u64,
    /// How many steps there are.
    pub steps: usize,
    /// The pool's config.
    pub config: Config,
    /// What is allocated.
    pub memory: Memory,
    /// How the pool is made wrong.
    pub flaw: Option<Flaw>,
}

/// What a run saw.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Pairs of unordered uses, or of live blocks, that share a byte. The run ends at the first step that has one.
    pub races: Vec<String>,
    /// Uses that followed another stream's unfinished use of the same bytes.
    pub handovers: usize,
    /// Waits that the pool queued.
    pub inserted_waits: usize,
    /// Owners that were dropped with a kernel queued on their address.
    pub loans: usize,
    /// Launches of graphs.
    pub launches: usize,
}

/// Each strategy, with and without a limit that the schedules often reach.
const CONFIGS: [(&str, Defaults); 8] = [
    ("", Defaults::Tuned),
    ("vmm=off", Defaults::Tuned),
    ("", Defaults::Ur),
    ("vmm=on;limit=24M", Defaults::Tuned),
    ("vmm=off;limit=24M", Defaults::Tuned),
    ("limit=24M", Defaults::Ur),
    ("1;4M;1M", Defaults::Tuned),
    ("0", Defaults::Tuned),
];

impl Schedule {
    /// The schedule with this number. Sixteen in a row cover every config, on two kinds of memory.
    pub fn numbered(seed: u64, steps: usize) -> Self {
        let (text, defaults) = CONFIGS[seed as usize % CONFIGS.len()];
        let config = Config::parse(text, defaults).expect("a valid config");
        let memory = if seed % 16 < 8 { Memory::device(0) } else { Memory::host() };
        Self { seed, steps, config, memory, flaw: None }
    }

    /// Runs it in a new context. Unless there is a race, the pool has to end with nothing.
    pub fn run(&self, backend: Arc<dyn Backend>, rig: Arc<dyn Rig>) -> Findings {
        program::run(self, backend, rig)
    }
}

/// Runs the schedules with these numbers. None may have a race, and together they have to reach
/// reuse across streams. `set_up` gives each its back end.
pub fn assert_no_races(
    seeds: std::ops::Range<u64>,
    steps: usize,
    mut set_up: impl FnMut(u64) -> (Arc<dyn Backend>, Arc<dyn Rig>),
) {
    let (mut handovers, mut inserted_waits) = (0, 0);
    for seed in seeds {
        println!("schedule {seed}");
        let (backend, rig) = set_up(seed);
        let findings = Schedule::numbered(seed, steps).run(backend, rig);
        assert_eq!(findings.races, [""; 0], "schedule {seed}");
        assert!(findings.loans > 0, "schedule {seed}");
        handovers += findings.handovers;
        inserted_waits += findings.inserted_waits;
    }
    println!("{inserted_waits} inserted waits, {handovers} handovers");
    assert!(inserted_waits > 0 && handovers > inserted_waits);
}
