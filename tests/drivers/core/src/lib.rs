//! The devices, memory and queues behind the simulated vendor drivers.
//!
//! A vendor's driver is a shared library that keeps one [`Driver`] in a static, and calls
//! [`Driver::enter`] at the top of every exported function:
//!
//! ```
//! use simdrv_core::{Driver, DriverError, Kind};
//!
//! static DRIVER: Driver = Driver::new("acme");
//! simdrv_core::export_control!(DRIVER);
//!
//! fn acme_malloc(size: usize) -> Result<usize, DriverError> {
//!     DRIVER.enter("acmeMalloc")?.allocate(Kind::Device, 0, size, 256)
//! }
//! assert_eq!(acme_malloc(100).unwrap() % 512, 256);
//! ```
//!
//! The simulation is as unhelpful as a real driver may be. Addresses have no more alignment than
//! was asked for, fresh memory holds garbage, touching device memory ends the process, and work
//! runs as late as it can. What a real driver leaves undefined is recorded as a *violation*.
//!
//! It shares no code with the crates under test, so that it cannot share their mistakes.

mod control;
mod driver;
mod machine;
mod memory;
mod pages;
mod queue;
mod sharing;
mod virtual_memory;

pub use driver::{Driver, Guard};
pub use machine::{DriverError, Machine};
pub use memory::{Block, Kind, Memory};
pub use queue::{Job, JobId, Order, QueueId, SignalId, Work};
pub use sharing::SharedFile;
pub use virtual_memory::PhysicalId;
