//! The table that all built-in providers share.

use std::ffi::c_char;

use usmpool_providers::PurgeMode;

use super::{Flavor, LAST_ERROR, Native};
use crate::abi::{PROVIDER_OPS_VERSION, ProviderOps, Status};
use crate::boundary::{Argument, Out, entries, guard, into_handle};

pub(super) const fn of<F: Flavor>() -> ProviderOps {
    ProviderOps {
        version: PROVIDER_OPS_VERSION,
        initialize: Some(initialize::<F>),
        finalize: Some(finalize),
        alloc: Some(alloc),
        free: Some(free),
        get_last_native_error: Some(last_error),
        get_recommended_page_size: Some(page_size),
        get_min_page_size: Some(page_size),
        get_name: Some(name::<F>),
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

unsafe extern "C" fn initialize<F: Flavor>(params: usize, out: *mut usize) -> Status {
    // SAFETY: the caller passes this flavor's parameters, and room for the state.
    guard(|| unsafe { Out::from_c(out)?.set(into_handle(<&F>::from_c(params)?.open()?)) })
}

unsafe extern "C" fn name<F: Flavor>(state: usize, out: *mut *const c_char) -> Status {
    // SAFETY: the caller passes null or this table's state, and room for the name.
    guard(|| unsafe {
        let name = <&Native>::from_c(state).map_or(F::NAME, |native| &native.name);
        Out::from_c(out)?.set(name.as_ptr())
    })
}

entries! {
    fn finalize(native: Box<Native>) {
        // SAFETY: the caller's promise.
        unsafe { native.finalize() }
    }

    fn alloc(native: &Native, size: usize, align: usize, out: Out<usize>) {
        out.set(native.alloc(size, align)?)
    }

    fn free(native: &Native, address: usize, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { native.free(address, size) }
    }

    fn last_error(_state: usize, message: Out<*const c_char>, code: Out<i32>) {
        let last = LAST_ERROR.try_with(|last| (last.borrow().0.as_ptr(), last.borrow().1));
        let last = last.unwrap_or((c"".as_ptr(), 0));
        message.set(last.0).and(code.set(last.1))
    }

    fn page_size(native: &Native, _about: usize, out: Out<usize>) {
        out.set(native.info().recommended_page_size)
    }

    fn cache_line(native: &Native, out: Out<usize>) {
        out.set(native.info().cache_line)
    }

    fn purge_lazy(native: &Native, address: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { native.purge(address, len, PurgeMode::Lazy) }
    }

    fn purge_force(native: &Native, address: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { native.purge(address, len, PurgeMode::Forced) }
    }

    fn merge(native: &Native, low: usize, high: usize, total: usize) {
        native.merge(low, high, total)
    }

    fn split(native: &Native, address: usize, total: usize, first: usize) {
        native.split(address, total, first)
    }

    fn ipc_handle_size(native: &Native, out: Out<usize>) {
        out.set(native.ipc_handle_len()?)
    }

    fn get_ipc_handle(native: &Native, address: usize, len: usize, out: Out<u8>) {
        // SAFETY: the caller's promise.
        unsafe { native.get_ipc_handle(address, len, out.as_ptr()) }
    }

    fn put_ipc_handle(native: &Native, handle: Out<u8>) {
        // SAFETY: the caller's promise.
        unsafe { native.put_ipc_handle(handle.as_ptr()) }
    }

    fn open_ipc_handle(native: &Native, handle: Out<u8>, out: Out<usize>) {
        // SAFETY: the caller's promise.
        out.set(unsafe { native.open_ipc_handle(handle.as_ptr()) }?)
    }

    fn close_ipc_handle(native: &Native, address: usize, _len: usize) {
        native.close_ipc_handle(address)
    }

    fn property(native: &Native, _address: usize, id: i32, out: Out<u8>) {
        // SAFETY: the caller has room for the property's size.
        unsafe {
            match native.property(id)? {
                (value, 4) => out.cast().set(value as u32),
                (value, _) => out.cast().set(value),
            }
        }
    }

    fn property_size(native: &Native, id: i32, out: Out<usize>) {
        out.set(native.property(id)?.1)
    }
}
