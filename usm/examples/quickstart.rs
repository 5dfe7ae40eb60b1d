//! Moves data through pooled device buffers, and shows how rarely the driver is asked for memory.
//!
//! `cargo run -p usmpool --example quickstart [BACKEND]`; the default is `system`.

use usmpool::{Context, DeviceBuffer, HostBuffer, Memory, PoolStats, Result};

const STEPS: u32 = 100;

fn run(backend: &str) -> Result<PoolStats> {
    let context = Context::open(backend)?;
    let pool = context.default_pool();

    let mut staging = HostBuffer::<u32>::zeroed(pool, 100_000)?;
    for step in 0..STEPS {
        staging.fill(.., step)?;
        let mut on_device = DeviceBuffer::zeroed(pool, 0, staging.len())?;
        on_device.copy_from(0, &staging, ..)?;
        // A kernel would take `on_device.ptr()` here.
        assert_eq!(on_device.to_vec()?, staging.as_slice());
    }
    Ok(pool.stats().of(Memory::device(0)))
}

fn main() -> std::process::ExitCode {
    match run(std::env::args().nth(1).as_deref().unwrap_or("system")) {
        Ok(stats) => {
            let (calls, bytes) = (stats.calls.allocations(), stats.peak_reserved);
            println!("device buffers: {STEPS}, driver allocations: {calls}, peak bytes: {bytes}");
            std::process::ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}

#[test]
fn all_steps_share_one_driver_allocation() {
    for backend in ["system", "sim"] {
        let stats = run(backend).unwrap();
        assert_eq!((stats.calls.allocations(), stats.live_blocks), (1, 0));
    }
}
