//! Memspaces: lists of NUMA nodes, and the providers and pools that take memory from them.

mod policy;
mod targets;

use policy::Policy;
use targets::{Memspace, Predefined};

use crate::abi;
use crate::boundary::{Argument, Out, Result, exports, require};
use crate::builtin_provider::mapped::OsParams;
use crate::builtin_provider::numa::Settings;
use crate::builtin_provider::table::OS;
use crate::pool::UmfPool;
use crate::pool::table::SCALABLE;
use crate::provider::Provider;

fn new_provider(memspace: &Memspace, policy: Option<&Policy>) -> Result<usize> {
    let mut nodes = memspace.nodes();
    require(!nodes.is_empty())?;
    // That memspace lists all nodes, the largest first.
    if memspace.predefined == Some(Predefined::HighestCapacity) {
        nodes.truncate(1);
    }
    let settings = match policy {
        Some(policy) => policy.settings(nodes)?,
        None if memspace.predefined == Some(Predefined::HostAll) => Settings::default(),
        None => Settings { mode: abi::NUMA_BIND, nodes, ..Settings::default() },
    };
    let params = OsParams::new(settings);
    // SAFETY: those are the table's parameters.
    unsafe { Provider::create(&raw const OS, std::ptr::from_ref(&params).expose_provenance()) }
}

exports! {
    fn umfMemoryProviderCreateFromMemspace(
        memspace: &Memspace, policy: Option<&Policy>, out: Out<usize>,
    ) {
        out.set(new_provider(memspace, policy)?)
    }

    fn umfPoolCreateFromMemspace(memspace: &Memspace, policy: Option<&Policy>, out: Out<usize>) {
        let provider = new_provider(memspace, policy)?;
        // SAFETY: the table needs no parameters, and nobody else has the provider.
        let pool = unsafe {
            UmfPool::create(&raw const SCALABLE, <&Provider>::from_c(provider)?, 0, abi::OWN_PROVIDER)
                .inspect_err(|_| drop(Box::<Provider>::from_c(provider)))
        };
        out.set(pool?)
    }
}
