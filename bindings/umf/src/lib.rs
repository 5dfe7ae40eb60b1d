//! A drop-in `libumf.so.1`: the C interface of UMF 1.2 over usmpool's pools.
//!
//! The `Makefile` beside this crate links the library, and `docs/umf.md` describes it. UMF's
//! headers document the functions. Every one is unsafe in the same way: its pointers and handles
//! are null or as those headers describe them.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![warn(clippy::print_stdout, clippy::print_stderr)]
// The functions have their C names.
#![allow(non_snake_case)]

pub mod abi;
mod boundary;
mod builtin_provider;
mod ctl;
mod ipc;
mod log;
mod memspace;
mod pool;
mod properties;
mod provider;
mod status;
mod tracker;

#[cfg(target_env = "gnu")]
#[global_allocator]
static BOOKKEEPING: usmpool::ffi::LibcAllocator = usmpool::ffi::LibcAllocator;

boundary::exports! {
    /// All state starts on first use and lasts as long as the process.
    fn umfInit() {
        ctl::defaults::load();
        Ok(())
    }

    fn umfTearDown() {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn umfGetCurrentVersion() -> i32 {
    abi::VERSION
}
