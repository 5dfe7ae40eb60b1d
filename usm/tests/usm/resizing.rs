//! What each way to resize keeps, and what it costs.

use usmpool::{BufferPair, DeviceBuffer};

use crate::*;

#[test]
fn a_discarding_resize_does_not_double_the_peak() {
    for text in STRATEGIES {
        on_default_sim(text, |sim, pool| {
            let mut buffer = DeviceBuffer::filled(pool, 0, 12 * MIB, 1_u8).unwrap();
            buffer.resize_discarding(16 * MIB).unwrap();
            assert_eq!(sim.outstanding().peak_bytes, 16 * MIB, "{text}");
            let mut start = [1; 100];
            buffer.read(0, &mut start).unwrap();
            assert_eq!((buffer.len(), start), (16 * MIB, [0; 100]));
        });
    }
}

#[test]
fn after_a_failed_resize_the_contents_are_kept_or_the_buffer_is_empty() {
    on_both(config("limit=8M"), |pool| {
        let mut buffer = DeviceBuffer::from_slice(pool, 0, &sample(4 * MIB)).unwrap();
        let ptr = buffer.ptr();
        assert!(buffer.resize(6 * MIB).unwrap_err().is_out_of_memory());
        assert!(buffer.ptr() == ptr && buffer.to_vec().unwrap() == sample(4 * MIB));

        assert!(buffer.resize_discarding(10 * MIB).unwrap_err().is_out_of_memory());
        assert_eq!((buffer.len(), buffer.ptr().address(), pool.stats().used()), (0, 0, 0));
        buffer.resize(2).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [0, 0]);
    });
}

#[test]
fn the_sides_of_a_pair_resize_together_or_not_at_all() {
    for text in ["host:limit=8M", "device:limit=8M"] {
        on_both(config(text), |pool| {
            let mut pair = BufferPair::from_slice(pool, 0, &[1_u8, 2]).unwrap();
            pair.host_mut()[0] = 9;
            pair.resize(3).unwrap();
            assert!(pair.resize(10 * MIB).unwrap_err().is_out_of_memory());
            assert_eq!(
                (pair.host(), &*pair.device().to_vec().unwrap()),
                (&[9, 2, 0][..], &[1, 2, 0][..])
            );

            pair.resize_discarding(8 * MIB).unwrap();
            assert_eq!((pair.len(), pair.device().len(), pair.host()[0]), (8 * MIB, 8 * MIB, 0));
            assert!(pair.resize_discarding(10 * MIB).unwrap_err().is_out_of_memory());
            assert!(pair.is_empty() && pair.device().is_empty() && pool.stats().used() == 0);
        });
    }
}

#[test]
fn realloc_moves_the_guard_zones_and_keeps_the_contents_of_an_overrun_block() {
    on_default_sim("guard=on", |_, pool| unsafe {
        let old = pool.alloc(HOST, 100, 0).unwrap();
        std::ptr::with_exposed_provenance_mut::<u8>(old.address()).write_bytes(7, 101);
        let new = pool.realloc(old, 60, 0).unwrap();
        assert_eq!(pool.context().pointer_info(new).unwrap().size, 60);
        let mut contents = [0; 60];
        pool.context().read(&mut contents, new).unwrap();
        assert_eq!(contents, [7; 60]);
        pool.free(new).unwrap();
    });
}
