//! The devdax provider: pieces of a DAX device.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::mm::{MprotectFlags, mprotect};
use usmpool_providers::AddressSpace;
use usmpool_providers::file::DaxMapping;

use super::mapped::{READ_WRITE, protection};
use super::range::{Pieces, translate};
use super::{BuiltinProvider, ProviderParams};
use crate::abi::{self, INVALID_ARGUMENT, UNKNOWN};
use crate::boundary::{Out, Result, export_params, exports, into_handle, require};
use crate::log::{Level, log};

pub(super) struct DevDaxParams {
    name: CString,
    path: CString,
    len: usize,
    protection: i32,
}

export_params! {
    DevDaxParams: umfDevDaxMemoryProviderParamsDestroy, umfDevDaxMemoryProviderParamsSetName
}

exports! {
    fn umfDevDaxMemoryProviderParamsCreate(path: &CStr, len: usize, out: Out<usize>) {
        require(!path.is_empty())?;
        let (name, path) = (DevDaxParams::NAME.into(), path.into());
        out.set(into_handle(DevDaxParams { name, path, len, protection: READ_WRITE }))
    }

    fn umfDevDaxMemoryProviderParamsSetDeviceDax(params: &mut DevDaxParams, path: &CStr, len: usize) {
        require(!path.is_empty())?;
        (params.path, params.len) = (path.into(), len);
        Ok(())
    }

    fn umfDevDaxMemoryProviderParamsSetProtection(params: &mut DevDaxParams, flags: i32) {
        require(flags != 0)?;
        protection(flags).map(|_| params.protection = flags)
    }
}

impl ProviderParams for DevDaxParams {
    const NAME: &CStr = c"DEVDAX";

    fn open(&self) -> Result<BuiltinProvider> {
        let protection = protection(self.protection)?;
        // A mistaken path must not have a file or a disk written over.
        require(self.path.as_bytes().starts_with(b"/dev/dax"))?;
        let path = Path::new(OsStr::from_bytes(self.path.as_bytes()));
        // SAFETY: the C caller has given the device to the provider.
        let device = unsafe { DaxMapping::open(path, self.len) }.map_err(|error| {
            log(Level::Error, &error);
            INVALID_ARGUMENT
        })?;
        let mapped = device.addresses();
        let start = std::ptr::with_exposed_provenance_mut(mapped.start);
        // SAFETY: the mapping was made just now, and nobody else knows of it.
        unsafe { mprotect(start, mapped.len(), protection) }.map_err(|_| UNKNOWN)?;
        let is_open = protection.contains(MprotectFlags::READ | MprotectFlags::WRITE);
        let space = if is_open { AddressSpace::Host } else { AddressSpace::Device };
        let pieces = Pieces::new(mapped.start..mapped.start + self.len, space, Some(device));
        Ok(BuiltinProvider::new(&self.name, Arc::new(pieces), |error, _| {
            translate(error, abi::DEVDAX_PURGE_FAILED)
        }))
    }
}
