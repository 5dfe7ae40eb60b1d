//! The OS provider's NUMA parameters, as a [`NumaPolicy`].

#![forbid(unsafe_code)]

use usmpool_providers::system::{NumaPolicy, NumaShare};

use crate::abi::{self, INVALID_ARGUMENT};
use crate::boundary::Result;

/// A `umf_numa_split_partition_t`, or a `umf_mempolicy_split_partition_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    weight: u32,
    target: u32,
}

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) mode: i32,
    pub(crate) nodes: Vec<u32>,
    pub(crate) part_size: usize,
    pub(crate) partitions: Vec<Partition>,
}

impl Settings {
    pub(super) fn policy(&self) -> Result<NumaPolicy> {
        let (nodes, part_size) = (self.nodes.clone(), self.part_size);
        let policy = match (self.mode, nodes.is_empty()) {
            (abi::NUMA_DEFAULT, true) => NumaPolicy::Default,
            (abi::NUMA_LOCAL | abi::NUMA_PREFERRED, true) => NumaPolicy::Local,
            (abi::NUMA_PREFERRED, false) => NumaPolicy::Preferred(nodes),
            (abi::NUMA_BIND, false) => NumaPolicy::Bind(nodes),
            (abi::NUMA_INTERLEAVE, false) => NumaPolicy::Interleave { nodes, part_size },
            (abi::NUMA_SPLIT, false) if self.partitions.is_empty() => {
                NumaPolicy::Split(nodes.iter().map(|&node| NumaShare { node, weight: 1 }).collect())
            }
            (abi::NUMA_SPLIT, false) => {
                let share = |it: &Partition| NumaShare { node: it.target, weight: it.weight };
                NumaPolicy::Split(self.partitions.iter().map(share).collect())
            }
            _ => return Err(INVALID_ARGUMENT),
        };
        policy.validate().map(|()| policy).map_err(|_| INVALID_ARGUMENT)
    }
}
