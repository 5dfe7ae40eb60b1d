//! Forks and child processes for tests.
//!
//! [`alone`] and [`Alone`] run part of a test in a fresh process, where it may change limits, read
//! its own environment or be the first to use something. Inside that process, where no other test
//! holds a lock, [`fork`] runs a closure in a forked copy, and [`with_peer`] starts a second process.
//! [`output_of`] runs any other program. A child that outlasts its timeout is killed, and fails the test.

mod alone;
mod fork;
mod peer;
mod process;
mod program;

pub use alone::{Alone, alone, describe};
pub use fork::{Fork, fork, in_forked_child, succeeds_in_child};
pub use peer::{Link, open_descriptors, with_peer};
pub use process::{refuse_system_call, set_limit, with_cancellation_pending};
pub use program::{output_of, run_to_end, stdout_of};
