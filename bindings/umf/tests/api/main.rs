//! The drop-in through its C interface, as a C program calls it.

// Every call is a foreign one, with arguments that the test itself has made.
#![allow(clippy::undocumented_unsafe_blocks)]

mod c;
mod config;
mod ctl;
mod gpu;
mod host_providers;
mod ipc;
mod layout;
mod mock;
mod pools;
mod process;
mod stacking;

use usmpool_umf as _;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Runs `body` in a child process that has these variables.
fn with_environment(variables: &[(&str, &str)], body: impl FnOnce()) {
    usmpool_tests::Sandbox::new([]).run(|| {
        variables.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
        body();
    });
}
