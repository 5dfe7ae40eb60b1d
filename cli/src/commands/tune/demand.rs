//! What a trace asks of each kind of memory, which bounds the settings that are worth a try.

use std::collections::BTreeMap;

use usmpool::config::PoolKind;

use crate::loaded::{LoadedTrace, bytes_after};

#[derive(Clone, Copy, Default)]
pub(super) struct KindDemand {
    /// The largest request, or 0 if the trace does not use the kind.
    pub(super) largest: usize,
    /// The most bytes live at once on any one device.
    pub(super) peak: usize,
}

#[derive(Default)]
pub(super) struct Demand {
    /// In the order of [`PoolKind::ALL`].
    pub(super) kinds: [KindDemand; 4],
    /// The most bytes live at once on any one device, or on the host.
    pub(super) busiest_device: usize,
    pub(super) peak: usize,
}

impl Demand {
    pub(super) fn of(trace: &LoadedTrace) -> Self {
        let mut demand = Self { peak: trace.peak_live_bytes(), ..Self::default() };
        let mut live = BTreeMap::<Option<usize>, [usize; 4]>::new();
        for event in trace.events() {
            let kind = event.kind.unwrap_or(PoolKind::Device);
            let on_device =
                live.entry((kind != PoolKind::Host).then_some(event.device)).or_default();
            let (bytes, of_kind) =
                (&mut on_device[kind as usize], &mut demand.kinds[kind as usize]);
            *bytes = bytes_after(&event, *bytes);
            of_kind.peak = of_kind.peak.max(*bytes);
            of_kind.largest = of_kind.largest.max(event.size);
            let total = on_device.iter().fold(0, |sum, bytes| bytes.saturating_add(sum));
            demand.busiest_device = demand.busiest_device.max(total);
        }
        demand
    }
}
