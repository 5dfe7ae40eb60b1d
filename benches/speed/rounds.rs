//! The comparisons again, for a machine whose speed changes from second to second.
//!
//! The allocators take turns at single passes, and each one's best counts.

use std::time::Duration;

use usmpool::Defaults;

use crate::allocators::{Mimalloc, OnStream, Usmpool};
use crate::summary::{Sample, Summary};
use crate::umf::Umf;
use crate::workloads::Workload;
use crate::{EXPORTABLE, MIMALLOC, ON_STREAM, PLAIN, TUNED, UMF, UR};

const ROUNDS: usize = 15;

pub(crate) fn compare(summary: &mut Summary, group: &str, workload: &impl Workload) {
    let umf = Umf::new();
    let [ur, tuned] = [Defaults::Ur, Defaults::Tuned].map(Usmpool::on_untouchable_pages);
    take_turns(
        summary,
        group,
        workload.pairs(),
        &mut [
            (UMF, &mut workload.prepare(&umf)),
            (MIMALLOC, &mut workload.prepare(&Mimalloc)),
            (UR, &mut workload.prepare(&ur)),
            (TUNED, &mut workload.prepare(&tuned)),
        ],
    );
}

pub(crate) fn compare_sharing(summary: &mut Summary, group: &str, workload: &impl Workload) {
    let [plain, exportable] = [false, true].map(Usmpool::on_system);
    take_turns(
        summary,
        group,
        workload.pairs(),
        &mut [
            (PLAIN, &mut workload.prepare(&plain)),
            (EXPORTABLE, &mut workload.prepare(&exportable)),
        ],
    );
}

pub(crate) fn compare_streams(summary: &mut Summary, group: &str, workload: &impl Workload) {
    let (plain, on_stream) = (Usmpool::on_sim(""), OnStream::on_sim(""));
    take_turns(
        summary,
        group,
        workload.pairs(),
        &mut [
            (PLAIN, &mut workload.prepare(&plain)),
            (ON_STREAM, &mut workload.prepare(&on_stream)),
        ],
    );
}

/// An allocator's name, and what times its passes.
type Timer<'a> = (&'a str, &'a mut dyn FnMut(u64) -> Duration);

fn take_turns(summary: &mut Summary, group: &str, pairs: u64, timers: &mut [Timer<'_>]) {
    let mut best = vec![Duration::MAX; timers.len()];
    for _ in 0..ROUNDS {
        timers.iter_mut().zip(&mut best).for_each(|((_, time), best)| *best = time(1).min(*best));
    }
    for ((name, _), elapsed) in timers.iter().zip(best) {
        summary.record(group, name, &[Sample { pairs, elapsed, driver_calls: 0 }]);
    }
}
