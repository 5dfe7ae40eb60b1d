//! Snapshots of a live pool.

use std::sync::atomic::{AtomicBool, Ordering};

use usmpool::StreamOrder;
use usmpool::pools::RunState::{self, Hole, Idle, Live, Pending};

use crate::*;

fn runs(pool: &UsmPool) -> Vec<(RunState, usize, usize)> {
    let ranges = pool.snapshot().pools.into_iter().flat_map(|pool| pool.ranges);
    ranges.flat_map(|range| range.runs).map(|run| (run.state, run.size, run.count)).collect()
}

#[test]
fn free_room_is_idle_where_it_covers_whole_granules() {
    on_default_sim("", |sim, pool| {
        let blocks = [MIB, 4 * MIB, MIB, MIB].map(|size| pool.alloc(DEVICE, size, 0).unwrap());
        free(pool, blocks[1]);
        let calls = sim.calls();
        let gap = (Hole, MIB, 1);
        assert_eq!(runs(pool), [(Live, MIB, 1), gap, (Idle, 2 * MIB, 1), gap, (Live, MIB, 2), gap]);
        assert_eq!(sim.calls(), calls);
    });
}

#[test]
fn a_block_behind_queued_work_is_pending() {
    for text in STRATEGIES {
        for size in [KIB, 4 * MIB] {
            on_default_sim(text, |sim, pool| {
                let stream = pool.context().create_stream(0, StreamOrder::InOrder).unwrap();
                sim.stall(stream.native_handle().unwrap()).unwrap();
                let ptr = pool.alloc_on(&stream, DEVICE, size, 0).unwrap();
                unsafe { stream.driver().unwrap().fill(ptr.address(), size, &[1]) }.unwrap();
                unsafe { pool.free_on(&stream, ptr) }.unwrap();
                let mut taken = runs(pool);
                sim.finish_all();
                taken.retain(|(state, ..)| matches!(state, Live | Pending));
                assert_eq!(taken, [(Pending, size, 1)], "{text}");
            });
        }
    }
}

#[test]
fn a_busy_pool_still_shows_its_steady_blocks() {
    for text in STRATEGIES {
        on_default_sim(text, |_, pool| {
            let (_steady, done) = (pool.alloc(DEVICE, 3 * MIB, 0).unwrap(), AtomicBool::new(false));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for round in 1..200 {
                        let blocks = [round * 64, round * KIB, 4 * MIB];
                        let blocks = blocks.map(|size| pool.alloc(DEVICE, size, 0).unwrap());
                        blocks.into_iter().for_each(|ptr| free(pool, ptr));
                        pool.trim(round % 2 * GIB).unwrap();
                    }
                    done.store(true, Ordering::Relaxed);
                });
                while !done.load(Ordering::Relaxed) {
                    assert!(runs(pool).contains(&(Live, 3 * MIB, 1)), "{text}");
                }
            });
        });
    }
}

#[cfg(feature = "serde")]
#[test]
fn it_is_stored_and_read_back() {
    use serde_json::{from_value, json, to_value};
    use usmpool::{AllocFlags, Snapshot};

    on_default_sim("", |_, pool| {
        let ptr = pool.alloc(DEVICE, 3 * MIB, 0).unwrap();
        pool.alloc_host(100, 0, AllocFlags::NONE.write_combined()).unwrap();
        let snapshot = pool.snapshot();
        let mut stored = to_value(&snapshot).unwrap();
        assert_eq!(from_value::<Snapshot>(stored.clone()).unwrap(), snapshot);
        assert_eq!(stored["pools"][0]["flags"], json!(["write_combined"]));
        let device = json!({
            "kind": "device", "device": 0, "flags": [],
            "used": 3 * MIB, "peak_used": 3 * MIB, "reserved": 4 * MIB, "peak_reserved": 4 * MIB,
            "ranges": [{"address": ptr.address(), "len": 4 * MIB, "origin": "granules", "runs": [
                {"state": "live", "size": 3 * MIB, "count": 1},
                {"state": "hole", "size": MIB, "count": 1},
            ]}],
        });
        assert_eq!(stored["pools"][1], device);

        stored["version"] = json!(Snapshot::VERSION + 1);
        assert!(from_value::<Snapshot>(stored).unwrap_err().to_string().contains("has version 2"));
    });
}
