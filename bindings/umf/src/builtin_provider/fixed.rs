//! The fixed provider: pieces of a range that the user supplies.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use usmpool_providers::AddressSpace;

use super::range::{Pieces, translate};
use super::{BuiltinProvider, ProviderParams};
use crate::boundary::{Out, Result, export_params, exports, into_handle, require};
use crate::{abi, tracker};

pub(super) struct FixedParams {
    name: CString,
    address: usize,
    len: usize,
}

export_params!(FixedParams: umfFixedMemoryProviderParamsDestroy, umfFixedMemoryProviderParamsSetName);

exports! {
    fn umfFixedMemoryProviderParamsCreate(address: usize, len: usize, out: Out<usize>) {
        require(address != 0 && len != 0)?;
        out.set(into_handle(FixedParams { name: FixedParams::NAME.into(), address, len }))
    }

    fn umfFixedMemoryProviderParamsSetMemory(params: &mut FixedParams, address: usize, len: usize) {
        require(address != 0 && len != 0)?;
        (params.address, params.len) = (address, len);
        Ok(())
    }
}

impl ProviderParams for FixedParams {
    const NAME: &CStr = c"FIXED";

    fn open(&self) -> Result<BuiltinProvider> {
        let addresses = self.address..self.address.saturating_add(self.len);
        require(addresses.end <= isize::MAX as usize)?;
        let is_device_only = tracker::is_device_only(self.address);
        let space = if is_device_only { AddressSpace::Device } else { AddressSpace::Host };
        let pieces = Arc::new(Pieces::new(addresses, space, None));
        let builtin = BuiltinProvider::new(&self.name, pieces, |error, _| {
            translate(error, abi::FIXED_PURGE_FAILED)
        });
        Ok(BuiltinProvider { may_nest: true, ..builtin })
    }
}
