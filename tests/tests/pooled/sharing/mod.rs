//! Sharing blocks with real second processes, and as dma-bufs.

mod closing;
mod dma_buf;
mod failures;
mod file;
mod ipc;
mod lifetime;
mod privacy;
mod threads;

use usmpool::providers::ErrorKind;
use usmpool::sharing::{IpcError, IpcHandle, IpcImport};
use usmpool::{Error, PoolDescriptor, UsmBlock, UsmPool};
use usmpool_tests::{Link, Sandbox, open_descriptors, with_peer};

use crate::*;

/// A chunk of a slab, a large block, and one over several granules.
const SIZES: [usize; 3] = [512, 300_000, 5 * MIB];

/// `system`, or a vendor's back end on its simulated driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Target(Option<Vendor>);

impl Target {
    const SYSTEM: Self = Self(None);

    fn pool(self, config: &str) -> UsmPool {
        let backend = open_backend(self.0.map_or("system", Vendor::name)).unwrap();
        let descriptor = PoolDescriptor::from(config.parse::<Config>().unwrap()).exportable(true);
        Context::with_devices(backend, &[0], descriptor).unwrap().default_pool().clone()
    }

    fn context(self) -> Context {
        self.pool("1").context()
    }

    /// All driver calls so far. Those of `system` are not counted.
    fn calls(self) -> usize {
        self.0.map_or(0, |vendor| vendor.control().calls("*"))
    }

    /// Runs `body`, which has to leave no descriptor and nothing of the driver's behind.
    fn leaving_nothing(self, body: impl FnOnce()) {
        let before = open_descriptors();
        body();
        assert_eq!(open_descriptors(), before);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("memfd:"), "{maps}");
        if let Some(control) = self.0.map(Vendor::control) {
            assert_nothing_outstanding(&control);
            let left = ["opened", "ipc-handles", "portable-dma-bufs"].map(|it| control.tally(it));
            assert_eq!(left, [0; 3]);
        }
    }

    /// Runs two processes, neither of which may leave anything behind.
    fn pair(self, first: impl FnOnce(&mut Link), second: impl FnOnce(&mut Link)) {
        with_peer(
            |link| self.leaving_nothing(|| first(link)),
            |link| self.leaving_nothing(|| second(link)),
        );
    }
}

fn on_system(body: impl FnOnce(Target)) {
    Sandbox::new([]).run(|| body(Target::SYSTEM));
}

fn on_driver(driver: Driver, body: impl FnOnce(Target)) {
    let target = Target(Some(driver.vendor()));
    driver.lazy().run(|_| body(target));
}

/// Runs `body` on each back end that has IPC, with granules and with segments.
fn everywhere(body: impl Fn(Target, &str)) {
    for config in ["vmm=on", "vmm=off"] {
        on_system(|target| body(target, config));
        on_driver(Vendor::Cuda.driver(), |target| body(target, config));
        on_driver(Vendor::Hip.driver(), |target| body(target, config));
    }
    on_driver(Vendor::LevelZero.driver(), |target| body(target, "1"));
}

fn filled(pool: &UsmPool, size: usize, seed: u8) -> UsmBlock {
    let block = UsmBlock::new(pool, DEVICE, size, 0).unwrap();
    unsafe { pool.context().write(block.ptr(), &sample(size, seed)) }.unwrap();
    block
}

#[track_caller]
fn assert_holds(import: &IpcImport, size: usize, seed: u8) {
    let mut bytes = vec![0; size];
    unsafe { import.read(0, &mut bytes) }.unwrap();
    assert!(bytes == sample(size, seed), "{import:?} has other bytes");
}

fn send(link: &Link, handle: &IpcHandle) {
    handle.send(link, Link::PATIENCE).unwrap();
}

#[track_caller]
fn receive(link: &Link) -> IpcHandle {
    IpcHandle::receive(link, Link::PATIENCE).unwrap()
}

#[track_caller]
fn ipc_error<T: std::fmt::Debug>(outcome: usmpool::Result<T>) -> IpcError {
    match outcome {
        Err(Error::Ipc(error)) => error,
        other => panic!("{other:?} is no IPC error"),
    }
}

#[track_caller]
fn assert_unsupported<T: std::fmt::Debug>(outcome: usmpool::Result<T>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.provider_error().map(|it| it.kind()), Some(ErrorKind::Unsupported), "{error}");
}

/// Asserts that every descriptor is close-on-exec, but for those in `before`.
#[track_caller]
fn assert_close_on_exec(before: &std::collections::BTreeMap<i32, bool>) {
    let now = open_descriptors();
    assert!(now.len() > before.len());
    assert!(now.iter().all(|(number, closes)| *closes || before.contains_key(number)), "{now:?}");
}
