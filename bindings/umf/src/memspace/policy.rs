//! Memory policies, which become the OS provider's NUMA settings.

use crate::abi::{self, INVALID_ARGUMENT};
use crate::boundary::{Out, Result, exports, into_handle, read_array, require};
use crate::builtin_provider::numa::{Partition, Settings};

pub(crate) struct Policy {
    membind: i32,
    part_size: usize,
    partitions: Vec<Partition>,
}

impl Policy {
    pub(super) fn settings(&self, nodes: Vec<u32>) -> Result<Settings> {
        let mode = match self.membind {
            abi::POLICY_INTERLEAVE => abi::NUMA_INTERLEAVE,
            abi::POLICY_BIND => abi::NUMA_BIND,
            abi::POLICY_PREFERRED => abi::NUMA_PREFERRED,
            abi::POLICY_SPLIT => abi::NUMA_SPLIT,
            _ => return Err(INVALID_ARGUMENT),
        };
        Ok(Settings { mode, nodes, part_size: self.part_size, partitions: self.partitions.clone() })
    }
}

exports! {
    fn umfMempolicyCreate(membind: i32, out: Out<usize>) {
        out.set(into_handle(Policy { membind, part_size: 0, partitions: Vec::new() }))
    }

    fn umfMempolicyDestroy(policy: Option<Box<Policy>>) {
        drop(policy);
        Ok(())
    }

    fn umfMempolicySetInterleavePartSize(policy: &mut Policy, size: usize) {
        require(policy.membind == abi::POLICY_INTERLEAVE)?;
        policy.part_size = size;
        Ok(())
    }

    fn umfMempolicySetCustomSplitPartitions(
        policy: &mut Policy, partitions: *const Partition, count: usize,
    ) {
        require(policy.membind == abi::POLICY_SPLIT)?;
        // SAFETY: the caller's promise.
        policy.partitions = unsafe { read_array(partitions, count) }?;
        Ok(())
    }
}
