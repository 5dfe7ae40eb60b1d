//! A back end of a user's own, whose providers have no optional capability.

use std::sync::Mutex;

use usmpool::providers::{
    AddressSpace, Allocation, DeviceInfo, ErrorKind, MemoryProvider, MemoryUsage, ProviderInfo,
    Result,
};
use usmpool::{
    AllocFlags, DeviceBuffer, Error, HostBuffer, MemoryKind, Placement, PoolError, SharedBuffer,
    UsmAllocator,
};

use crate::*;

/// Takes its memory from `sim`, and does not tell how much there is.
#[derive(Clone, Default)]
struct Bare {
    sim: Sim,
    hides_all_memory: bool,
    requests: Arc<Mutex<Vec<(MemoryKind, AllocFlags)>>>,
}

struct BareProvider(Arc<dyn MemoryProvider>, ProviderInfo);

unsafe impl MemoryProvider for BareProvider {
    fn info(&self) -> &ProviderInfo {
        &self.1
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.0.alloc(size, align)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        unsafe { self.0.free(allocation) }
    }
}

unsafe impl Backend for Bare {
    fn name(&self) -> &str {
        "bare"
    }

    fn devices(&self) -> &[DeviceInfo] {
        self.sim.devices()
    }

    fn memory_usage(&self, _device: usize) -> Result<MemoryUsage> {
        Ok(MemoryUsage::default())
    }

    fn provider(
        &self,
        kind: MemoryKind,
        device: usize,
        flags: AllocFlags,
    ) -> Result<Arc<dyn MemoryProvider>> {
        self.requests.lock().unwrap().push((kind, flags));
        let inner = self.sim.provider(kind, device, flags)?;
        let mut info = ProviderInfo::new("bare", kind, inner.info().alignment);
        if self.hides_all_memory {
            info.address_space = AddressSpace::Device;
        }
        Ok(Arc::new(BareProvider(inner, info)))
    }
}

#[test]
fn each_set_of_flags_that_applies_gets_a_provider_of_its_own_once() {
    let (bare, none) = (Bare::default(), AllocFlags::NONE);
    let context = context_on(bare.clone(), config("1"));
    let pool = context.default_pool();
    let on_device = none.initial_placement(Placement::Device);
    let all = on_device.read_only().write_combined();
    let requests = [
        (MemoryKind::Host, none, none),
        (MemoryKind::Host, all, none.write_combined()),
        (MemoryKind::Device, all, none),
        (MemoryKind::Shared, none.write_combined(), none),
        (MemoryKind::Shared, on_device, on_device),
        (MemoryKind::Shared, none.read_only(), none.read_only()),
        (MemoryKind::Shared, all, on_device.read_only()),
    ];
    for (kind, asked, applied) in requests.into_iter().chain(requests) {
        let ptr = match kind {
            MemoryKind::Host => pool.alloc_host(64, 0, asked),
            MemoryKind::Device => pool.alloc(DEVICE.with_flags(asked), 64, 0),
            MemoryKind::Shared => pool.alloc_shared(0, 64, 0, asked),
        };
        let memory = context.pointer_info(ptr.unwrap()).unwrap().memory;
        assert_eq!((memory.kind(), memory.flags()), (kind, applied));
    }
    assert_eq!(*bare.requests.lock().unwrap(), requests.map(|(kind, _, applied)| (kind, applied)));
}

#[test]
fn memory_out_of_the_cpus_reach_never_becomes_a_slice() {
    let context = context_on(Bare { hides_all_memory: true, ..Bare::default() }, config("1"));
    let (pool, refusal) = (context.default_pool(), "the CPU cannot reach this memory");
    let errors = [
        HostBuffer::<u8>::zeroed(pool, 8).unwrap_err(),
        SharedBuffer::<u8>::zeroed(pool, 0, 8).unwrap_err(),
        UsmAllocator::new(pool, HOST).unwrap_err(),
    ];
    assert!(errors.iter().all(|it| *it == Error::InvalidArgument(refusal)), "{errors:?}");
}

#[test]
fn without_copies_only_what_the_cpu_can_reach_has_contents() {
    let context = context_on(Bare::default(), config("1"));
    let pool = context.default_pool();
    let mut shared = SharedBuffer::filled(pool, 0, 5, 0x0102_u16).unwrap();
    shared.copy_from(1, &HostBuffer::from_slice(pool, &[7, 8]).unwrap(), ..).unwrap();
    assert_eq!(*shared, [0x0102, 7, 8, 0x0102, 0x0102]);

    let errors = [
        DeviceBuffer::<u8>::zeroed(pool, 0, 8).unwrap_err(),
        pool.alloc_zeroed(DEVICE, 8, 0).unwrap_err(),
        shared.prefetch(.., Placement::Host).unwrap_err(),
    ];
    assert_eq!(errors.map(|it| it.provider_error().unwrap().kind()), [ErrorKind::Unsupported; 3]);
    assert_eq!(pool.stats().of(DEVICE).live_blocks, 0);
}

#[test]
fn a_percentage_of_an_unknown_size_is_an_error() {
    let context = context_on(Bare::default(), config("limit=50%"));
    for memory in MEMORIES {
        let error = context.default_pool().alloc(memory, 8, 0).unwrap_err();
        assert!(matches!(error, Error::Pool(PoolError::InvalidSettings(_))), "{error}");
    }
}
