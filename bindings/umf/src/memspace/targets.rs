//! A memspace's memory targets: the predefined lists, and building and filtering others.

use std::ffi::c_void;
use std::ptr;

use usmpool_pools::ForkSafeLock;
use usmpool_providers::system::Topology;

use crate::abi::{self, INVALID_ARGUMENT};
use crate::boundary::{Argument, Out, Result, exports, guard, into_handle, read_array, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Predefined {
    HostAll,
    HighestCapacity,
    HighestBandwidth,
    LowestLatency,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Target {
    node: u32,
}

pub(crate) struct Memspace {
    #[allow(clippy::vec_box, reason = "a target's address is its handle")]
    targets: Vec<Box<Target>>,
    pub(super) predefined: Option<Predefined>,
}

/// Reads the machine once, and keeps the handles of its predefined memspaces.
fn with_machine<T>(read: impl FnOnce(&Topology, &mut [usize; 4]) -> T) -> T {
    static MACHINE: ForkSafeLock<Option<(Topology, [usize; 4])>> = ForkSafeLock::new(None);
    // UMF learns of the machine from hwloc, which has this variable.
    let root = || std::env::var_os("HWLOC_FSROOT").unwrap_or_else(|| "/".into());
    let mut machine = MACHINE.write();
    let (topology, handles) = machine.get_or_insert_with(|| (Topology::under(root()), [0; 4]));
    read(topology, handles)
}

impl Predefined {
    /// Null if the firmware does not tell what it takes.
    fn handle(self) -> usize {
        let find = |topology: &Topology, handles: &mut [usize; 4]| {
            let mut nodes = match self {
                _ if handles[self as usize] != 0 => Vec::new(),
                Self::HostAll => topology.nodes().iter().map(|it| it.id).collect(),
                Self::HighestCapacity => topology.by_capacity(),
                Self::HighestBandwidth => topology.highest_bandwidth(),
                Self::LowestLatency => topology.lowest_latency(),
            };
            // The kernel refuses to bind to a node without memory, as a split would.
            nodes.retain(|&id| topology.nodes().iter().any(|it| it.id == id && it.capacity > 0));
            if !nodes.is_empty() {
                let memspace = Memspace { predefined: Some(self), ..Memspace::of(nodes) };
                handles[self as usize] = into_handle(memspace);
            }
            handles[self as usize]
        };
        guard::<usize>(|| Ok(with_machine(find)))
    }
}

impl Target {
    fn capacity(self) -> Result<usize> {
        with_machine(|topology, _| {
            let node = topology.nodes().iter().find(|it| it.id == self.node);
            node.map(|it| it.capacity).ok_or(INVALID_ARGUMENT)
        })
    }
}

impl Memspace {
    fn of(nodes: Vec<u32>) -> Self {
        let targets = nodes.into_iter().map(|node| Box::new(Target { node })).collect();
        Self { targets, predefined: None }
    }

    pub(super) fn nodes(&self) -> Vec<u32> {
        self.targets.iter().map(|it| it.node).collect()
    }

    /// The whole process shares the predefined ones, so those are refused.
    ///
    /// # Safety
    ///
    /// The handle is null or a memspace, which nothing else uses if it is the caller's own.
    unsafe fn own<'a>(handle: usize) -> Result<&'a mut Self> {
        // SAFETY: the caller's promise.
        unsafe {
            require(<&Self>::from_c(handle)?.predefined.is_none())?;
            <&mut Self>::from_c(handle)
        }
    }

    /// Changes nothing after an error. `keeps` may read the memspace through its handle.
    ///
    /// # Safety
    ///
    /// As for [`own`](Self::own).
    unsafe fn filter(handle: usize, keeps: impl Fn(&Target) -> Result<bool>) -> Result {
        // SAFETY: the caller's promise.
        let memspace = unsafe { Self::own(handle).and_then(|_| <&Self>::from_c(handle)) }?;
        let verdicts = memspace.targets.iter().map(|it| keeps(it)).collect::<Result<Vec<_>>>()?;
        let mut verdicts = verdicts.into_iter();
        // SAFETY: likewise.
        unsafe { Self::own(handle) }?.targets.retain(|_| verdicts.next() != Some(false));
        Ok(())
    }
}

macro_rules! export_predefined {
    ($($name:ident => $which:ident,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> usize {
            Predefined::$which.handle()
        }
    )*};
}

export_predefined! {
    umfMemspaceHostAllGet => HostAll,
    umfMemspaceHighestCapacityGet => HighestCapacity,
    umfMemspaceHighestBandwidthGet => HighestBandwidth,
    umfMemspaceLowestLatencyGet => LowestLatency,
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceMemtargetNum(memspace: Option<&Memspace>) -> usize {
    memspace.map_or(0, |it| it.targets.len())
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceMemtargetGet(memspace: Option<&Memspace>, index: u32) -> usize {
    let target = memspace.and_then(|it| it.targets.get(index as usize));
    target.map_or(0, |it| ptr::from_ref::<Target>(it).expose_provenance())
}

type Filter = unsafe extern "C" fn(usize, *const Target, *const c_void) -> i32;

impl Argument for Filter {
    type C = Option<Self>;

    unsafe fn from_c(filter: Option<Self>) -> Result<Self> {
        filter.ok_or(INVALID_ARGUMENT)
    }
}

exports! {
    fn umfMemspaceNew(out: Out<usize>) {
        out.set(into_handle(Memspace::of(Vec::new())))
    }

    fn umfMemspaceCreateFromNumaArray(nodes: *const u32, count: usize, out: Out<usize>) {
        require(count > 0)?;
        // SAFETY: the caller's promise.
        out.set(into_handle(Memspace::of(unsafe { read_array(nodes, count) }?)))
    }

    fn umfMemspaceClone(memspace: &Memspace, out: Out<usize>) {
        out.set(into_handle(Memspace::of(memspace.nodes())))
    }

    fn umfMemspaceDestroy(handle: usize) {
        // SAFETY: the caller gives up its memspace.
        unsafe { Memspace::own(handle).and_then(|_| Box::<Memspace>::from_c(handle)) }.map(drop)
    }

    fn umfMemspaceMemtargetAdd(handle: usize, target: &Target) {
        // SAFETY: the caller's promise.
        let (target, targets) = (*target, &mut unsafe { Memspace::own(handle) }?.targets);
        require(targets.iter().all(|it| **it != target))?;
        targets.push(Box::new(target));
        Ok(())
    }

    fn umfMemspaceMemtargetRemove(handle: usize, target: &Target) {
        // SAFETY: the caller's promise. The target is copied first, since it may be what goes.
        let (target, targets) = (*target, &mut unsafe { Memspace::own(handle) }?.targets);
        targets.remove(targets.iter().position(|it| **it == target).ok_or(INVALID_ARGUMENT)?);
        Ok(())
    }

    fn umfMemspaceFilterById(handle: usize, nodes: *const u32, count: usize) {
        require(count > 0)?;
        // SAFETY: the caller's promise.
        unsafe {
            let nodes = read_array(nodes, count)?;
            Memspace::filter(handle, |it| Ok(nodes.contains(&it.node)))
        }
    }

    fn umfMemspaceFilterByCapacity(handle: usize, least: i64) {
        let least = usize::try_from(least).map_err(|_| INVALID_ARGUMENT)?;
        // SAFETY: the caller's promise.
        unsafe { Memspace::filter(handle, |it| Ok(it.capacity()? >= least)) }
    }

    fn umfMemspaceUserFilter(handle: usize, filter: Filter, argument: *const c_void) {
        // SAFETY: the caller vouches for the memspace, and for the filter with its argument.
        unsafe {
            Memspace::filter(handle, |target| match filter(handle, target, argument) {
                ..0 => Err(abi::USER_SPECIFIC),
                verdict => Ok(verdict > 0),
            })
        }
    }

    fn umfMemtargetGetType(_target: &Target, out: Out<i32>) {
        out.set(abi::TARGET_NUMA)
    }

    fn umfMemtargetGetCapacity(target: &Target, out: Out<usize>) {
        out.set(target.capacity()?)
    }

    fn umfMemtargetGetId(target: &Target, out: Out<u32>) {
        out.set(target.node)
    }
}
