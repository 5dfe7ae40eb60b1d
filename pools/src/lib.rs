//! Memory pools.

mod params;

pub use params::PoolParams;
