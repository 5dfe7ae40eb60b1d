//! The recorded figures of other allocators.

use crate::Figure;

const PEERS: &str = include_str!("../peers.csv");

/// One for each peer, or none if the trace is not known.
pub(crate) fn figures(trace: &str) -> anyhow::Result<Vec<Figure>> {
    let row = PEERS.lines().skip_while(|line| line.starts_with('#')).skip(1);
    let row = row.filter_map(|line| line.split_once(',')).find(|(name, _)| *name == trace);
    let cells: Vec<_> = row.iter().flat_map(|(_, cells)| cells.split(',')).collect();
    let figure = |[ratio, allocations]: &[&str; 2]| {
        Ok(Figure { ratio: ratio.parse()?, allocations: allocations.parse()?, driver_time: None })
    };
    cells.as_chunks().0.iter().map(figure).collect()
}

#[cfg(test)]
mod tests {
    use usmpool_benches::{bundled_traces, trace_name};

    use crate::{ALLOCATORS, CONFIGS};

    #[test]
    fn every_bundled_trace_has_every_peer() {
        let counts = bundled_traces().unwrap().into_iter();
        let counts = counts.map(|path| super::figures(&trace_name(&path)).unwrap().len());
        assert_eq!(counts.collect::<Vec<_>>(), [ALLOCATORS.len() - CONFIGS.len(); 6]);
        assert!(super::figures("trace").unwrap().is_empty());
    }
}
