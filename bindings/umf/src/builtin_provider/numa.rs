//! The OS provider's NUMA modes, as the kernel's memory policies.

use std::ffi::c_ulong;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use usmpool_providers::{self as providers, ErrorKind, ProviderError};

use crate::abi::{self, INVALID_ARGUMENT};
use crate::boundary::{Result, require};

const MAX_NODES: usize = 1024;
const CALL: &str = "mbind";

/// A `umf_numa_split_partition_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    weight: u32,
    target: u32,
}

#[derive(Default)]
pub(super) struct Settings {
    pub(super) mode: i32,
    pub(super) nodes: Vec<u32>,
    pub(super) part_size: usize,
    pub(super) partitions: Vec<Partition>,
}

pub(super) enum Policy {
    /// One of the kernel's, for all of an allocation.
    Whole { mode: i32, nodes: Vec<u32> },
    /// Parts of this many pages go to the nodes in turn, carrying on from one allocation to the next.
    InTurn { part: usize, nodes: Vec<u32>, pages_so_far: AtomicUsize },
    /// Each allocation is divided by weight.
    Split(Vec<Partition>),
}

impl Policy {
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>> {
        let Settings { mode, nodes, part_size, partitions } = settings;
        let all = nodes.iter().chain(partitions.iter().map(|partition| &partition.target));
        require(all.max().is_none_or(|&node| (node as usize) < MAX_NODES))?;
        let whole = |mode| Self::Whole { mode, nodes: nodes.clone() };
        Ok(Some(match (*mode, nodes.is_empty()) {
            (abi::NUMA_DEFAULT, true) => return Ok(None),
            (abi::NUMA_LOCAL, true) => whole(libc::MPOL_LOCAL),
            (abi::NUMA_PREFERRED, _) => whole(libc::MPOL_PREFERRED),
            (abi::NUMA_BIND, false) => whole(libc::MPOL_BIND),
            (abi::NUMA_INTERLEAVE, false) if *part_size == 0 => whole(libc::MPOL_INTERLEAVE),
            (abi::NUMA_INTERLEAVE, false) => Self::InTurn {
                part: part_size.div_ceil(rustix::param::page_size()),
                nodes: nodes.clone(),
                pages_so_far: AtomicUsize::new(0),
            },
            (abi::NUMA_SPLIT, false) if partitions.is_empty() => {
                Self::Split(nodes.iter().map(|&target| Partition { weight: 1, target }).collect())
            }
            (abi::NUMA_SPLIT, false) if partitions.iter().any(|it| it.weight > 0) => {
                Self::Split(partitions.clone())
            }
            _ => return Err(INVALID_ARGUMENT),
        }))
    }

    /// Sets the policy of a new mapping.
    pub(super) fn apply(&self, address: usize, len: usize) -> providers::Result<()> {
        let page = rustix::param::page_size();
        self.plan(len / page, |pages, mode, nodes| {
            bind(address + pages.start * page, pages.len() * page, mode, nodes)
        })
    }

    /// Calls `place` with each run of an allocation's pages, and its mode and nodes.
    fn plan(
        &self,
        pages: usize,
        mut place: impl FnMut(Range<usize>, i32, &[u32]) -> providers::Result<()>,
    ) -> providers::Result<()> {
        let mut start = 0;
        match self {
            Self::Whole { mode, nodes } => place(0..pages, *mode, nodes)?,
            Self::InTurn { part, nodes, pages_so_far } => {
                let first = pages_so_far.fetch_add(pages, Relaxed);
                while start < pages {
                    let at = first.wrapping_add(start);
                    let end = pages.min(start + (part - at % part));
                    place(start..end, libc::MPOL_BIND, &[nodes[at / part % nodes.len()]])?;
                    start = end;
                }
            }
            Self::Split(partitions) => {
                let total: u128 = partitions.iter().map(|it| u128::from(it.weight)).sum();
                let mut so_far = 0;
                for partition in partitions {
                    so_far += u128::from(partition.weight);
                    let end = (pages as u128 * so_far / total) as usize;
                    if start < end {
                        place(start..end, libc::MPOL_BIND, &[partition.target])?;
                    }
                    start = end;
                }
            }
        }
        Ok(())
    }
}

fn bind(address: usize, len: usize, mode: i32, nodes: &[u32]) -> providers::Result<()> {
    const WORD: usize = c_ulong::BITS as usize;
    let mut mask = [0 as c_ulong; MAX_NODES / WORD];
    nodes.iter().for_each(|&node| mask[node as usize / WORD] |= 1 << (node as usize % WORD));
    let (mode, bits) = (mode as usize, MAX_NODES + 1);
    // SAFETY: a policy changes no contents, and the kernel reads one bit fewer than it is told.
    if unsafe { libc::syscall(libc::SYS_mbind, address, len, mode, &mask, bits, 0_usize) } == 0 {
        return Ok(());
    }
    let message = format!("{CALL}: {}", std::io::Error::last_os_error());
    Err(ProviderError::new(ErrorKind::Driver, message))
}

pub(super) fn is_failure(error: &ProviderError) -> bool {
    error.message().starts_with(CALL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(policy: &Policy, pages: usize) -> Vec<(Range<usize>, u32)> {
        let mut runs = Vec::new();
        let note = |pages, _, nodes: &[u32]| {
            runs.push((pages, nodes[0]));
            Ok(())
        };
        policy.plan(pages, note).unwrap();
        runs
    }

    #[test]
    fn parts_go_round_the_nodes_across_allocations() {
        let (mode, part_size) = (abi::NUMA_INTERLEAVE, rustix::param::page_size() + 1);
        let settings = Settings { mode, nodes: vec![3, 5], part_size, partitions: vec![] };
        let policy = Policy::new(&settings).unwrap().unwrap();
        assert_eq!(runs(&policy, 3), [(0..2, 3), (2..3, 5)]);
        assert_eq!(runs(&policy, 4), [(0..1, 5), (1..3, 3), (3..4, 5)]);
    }

    #[test]
    fn a_split_follows_the_weights_and_covers_every_page() {
        let partitions =
            [(1, 7), (0, 8), (3, 9)].map(|(weight, target)| Partition { weight, target });
        let policy = Policy::Split(partitions.into());
        assert_eq!(runs(&policy, 9), [(0..2, 7), (2..9, 9)]);
        assert_eq!(runs(&policy, 1), [(0..1, 9)]);
    }
}
