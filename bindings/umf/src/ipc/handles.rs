//! The handles that are out and the addresses that are open, which C names without their pool.
//!
//! What leaves these tables is dropped after their locks, since that can call a user's provider.

use std::collections::BTreeMap;

use usmpool::ffi::ProviderCall;
use usmpool_pools::{ForkSafeLock, Hold};
use usmpool_providers::sharing::{Export, Import, IpcHandle};

use super::cache::IpcCache;
use crate::abi::INVALID_ARGUMENT;
use crate::boundary::{Argument, Result, require};
use crate::provider::Provider;

/// By the address of their bytes.
static HANDLES: ForkSafeLock<BTreeMap<usize, Handle>> = ForkSafeLock::new(BTreeMap::new());
/// With their pools' handles, by their address. One address may be opened many times.
static IMPORTS: ForkSafeLock<BTreeMap<usize, Vec<(usize, Import)>>> =
    ForkSafeLock::new(BTreeMap::new());

struct Handle {
    /// They stay until they are put back, whatever becomes of the block or the pool.
    _bytes: Vec<u8>,
    block: Option<ExportedBlock>,
}

struct ExportedBlock {
    // First, so that the handle is stale before the memory can be reused.
    _export: Export,
    _hold: Hold,
    /// The address of the built-in pool that holds it. That is 0 for a user-defined pool, which
    /// cannot be kept from reusing its blocks.
    holder: usize,
    pool: usize,
    address: usize,
}

/// Returns the handle's bytes and their number.
///
/// # Safety
///
/// `holder` stays where it is until [`end_for_pool`].
pub(super) unsafe fn get(
    cache: &IpcCache,
    provider: &Provider,
    holder: Option<&usmpool_pools::Pool>,
    address: usize,
) -> Result<(*const u8, usize)> {
    let hold = Hold::new();
    require(holder.is_none_or(|pool| pool.hold(address, &hold)))?;
    let export = cache.export(provider, address)?;
    let bytes = export.handle().to_bytes();
    let (start, len) = (bytes.as_ptr(), bytes.len());
    let holder = holder.map_or(0, |pool| std::ptr::from_ref(pool).expose_provenance());
    let block =
        Some(ExportedBlock { _export: export, _hold: hold, holder, pool: cache.pool(), address });
    HANDLES.write().insert(start.addr(), Handle { _bytes: bytes, block });
    Ok((start, len))
}

pub(super) fn put(bytes: usize) -> Result {
    let handle = HANDLES.write().remove(&bytes);
    handle.map(drop).ok_or(INVALID_ARGUMENT)
}

pub(super) fn open(cache: &IpcCache, handle: &IpcHandle) -> Result<usize> {
    let _call = ProviderCall::enter();
    let import = cache.open(handle)?;
    let address = import.address();
    IMPORTS.write().entry(address).or_default().push((cache.pool(), import));
    Ok(address)
}

pub(super) fn close(address: usize) -> Result {
    let _call = ProviderCall::enter();
    let mut imports = IMPORTS.write();
    let here = imports.get_mut(&address).ok_or(INVALID_ARGUMENT)?;
    let closed = here.pop();
    if here.is_empty() {
        imports.remove(&address);
    }
    drop((imports, closed));
    Ok(())
}

fn end_exports(is_over: impl Fn(&ExportedBlock) -> bool) -> Vec<ExportedBlock> {
    HANDLES.write().values_mut().filter_map(|it| it.block.take_if(|block| is_over(block))).collect()
}

/// Makes a pool's handles stale and closes its imports, before it is destroyed.
pub(crate) fn end_for_pool(pool: usize) {
    end_exports(|block| block.pool == pool);
    let mut closed = Vec::new();
    IMPORTS.write().retain(|_, here| {
        closed.extend(here.extract_if(.., |(opener, _)| *opener == pool));
        !here.is_empty()
    });
}

/// Makes the handles of freed blocks stale, and returns whether there were any. UMF gives such
/// memory back at once, so a program that never puts its handles must not run out for that.
pub(crate) fn end_abandoned() -> bool {
    // SAFETY: a pool takes its blocks out of the table, which is locked, before it is destroyed.
    let holder = |block: &ExportedBlock| unsafe { <&usmpool_pools::Pool>::from_c(block.holder) };
    !end_exports(|block| holder(block).is_ok_and(|it| it.block_at(block.address).is_none()))
        .is_empty()
}
