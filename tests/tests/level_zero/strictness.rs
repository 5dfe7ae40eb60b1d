//! The simulated driver notices broken rules, so the other tests can fail.

use usmpool_providers::{StreamOrder, Streams};

use super::*;

#[test]
fn each_broken_rule_is_a_violation() {
    current().run(|ze| {
        let backend = open();
        let (device, context) = (provider(&backend, MemoryKind::Device), backend.native_context());
        let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
        let allocation = device.alloc(64, 0).unwrap();
        ze.stall(stream.native_handle());
        // SAFETY: the simulated driver refuses or survives each of these misuses.
        unsafe {
            stream.fill(allocation.address, 64, &[1]).unwrap();
            let event = stream.record().unwrap();
            ze.expect_violations();
            for (function, handle, rule) in [
                ("zeCommandListDestroy", stream.native_handle(), "list that has work"),
                ("zeEventHostReset", event.native_handle(), "event that queued work uses"),
                ("zeContextDestroy", context.unwrap(), "context that has lists"),
                ("zeEventDestroy", stream.native_handle(), "no live event"),
            ] {
                ze.symbol::<unsafe extern "C" fn(usize) -> u32>(function)(handle);
                assert!(ze.violations().concat().contains(rule), "{function}");
            }
            provider(&open(), MemoryKind::Device).free(allocation).unwrap_err();
            assert!(ze.violations().concat().contains("no allocation of that context"));
            device.free(allocation).unwrap();
            assert!(ze.violations().concat().contains("while queued work uses it"));
            ze.resume(stream.native_handle());
        }
    });
}

#[test]
fn a_list_without_the_flag_or_barriers_reorders_its_work() {
    current().run(|_| {
        let backend = open();
        let host = provider(&backend, MemoryKind::Host);
        let stream = backend.create_stream(0, StreamOrder::OutOfOrder).unwrap();
        let (address, mut byte) = (host.alloc(1, 0).unwrap().address, [0]);
        // SAFETY: the simulated driver runs the two unordered fills one after the other.
        unsafe {
            stream.fill(address, 1, &[1]).and(stream.fill(address, 1, &[2])).unwrap();
            stream.synchronize().unwrap();
            host.transfer().unwrap().read(&mut byte, address).unwrap();
        }
        assert_eq!(byte, [1]);
    });
}
