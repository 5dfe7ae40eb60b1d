//! Runs the unchanged product on simulated vendor drivers.
//!
//! A [`Sandbox`] is a folder of those drivers under their real library names. A test's body runs
//! in a child process that finds them there, and steers each through its [`Control`]:
//!
//! ```no_run
//! use usmpool_tests::{Sandbox, Vendor};
//!
//! Sandbox::new([Vendor::Cuda.driver().devices(2)]).run(|| {
//!     let cuda = Vendor::Cuda.control();
//!     cuda.fail_next("cuMemAlloc_v2", 2);
//!     // Open the back end as any program would.
//!     assert_eq!(cuda.outstanding_bytes(), 0);
//! });
//! ```
//!
//! The test fails if a driver sees one of its rules broken. [`Sandbox::output`] runs any other
//! program in the same way.

mod checks;
mod control;
mod driver;
#[cfg(doctest)]
mod manual;
mod native;
pub mod pooled;
mod sandbox;
pub mod schedule;

pub use checks::{assert_conformance, kind_and_code, use_every_capability};
pub use control::{Block, Control};
pub use driver::{Driver, Vendor};
pub use native::Native;
pub use sandbox::Sandbox;
pub use usmpool_test_support::{Link, in_forked_child, open_descriptors, with_peer};
