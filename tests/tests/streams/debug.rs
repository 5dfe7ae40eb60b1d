//! Debug mode, where a block's work is still queued when it is freed.

use crate::*;

const CONFIGS: [(&str, usize); 3] =
    [("debug=on", 1000), ("debug=on;quarantine=off", 4 * MIB), ("0;guard=64", 1000)];

#[test]
fn a_kernel_that_overruns_is_found_once_it_has_run() {
    on_each(CONFIGS, |rig, size| {
        let stream = rig.stalled_stream();
        let ptr = rig.alloc_on(&stream, size);
        kernel(&stream, ptr, size + 1, 1);
        rig.free_on(&stream, ptr);
        assert_ne!(rig.use_once(&stream, size), ptr);
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().of(DEVICE).faults, 0);
        rig.sim.resume(handle(&stream)).unwrap();
        stream.synchronize().unwrap();
        rig.assert_trim_leaves_nothing();
        assert_eq!(rig.pool.stats().of(DEVICE).faults, 1);
    });
}

#[test]
fn correct_use_of_streams_is_no_fault() {
    on_each(CONFIGS, |rig, size| {
        let streams = [rig.stream(), rig.stream()];
        for round in 0..20 {
            let (own, other) = (&streams[round % 2], &streams[1 - round % 2]);
            rig.use_once(own, size);
            let ptr = rig.pool.alloc(DEVICE, size, 0).unwrap();
            other.record_use(ptr).unwrap();
            kernel(other, ptr, size, 2);
            unsafe { rig.pool.free(ptr) }.unwrap();
        }
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        rig.assert_trim_leaves_nothing();
        assert_eq!(rig.pool.stats().of(DEVICE).faults, 0);
    });
}
