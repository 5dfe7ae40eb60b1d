//! Offloads many small tasks to a device, and never waits for the allocator.
//!
//! `cargo run --release -p usmpool --example task_offload [cuda|opencl]`; the default is whichever
//! is present. `offload.rs` has the loop. The other two files only build and launch the kernel.

mod cuda;
pub(crate) mod offload;
mod opencl;

use std::process::ExitCode;

use offload::{Kernel, Result};
use usmpool::Config;

pub(crate) fn open(backend: Option<&str>) -> Result<Box<dyn Kernel>> {
    match backend {
        Some("cuda") => Ok(Box::new(cuda::Multiply::load()?)),
        Some("opencl") => Ok(Box::new(opencl::Multiply::build()?)),
        Some(other) => Err(format!("there is no kernel for {other}: choose cuda or opencl").into()),
        None => open(Some("cuda")).or_else(|cuda| {
            open(Some("opencl")).map_err(|opencl| format!("cuda: {cuda}; opencl: {opencl}").into())
        }),
    }
}

fn compare(backend: Option<&str>) -> Result<()> {
    let mut kernel = open(backend)?;
    let backend = kernel.backend();
    println!("{} ({})", backend.name(), backend.devices()[0].name);
    // The config string "0" turns pooling off: every buffer comes from the driver and returns to it.
    for (label, config) in [("pooled", Config::default()), ("direct", "0".parse()?)] {
        let offload::Report { tasks, elapsed, driver_allocations } =
            offload::run(&mut *kernel, config)?;
        let rate = f64::from(tasks) / elapsed.as_secs_f64();
        println!(
            "{label}: {tasks} tasks checked, {rate:.0} tasks/s, \
             {driver_allocations} driver allocations after warm-up"
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    match compare(std::env::args().nth(1).as_deref()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
