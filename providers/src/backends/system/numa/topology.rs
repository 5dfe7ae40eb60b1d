//! The nodes, as sysfs describes them.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;

use crate::backends::os::{self, MAX_NODES};
use crate::traits::no_cancel;

/// One NUMA node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NumaNode {
    /// The kernel's number.
    pub id: u32,
    /// Its memory in bytes, which may be none.
    pub capacity: usize,
    /// In MiB/s from its nearest CPUs, if the firmware tells: the mean of reading and writing.
    pub bandwidth: Option<u64>,
    /// In nanoseconds, likewise.
    pub latency: Option<u64>,
    /// The nodes of those CPUs.
    pub initiators: Vec<u32>,
}

/// The NUMA nodes that this process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    nodes: Vec<NumaNode>,
}

impl Topology {
    /// Reads this machine's. One that tells of no nodes has node 0, with all its memory.
    pub fn discover() -> Self {
        Self::under("/")
    }

    /// Reads the `sys` and `proc` in another folder.
    pub fn under(root: impl AsRef<Path>) -> Self {
        let mut nodes = no_cancel(|| read_nodes(root.as_ref()));
        if nodes.is_empty() {
            nodes.push(NumaNode { capacity: os::total_memory(), ..NumaNode::default() });
        }
        Self { nodes }
    }

    /// All of them, by number.
    pub fn nodes(&self) -> &[NumaNode] {
        &self.nodes
    }

    /// The numbers of all nodes, the largest first.
    pub fn by_capacity(&self) -> Vec<u32> {
        let mut nodes = Vec::from_iter(&self.nodes);
        nodes.sort_by_key(|it| Reverse(it.capacity));
        nodes.iter().map(|it| it.id).collect()
    }

    /// For each node with CPUs, the nearby node with the highest bandwidth. It is empty if the
    /// firmware does not tell.
    pub fn highest_bandwidth(&self) -> Vec<u32> {
        self.best_nearby(|it| it.bandwidth.map(Reverse))
    }

    /// Likewise, with the lowest latency.
    pub fn lowest_latency(&self) -> Vec<u32> {
        self.best_nearby(|it| it.latency)
    }

    fn best_nearby<C: Ord>(&self, cost: impl Fn(&NumaNode) -> Option<C>) -> Vec<u32> {
        let mut best = Vec::new();
        for initiator in &self.nodes {
            let nearby = self.nodes.iter().filter(|it| it.initiators.contains(&initiator.id));
            let cheapest = nearby.filter_map(|it| Some((cost(it)?, it.id))).min();
            best.extend(cheapest.map(|(_, id)| id).filter(|id| !best.contains(id)));
        }
        best
    }
}

fn read_nodes(root: &Path) -> Vec<NumaNode> {
    let folder = root.join("sys/devices/system/node");
    let status = fs::read_to_string(root.join("proc/self/status")).unwrap_or_default();
    let allowed = field(&status, "Mems_allowed_list:").map(parse_list);
    let nodes = nodes_in(&folder).into_iter().map(|id| read_node(&folder, id));
    // The kernel never lists a node without memory as allowed, but its CPUs count.
    nodes
        .filter(|it| it.capacity == 0 || allowed.as_ref().is_none_or(|ids| ids.contains(&it.id)))
        .collect()
}

fn read_node(folder: &Path, id: u32) -> NumaNode {
    let folder = folder.join(format!("node{id}"));
    let report = fs::read_to_string(folder.join("meminfo")).unwrap_or_default();
    let kib = field(&report, "MemTotal:").and_then(|it| it.parse::<usize>().ok());
    // Class 1 counts only CPUs. Class 0 counts other devices too, and is all that older kernels have.
    let of_cpus = folder.join("access1/initiators");
    let access = if of_cpus.exists() { of_cpus } else { folder.join("access0/initiators") };
    let mean = |name: &str| {
        let [read, write] = ["read", "write"].map(|way| {
            let text = fs::read_to_string(access.join(format!("{way}_{name}"))).ok()?;
            text.trim().parse::<u64>().ok().filter(|it| *it > 0)
        });
        read.zip(write).map(|(read, write)| read.midpoint(write)).or(read).or(write)
    };
    NumaNode {
        id,
        capacity: kib.unwrap_or(0).saturating_mul(1024),
        bandwidth: mean("bandwidth"),
        latency: mean("latency"),
        initiators: nodes_in(&access),
    }
}

/// The numbers of a folder's entries `nodeN`, in order.
fn nodes_in(folder: &Path) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let number = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut ids = Vec::from_iter(entries.filter_map(number));
    ids.sort_unstable();
    ids
}

/// The word after `name`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split_once(name)?.1.split_whitespace().next()
}

/// Reads `0-2,5`.
fn parse_list(text: &str) -> Vec<u32> {
    let run = |it: &str| {
        let (first, last) = it.split_once('-').unwrap_or((it, it));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_NODES as u32))
    };
    text.split(',').filter_map(run).flatten().collect()
}
