//! Shrinks a snapshot to what a screen can show, and loses no byte of it.

use serde::Serialize;
use usmpool::PoolSnapshot;
use usmpool::pools::RunState;

/// Runs below this fraction of all memory are merged with their neighbours. That leaves at most
/// twice as many cells, and one more for each pool.
const RESOLUTION: usize = 1536;

/// Adjacent memory: for each state in it, the bytes and the number of pieces.
type Cell = Vec<(RunState, usize, usize)>;

#[derive(Serialize)]
pub(super) struct PoolMap {
    name: String,
    /// In address order.
    cells: Vec<Cell>,
}

pub(super) fn of(pools: &[PoolSnapshot]) -> Vec<PoolMap> {
    let total: usize = pools.iter().flat_map(|pool| &pool.ranges).map(|range| range.len).sum();
    let map = |pool: &PoolSnapshot| PoolMap {
        name: crate::output::pool_name(pool.kind, pool.device),
        cells: cells(pool, total.div_ceil(RESOLUTION)),
    };
    pools.iter().map(map).collect()
}

fn cells(pool: &PoolSnapshot, min_bytes: usize) -> Vec<Cell> {
    let (mut cells, mut cell, mut filled) = (Vec::new(), Cell::new(), 0);
    for run in pool.ranges.iter().flat_map(|range| &range.runs) {
        if filled >= min_bytes || filled > 0 && run.bytes() >= min_bytes {
            cells.push(std::mem::take(&mut cell));
            filled = 0;
        }
        match cell.iter_mut().find(|(state, ..)| *state == run.state) {
            Some((_, bytes, count)) => {
                (*bytes, *count) = (*bytes + run.bytes(), *count + run.count)
            }
            None => cell.push((run.state, run.bytes(), run.count)),
        }
        filled += run.bytes();
    }
    cells.extend((filled > 0).then_some(cell));
    cells
}
