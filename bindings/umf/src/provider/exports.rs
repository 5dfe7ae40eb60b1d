//! The `umfMemoryProvider*` functions. Each passes on what its caller has vouched for.

use std::ffi::c_char;

use super::{LAST_FAILED, Provider};
use crate::abi::{INVALID_ARGUMENT, ProviderOps};
use crate::boundary::{Argument, Out, call, exports, require};

exports! {
    fn umfMemoryProviderCreate(ops: *const ProviderOps, params: usize, out: Out<usize>) {
        // SAFETY: the caller's promise.
        out.set(unsafe { Provider::create(ops, params) }?)
    }

    fn umfMemoryProviderDestroy(provider: Option<&Provider>) {
        let Some(provider) = provider else { return Ok(()) };
        require(provider.tracker().is_none())?;
        // SAFETY: it is the user's handle, which the caller gives up.
        unsafe { Box::<Provider>::from_c(provider.handle()) }?.destroy()
    }

    fn umfMemoryProviderAlloc(provider: &Provider, size: usize, align: usize, out: Out<usize>) {
        out.set(provider.alloc(size, align)?)
    }

    fn umfMemoryProviderFree(provider: &Provider, address: usize, size: usize) {
        // SAFETY: the caller's promise.
        unsafe { provider.free(address, size) }
    }

    fn umfMemoryProviderGetLastNativeError(
        provider: &Provider, message: Out<*const c_char>, code: Out<i32>,
    ) {
        let (ops, state) = (&provider.instance.ops, provider.instance.state);
        // SAFETY: the caller's promise.
        unsafe { call!(ops.get_last_native_error, state, message.as_ptr(), code.as_ptr()) }
    }

    fn umfGetLastFailedMemoryProvider(out: Out<usize>) {
        out.set(LAST_FAILED.get())
    }

    fn umfMemoryProviderGetRecommendedPageSize(provider: &Provider, size: usize, out: Out<usize>) {
        // SAFETY: the caller's promise.
        provider.with(|ops, state| unsafe {
            call!(ops.get_recommended_page_size, state, size, out.as_ptr())
        })
    }

    fn umfMemoryProviderGetMinPageSize(provider: &Provider, address: usize, out: Out<usize>) {
        out.set(provider.min_page_size(address)?)
    }

    fn umfMemoryProviderGetCacheLineSize(provider: &Provider, out: Out<usize>) {
        out.set(provider.cache_line()?)
    }

    fn umfMemoryProviderGetName(provider: &Provider, out: Out<*const c_char>) {
        // SAFETY: the caller's promise.
        provider.with(|ops, state| unsafe { call!(ops.get_name, state, out.as_ptr()) })
    }

    fn umfMemoryProviderPurgeLazy(provider: &Provider, address: usize, size: usize) {
        require(address != 0)?;
        // SAFETY: the caller's promise.
        provider.with(|ops, state| unsafe { call!(ops.ext_purge_lazy, state, address, size) })
    }

    fn umfMemoryProviderPurgeForce(provider: &Provider, address: usize, size: usize) {
        require(address != 0)?;
        // SAFETY: the caller's promise.
        provider.with(|ops, state| unsafe { call!(ops.ext_purge_force, state, address, size) })
    }

    fn umfLevelZeroMemoryProviderResidentDeviceChange(
        provider: &Provider, device: usize, is_adding: bool,
    ) {
        let builtin = provider.builtin().filter(|_| device != 0).ok_or(INVALID_ARGUMENT)?;
        // SAFETY: the caller vouches for the device.
        unsafe { builtin.set_resident(device, is_adding) }
    }

    fn umfMemoryProviderAllocationSplit(
        provider: &Provider, base: usize, total: usize, first: usize,
    ) {
        require(base != 0 && (1..total).contains(&first) && base.checked_add(total).is_some())?;
        let parts = [(base, first), (base + first, total - first)];
        // SAFETY: the caller's promise.
        provider.reshape(&[(base, total)], &parts, |ops, state| unsafe {
            call!(ops.ext_allocation_split, state, base, total, first)
        })
    }

    fn umfMemoryProviderAllocationMerge(
        provider: &Provider, low: usize, high: usize, total: usize,
    ) {
        require(low != 0 && low < high && high - low < total)?;
        let parts = [(low, high - low), (high, total - (high - low))];
        // SAFETY: the caller's promise.
        provider.reshape(&parts, &[(low, total)], |ops, state| unsafe {
            call!(ops.ext_allocation_merge, state, low, high, total)
        })
    }
}
