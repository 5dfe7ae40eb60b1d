//! Creating, reading and writing typed buffers.

use std::ops::Bound;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use usmpool::buffer::{Device, Host, Kind, Shared};
use usmpool::providers::sim::Call;
use usmpool::{
    Advice, AllocFlags, Buffer, BufferPair, DeviceBuffer, Error, HostBuffer, Placement, Pod,
    SharedBuffer,
};

use crate::*;

/// Calls a generic function for each kind of buffer, on both back ends.
macro_rules! for_each_kind {
    ($check:ident) => {
        on_both(config("1"), |pool| {
            $check::<Device>(pool, DEVICE);
            $check::<Shared>(pool, SHARED);
            $check::<Host>(pool, HOST);
        })
    };
}

#[test]
fn a_new_buffer_shows_nothing_of_its_blocks_past() {
    fn check<K: Kind>(pool: &UsmPool, memory: Memory) {
        for len in [1, 1000, 100_000] {
            let value = [1_u8, 2, 3];
            let filled = Buffer::<_, K>::filled_in(pool, memory, len, value).unwrap();
            assert_eq!(filled.to_vec().unwrap(), vec![value; len]);
            drop(filled);
            let zeroed = Buffer::<[u8; 3], K>::zeroed_in(pool, memory, len).unwrap();
            assert_eq!(zeroed.to_vec().unwrap(), vec![[0; 3]; len]);
            assert_eq!(pool.context().pointer_info(zeroed.ptr()).unwrap().memory, memory);
        }
        assert_eq!(pool.stats().used(), 0);
    }
    for_each_kind!(check);
}

#[test]
fn a_buffer_of_no_bytes_allocates_nothing() {
    fn check<K: Kind>(pool: &UsmPool, memory: Memory) {
        let mut empty = Buffer::<u64, K>::from_slice_in(pool, memory, &[]).unwrap();
        empty.fill(.., 1).unwrap();
        assert!(empty.is_empty() && empty.write(0, &[]).is_ok() && empty.write(0, &[1]).is_err());
        assert_eq!((empty.ptr().address(), empty.memory(), empty.pool()), (0, memory, pool));

        let mut units = Buffer::<(), K>::filled_in(pool, memory, usize::MAX, ()).unwrap();
        units.resize(5).unwrap();
        units.copy_within(..2, 3).unwrap();
        assert_eq!(units.to_vec().unwrap().len(), 5);
        assert!(matches!(units.write(4, &[(); 2]), Err(Error::OutOfRange { .. })));
        assert!(matches!(units.into_parts(), (None, 5)));
        assert_eq!(pool.stats().of(memory).calls.total(), 0);
    }
    for_each_kind!(check);
}

#[derive(Clone, Copy)]
#[repr(C, align(8192))]
struct Pages([u8; 8192]);

unsafe impl bytemuck::Zeroable for Pages {}
unsafe impl Pod for Pages {}

#[test]
fn items_are_aligned_beyond_what_the_driver_gives() {
    on_both(config("1"), |pool| {
        for len in [0, 1, 3, 100] {
            let on_host = HostBuffer::filled(pool, len, Pages([7; 8192])).unwrap();
            let on_device = DeviceBuffer::from_slice(pool, 0, &on_host).unwrap();
            assert!(
                on_host.as_ptr().is_aligned() && on_device.ptr().as_ptr::<Pages>().is_aligned()
            );
            assert!(on_device.to_vec().unwrap().iter().all(|it| it.0 == [7; 8192]));
        }
    });
}

#[test]
fn a_range_past_the_end_is_refused_even_where_the_block_is_longer() {
    fn check<K: Kind>(pool: &UsmPool, memory: Memory) {
        let mut buffer = Buffer::<u32, K>::from_slice_in(pool, memory, &[1, 2, 3, 4]).unwrap();
        let mut long = HostBuffer::zeroed(pool, 100).unwrap();
        let outcomes = [
            buffer.write(3, &[9, 9]),
            buffer.read(3, &mut [0; 2]),
            buffer.fill(3..=4, 9),
            buffer.copy_from(3, &long, ..2),
            long.copy_from(0, &buffer, 3..5),
            buffer.copy_within(..2, 3),
        ];
        let expected = Err(Error::OutOfRange { offset: 12, len: 8, size: 16 });
        assert!(outcomes.iter().all(|it| *it == expected), "{outcomes:?}");

        let outcomes = [
            buffer.write(5, &[]),
            buffer.write(usize::MAX, &[9]),
            buffer.write(1 << 62, &[9]),
            buffer.fill(5.., 9),
            buffer.fill(..=usize::MAX, 9),
            buffer.fill((Bound::Excluded(usize::MAX), Bound::Unbounded), 9),
        ];
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::OutOfRange { .. }))));
        let backwards = (Bound::Included(2), Bound::Excluded(1));
        let outcomes = [buffer.fill(backwards, 9), buffer.copy_within(..2, 1)];
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::InvalidArgument(_)))));
        assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3, 4]);
    }
    for_each_kind!(check);
}

#[test]
fn a_buffer_takes_flags_and_no_memory_of_another_kind() {
    on_both(config("1"), |pool| {
        let combined = HOST.with_flags(AllocFlags::NONE.write_combined());
        let mut buffer = HostBuffer::from_slice_in(pool, combined, &[1]).unwrap();
        buffer.resize(1000).unwrap();
        assert_eq!(pool.context().pointer_info(buffer.ptr()).unwrap().memory, combined);

        let outcomes = [
            HostBuffer::<u8>::zeroed_in(pool, DEVICE, 1).map(drop),
            SharedBuffer::<u8>::zeroed_in(pool, DEVICE, 0).map(drop),
            DeviceBuffer::<u8>::zeroed_in(pool, HOST, 1).map(drop),
        ];
        assert!(outcomes.iter().all(|it| matches!(it, Err(Error::InvalidArgument(_)))));
    });
}

#[test]
fn a_slice_and_the_driver_see_the_same_shared_items() {
    on_default_sim("1", |sim, pool| {
        let mut shared = SharedBuffer::filled(pool, 0, 4, 1.5_f32).unwrap();
        shared[3] = 2.5;
        shared.prefetch(1.., Placement::Device).unwrap();
        shared.advise(..2, Advice::PreferHost).unwrap();
        assert!(shared.prefetch(..5, Placement::Host).is_err());
        assert_eq!([Call::Prefetch, Call::Advise].map(|it| sim.calls()[it]), [1, 1]);
        assert_eq!(shared.to_vec().unwrap(), [1.5, 1.5, 1.5, 2.5]);
        assert_eq!(shared.iter().sum::<f32>(), 7.0);
    });
}

#[test]
fn items_that_the_heap_cannot_hold_are_an_error() {
    let vast = SimOptions::default().capacity(1 << 56).device_base(0x7e00 << 48);
    on_sim(vast, config("0"), |_, pool| {
        let buffer = DeviceBuffer::<u8>::zeroed(pool, 0, 1 << 52).unwrap();
        assert!(buffer.to_vec().unwrap_err().is_out_of_memory());
    });
}

#[test]
fn a_pair_copies_only_the_range_that_is_asked_for() {
    on_both(config("1"), |pool| {
        let mut pair = BufferPair::from_slice(pool, 0, &[1, 2, 3, 4]).unwrap();
        pair.host_mut().copy_from_slice(&[5, 6, 7, 8]);
        pair.upload(1..3).unwrap();
        assert_eq!(pair.device().to_vec().unwrap(), [1, 6, 7, 4]);
        pair.device_mut().fill(2.., 0).unwrap();
        pair.download(1..).unwrap();
        assert_eq!(pair.host(), [5, 6, 0, 0]);
        assert!(pair.upload(..5).is_err() && pair.download(5..).is_err());

        pair.device_mut().resize(3).unwrap();
        assert!(pair.upload(..).is_err() && pair.download(..).is_err());
        assert_eq!(
            (pair.host(), pair.device().to_vec().unwrap()),
            (&[5, 6, 0, 0][..], vec![1, 6, 0])
        );
    });
}

type Step = (u8, usize, usize, u16);

/// Does the same to a buffer and to a vector. What fails on one has to fail on the other.
fn follow<K: Kind>(pool: &UsmPool, memory: Memory, steps: &[Step]) {
    let items = Vec::from_iter(1000..1040_u16);
    let source = DeviceBuffer::from_slice(pool, 0, &items).unwrap();
    let mut buffer = Buffer::<u16, K>::from_slice_in(pool, memory, &items).unwrap();
    let mut model = items.clone();
    for &(operation, at, len, value) in steps {
        let target = model.get_mut(at..at + len);
        let (outcome, expected) = match operation {
            0 => (buffer.fill(at..at + len, value), target.map(|it| it.fill(value))),
            1 => (
                buffer.write(at, &items[..len]),
                target.map(|it| it.copy_from_slice(&items[..len])),
            ),
            2 => (
                buffer.copy_from(at, &source, 5..5 + len),
                target.map(|it| it.copy_from_slice(&items[5..5 + len])),
            ),
            3 => {
                let is_valid = target.is_some() && len <= at;
                (buffer.copy_within(..len, at), is_valid.then(|| model.copy_within(..len, at)))
            }
            _ => {
                model.resize(at + len, 0);
                (buffer.resize(at + len), Some(()))
            }
        };
        assert_eq!((outcome.ok(), buffer.to_vec().unwrap()), (expected, model.clone()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_buffer_behaves_as_a_vector(
        steps in prop::collection::vec((0..5_u8, 0..45_usize, 0..20_usize, any::<u16>()), 30),
    ) {
        on_both(config("1"), |pool| {
            follow::<Device>(pool, DEVICE, &steps);
            follow::<Shared>(pool, SHARED, &steps);
            follow::<Host>(pool, HOST, &steps);
        });
    }
}
