//! Failures at any call, shutdown and fork.

use usmpool_providers::{Allocation, Granule, NoDriverCalls, Result, StreamOrder, Streams};
use usmpool_tests::in_forked_child;

use super::*;

/// Runs a step, and once more if it meets the injected failure, which must have lost nothing.
fn retried<T>(mut step: impl FnMut() -> Result<T>) -> T {
    step().unwrap_or_else(|error| {
        assert_eq!(error.code(), Some(OUT_OF_HOST_MEMORY), "{error}");
        step().unwrap()
    })
}

fn use_everything() {
    let backend = retried(LevelZero::open);
    let device = retried(|| backend.provider(MemoryKind::Device, 0, AllocFlags::NONE));
    let (transfer, mapper) = (device.transfer().unwrap(), device.virtual_memory().unwrap());
    let allocation: Allocation = retried(|| device.alloc(64, 0));
    let range = retried(|| mapper.reserve(2 * MIB));
    let mut granule: Granule = retried(|| mapper.create(2 * MIB));
    let [first, second] =
        [0; 2].map(|_| retried(|| backend.create_stream(0, StreamOrder::InOrder)));
    let mut bytes = [0; 6];
    // SAFETY: each range is live while it is used, and the event orders the two streams.
    unsafe {
        retried(|| mapper.map(&mut granule, range));
        retried(|| first.fill(range, 6, &[1, 2, 3]));
        let filled = retried(|| first.record());
        retried(|| second.wait(&filled));
        retried(|| second.copy(allocation.address, range, 6));
        retried(|| second.synchronize());
        retried(|| transfer.read(&mut bytes, allocation.address));
        retried(|| mapper.unmap(&mut granule, range));
        retried(|| mapper.release(&granule));
        retried(|| mapper.unreserve(range, 2 * MIB));
        retried(|| device.free(allocation));
    }
    assert_eq!(bytes, [1, 2, 3, 1, 2, 3]);
}

#[test]
fn any_call_may_fail_and_nothing_leaks() {
    // All but the destruction of handles, whose failure nothing can make up for.
    const CALLS: &str = "zeInit*|zeDriver*|zeDevice*|zeMem*|zeVirtual*|zePhysical*|zeContextCreate|\
        zeContextMake*|zeContextGet*|zeCommandListCreate*|zeCommandListAppend*|zeEventPoolCreate|\
        zeEventCreate|zeEventHost*";
    on_both_versions(|ze| {
        for nth in 1.. {
            ze.fail_nth(CALLS, nth, OUT_OF_HOST_MEMORY);
            use_everything();
            let was_never_reached = ze.stop_failing();
            settle(ze);
            settle(ze);
            assert_nothing_left(ze);
            if was_never_reached {
                return assert!(nth > 40);
            }
        }
    });
}

#[test]
fn freeing_succeeds_after_the_driver_has_shut_down() {
    let ways: [fn(&Control); 2] = [Control::shut_down, |ze| ze.fail_always("ze*", UNKNOWN)];
    for shut_down in ways {
        current().run(|ze| {
            let backend = open();
            let device = provider(&backend, MemoryKind::Device);
            let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
            let (allocation, _event) = (device.alloc(64, 0).unwrap(), stream.record().unwrap());
            shut_down(ze);
            assert!(device.alloc(64, 0).is_err());
            // SAFETY: it is live and unused.
            unsafe { device.free(allocation) }.unwrap();
        });
    }
}

#[test]
fn an_unknown_error_of_a_running_driver_is_reported() {
    current().run(|ze| {
        let device = provider(&open(), MemoryKind::Device);
        let allocation = device.alloc(64, 0).unwrap();
        ze.fail_next("zeMemFree", UNKNOWN);
        // SAFETY: it is live and unused.
        let freed = unsafe { device.free(allocation) };
        assert_eq!(kind_and_code(freed), (ErrorKind::Driver, Some(UNKNOWN)));
    });
}

#[test]
fn a_forked_child_is_refused_and_calls_no_driver() {
    current().run(|_| {
        let backend = open();
        let device = provider(&backend, MemoryKind::Device);
        let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
        let (allocation, event) = (device.alloc(64, 0).unwrap(), stream.record().unwrap());
        in_forked_child(move || {
            // SAFETY: the allocation is live and unused.
            let (written, freed) = unsafe {
                (
                    device.transfer().unwrap().write(allocation.address, &[1]),
                    device.free(allocation),
                )
            };
            let others = [device.alloc(1, 0).map(drop), LevelZero::open().map(drop)];
            let waits = [stream.synchronize(), event.synchronize()];
            for outcome in [[written, freed], others, waits].concat() {
                assert_eq!(kind_and_code(outcome), (ErrorKind::Forked, None));
            }
            drop(backend);
        });
    });
}

#[test]
fn nothing_is_left_in_an_adopted_context_once_the_back_end_is_dropped() {
    current().run(|ze| {
        let owner = open();
        let (context, device) = (owner.native_context().unwrap(), owner.native_device(0).unwrap());
        let options = LevelZeroOptions::default();
        // SAFETY: the guest is dropped after its stream and before the owner.
        let guest = unsafe { LevelZero::adopt(options, owner.native_driver(), context, &[device]) };
        let stream = guest.as_ref().unwrap().create_stream(0, StreamOrder::InOrder).unwrap();
        let section = NoDriverCalls::enter();
        drop((stream, section));
        assert_eq!(ze.tally("lists"), 1);
        drop(guest);
        assert_eq!(["lists", "event-pools", "contexts"].map(|name| ze.tally(name)), [0, 0, 1]);
    });
}
