//! The Level Zero back end on its simulated driver.

mod lifetime;
mod memory;
mod size_limit;
mod streams;
mod strictness;

use std::sync::Arc;

use usmpool_providers::level_zero::{LevelZero, LevelZeroOptions};
use usmpool_providers::{
    AllocFlags, Backend, ErrorKind, MemoryKind, MemoryProvider, MemoryUsage, open_backend,
};
use usmpool_tests::{Control, Driver, Sandbox, Vendor, assert_conformance, kind_and_code};

const MIB: usize = 1 << 20;
const DEVICE_LOST: i64 = 0x7000_0001;
const OUT_OF_HOST_MEMORY: i64 = 0x7000_0002;
const OUT_OF_DEVICE_MEMORY: i64 = 0x7000_0003;
const UNINITIALIZED: i64 = 0x7800_0001;
const UNSUPPORTED_FEATURE: i64 = 0x7800_0003;
const UNSUPPORTED_SIZE: i64 = 0x7800_0009;
const UNKNOWN: i64 = 0x7fff_fffe;

fn current() -> Driver {
    Vendor::LevelZero.driver().lazy()
}

/// Specification 1.4 behind a new loader, which exports the later functions.
fn old() -> Driver {
    current().set("spec", 4)
}

fn on_both_versions(body: impl Fn(&Control)) {
    current().run(&body);
    old().run(&body);
}

fn open() -> LevelZero {
    LevelZero::open().unwrap()
}

fn provider(backend: &LevelZero, kind: MemoryKind) -> Arc<dyn MemoryProvider> {
    backend.provider(kind, 0, AllocFlags::NONE).unwrap()
}

#[track_caller]
fn assert_nothing_left(ze: &Control) {
    let live = ["contexts", "lists", "event-pools", "events"].map(|name| ze.tally(name));
    assert_eq!((live, ze.outstanding_bytes(), ze.bytes("reserved")), ([0; 4], 0, 0));
}

/// Lets queued work finish, and makes the later call at which postponed destruction happens.
fn settle(ze: &Control) {
    ze.drain();
    drop(open());
}

#[test]
fn it_conforms_on_current_and_old_drivers() {
    let old_loader = old().without(&["zeInitDrivers", "zeCommandListHostSynchronize"]);
    for driver in [current(), old(), old_loader] {
        driver.devices(2).run(|ze| {
            assert_conformance(&*open_backend("level-zero").unwrap(), 1, &["purge", "split_merge"]);
            settle(ze);
            assert_nothing_left(ze);
        });
    }
}

#[test]
fn the_new_way_to_initialise_is_used_where_it_works() {
    for (driver, old_inits) in [(current(), 0), (old(), 1)] {
        driver.run(|ze| assert_eq!((open().devices().len(), ze.calls("zeInit")), (1, old_inits)));
    }
}

#[test]
fn opening_only_lists_the_devices() {
    current().devices(2).capacity(64 * MIB).run(|ze| {
        let backend = open();
        let device = &backend.devices()[1];
        assert_eq!((&*device.name, device.is_accelerator), ("Simulated Level Zero GPU 1", true));
        assert_eq!(backend.native_device(1), Ok(device.native_id));
        assert_eq!(backend.memory_usage(1).unwrap().total, Some(64 * MIB));
        assert_eq!(ze.calls("zeContext*|zeCommandList*|zeMem*"), 0);
    });
}

#[test]
fn free_memory_is_reported_where_the_driver_tells() {
    for (driver, free) in [(current(), Some(63 * MIB)), (old(), None)] {
        driver.capacity(64 * MIB).run(|_| {
            let backend = open();
            let device = provider(&backend, MemoryKind::Device);
            device.alloc(MIB, 0).unwrap();
            assert_eq!(backend.memory_usage(0), Ok(MemoryUsage::new(Some(64 * MIB), free)));
            assert_eq!(device.info().total_memory, Some(64 * MIB));
        });
    }
}

#[test]
fn what_is_missing_is_named() {
    let assert_names = |options, what: &str| {
        let error = LevelZero::open_with(options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.message().contains(what),
            "{error}"
        );
    };
    let options = LevelZeroOptions::default;
    Sandbox::new([]).run(|| assert_names(options(), "libze_loader.so.1"));
    current().without(&["zeMemFree"]).run(|_| assert_names(options(), "zeMemFree"));
    current().run(|_| assert_names(options().driver(1), "number 1"));
    current().devices(0).run(|_| {
        assert_eq!(kind_and_code(LevelZero::open()), (ErrorKind::Unavailable, Some(UNINITIALIZED)));
    });
}

#[test]
fn an_absent_optional_function_removes_only_its_capability() {
    let cases: [(&[&str], &[&str]); 5] = [
        (&["zeVirtualMemQueryPageSize"], &["virtual_memory"]),
        (
            &["zeCommandListAppendMemoryFill", "zeContextMakeMemoryResident", "zeContextGetStatus"],
            &[],
        ),
        (&["zeCommandListAppendMemoryPrefetch", "zeCommandListAppendMemAdvise"], &["hints"]),
        (&["zeCommandListAppendBarrier"], &["hints", "streams"]),
        (
            &[
                "zeDriverGetApiVersion",
                "zeDriverGetExtensionProperties",
                "zeDeviceGetMemoryProperties",
                "zeDeviceGetMemoryAccessProperties",
                "zeDeviceGetCommandQueueGroupProperties",
            ],
            &[],
        ),
    ];
    for (functions, lost) in cases {
        let skipped = [&["purge", "split_merge"], lost].concat();
        current().without(functions).run(|_| assert_conformance(&open(), 0, &skipped));
        current().run(|ze| {
            ze.fail_always(&functions.join("|"), UNSUPPORTED_FEATURE);
            assert_conformance(&open(), 0, &skipped);
        });
    }
}

#[test]
fn allocation_needs_no_command_lists() {
    current().run(|ze| {
        ze.fail_always("zeCommandList*|zeEvent*", UNSUPPORTED_FEATURE);
        let device = provider(&open(), MemoryKind::Device);
        assert!(device.transfer().is_none() && device.alloc(1, 0).is_ok());
    });
}

#[test]
fn a_device_without_shared_memory_says_so() {
    current().set("shared", 0).run(|_| {
        assert_conformance(&open(), 0, &["shared", "hints", "purge", "split_merge"]);
    });
}
