//! Tests of the pools, through their public API.
//!
//! `USMPOOL_TEST_SCALE=100` makes the random and the threaded tests do a hundred times the work.

mod captures;
mod conformance;
mod debug;
mod decay;
mod faults;
mod fork;
mod host;
mod large_blocks;
mod parameters;
mod properties;
mod pthreads;
mod queued_work;
mod recovery;
mod reentry;
mod repetition;
mod support;
mod threads;
mod watching;
