//! What the kernel really does with the memory of `system` and `sim`.

// Every range here is an allocation or a reservation that the test itself has just made.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use usmpool_providers::conformance::{Outcome, check_provider};
use usmpool_providers::sim::Sim;
use usmpool_providers::system::{
    HugePages, NumaPolicy, NumaShare, System, SystemOptions, Topology,
};
use usmpool_providers::{
    AllocFlags, Backend, ErrorKind, MemoryKind, MemoryProvider, PurgeMode, StreamOrder,
};
use usmpool_test_support::{alone, fork, in_forked_child, refuse_system_call};

const GRANULE: usize = 2 << 20;

fn system(options: SystemOptions) -> Arc<dyn MemoryProvider> {
    System::with_options(options).provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap()
}

fn byte(address: usize) -> *mut u8 {
    with_exposed_provenance_mut(address)
}

fn faults(address: usize) -> bool {
    let child = fork(|| unsafe {
        // A sanitizer would catch the signal.
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        byte(address).read_volatile();
    });
    child.wait().signal() == Some(libc::SIGSEGV)
}

/// Panics if any of the range is not mapped at all.
fn resident_bytes(address: usize, len: usize) -> usize {
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut pages = vec![0; len / page];
    assert_eq!(unsafe { libc::mincore(byte(address).cast(), len, pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|flags| *flags & 1 != 0).count() * page
}

/// The kernel's two-letter flags for the mapping at `address`.
fn has_flag(address: usize, flag: &str) -> bool {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let holds_address = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        Some((start?..end?).contains(&address))
    };
    let mut entry = smaps.lines().skip_while(|line| holds_address(line) != Some(true));
    entry.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').any(|found| found == flag)
}

fn assert_conforms(provider: &dyn MemoryProvider, skipped: &[&str]) {
    for check in check_provider(provider) {
        let expected =
            if skipped.contains(&check.name) { Outcome::Skipped } else { Outcome::Passed };
        assert_eq!(check.outcome, expected, "{check}");
    }
}

#[test]
fn only_device_memory_of_sim_faults() {
    let sim = Sim::new();
    for kind in MemoryKind::ALL {
        let provider = sim.provider(kind, 0, AllocFlags::NONE).unwrap();
        assert_eq!(faults(provider.alloc(1, 0).unwrap().address), kind == MemoryKind::Device);
        if let Some(memory) = provider.virtual_memory() {
            let range = memory.reserve(GRANULE).unwrap();
            unsafe { memory.map(&mut memory.create(GRANULE).unwrap(), range) }.unwrap();
            assert!(faults(range));
        }
    }
}

#[test]
fn sim_refuses_calls_after_a_fork() {
    let device = Sim::new().provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
    let refused = || assert_eq!(device.alloc(1, 0).unwrap_err().kind(), ErrorKind::Forked);
    in_forked_child(refused);
}

#[test]
fn sims_controls_fail_in_a_child_that_was_forked_while_it_was_in_use() {
    let sim = Sim::new();
    let stream = sim.streams().unwrap().create_stream(0, StreamOrder::InOrder).unwrap();
    let handle = stream.native_handle();
    sim.stall(handle).unwrap();
    in_forked_child(|| assert_eq!(sim.pending(handle), Ok(0)));
    let child = std::thread::scope(|scope| {
        scope.spawn(|| stream.synchronize().unwrap());
        while sim.pending(handle) == Ok(0) {
            std::thread::yield_now();
        }
        let child = fork(|| assert_eq!(sim.pending(handle).unwrap_err().kind(), ErrorKind::Forked));
        sim.resume(handle).unwrap();
        child
    });
    assert!(child.wait().success());
}

#[test]
fn system_memory_is_private_across_a_fork() {
    let provider = system(SystemOptions::default());
    let memory = provider.virtual_memory().unwrap();
    let (block, range) = (provider.alloc(1, 0).unwrap(), memory.reserve(2 * GRANULE).unwrap());
    let mut granule = memory.create(GRANULE).unwrap();
    let bytes = [block.address, range].map(byte);
    unsafe {
        memory.map(&mut granule, range).unwrap();
        bytes.iter().for_each(|byte| byte.write_volatile(1));
        in_forked_child(|| {
            assert_eq!(bytes.map(|byte| byte.replace(2)), [1, 1]);
            memory.unmap(&mut granule, range).unwrap();
            memory.map(&mut granule, range + GRANULE).unwrap();
            byte(range + GRANULE).write_volatile(3);
            provider.free(block).unwrap();
        });
        assert_eq!(bytes.map(|byte| byte.read_volatile()), [1, 1]);
    }
}

#[test]
fn a_forced_purge_drops_resident_pages() {
    let provider = system(SystemOptions::default());
    let (purge, at) = (provider.purge().unwrap(), provider.alloc(2 * GRANULE, 0).unwrap().address);
    unsafe {
        byte(at).write_bytes(1, 2 * GRANULE);
        purge.purge(at, GRANULE, PurgeMode::Forced).unwrap();
        let misaligned = purge.purge(at + GRANULE, 1, PurgeMode::Forced);
        assert_eq!(misaligned.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert_eq!([at, at + GRANULE].map(|at| resident_bytes(at, GRANULE)), [0, GRANULE]);
}

#[test]
fn a_moved_granule_keeps_its_pages_and_leaves_its_addresses_reserved() {
    const TERABYTE: usize = 1 << 40;
    let (provider, len) = (system(SystemOptions::default()), 3 * GRANULE);
    let memory = provider.virtual_memory().unwrap();
    let (range, mut granule) = (memory.reserve(TERABYTE).unwrap(), memory.create(len).unwrap());
    let far = range + TERABYTE - len;
    unsafe {
        memory.map(&mut granule, range).unwrap();
        byte(range).write_bytes(1, len);
        memory.unmap(&mut granule, range).and(memory.map(&mut granule, far)).unwrap();
        assert_eq!([range, far].map(|at| resident_bytes(at, len)), [0, len]);
        assert!(faults(range) && !faults(far));
        memory.unmap(&mut granule, far).and(memory.release(&granule)).unwrap();
        memory.unreserve(range, TERABYTE).unwrap();
    }
}

#[test]
fn a_granule_that_the_kernel_will_not_move_loses_only_its_pages() {
    let provider = system(SystemOptions::default());
    let memory = provider.virtual_memory().unwrap();
    let (range, mut granule) =
        (memory.reserve(2 * GRANULE).unwrap(), memory.create(GRANULE).unwrap());
    unsafe {
        memory.map(&mut granule, range).unwrap();
        byte(range).write_bytes(1, GRANULE);
        // This splits the mapping in two, and `mremap` moves only one.
        assert_eq!(libc::madvise(byte(range).cast(), GRANULE / 2, libc::MADV_DONTDUMP), 0);
        memory.unmap(&mut granule, range).and(memory.map(&mut granule, range + GRANULE)).unwrap();
        assert_eq!(resident_bytes(range, 2 * GRANULE), 0);
        byte(range + GRANULE).write_bytes(2, GRANULE);
    }
    assert!(faults(range));
}

#[test]
fn transparent_huge_pages_are_asked_for_and_aligned() {
    let provider = system(SystemOptions::default().huge_pages(HugePages::Transparent));
    assert_conforms(&*provider, &["aliasing", "hints"]);
    let at = provider.alloc(GRANULE + 1, 0).unwrap().address;
    assert_eq!(at % GRANULE, 0);
    assert_eq!(has_flag(at, "hg"), fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap());
}

#[test]
#[ignore = "needs `sysctl vm.nr_hugepages=64`"]
fn reserved_huge_pages_are_real() {
    let provider = system(SystemOptions::default().huge_pages(HugePages::Reserved));
    assert_conforms(&*provider, &["virtual_memory", "aliasing", "hints"]);
    assert!(has_flag(provider.alloc(GRANULE, 0).unwrap().address, "ht"));
}

#[test]
fn more_reserved_huge_pages_than_there_are_is_exhaustion() {
    let provider = system(SystemOptions::default().huge_pages(HugePages::Reserved));
    assert!(provider.virtual_memory().is_none());
    let error = provider.alloc(2 * provider.info().total_memory.unwrap(), 0).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(libc::ENOMEM.into())));
}

#[test]
#[ignore = "needs root, or `ulimit -l 65536`"]
fn locked_memory_is_resident() {
    let provider = system(SystemOptions::default().locked(true));
    assert_conforms(&*provider, &["purge", "virtual_memory", "aliasing", "hints"]);
    let block = provider.alloc(2 * GRANULE, 0).unwrap();
    assert!(has_flag(block.address, "lo"));
    assert_eq!(resident_bytes(block.address, block.len), block.len);
}

#[test]
fn locking_past_the_limit_is_exhaustion() {
    const NOBODY: libc::uid_t = 65534;
    let provider = system(SystemOptions::default().locked(true));
    in_forked_child(|| unsafe {
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: 4096, rlim_max: 4096 });
        // The limit does not bind root. For anyone else this call fails, and is not needed.
        libc::setuid(NOBODY);
        let error = provider.alloc(GRANULE, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.message().starts_with("mlock"), "{error}");
    });
}

fn on_node(node: u32) -> Arc<dyn MemoryProvider> {
    system(SystemOptions::default().numa(NumaPolicy::Bind(vec![node])))
}

#[test]
#[ignore = "needs `mbind`, which most containers forbid"]
fn each_numa_policy_reaches_the_kernel() {
    const OF_ADDRESS: usize = 2;
    const PREFERRED_MANY: i32 = 5;
    let policies = [
        (NumaPolicy::Default, libc::MPOL_DEFAULT, 0),
        (NumaPolicy::Local, libc::MPOL_LOCAL, 0),
        (NumaPolicy::Bind(vec![0]), libc::MPOL_BIND, 1),
        (NumaPolicy::Preferred(vec![0]), PREFERRED_MANY, 1),
        (NumaPolicy::Interleave { nodes: vec![0], part_size: 0 }, libc::MPOL_INTERLEAVE, 1),
        (NumaPolicy::Interleave { nodes: vec![0], part_size: 1 }, libc::MPOL_BIND, 1),
        (NumaPolicy::Split(vec![NumaShare { node: 0, weight: 3 }; 2]), libc::MPOL_BIND, 1),
    ];
    let mut exportable = AllocFlags::NONE;
    exportable.exportable = true;
    for (policy, expected_mode, expected_nodes) in policies {
        let backend = System::with_options(SystemOptions::default().numa(policy.clone()));
        for flags in [AllocFlags::NONE, exportable] {
            let provider = backend.provider(MemoryKind::Host, 0, flags).unwrap();
            let at = provider.alloc(GRANULE, 0).unwrap().address + GRANULE - 1;
            let (mut mode, mut nodes) = (-1, [0_u64; 16]);
            let (call, bits) = (libc::SYS_get_mempolicy, 1024_usize);
            unsafe { libc::syscall(call, &raw mut mode, &raw mut nodes, bits, at, OF_ADDRESS) };
            assert_eq!((mode, nodes[0]), (expected_mode, expected_nodes), "{policy:?}");
        }
    }
    assert_conforms(&*on_node(0), &["aliasing", "hints"]);
    assert_eq!(on_node(1023).alloc(1, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_numa_node_is_refused_where_binding_is_forbidden() {
    alone(|| {
        refuse_system_call(libc::SYS_mbind, libc::EPERM);
        assert_eq!(on_node(0).alloc(1, 0).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(on_node(u32::MAX).alloc(1, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    });
}

#[test]
fn system_reports_the_machines_memory() {
    let usage = System::new().memory_usage(0).unwrap();
    assert_eq!(usage.total, system(SystemOptions::default()).info().total_memory);
    assert!(Some(0) < usage.free && usage.free <= usage.total, "{usage:?}");
    assert_eq!(System::new().memory_usage(1).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_numa_policy_needs_a_node() {
    let weightless = NumaPolicy::Split(vec![NumaShare { node: 0, weight: 0 }]);
    for policy in [NumaPolicy::Interleave { nodes: vec![], part_size: 1 }, weightless] {
        let refused = system(SystemOptions::default().numa(policy)).alloc(1, 0).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn the_topology_has_each_allowed_node_and_the_best_for_each_socket() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: String, text: String| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    assert_eq!(Topology::under(&root).by_capacity(), [0]);
    assert!(Topology::under(&root).highest_bandwidth().is_empty());
    assert!(Topology::discover().nodes().iter().any(|it| it.capacity > 0));

    // Two sockets. The first has fast memory beside it, and the second large and slow memory.
    for (id, kib, initiator, bandwidth, latency) in
        [(0, 64, 0, 100, 80), (1, 64, 1, 100, 80), (2, 16, 0, 400, 120), (10, 512, 1, 30, 300)]
    {
        let node = format!("sys/devices/system/node/node{id}");
        write(format!("{node}/meminfo"), format!("Node {id} MemTotal:   {kib} kB\n"));
        let access = format!("{node}/access{}/initiators", id % 2);
        write(format!("{access}/node{initiator}"), String::new());
        write(format!("{access}/read_bandwidth"), format!("{}\n", bandwidth + 10));
        write(format!("{access}/write_bandwidth"), format!("{}\n", bandwidth - 10));
        write(format!("{access}/read_latency"), format!("{latency}\n"));
    }
    let topology = Topology::under(&root);
    let fast = &topology.nodes()[2];
    assert_eq!((fast.capacity, fast.bandwidth, fast.latency), (16 << 10, Some(400), Some(120)));
    assert_eq!(topology.by_capacity(), [10, 0, 1, 2]);
    assert_eq!([topology.highest_bandwidth(), topology.lowest_latency()], [[2, 1], [0, 1]]);

    write("proc/self/status".into(), "Mems_allowed_list:\t0-1,10\n".into());
    assert_eq!(Topology::under(&root).highest_bandwidth(), [0, 1]);
}
