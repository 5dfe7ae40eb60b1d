//! The `umfCtl*` nodes of the built-in pools.

#![forbid(unsafe_code)]

use usmpool_pools::ClassStats;

use super::builtin::BuiltinPool;
use super::params::{BuiltinParams, PoolType};
use crate::abi::{self, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED};
use crate::boundary::Result;
use crate::ctl::query::{Query, split};

/// A bucket's statistic: its name, the trace level from which UMF keeps it, and its value.
type Counter = (&'static str, i32, fn(&ClassStats) -> usize);

const COUNTERS: &[Counter] = &[
    ("alloc_num", 2, |class| class.allocations as usize),
    ("alloc_pool_num", 2, |class| class.allocations.saturating_sub(class.slabs_created) as usize),
    ("free_num", 2, |class| (class.allocations as usize).saturating_sub(class.live)),
    ("curr_slabs_in_use", 1, |class| class.slabs - class.empty_slabs),
    ("curr_slabs_in_pool", 1, |class| class.empty_slabs),
    ("max_slabs_in_use", 1, |class| class.peak_slabs_in_use),
    ("max_slabs_in_pool", 1, |class| class.peak_empty_slabs),
];

pub(super) fn answer(pool: &BuiltinPool, path: &str, query: &Query) -> Result {
    let (first, rest) = split(path);
    let first = query.name(first)?;
    // A wildcard straight after `buckets` is an index.
    let rest = if first == "buckets" { rest.into() } else { query.spelled_out(rest)? };
    match (first.as_str(), rest.as_str()) {
        ("stats", "alloc_count") => query.answer(pool.stats().live_blocks),
        _ if pool.pool_type() != PoolType::Disjoint => Err(INVALID_CTL_PATH),
        ("params", name) => parameter(pool.params(), name, query),
        ("stats", name @ ("used_memory" | "reserved_memory")) => {
            let (used, reserved) = pooled_bytes(pool);
            query.answer(if name == "used_memory" { used } else { reserved })
        }
        ("stats", name) => counter(pool, name, |_| true, query),
        ("buckets", "count") => query.answer(bucket_sizes(pool.params()).len()),
        ("buckets", rest) => bucket(pool, rest, query),
        _ => Err(INVALID_CTL_PATH),
    }
}

fn parameter(params: &BuiltinParams, name: &str, query: &Query) -> Result {
    let size = match name {
        "slab_min_size" => Some(params.slab_min_size),
        "max_poolable_size" => Some(params.max_poolable_size),
        "capacity" => Some(params.capacity),
        "min_bucket_size" => Some(params.min_bucket_size),
        "pool_trace" => None,
        _ => return Err(INVALID_CTL_PATH),
    };
    match size {
        // A pool's parameters are fixed once it is created.
        _ if query.kind() == abi::QUERY_WRITE => Err(NOT_SUPPORTED),
        Some(size) => query.answer(size),
        None => query.answer(params.trace),
    }
}

/// The used and the reserved bytes. UMF counts only slabs, which would miss the large blocks.
fn pooled_bytes(pool: &BuiltinPool) -> (usize, usize) {
    let stats = pool.stats();
    if pool.has_large_blocks() {
        return (stats.used, stats.reserved);
    }
    stats.classes.iter().fold((0, 0), |(used, reserved), class| {
        let slab = class.size.max(pool.params().slab_min_size);
        (used + class.live * class.size, reserved + class.slabs * slab)
    })
}

/// UMF lists buckets up to 2 GiB, whatever is pooled: powers of two and their midpoints.
fn bucket_sizes(params: &BuiltinParams) -> Vec<usize> {
    const LAST: u32 = 31;
    let unit = params.min_bucket_size.max(8);
    let sizes = (unit.ilog2()..LAST).flat_map(|power| [2, 3].map(|halves| halves << (power - 1)));
    sizes.filter(|size| size % unit == 0).chain([unit.max(1 << LAST)]).collect()
}

fn bucket(pool: &BuiltinPool, path: &str, query: &Query) -> Result {
    let (index, rest) = split(path);
    let (index, sizes) = (query.index(index).ok_or(INVALID_CTL_PATH)?, bucket_sizes(pool.params()));
    let size = *sizes.get(index).ok_or(INVALID_ARGUMENT)?;
    let smaller = index.checked_sub(1).map_or(0, |below| sizes[below]);
    match split(&query.spelled_out(rest)?) {
        ("size", "") => query.answer(size),
        ("stats", name) => counter(pool, name, |it| smaller < it.size && it.size <= size, query),
        _ => Err(INVALID_CTL_PATH),
    }
}

fn counter(
    pool: &BuiltinPool,
    name: &str,
    counts: impl Fn(&&ClassStats) -> bool,
    query: &Query,
) -> Result {
    let (_, level, value) = COUNTERS.iter().find(|it| it.0 == name).ok_or(INVALID_CTL_PATH)?;
    if query.kind() == abi::QUERY_READ && pool.params().trace < *level {
        return Err(NOT_SUPPORTED);
    }
    query.answer(pool.stats().classes.iter().filter(counts).map(value).sum::<usize>())
}
