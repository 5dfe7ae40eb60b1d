//! The comparison with the peers again, for a machine whose speed changes from second to second.
//!
//! The allocators take turns at single passes, and each one's best counts.

use std::time::Duration;

use usmpool::Defaults;

use crate::allocators::{Mimalloc, Usmpool};
use crate::summary::{Sample, Summary};
use crate::umf::Umf;
use crate::workloads::Workload;
use crate::{MIMALLOC, TUNED, UMF, UR};

const ROUNDS: usize = 15;

pub(crate) fn compare(summary: &mut Summary, group: &str, workload: &impl Workload) {
    let umf = Umf::new();
    let [ur, tuned] = [Defaults::Ur, Defaults::Tuned].map(Usmpool::on_untouchable_pages);
    let mut timers: [(_, &mut dyn FnMut(u64) -> Duration, _); 4] = [
        (UMF, &mut workload.prepare(&umf), Duration::MAX),
        (MIMALLOC, &mut workload.prepare(&Mimalloc), Duration::MAX),
        (UR, &mut workload.prepare(&ur), Duration::MAX),
        (TUNED, &mut workload.prepare(&tuned), Duration::MAX),
    ];
    for _ in 0..ROUNDS {
        timers.iter_mut().for_each(|(_, time, best)| *best = time(1).min(*best));
    }
    for (name, _, elapsed) in timers {
        summary.record(
            group,
            name,
            &[Sample { pairs: workload.pairs(), elapsed, driver_calls: 0 }],
        );
    }
}
