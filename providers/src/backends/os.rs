//! The raw calls to Linux. Ranges are whole pages.

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::traits::{
    Allocation, DriverIpcHandle, ErrorKind, Lock, ProviderError, PurgeMode, Result, no_cancel,
};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// The most NUMA nodes that Linux can be built for.
pub(crate) const MAX_NODES: usize = 1024;
pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// What stands behind a new private mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageKind {
    /// Nothing: the CPU faults on the addresses.
    None,
    /// Ordinary pages.
    Ordinary,
    /// Ordinary pages that the kernel does not count against its limit until they are touched.
    Overcommitted,
    /// Pages of [`HUGE_PAGE`] bytes from the kernel's reserved pool.
    Huge,
}

pub(crate) fn page_size() -> usize {
    rustix::param::page_size()
}

/// The machine's memory in bytes.
pub(crate) fn total_memory() -> usize {
    let info = rustix::system::sysinfo();
    (info.totalram as usize).saturating_mul(info.mem_unit as usize)
}

/// The most that one allocation could ever have behind it.
pub(crate) fn memory_and_swap() -> usize {
    let info = rustix::system::sysinfo();
    (info.totalram as usize + info.totalswap as usize).saturating_mul(info.mem_unit as usize)
}

/// The kernel's estimate of what can be allocated without swapping.
pub(crate) fn available_memory() -> Option<usize> {
    let report = no_cancel(|| std::fs::read_to_string("/proc/meminfo")).ok()?;
    let line = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.trim_end_matches("kB").trim().parse::<usize>().ok()?.checked_mul(1024)
}

/// Fails unless a range is one or more whole units.
pub(crate) fn check_units(address: usize, len: usize, unit: usize) -> Result<()> {
    if len != 0 && (address | len).is_multiple_of(unit) {
        return Ok(());
    }
    let message = format!("{len} bytes at {address:#x} are not whole units of {unit} bytes");
    Err(ProviderError::new(ErrorKind::InvalidArgument, message))
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

pub(crate) fn failed(call: &'static str) -> impl Fn(Errno) -> ProviderError {
    move |errno| {
        let kind = match errno {
            Errno::NOMEM | Errno::AGAIN | Errno::FBIG => ErrorKind::OutOfMemory,
            Errno::INVAL => ErrorKind::InvalidArgument,
            Errno::NOSYS | Errno::PERM | Errno::OPNOTSUPP => ErrorKind::Unsupported,
            _ => ErrorKind::Driver,
        };
        let text = describe(&errno.into());
        ProviderError::new(kind, format!("{call}: {text}")).with_code(errno.raw_os_error())
    }
}

/// The cause of an error, without its code.
pub(crate) fn describe(error: &std::io::Error) -> String {
    match (Errno::from_io_error(error), error.kind().to_string()) {
        (Some(Errno::MFILE), _) => "too many open files for `ulimit -n`".to_owned(),
        (Some(errno), kind) if kind.starts_with("uncategorized") => {
            let code = format!(" (os error {})", errno.raw_os_error());
            error.to_string().trim_end_matches(&code).to_owned()
        }
        (_, kind) => kind,
    }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Maps `len` private bytes at a multiple of `align`.
pub(crate) fn map(len: usize, align: usize, pages: PageKind) -> Result<usize> {
    let (protection, flags, page) = match pages {
        PageKind::None => (ProtFlags::empty(), MapFlags::NORESERVE, page_size()),
        PageKind::Ordinary => (READ_WRITE, MapFlags::empty(), page_size()),
        PageKind::Overcommitted => (READ_WRITE, MapFlags::NORESERVE, page_size()),
        PageKind::Huge => (READ_WRITE, MapFlags::HUGETLB | MapFlags::HUGE_2MB, HUGE_PAGE),
    };
    let padded = len.checked_add(align.saturating_sub(page)).ok_or(Errno::NOMEM);
    let padded = padded.map_err(failed("mmap"))?;
    // SAFETY: the kernel picks addresses that nothing uses.
    let mapped = unsafe {
        mm::mmap_anonymous(ptr::null_mut(), padded, protection, flags | MapFlags::PRIVATE)
    };
    let start = mapped.map_err(failed("mmap"))?.expose_provenance();
    let address = start.next_multiple_of(align);
    for (from, to) in [(start, address), (address + len, start + padded)] {
        if from < to {
            // SAFETY: the padding is ours and unused. Should this fail, only addresses are lost.
            let _ = unsafe { unmap(from, to - from) };
        }
    }
    Ok(address)
}

/// Lengthens a file, without the signal that passing the process's limit would raise.
pub(crate) fn grow_file(file: impl AsFd, len: usize) -> Result<()> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    let grown = match limit.unwrap_or(u64::MAX).min(i64::MAX as u64) < len as u64 {
        true => Err(Errno::FBIG),
        false => rustix::fs::ftruncate(file, len as u64),
    };
    grown.map_err(failed("ftruncate"))
}

/// Gives back the pages and the disk blocks of a part of a file, which then reads as zeros.
pub(crate) fn punch_hole(file: impl AsFd, offset: usize, len: usize) -> Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let punch = || rustix::fs::fallocate(&file, mode, offset as u64, len as u64);
    rustix::io::retry_on_intr(punch).map_err(failed("fallocate"))
}

/// Maps a part of a file, shared, at a multiple of `align`.
pub(crate) fn map_file(
    file: impl AsFd,
    offset: usize,
    len: usize,
    align: usize,
    protection: ProtFlags,
) -> Result<usize> {
    let address = map(len, align, PageKind::None)?;
    // SAFETY: the addresses were reserved just now, and nobody else knows of them.
    unsafe {
        map_file_at(file, offset, address, len, protection).inspect_err(|_| _ = unmap(address, len))
    }?;
    Ok(address)
}

/// On a DAX file system, maps a range anew with `MAP_SYNC`, so that flushing the CPU's caches makes
/// writes last. After an error the range is unmapped.
///
/// # Safety
///
/// The range is the caller's new and writable mapping of that part of the file.
pub(crate) unsafe fn sync_if_dax(
    file: impl AsFd,
    offset: usize,
    address: usize,
    len: usize,
) -> Result<()> {
    let flags = MapFlags::SHARED_VALIDATE | MapFlags::SYNC;
    // SAFETY: the caller's promise, and nobody else knows of the trial page.
    unsafe {
        // Tried elsewhere first, since a refusal at a fixed address can leave a hole there.
        let Ok(trial) = mm::mmap(ptr::null_mut(), page_size(), READ_WRITE, flags, &file, 0) else {
            return Ok(());
        };
        let _ = mm::munmap(trial, page_size());
        mm::mmap(pointer(address), len, READ_WRITE, flags | MapFlags::FIXED, &file, offset as u64)
            .map(|mapped| _ = mapped.expose_provenance())
            .inspect_err(|_| _ = unmap(address, len))
            .map_err(failed("mmap"))
    }
}

/// # Safety
///
/// As for [`unmap`].
pub(crate) unsafe fn map_file_at(
    file: impl AsFd,
    offset: usize,
    address: usize,
    len: usize,
    protection: ProtFlags,
) -> Result<()> {
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: the caller's promise.
    let mapped = unsafe { mm::mmap(pointer(address), len, protection, flags, file, offset as u64) };
    mapped.map(|mapped| _ = mapped.expose_provenance()).map_err(failed("mmap"))
}

/// Maps what another process has exported as a file and an offset.
pub(crate) fn map_exported(driver_handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
    let (file, offset) = (driver_handle.required_descriptor()?, driver_handle.offset);
    check_units(offset, len, page_size())?;
    if (rustix::fs::fstat(file).map_err(failed("fstat"))?.st_size as usize)
        < offset.saturating_add(len)
    {
        return Err(ProviderError::new(ErrorKind::InvalidArgument, "the shared file is too short"));
    }
    // The file may be one of huge pages.
    let align = if len < HUGE_PAGE { 1 } else { HUGE_PAGE };
    Ok(Allocation { address: map_file(file, offset, len, align, READ_WRITE)?, len, handle: offset })
}

/// # Safety
///
/// The range is the caller's, and nothing uses it any more.
pub(crate) unsafe fn unmap(address: usize, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(pointer(address), len) }.map_err(|errno| match errno {
        Errno::NOMEM => failed("munmap, with `vm.max_map_count` mappings in use")(errno),
        _ => failed("munmap")(errno),
    })
}

/// Gives memory back. The kernel refuses to split a mapping once the process has `vm.max_map_count`
/// of them. The pages then go at once, and the addresses with a later call.
///
/// # Safety
///
/// As for [`unmap`].
pub(crate) unsafe fn free(address: usize, len: usize) -> Result<()> {
    static STILL_MAPPED: Lock<Vec<(usize, usize)>> = Lock::new(Vec::new());
    static HAS_ANY: AtomicBool = AtomicBool::new(false);
    // SAFETY: the caller's promise.
    let outcome = unsafe { unmap(address, len) };
    if outcome.is_ok() && !HAS_ANY.load(Relaxed) {
        return Ok(());
    }
    let Ok(mut ranges) = STILL_MAPPED.lock() else { return outcome };
    match outcome {
        Ok(()) => {
            // SAFETY: each range was given up by an earlier call, and has stayed mapped since.
            let goes = |&mut (address, len): &mut _| unsafe { unmap(address, len) }.is_ok();
            while ranges.pop_if(goes).is_some() {}
        }
        Err(error) => {
            let can_wait = error.kind() == ErrorKind::OutOfMemory && ranges.try_reserve(1).is_ok();
            // SAFETY: the caller's promise.
            if !can_wait || unsafe { purge(address, len, PurgeMode::Forced) }.is_err() {
                return Err(error);
            }
            ranges.push((address, len));
        }
    }
    HAS_ANY.store(!ranges.is_empty(), Relaxed);
    Ok(())
}

/// Drops a range's pages and makes it fault, in one step that keeps the addresses taken.
///
/// # Safety
///
/// As for [`unmap`].
pub(crate) unsafe fn blank(address: usize, len: usize) -> Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the caller's promise.
    let mapped = unsafe { mm::mmap_anonymous(pointer(address), len, ProtFlags::empty(), flags) };
    mapped.map(drop).map_err(failed("mmap"))
}

/// Moves a mapping with its pages over reserved addresses. `from` is no longer the caller's.
///
/// # Safety
///
/// Both ranges are the caller's, and nothing uses either.
pub(crate) unsafe fn move_in(from: usize, to: usize, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    let moved =
        unsafe { mm::mremap_fixed(pointer(from), len, len, MremapFlags::MAYMOVE, pointer(to)) };
    if moved.is_err() {
        // The kernel may have cleared the destination before it failed.
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: this replaces no mapping.
        let _ = unsafe { mm::mmap_anonymous(pointer(to), len, ProtFlags::empty(), flags) };
    }
    moved.map(|moved| _ = moved.expose_provenance()).map_err(failed("mremap"))
}

/// Moves a range's pages to a new mapping, and returns its address. The old range stays mapped,
/// so no other thread's `mmap` can land in it. Needs Linux 5.7.
///
/// # Safety
///
/// As for [`unmap`].
pub(crate) unsafe fn move_out(from: usize, len: usize) -> Result<usize> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
    // With this flag the kernel reads a fifth argument, which rustix's `mremap` does not set.
    // SAFETY: the caller's promise; the kernel picks a destination that nothing uses.
    let moved = unsafe { libc::mremap(pointer(from), len, len, flags, ptr::null_mut::<c_void>()) };
    if moved == libc::MAP_FAILED {
        return Err(failed("mremap")(last_errno()));
    }
    Ok(moved.expose_provenance())
}

/// # Safety
///
/// The range is the caller's, and its contents are not needed.
pub(crate) unsafe fn purge(address: usize, len: usize, mode: PurgeMode) -> Result<()> {
    // SAFETY: the caller's promise.
    let advise = |advice| unsafe { mm::madvise(pointer(address), len, advice) };
    // Reserved huge pages cannot be freed lazily.
    if mode == PurgeMode::Lazy && advise(Advice::LinuxFree).is_ok() {
        return Ok(());
    }
    advise(Advice::LinuxDontNeed).map_err(failed("madvise"))
}

/// Asks for transparent huge pages. A kernel without them uses ordinary ones.
pub(crate) fn prefer_huge_pages(address: usize, len: usize) {
    // SAFETY: this advice changes no contents.
    let _ = unsafe { mm::madvise(pointer(address), len, Advice::LinuxHugepage) };
}

/// Makes a range resident and keeps it so.
///
/// # Safety
///
/// The range is mapped and readable.
pub(crate) unsafe fn lock(address: usize, len: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mm::mlock(pointer(address), len) }.map_err(failed("mlock"))
}

/// Gives a range's future pages one of the kernel's NUMA policies.
pub(crate) fn bind(address: usize, len: usize, mode: i32, nodes: &[u32]) -> Result<()> {
    const WORD: usize = libc::c_ulong::BITS as usize;
    let mut mask = [0 as libc::c_ulong; MAX_NODES / WORD];
    for node in nodes.iter().map(|&node| node as usize) {
        *mask.get_mut(node / WORD).ok_or(Errno::INVAL).map_err(failed("mbind"))? |=
            1 << (node % WORD);
    }
    let (mode, flags) = (mode as usize, 0_usize);
    // SAFETY: a policy changes no contents, and the kernel reads one bit fewer than it is told.
    let status = unsafe {
        libc::syscall(libc::SYS_mbind, address, len, mode, mask.as_ptr(), MAX_NODES + 1, flags)
    };
    if status == 0 { Ok(()) } else { Err(failed("mbind")(last_errno())) }
}
