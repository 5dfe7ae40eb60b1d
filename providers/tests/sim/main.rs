//! The simulated back end, through its public interface.

// Sim checks every range and handle, and refuses the misuse that these tests commit on purpose.
#![allow(clippy::undocumented_unsafe_blocks)]

mod aliases;
mod capture;
mod faults;
mod memory;
mod streams;

use std::sync::Arc;

use usmpool_providers::sim::Sim;
use usmpool_providers::{
    AllocFlags, Backend, DriverStream, ErrorKind, MemoryKind, MemoryProvider, Result, StreamOrder,
    Streams,
};

const GRANULE: usize = 2 << 20;

fn provider(sim: &Sim, kind: MemoryKind) -> Arc<dyn MemoryProvider> {
    sim.provider(kind, 0, AllocFlags::NONE).unwrap()
}

fn device() -> (Sim, Arc<dyn MemoryProvider>) {
    let sim = Sim::new();
    let device = provider(&sim, MemoryKind::Device);
    (sim, device)
}

fn stream(sim: &Sim) -> Arc<dyn DriverStream> {
    sim.create_stream(0, StreamOrder::InOrder).unwrap()
}

fn read(provider: &dyn MemoryProvider, address: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    unsafe { provider.transfer().unwrap().read(&mut bytes, address) }.unwrap();
    bytes
}

#[track_caller]
fn kind_of<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("the call succeeded").kind()
}

/// The call failed, and is the latest violation.
#[track_caller]
fn assert_violation<T>(sim: &Sim, result: Result<T>, text: &str) {
    let error = result.err().expect("the call succeeded");
    assert!(error.message().contains(text), "{error}");
    assert_eq!(sim.violations().last().map(String::as_str), Some(error.message()));
}
