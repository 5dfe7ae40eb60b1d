//! Searches for the configs that suit a trace, by replaying it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{anyhow, bail};
use usmpool::config::PoolKind;
use usmpool::replay::{Replay, ReplayError, Report};
use usmpool::{Defaults, Memory};

use super::demand::Demand;
use super::front::{Member, ParetoFront, Trial};
use super::search::{Candidate, Search};
use super::space::Space;
use crate::loaded::LoadedTrace;
use crate::output;
use crate::testbed::Testbed;

/// Trials are chosen this many at a time, so that the choice does not depend on the number of cores.
const BATCH: usize = 8;

pub(super) struct Tuner {
    /// Strings for [`Defaults::Ur`] use only what Unified Runtime itself reads.
    pub(super) defaults: Defaults,
    /// For each device, and for the host. On the tuned defaults the strings set it too.
    pub(super) limit: Option<usize>,
    /// The most configs to try.
    pub(super) trials: usize,
    /// Whether writable shared memory may be pooled.
    pub(super) pool_shared: bool,
}

/// What a search found.
pub(super) struct Tuning {
    /// Trials within the limit that no other beats in both bytes and calls, smallest first.
    pub(super) trade_off: Vec<Trial>,
    /// Of those, the one with the fewest calls. With no limit, it takes little more than the
    /// smallest, or at most what the defaults take.
    pub(super) choice: Trial,
    /// The unchanged defaults, unless they ran out of memory.
    pub(super) defaults: Option<Trial>,
    /// How many configs were tried.
    pub(super) trials: usize,
    /// Whether the trace has writable shared memory that was left unpooled.
    pub(super) left_shared_unpooled: bool,
}

fn nothing_fits(front: &ParetoFront) -> anyhow::Error {
    match front.smallest().map(|member| member.trial.peak_reserved) {
        Some(bytes) => {
            anyhow!("no config that was tried fits: the smallest takes {}", exact(bytes))
        }
        None => anyhow!("no config that was tried fits: each ran out of memory"),
    }
}

fn exact(bytes: usize) -> String {
    format!("{} ({bytes} bytes)", output::bytes(bytes))
}

impl Tuner {
    /// Runs the search, on several threads if `testbed` is simulated. `on_trial` is called after
    /// each config.
    pub(super) fn run(
        &self,
        trace: &LoadedTrace,
        testbed: &Testbed,
        on_trial: impl Fn() + Sync,
    ) -> anyhow::Result<Tuning> {
        let demand = Demand::of(trace);
        if let Some(limit) = self.limit.filter(|&limit| limit < demand.busiest_device) {
            let (limit, live) = (output::bytes(limit), exact(demand.busiest_device));
            bail!("no config can fit in {limit}: the live blocks alone take {live}");
        }
        let space = Space::new(&demand, self.defaults, self.limit, self.pool_shared);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let testbeds = testbed.replicas(cores.min(BATCH))?;

        let mut search = Search::new(&space, self.defaults, self.trials);
        let (mut front, mut defaults, mut trials) = (ParetoFront::default(), None::<Trial>, 0);
        loop {
            let allowed = match self.limit {
                Some(_) => usize::MAX,
                None => defaults.as_ref().map_or(0, |trial| trial.peak_reserved),
            };
            let choice = front.choice(allowed);
            let listed = choice.map(|choice| front.listed(choice)).unwrap_or_default();
            let by_weight: Vec<_> = choice.into_iter().chain(listed.iter().copied()).collect();
            let batch: Vec<_> =
                (0..BATCH).map_while(|_| search.propose(&front, &by_weight)).collect();
            if batch.is_empty() {
                let has_shared = demand.kinds[PoolKind::Shared as usize].largest > 0;
                return Ok(Tuning {
                    choice: choice.ok_or_else(|| nothing_fits(&front))?.trial.clone(),
                    trade_off: listed.iter().map(|member| member.trial.clone()).collect(),
                    defaults,
                    trials,
                    left_shared_unpooled: has_shared && !self.pool_shared,
                });
            }
            trials += batch.len();
            let outcomes = parallel_map(&batch, &testbeds, |candidate, testbed| {
                let outcome = self.try_config(trace, candidate, testbed, &front);
                on_trial();
                outcome
            });
            for member in outcomes.into_iter().filter_map(Result::transpose) {
                let member = member?;
                if member.point == space.defaults() {
                    defaults = Some(member.trial.clone());
                }
                front.offer(member);
            }
        }
    }

    /// `None` if the config runs out of memory, or falls behind `front` on the way.
    fn try_config(
        &self,
        trace: &LoadedTrace,
        candidate: &Candidate,
        testbed: &Testbed,
        front: &ParetoFront,
    ) -> Result<Option<Member>, ReplayError> {
        let is_dominated = Cell::new(false);
        let cost = |report: &Report| (report.stats.peak_reserved, report.stats.calls.total());
        let outcome = testbed.context(&candidate.config).and_then(|context| {
            Replay::new(context.default_pool(), Memory::device(0))
                .on_progress(|report| {
                    is_dominated.set(is_dominated.get() || front.prunes(cost(report)))
                })
                .run(trace.events().take_while(|_| !is_dominated.get()).map(Ok))
        });
        match outcome {
            Ok(report) if !is_dominated.get() => Ok(Some(Member {
                fits: self.fits(&report),
                point: candidate.point.clone(),
                changes: candidate.changes,
                trial: Trial {
                    string: candidate.string.clone(),
                    peak_reserved: report.stats.peak_reserved,
                    calls: report.stats.calls,
                },
            })),
            Err(error) if !error.is_out_of_memory() => Err(error),
            _ => Ok(None),
        }
    }

    fn fits(&self, report: &Report) -> bool {
        // On the tuned defaults, the pool has kept to the limit itself.
        let Some(limit) = self.limit.filter(|_| self.defaults == Defaults::Ur) else { return true };
        let mut by_device = BTreeMap::<_, usize>::new();
        for pool in &report.pools {
            *by_device.entry(pool.device).or_default() += pool.stats.peak_reserved;
        }
        by_device.values().all(|&bytes| bytes <= limit)
    }
}

/// Does `work` on each candidate, with a thread to a testbed. The outcomes keep their order.
fn parallel_map<T: Send + Sync>(
    batch: &[Candidate],
    testbeds: &[Testbed],
    work: impl Fn(&Candidate, &Testbed) -> T + Sync,
) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let outcomes: Vec<_> = batch.iter().map(|_| OnceLock::new()).collect();
    let worker = |testbed: &Testbed| {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(candidate) = batch.get(number) else { return };
            outcomes[number].get_or_init(|| work(candidate, testbed));
        }
    };
    thread::scope(|scope| {
        for testbed in &testbeds[1..] {
            // Without the thread, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, || worker(testbed));
        }
        worker(&testbeds[0]);
    });
    outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
}
