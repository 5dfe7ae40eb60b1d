//! The CUDA and HIP back ends on their simulated drivers.

// Every unsafe block here uses live allocations of the test's own, within their bounds.
#![allow(clippy::undocumented_unsafe_blocks)]

mod aliasing;
mod capture;
mod contexts;
mod cudarc_interop;
mod failures;
mod memory;
mod networks;
mod opening;
mod streams;
mod strictness;

use std::ops::Deref;
use std::sync::Arc;

use usmpool_providers::{
    AllocFlags, Backend, DriverStream, ErrorKind, MemoryKind, MemoryProvider, StreamOrder,
    open_backend,
};
use usmpool_tests::{Control, Driver, Native, Vendor};

const BOTH: [Vendor; 2] = [Vendor::Cuda, Vendor::Hip];
const MIB: usize = 1 << 20;

/// An open back end, with the controls of its driver.
struct Gpu {
    vendor: Vendor,
    backend: Arc<dyn Backend>,
    native: Native,
    control: Control,
}

impl Deref for Gpu {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl Gpu {
    fn provider(&self, kind: MemoryKind) -> Arc<dyn MemoryProvider> {
        self.backend.provider(kind, 0, AllocFlags::NONE).unwrap()
    }

    fn stream(&self) -> Arc<dyn DriverStream> {
        self.backend.streams().unwrap().create_stream(0, StreamOrder::InOrder).unwrap()
    }

    fn calls_of(&self, names: &str) -> usize {
        self.calls(self.native.name(names))
    }
}

/// Runs `body` on a driver whose work waits until it is asked for.
fn on(driver: Driver, body: impl FnOnce(Gpu)) {
    let vendor = driver.vendor();
    driver.lazy().run(|&control| {
        let backend = open_backend(vendor.name()).unwrap();
        body(Gpu { vendor, backend, native: Native::new(vendor), control });
    });
}

/// Runs `body` for both vendors, with two devices.
fn on_both(body: impl Fn(Gpu)) {
    BOTH.into_iter().for_each(|vendor| on(vendor.driver().devices(2), &body));
}

fn contents(provider: &dyn MemoryProvider, address: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    unsafe { provider.transfer().unwrap().read(&mut bytes, address) }.unwrap();
    bytes
}

fn kind_of<T>(result: usmpool_providers::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}
