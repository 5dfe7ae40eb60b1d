//! NUMA nodes, and contexts of the `system` back end that take their memory from some of them.

use std::sync::Arc;

use usmpool::providers::system::{NumaPolicy, NumaShare, System, SystemOptions, Topology};

use crate::argument::{Growable, array, output, output_handle, output_struct, read_struct};
use crate::context::{AnyBackend, usmpool_context};
use crate::result::{Failure, Result, usmpool_result};

/// How pages are spread over nodes.
pub type usmpool_numa_mode = u32;
/// Only the nodes.
pub const USMPOOL_NUMA_BIND: usmpool_numa_mode = 1;
/// The nodes while they have room, and then any.
pub const USMPOOL_NUMA_PREFERRED: usmpool_numa_mode = 2;
/// The nodes in turn.
pub const USMPOOL_NUMA_INTERLEAVE: usmpool_numa_mode = 3;
/// The node of the CPU that first touches a page. It takes no nodes.
pub const USMPOOL_NUMA_LOCAL: usmpool_numa_mode = 4;
/// One part of each mapping for each node, by weight.
pub const USMPOOL_NUMA_SPLIT: usmpool_numa_mode = 5;

/// A NUMA policy.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_numa_desc {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// A usmpool_numa_mode.
    pub mode: u64,
    /// The kernel's numbers of the nodes.
    pub nodes: *const u32,
    /// The length of `nodes`.
    pub node_count: usize,
    /// USMPOOL_NUMA_SPLIT: a weight for each node, or NULL for equal parts.
    pub weights: *const u32,
    /// USMPOOL_NUMA_INTERLEAVE: the bytes of one turn, or 0 for single pages.
    pub part_size: usize,
}

/// A NUMA node.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct usmpool_numa_node {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The kernel's number.
    pub id: usize,
    /// Its memory in bytes.
    pub capacity: usize,
    /// In MiB/s from its nearest CPUs, or 0 if the firmware does not tell.
    pub bandwidth: u64,
    /// In nanoseconds, likewise.
    pub latency: u64,
}

// SAFETY: it starts with its size, and has only 64-bit integers and pointers.
unsafe impl Growable for usmpool_numa_desc {}
// SAFETY: as above.
unsafe impl Growable for usmpool_numa_node {}

/// # Safety
///
/// The arrays are null, or as long as `desc` says.
unsafe fn policy(desc: usmpool_numa_desc) -> Result<NumaPolicy> {
    // SAFETY: the caller's promise.
    let read = |items, name| unsafe { array(items, desc.node_count, name) }.map(<[u32]>::to_vec);
    let nodes = read(desc.nodes, "nodes")?;
    let policy = match desc.mode.try_into() {
        Ok(USMPOOL_NUMA_BIND) => NumaPolicy::Bind(nodes),
        Ok(USMPOOL_NUMA_PREFERRED) => NumaPolicy::Preferred(nodes),
        Ok(USMPOOL_NUMA_INTERLEAVE) => NumaPolicy::Interleave { nodes, part_size: desc.part_size },
        Ok(USMPOOL_NUMA_LOCAL) if nodes.is_empty() => NumaPolicy::Local,
        Ok(USMPOOL_NUMA_LOCAL) => return Err(Failure::invalid("the local mode takes no nodes")),
        Ok(USMPOOL_NUMA_SPLIT) => {
            let is_even = desc.weights.is_null();
            let weights =
                if is_even { vec![1; nodes.len()] } else { read(desc.weights, "weights")? };
            let shares = nodes.into_iter().zip(weights);
            NumaPolicy::Split(shares.map(|(node, weight)| NumaShare { node, weight }).collect())
        }
        _ => return Err(Failure::invalid(format_args!("{} is not a NUMA mode", desc.mode))),
    };
    policy.validate()?;
    Ok(policy)
}

/// Gives the number of NUMA nodes that the process may use, which is at least 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_numa_get_node_count(out: *mut usize) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe { output(out, || Ok(Topology::discover().nodes().len())) }
}

/// Describes one of those nodes. They are in the order of their numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_numa_get_node(
    index: usize,
    out: *mut usmpool_numa_node,
) -> usmpool_result {
    let describe = || {
        let topology = Topology::discover();
        let absent = || Failure::invalid(format_args!("no NUMA node has the index {index}"));
        let node = topology.nodes().get(index).ok_or_else(absent)?;
        Ok(usmpool_numa_node {
            struct_size: 0,
            id: node.id as usize,
            capacity: node.capacity,
            bandwidth: node.bandwidth.unwrap_or(0),
            latency: node.latency.unwrap_or(0),
        })
    };
    // SAFETY: the crate's contract.
    unsafe { output_struct(out, describe) }
}

/// Opens the "system" back end with a NUMA policy for all its memory. A node that the machine lacks
/// is an error when allocating.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn usmpool_context_create_numa(
    desc: *const usmpool_numa_desc,
    out: *mut *mut usmpool_context,
) -> usmpool_result {
    // SAFETY: the crate's contract.
    unsafe {
        output_handle(out, || {
            let options = SystemOptions::default().numa(policy(read_struct(desc, "desc")?)?);
            usmpool_context::new(AnyBackend::Other(Arc::new(System::with_options(options))), &[])
        })
    }
}
