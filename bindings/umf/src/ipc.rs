//! Sharing memory with other processes, which is not supported.

crate::unsupported::not_supported! {
    umfPoolGetIPCHandleSize umfPoolGetIPCHandler umfGetIPCHandle umfPutIPCHandle umfOpenIPCHandle
    umfCloseIPCHandle

    umfMemoryProviderGetIPCHandleSize umfMemoryProviderGetIPCHandle umfMemoryProviderPutIPCHandle
    umfMemoryProviderOpenIPCHandle umfMemoryProviderCloseIPCHandle
}
