//! Policies, and the calls of `mbind` that they come to.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MPOL_BIND, MPOL_INTERLEAVE, MPOL_LOCAL, MPOL_PREFERRED};

use crate::backends::os::{self, MAX_NODES};
use crate::traits::{ErrorKind, ProviderError, Result};

/// Since Linux 5.15.
const MPOL_PREFERRED_MANY: i32 = 5;

/// Which NUMA nodes the pages of each allocation come from. Nodes have the kernel's numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NumaPolicy {
    /// The policy of the thread that first touches a page.
    #[default]
    Default,
    /// The node of the CPU that first touches a page, whatever its thread's policy.
    Local,
    /// Only these nodes.
    Bind(Vec<u32>),
    /// These nodes while they have room, and then any. Before Linux 5.15 only the lowest counts.
    Preferred(Vec<u32>),
    /// The nodes in turn.
    Interleave {
        /// The nodes.
        nodes: Vec<u32>,
        /// The bytes of one turn, rounded up to pages. Turns carry on from one allocation to the
        /// next. With 0, the kernel alternates single pages.
        part_size: usize,
    },
    /// Consecutive parts of each allocation, in proportion to their weights.
    Split(Vec<NumaShare>),
}

/// One part of a [`NumaPolicy::Split`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumaShare {
    /// Where the part lies.
    pub node: u32,
    /// Its size beside the others.
    pub weight: u32,
}

impl NumaPolicy {
    /// Fails with [`ErrorKind::InvalidArgument`] if no machine could follow the policy.
    pub fn validate(&self) -> Result<()> {
        let highest = match self {
            Self::Default | Self::Local => return Ok(()),
            Self::Bind(nodes) | Self::Preferred(nodes) | Self::Interleave { nodes, .. } => {
                nodes.iter().copied().max()
            }
            Self::Split(shares) => shares.iter().filter(|it| it.weight > 0).map(|it| it.node).max(),
        };
        let why = match highest {
            Some(node) if (node as usize) < MAX_NODES => return Ok(()),
            Some(node) => format!("there is no NUMA node {node}"),
            None => "the NUMA policy has no node, or none with a weight".to_owned(),
        };
        Err(ProviderError::new(ErrorKind::InvalidArgument, why))
    }
}

/// Applies a policy to one mapping after another.
#[derive(Debug)]
pub struct NumaPlacer {
    policy: NumaPolicy,
    page: usize,
    pages_so_far: AtomicUsize,
}

impl NumaPlacer {
    /// No part is smaller than a `page`.
    pub fn new(policy: NumaPolicy, page: usize) -> Self {
        Self { policy, page: page.max(1), pages_so_far: AtomicUsize::new(0) }
    }

    /// Sets the policy of whole pages that have not been touched.
    pub fn apply(&self, address: usize, len: usize) -> Result<()> {
        self.plan(len / self.page, |pages, mode, nodes| {
            os::bind(address + pages.start * self.page, pages.len() * self.page, mode, nodes)
        })
    }

    /// Calls `bind` with each run of an allocation's pages, and its mode and nodes.
    fn plan(
        &self,
        pages: usize,
        mut bind: impl FnMut(Range<usize>, i32, &[u32]) -> Result<()>,
    ) -> Result<()> {
        self.policy.validate()?;
        let mut start = 0;
        match &self.policy {
            NumaPolicy::Default => {}
            NumaPolicy::Local => bind(0..pages, MPOL_LOCAL, &[])?,
            NumaPolicy::Bind(nodes) => bind(0..pages, MPOL_BIND, nodes)?,
            NumaPolicy::Preferred(nodes) => bind(0..pages, MPOL_PREFERRED_MANY, nodes)
                .or_else(|_| bind(0..pages, MPOL_PREFERRED, nodes))?,
            NumaPolicy::Interleave { nodes, part_size: 0 } => {
                bind(0..pages, MPOL_INTERLEAVE, nodes)?;
            }
            NumaPolicy::Interleave { nodes, part_size } => {
                let part = part_size.div_ceil(self.page);
                let first = self.pages_so_far.fetch_add(pages, Relaxed);
                while start < pages {
                    let at = first.wrapping_add(start);
                    let end = pages.min(start + (part - at % part));
                    bind(start..end, MPOL_BIND, &[nodes[at / part % nodes.len()]])?;
                    start = end;
                }
            }
            NumaPolicy::Split(shares) => {
                let total: u128 = shares.iter().map(|it| u128::from(it.weight)).sum();
                let mut so_far = 0;
                for share in shares {
                    so_far += u128::from(share.weight);
                    let end = (pages as u128 * so_far / total) as usize;
                    if start < end {
                        bind(start..end, MPOL_BIND, &[share.node])?;
                    }
                    start = end;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(placer: &NumaPlacer, pages: usize) -> Vec<(Range<usize>, u32)> {
        let mut runs = Vec::new();
        let note = |pages, _, nodes: &[u32]| {
            runs.push((pages, nodes[0]));
            Ok(())
        };
        placer.plan(pages, note).unwrap();
        runs
    }

    #[test]
    fn parts_go_round_the_nodes_across_allocations() {
        let placer =
            NumaPlacer::new(NumaPolicy::Interleave { nodes: vec![3, 5], part_size: 4097 }, 4096);
        assert_eq!(runs(&placer, 3), [(0..2, 3), (2..3, 5)]);
        assert_eq!(runs(&placer, 4), [(0..1, 5), (1..3, 3), (3..4, 5)]);
    }

    #[test]
    fn a_split_follows_the_weights_and_covers_every_page() {
        let shares = [(1, 7), (0, 8), (3, 9)].map(|(weight, node)| NumaShare { node, weight });
        let placer = NumaPlacer::new(NumaPolicy::Split(shares.into()), 4096);
        assert_eq!(runs(&placer, 9), [(0..2, 7), (2..9, 9)]);
        assert_eq!(runs(&placer, 1), [(0..1, 9)]);
    }

    #[test]
    fn an_old_kernel_gets_the_old_way_to_prefer_a_node() {
        let mut modes = Vec::new();
        let old_kernel = |_, mode, _: &[u32]| {
            modes.push(mode);
            let unknown = ProviderError::new(ErrorKind::InvalidArgument, "unknown mode");
            if mode == MPOL_PREFERRED_MANY { Err(unknown) } else { Ok(()) }
        };
        NumaPlacer::new(NumaPolicy::Preferred(vec![1, 2]), 4096).plan(1, old_kernel).unwrap();
        assert_eq!(modes, [MPOL_PREFERRED_MANY, MPOL_PREFERRED]);
    }
}
