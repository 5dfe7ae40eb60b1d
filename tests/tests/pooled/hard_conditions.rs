//! A process at its limits, and threads that are being cancelled.

use std::fs::{self, File};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use usmpool::providers::file::{FileProvider, Visibility};
use usmpool::providers::{AllocFlags, MemoryProvider};
use usmpool::{PoolDescriptor, SharedBuffer, UsmBlock, UsmPool};
use usmpool_test_support::{alone, set_limit, with_cancellation_pending};
use usmpool_tests::{Sandbox, use_every_capability};

use crate::*;

fn system_pool(config: &str, is_exportable: bool) -> UsmPool {
    let descriptor = PoolDescriptor::from(config.parse::<Config>().unwrap());
    UsmPool::new(&Context::open("system").unwrap(), descriptor.exportable(is_exportable)).unwrap()
}

#[test]
fn an_exportable_pool_uses_the_offsets_of_its_file_again() {
    alone(|| {
        set_limit(libc::RLIMIT_FSIZE, 128 * MIB as u64);
        for config in ["1", "vmm=off", "0"] {
            let pool = system_pool(config, true);
            let take = |size| UsmBlock::new(&pool, DEVICE, size, 0);
            let mut kept = Vec::new();
            for _ in 0..20 {
                let block = take(16 * MIB).unwrap();
                kept.push(take(512).unwrap());
                drop(block);
                pool.trim(0).unwrap();
            }
            assert!(take(256 * MIB).unwrap_err().is_out_of_memory());
            assert!(take(32 * MIB).is_ok());
        }
    });
}

#[test]
fn running_out_of_descriptors_is_named() {
    alone(|| {
        let (exportable, folder) = (system_pool("1", true), std::env::temp_dir());
        let block = UsmBlock::new(&exportable, DEVICE, 512, 0).unwrap();
        set_limit(libc::RLIMIT_NOFILE, 0);
        let messages = [
            exportable.export_ipc(block.ptr()).unwrap_err().to_string(),
            UsmBlock::new(&exportable, Memory::host(), 512, 0).unwrap_err().to_string(),
            FileProvider::temporary(folder, Visibility::Shared).unwrap_err().to_string(),
        ];
        for message in messages {
            assert!(message.contains("too many open files for `ulimit -n`"), "{message}");
        }
    });
}

/// Mappings that bring the process to `vm.max_map_count`.
struct Filler(usize, usize);

impl Filler {
    fn new() -> Self {
        let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let limit: usize = limit.trim().parse().unwrap();
        assert!(limit <= 1 << 21, "vm.max_map_count is {limit}, which is too many to make");
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (len, flags) = (2 * limit * page, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = unsafe { libc::mmap(null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        // Each page with other rights is a mapping of its own.
        let is_refused = |at| unsafe { libc::mprotect(start.add(at), page, libc::PROT_READ) } != 0;
        assert!((0..len).step_by(2 * page).any(is_refused));
        Self(start.expose_provenance(), len)
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        unsafe { libc::munmap(with_exposed_provenance_mut(self.0), self.1) };
    }
}

/// `None` if the page is not mapped.
fn is_resident(address: usize) -> Option<bool> {
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, mut flags) = (with_exposed_provenance_mut(address / page * page), 0);
    (unsafe { libc::mincore(start, page, &raw mut flags) } == 0).then_some(flags & 1 != 0)
}

#[test]
fn pages_go_back_when_the_process_has_all_the_mappings_that_it_may() {
    for config in ["1", "vmm=off", "0"] {
        alone(|| {
            let pool = system_pool(config, false);
            let make = |_| SharedBuffer::from_slice(&pool, 0, &vec![1_u8; 4 * MIB]).unwrap();
            let mut buffers: Vec<_> = (0..9).map(make).map(Some).collect();
            let mut middles = Vec::with_capacity(buffers.len());
            let filler = Filler::new();
            // Each has live neighbours, so unmapping it takes one more mapping.
            for buffer in buffers.iter_mut().skip(1).step_by(2).filter_map(Option::take) {
                middles.push(buffer[2 * MIB..].as_ptr().addr());
            }
            let trimmed = pool.trim(0);
            drop(filler);
            assert_eq!((trimmed, pool.stats().reserved()), (Ok(()), 5 * 4 * MIB), "{config}");
            assert!(middles.iter().all(|it| is_resident(*it) != Some(true)), "{config}");
            drop(buffers);
            pool.trim(0).unwrap();
            assert_eq!(pool.stats().reserved(), 0, "{config}");
        });
    }
}

#[test]
fn addresses_that_could_not_be_unmapped_go_with_a_later_free() {
    alone(|| {
        let system = open_backend("system").unwrap();
        let provider = system.provider(MemoryKind::Host, 0, AllocFlags::NONE).unwrap();
        let (split, whole) = (provider.split_merge().unwrap(), provider.alloc(3 * MIB, 0).unwrap());
        let (first, rest) = unsafe { split.split(whole, MIB) }.unwrap();
        let (middle, _) = unsafe { split.split(rest, MIB) }.unwrap();
        let filler = Filler::new();
        let freed = unsafe { provider.free(middle) };
        drop(filler);
        assert_eq!((freed, is_resident(middle.address)), (Ok(()), Some(false)));
        unsafe { provider.free(first) }.unwrap();
        assert_eq!(is_resident(middle.address), None);
    });
}

#[test]
fn no_call_of_a_back_end_is_a_cancellation_point() {
    for name in Vendor::ALL.map(Vendor::name).into_iter().chain(["system", "sim"]) {
        Sandbox::new(Vendor::ALL.map(Vendor::driver)).run(|| {
            with_cancellation_pending(|| use_every_capability(&*open_backend(name).unwrap()));
        });
    }
}

#[test]
fn no_call_of_a_file_provider_is_a_cancellation_point() {
    alone(|| {
        let not_regular = File::open("/dev/null").unwrap();
        with_cancellation_pending(|| {
            assert!(unsafe { FileProvider::from_file(not_regular, Visibility::Shared) }.is_err());
            let file = FileProvider::temporary(std::env::temp_dir(), Visibility::Shared).unwrap();
            unsafe { file.free(file.alloc(MIB, 0).unwrap()) }.unwrap();
        });
    });
}
