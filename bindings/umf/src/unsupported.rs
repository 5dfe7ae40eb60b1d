//! Memspaces, memory policies and targets, devdax and jemalloc: exported, so that programs load.
//!
//! A C caller cleans up its own arguments, so these need not declare them.

/// Exports functions that return "not supported".
macro_rules! not_supported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::abi::Status {
            $crate::abi::NOT_SUPPORTED.get()
        }
    )*};
}

/// Exports functions that return a null pointer, or a count of 0.
macro_rules! nothing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> usize {
            0
        }
    )*};
}

not_supported! {
    umfPoolCreateFromMemspace umfMemoryProviderCreateFromMemspace
    umfMemspaceNew umfMemspaceCreateFromNumaArray umfMemspaceClone umfMemspaceDestroy
    umfMemspaceMemtargetAdd umfMemspaceMemtargetRemove
    umfMemspaceFilterById umfMemspaceFilterByCapacity umfMemspaceUserFilter

    umfMempolicyCreate umfMempolicyDestroy
    umfMempolicySetInterleavePartSize umfMempolicySetCustomSplitPartitions

    umfMemtargetGetType umfMemtargetGetCapacity umfMemtargetGetId

    umfDevDaxMemoryProviderParamsCreate umfDevDaxMemoryProviderParamsDestroy
    umfDevDaxMemoryProviderParamsSetDeviceDax umfDevDaxMemoryProviderParamsSetProtection
    umfDevDaxMemoryProviderParamsSetName

    umfJemallocPoolParamsCreate umfJemallocPoolParamsDestroy
    umfJemallocPoolParamsSetNumArenas umfJemallocPoolParamsSetName
}

nothing! {
    umfMemspaceHostAllGet umfMemspaceHighestCapacityGet umfMemspaceHighestBandwidthGet
    umfMemspaceLowestLatencyGet umfMemspaceMemtargetNum umfMemspaceMemtargetGet

    umfDevDaxMemoryProviderOps umfJemallocPoolOps
}
