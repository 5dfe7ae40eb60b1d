//! NUMA: which nodes the machine has, and which of them an allocation's pages come from.

#![forbid(unsafe_code)]

mod policy;
mod topology;

pub use policy::{NumaPlacer, NumaPolicy, NumaShare};
pub use topology::{NumaNode, Topology};
