//! Reading traces in each format.
#![cfg(feature = "trace")]

mod csv;
mod logs;
mod snapshots;
mod sources;
