//! The handles that are out and the addresses that are open, which C names without their pool.
//!
//! What leaves these tables is dropped after their locks, since that can call a user's provider.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use usmpool_pools::{ForkDelay, Hold};
use usmpool_providers::sharing::{Export, Import, IpcHandle};

use crate::abi::INVALID_ARGUMENT;
use crate::boundary::{Argument, Result};
use crate::pool::Pool;

/// By the address of their bytes.
static HANDLES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());
/// With their pools' handles, by their address. One address may be opened many times.
static IMPORTS: Mutex<BTreeMap<usize, Vec<(usize, Import)>>> = Mutex::new(BTreeMap::new());

struct Handle {
    /// They stay until they are put back, whatever becomes of the block or the pool.
    _bytes: Vec<u8>,
    block: Option<Block>,
}

struct Block {
    // First, so that the handle is stale before the memory can be reused.
    _export: Export,
    /// A user-defined pool cannot be kept from reusing its blocks.
    _hold: Option<Hold>,
    pool: usize,
    address: usize,
}

/// Returns the handle's bytes and their number.
pub(super) fn get(pool: &Pool, address: usize) -> Result<(*const u8, usize)> {
    let (gateway, hold) = (pool.gateway()?, pool.hold(address)?);
    let export = gateway.export(pool.provider(), address)?;
    let bytes = export.handle().to_bytes();
    let (start, len) = (bytes.as_ptr(), bytes.len());
    let block = Some(Block { _export: export, _hold: hold, pool: pool.handle(), address });
    HANDLES.lock().insert(start.addr(), Handle { _bytes: bytes, block });
    Ok((start, len))
}

pub(super) fn put(bytes: usize) -> Result {
    let handle = HANDLES.lock().remove(&bytes);
    handle.map(drop).ok_or(INVALID_ARGUMENT)
}

pub(super) fn open(pool: &Pool, handle: &IpcHandle) -> Result<usize> {
    let _delay = ForkDelay::begin();
    let import = pool.gateway()?.open(handle)?;
    let address = import.address();
    IMPORTS.lock().entry(address).or_default().push((pool.handle(), import));
    Ok(address)
}

pub(super) fn close(address: usize) -> Result {
    let _delay = ForkDelay::begin();
    let mut imports = IMPORTS.lock();
    let here = imports.get_mut(&address).ok_or(INVALID_ARGUMENT)?;
    let closed = here.pop();
    if here.is_empty() {
        imports.remove(&address);
    }
    drop((imports, closed));
    Ok(())
}

fn end_exports(is_over: impl Fn(&Block) -> bool) -> Vec<Block> {
    HANDLES.lock().values_mut().filter_map(|it| it.block.take_if(|block| is_over(block))).collect()
}

/// Makes a pool's handles stale and closes its imports, before it is destroyed.
pub(crate) fn end_for_pool(pool: usize) {
    end_exports(|block| block.pool == pool);
    let mut closed = Vec::new();
    IMPORTS.lock().retain(|_, here| {
        closed.extend(here.extract_if(.., |(opener, _)| *opener == pool));
        !here.is_empty()
    });
}

/// Makes the handles of freed blocks stale, and returns whether there were any. UMF gives such
/// memory back at once, so a program that never puts its handles must not run out for that.
pub(crate) fn end_abandoned() -> bool {
    // SAFETY: a pool takes its blocks out of the table, which is locked, before it is destroyed.
    let pool = |block: &Block| unsafe { <&Pool>::from_c(block.pool) };
    !end_exports(|block| pool(block).is_ok_and(|it| it.has_freed(block.address))).is_empty()
}
