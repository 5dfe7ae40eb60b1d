//! The tables of the built-in providers, which differ only in how they start and in their names.

use std::ffi::c_char;

use usmpool_providers::PurgeMode;

use super::cuda::CudaParams;
use super::devdax::DevDaxParams;
use super::fixed::FixedParams;
use super::level_zero::memory::LevelZeroParams;
use super::mapped::{FileParams, OsParams};
use super::{BuiltinProvider, LAST_ERROR, ProviderParams};
use crate::abi::{PROVIDER_OPS_VERSION, ProviderOps, Status};
use crate::boundary::{Argument, Out, entries, export_tables, guard, into_handle};

pub(crate) static OS: ProviderOps = of::<OsParams>();
static FILE: ProviderOps = of::<FileParams>();
static FIXED: ProviderOps = of::<FixedParams>();
static DEVDAX: ProviderOps = of::<DevDaxParams>();
static CUDA: ProviderOps = of::<CudaParams>();
static LEVEL_ZERO: ProviderOps = of::<LevelZeroParams>();

export_tables! {
    ProviderOps:
    umfOsMemoryProviderOps => &OS,
    umfFileMemoryProviderOps => &FILE,
    umfFixedMemoryProviderOps => &FIXED,
    umfDevDaxMemoryProviderOps => &DEVDAX,
    umfCUDAMemoryProviderOps => &CUDA,
    umfLevelZeroMemoryProviderOps => &LEVEL_ZERO,
}

/// The state, if the table is a built-in one or a copy that initializes in the same way.
///
/// # Safety
///
/// `state` is what `ops` has initialized, and outlives the result.
pub(crate) unsafe fn state_of<'a>(ops: &ProviderOps, state: usize) -> Option<&'a BuiltinProvider> {
    let initializer = |ops: &ProviderOps| ops.initialize.map(|it| it as usize);
    let tables = [&OS, &FILE, &FIXED, &DEVDAX, &CUDA, &LEVEL_ZERO];
    tables.into_iter().find(|table| initializer(table) == initializer(ops))?;
    // SAFETY: those tables' state is a `BuiltinProvider`.
    unsafe { <&BuiltinProvider>::from_c(state) }.ok()
}

const fn of<P: ProviderParams>() -> ProviderOps {
    ProviderOps {
        version: PROVIDER_OPS_VERSION,
        initialize: Some(initialize::<P>),
        finalize: Some(finalize),
        alloc: Some(alloc),
        free: Some(free),
        get_last_native_error: Some(last_error),
        get_recommended_page_size: Some(page_size),
        get_min_page_size: Some(page_size),
        get_name: Some(name::<P>),
        ext_purge_lazy: Some(purge_lazy),
        ext_purge_force: Some(purge_force),
        ext_allocation_merge: Some(merge),
        ext_allocation_split: Some(split),
        ext_get_ipc_handle_size: Some(ipc_handle_size),
        ext_get_ipc_handle: Some(get_ipc_handle),
        ext_put_ipc_handle: Some(put_ipc_handle),
        ext_open_ipc_handle: Some(open_ipc_handle),
        ext_close_ipc_handle: Some(close_ipc_handle),
        ext_get_allocation_properties: Some(property),
        ext_get_allocation_properties_size: Some(property_size),
        get_cache_line_size: Some(cache_line),
        ..ProviderOps::EMPTY
    }
}

unsafe extern "C" fn initialize<P: ProviderParams>(params: usize, out: *mut usize) -> Status {
    // SAFETY: the caller passes this provider's parameters, and room for the state.
    guard(|| unsafe { Out::from_c(out)?.set(into_handle(<&P>::from_c(params)?.open()?)) })
}

unsafe extern "C" fn name<P: ProviderParams>(state: usize, out: *mut *const c_char) -> Status {
    // SAFETY: the caller passes null or this table's state, and room for the name.
    guard(|| unsafe {
        let name = <&BuiltinProvider>::from_c(state).map_or(P::NAME, |builtin| &builtin.name);
        Out::from_c(out)?.set(name.as_ptr())
    })
}

entries! {
    fn finalize(builtin: Box<BuiltinProvider>) {
        // SAFETY: the caller's promise.
        unsafe { builtin.finalize() }
    }

    fn alloc(builtin: &BuiltinProvider, size: usize, align: usize, out: Out<usize>) {
        out.set(builtin.alloc(size, align)?)
    }

    fn free(builtin: &BuiltinProvider, address: usize, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { builtin.free(address, size) }
    }

    fn last_error(_state: usize, message: Out<*const c_char>, code: Out<i32>) {
        let last = LAST_ERROR.get();
        message.set(last.message).and(code.set(last.code))
    }

    fn page_size(builtin: &BuiltinProvider, _about: usize, out: Out<usize>) {
        out.set(builtin.info().recommended_page_size)
    }

    fn cache_line(builtin: &BuiltinProvider, out: Out<usize>) {
        out.set(builtin.info().cache_line)
    }

    fn purge_lazy(builtin: &BuiltinProvider, address: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { builtin.purge(address, len, PurgeMode::Lazy) }
    }

    fn purge_force(builtin: &BuiltinProvider, address: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { builtin.purge(address, len, PurgeMode::Forced) }
    }

    fn merge(builtin: &BuiltinProvider, low: usize, high: usize, total: usize) {
        builtin.merge(low, high, total)
    }

    fn split(builtin: &BuiltinProvider, address: usize, total: usize, first: usize) {
        builtin.split(address, total, first)
    }

    fn ipc_handle_size(builtin: &BuiltinProvider, out: Out<usize>) {
        out.set(builtin.ipc_handle_len()?)
    }

    fn get_ipc_handle(builtin: &BuiltinProvider, address: usize, len: usize, out: Out<u8>) {
        // SAFETY: the caller's promise.
        unsafe { builtin.get_ipc_handle(address, len, out.as_ptr()) }
    }

    fn put_ipc_handle(builtin: &BuiltinProvider, handle: Out<u8>) {
        // SAFETY: the caller's promise.
        unsafe { builtin.put_ipc_handle(handle.as_ptr()) }
    }

    fn open_ipc_handle(builtin: &BuiltinProvider, handle: Out<u8>, out: Out<usize>) {
        // SAFETY: the caller's promise.
        out.set(unsafe { builtin.open_ipc_handle(handle.as_ptr()) }?)
    }

    fn close_ipc_handle(builtin: &BuiltinProvider, address: usize, _len: usize) {
        builtin.close_ipc_handle(address)
    }

    fn property(builtin: &BuiltinProvider, _address: usize, id: i32, out: Out<u8>) {
        // SAFETY: the caller has room for the property's size.
        unsafe {
            match builtin.property(id)? {
                (value, 4) => out.cast().set(value as u32),
                (value, _) => out.cast().set(value),
            }
        }
    }

    fn property_size(builtin: &BuiltinProvider, id: i32, out: Out<usize>) {
        out.set(builtin.property(id)?.1)
    }
}
