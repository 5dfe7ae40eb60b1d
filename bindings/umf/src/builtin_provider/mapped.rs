//! The OS and file providers: mappings, with a protection and a NUMA policy.

use std::ffi::{CStr, CString, OsStr};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MprotectFlags, mprotect};
use usmpool_providers::file::{FileProvider, Visibility};
use usmpool_providers::system::{NumaPlacer, NumaPolicy, System};
use usmpool_providers::{
    self as providers, AddressSpace, AllocFlags, Allocation, Backend, ErrorKind, Ipc, MemoryKind,
    MemoryProvider, ProviderError, ProviderInfo, Purge, PurgeMode, SplitMerge,
};

use super::numa::{self, Partition};
use super::{BuiltinProvider, Call, ProviderParams, backing_file};
use crate::abi::{self, INVALID_ARGUMENT, PROVIDER_SPECIFIC, UNKNOWN};
use crate::boundary::{
    Out, Result, export_params, export_setters, exports, into_handle, read_array, require,
};
use crate::log::{Level, log};

pub(super) const READ_WRITE: i32 = abi::PROTECTION_READ | abi::PROTECTION_WRITE;

pub(crate) struct OsParams {
    name: CString,
    protection: i32,
    visibility: i32,
    numa: numa::Settings,
}

impl OsParams {
    pub(crate) fn new(numa: numa::Settings) -> Self {
        Self { name: Self::NAME.into(), protection: READ_WRITE, visibility: abi::MAP_PRIVATE, numa }
    }
}

pub(crate) struct FileParams {
    name: CString,
    protection: i32,
    visibility: i32,
    path: CString,
}

export_params!(OsParams: umfOsMemoryProviderParamsDestroy, umfOsMemoryProviderParamsSetName);
export_params!(FileParams: umfFileMemoryProviderParamsDestroy, umfFileMemoryProviderParamsSetName);

export_setters! {
    OsParams:
    umfOsMemoryProviderParamsSetProtection => protection: i32,
    umfOsMemoryProviderParamsSetVisibility => visibility: i32,
}

export_setters! {
    FileParams:
    umfFileMemoryProviderParamsSetProtection => protection: i32,
    umfFileMemoryProviderParamsSetVisibility => visibility: i32,
}

exports! {
    fn umfOsMemoryProviderParamsCreate(out: Out<usize>) {
        out.set(into_handle(OsParams::new(numa::Settings::default())))
    }

    /// Shared memory is a file with no name, which other users cannot open.
    fn umfOsMemoryProviderParamsSetShmName(_params: &mut OsParams, _name: Option<&CStr>) {
        Ok(())
    }

    fn umfOsMemoryProviderParamsSetNumaMode(params: &mut OsParams, mode: i32) {
        params.numa.mode = mode;
        Ok(())
    }

    fn umfOsMemoryProviderParamsSetPartSize(params: &mut OsParams, size: usize) {
        params.numa.part_size = size;
        Ok(())
    }

    fn umfOsMemoryProviderParamsSetNumaList(params: &mut OsParams, nodes: *const u32, count: u32) {
        // SAFETY: the caller's promise.
        params.numa.nodes = unsafe { read_array(nodes, count) }?;
        Ok(())
    }

    fn umfOsMemoryProviderParamsSetPartitions(
        params: &mut OsParams, partitions: *const Partition, count: u32,
    ) {
        // SAFETY: the caller's promise.
        params.numa.partitions = unsafe { read_array(partitions, count) }?;
        Ok(())
    }

    fn umfFileMemoryProviderParamsCreate(path: &CStr, out: Out<usize>) {
        require(!path.is_empty())?;
        let (name, path) = (FileParams::NAME.into(), path.into());
        let (protection, visibility) = (READ_WRITE, abi::MAP_PRIVATE);
        out.set(into_handle(FileParams { name, protection, visibility, path }))
    }

    fn umfFileMemoryProviderParamsSetPath(params: &mut FileParams, path: &CStr) {
        require(!path.is_empty())?;
        params.path = path.into();
        Ok(())
    }
}

fn visibility(value: i32) -> Result<Visibility> {
    match value {
        abi::MAP_PRIVATE => Ok(Visibility::Private),
        abi::MAP_SHARED => Ok(Visibility::Shared),
        _ => Err(INVALID_ARGUMENT),
    }
}

pub(super) fn protection(value: i32) -> Result<MprotectFlags> {
    let known = [
        (abi::PROTECTION_NONE, MprotectFlags::empty()),
        (abi::PROTECTION_READ, MprotectFlags::READ),
        (abi::PROTECTION_WRITE, MprotectFlags::WRITE),
        (abi::PROTECTION_EXEC, MprotectFlags::EXEC),
    ];
    require(known.iter().fold(value, |rest, (bit, _)| rest & !bit) == 0)?;
    Ok(known.into_iter().filter(|(bit, _)| value & bit != 0).map(|(_, flag)| flag).collect())
}

impl ProviderParams for OsParams {
    const NAME: &CStr = c"OS";

    fn open(&self) -> Result<BuiltinProvider> {
        let (protection, policy) = (protection(self.protection)?, self.numa.policy()?);
        let pages = match visibility(self.visibility)? {
            Visibility::Private => System::new()
                .provider(MemoryKind::Host, 0, AllocFlags::NONE)
                .map_err(|_| UNKNOWN)?,
            Visibility::Shared => {
                let file = memfd_create("umf", MemfdFlags::CLOEXEC).map_err(|_| UNKNOWN)?;
                // SAFETY: nothing else has the file.
                let pages = unsafe { FileProvider::from_file(file.into(), Visibility::Shared) };
                Arc::new(pages.map_err(|_| UNKNOWN)?)
            }
        };
        let builtin = BuiltinProvider::new(
            &self.name,
            Mapped::new(pages, protection, policy),
            |error, call| {
                let code = match call {
                    Call::Alloc if error.message().starts_with("mbind") => abi::OS_BIND_FAILED,
                    Call::Alloc => abi::OS_ALLOC_FAILED,
                    Call::Free => abi::OS_FREE_FAILED,
                    Call::Purge(PurgeMode::Lazy) => abi::OS_PURGE_LAZY_FAILED,
                    Call::Purge(PurgeMode::Forced) => abi::OS_PURGE_FORCE_FAILED,
                };
                (PROVIDER_SPECIFIC, code)
            },
        );
        let (bad_alignment, no_ipc) = (INVALID_ARGUMENT, INVALID_ARGUMENT);
        Ok(BuiltinProvider { bad_alignment, no_ipc, purges_lazily: true, ..builtin })
    }
}

impl ProviderParams for FileParams {
    const NAME: &CStr = c"FILE";

    fn open(&self) -> Result<BuiltinProvider> {
        let (protection, visibility) = (protection(self.protection)?, visibility(self.visibility)?);
        let path = Path::new(OsStr::from_bytes(self.path.as_bytes()));
        let refuse = |reason: &dyn Display| {
            log(Level::Error, &format_args!("{}: {reason}", path.display()));
            INVALID_ARGUMENT
        };
        let file = backing_file::open(path, visibility).map_err(|error| refuse(&error))?;
        // SAFETY: the C caller answers for what else is done to the file.
        let pages = unsafe { FileProvider::persistent(file, visibility) };
        let memory = Mapped::new(
            Arc::new(pages.map_err(|error| refuse(&error))?),
            protection,
            NumaPolicy::Default,
        );
        let builtin = BuiltinProvider::new(&self.name, memory, |error, call| {
            let code = match call {
                Call::Alloc if error.kind() == ErrorKind::InvalidArgument => {
                    return (INVALID_ARGUMENT, 0);
                }
                Call::Alloc => abi::FILE_ALLOC_FAILED,
                Call::Free => abi::FILE_FREE_FAILED,
                Call::Purge(_) => abi::FILE_PURGE_FAILED,
            };
            (PROVIDER_SPECIFIC, code)
        });
        // As in UMF. A mapping that stayed would also keep the file locked.
        Ok(BuiltinProvider { frees_all: true, no_ipc: INVALID_ARGUMENT, ..builtin })
    }
}

struct Mapped {
    pages: Arc<dyn MemoryProvider>,
    info: ProviderInfo,
    protection: MprotectFlags,
    placer: NumaPlacer,
}

impl Mapped {
    const AS_MAPPED: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::WRITE);

    fn new(
        pages: Arc<dyn MemoryProvider>,
        protection: MprotectFlags,
        policy: NumaPolicy,
    ) -> Arc<Self> {
        let mut info = pages.info().clone();
        if !protection.contains(Self::AS_MAPPED) {
            info.address_space = AddressSpace::Device;
        }
        let placer = NumaPlacer::new(policy, info.min_page_size);
        Arc::new(Self { pages, info, protection, placer })
    }

    /// # Safety
    ///
    /// The allocation is new, and nobody else knows of it.
    unsafe fn prepare(&self, Allocation { address, len, .. }: Allocation) -> providers::Result<()> {
        if self.protection != Self::AS_MAPPED {
            let start = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: the caller's promise.
            unsafe { mprotect(start, len, self.protection) }.map_err(|errno| {
                ProviderError::new(ErrorKind::Driver, format!("mprotect: {errno}"))
            })?;
        }
        self.placer.apply(address, len)
    }
}

// SAFETY: the allocations are another provider's, and `info` says if the CPU is kept out of them.
unsafe impl MemoryProvider for Mapped {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> providers::Result<Allocation> {
        let allocation = self.pages.alloc(size, align)?;
        // SAFETY: it was allocated just now.
        unsafe {
            self.prepare(allocation).map_err(|error| {
                let pages = Arc::clone(&self.pages);
                error.after_freeing(move || pages.free(allocation))
            })
        }?;
        Ok(allocation)
    }

    unsafe fn free(&self, allocation: Allocation) -> providers::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.pages.free(allocation) }
    }

    fn purge(&self) -> Option<&dyn Purge> {
        self.pages.purge()
    }

    fn split_merge(&self) -> Option<&dyn SplitMerge> {
        self.pages.split_merge()
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        self.pages.ipc()
    }
}
