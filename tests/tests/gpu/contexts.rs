//! Whose context is current, who owns it, and its end.

use std::thread;

use usmpool_providers::cuda::Cuda;
use usmpool_tests::in_forked_child;

use crate::*;

#[test]
fn a_free_goes_to_its_own_context_and_restores_the_callers() {
    on_both(|gpu| {
        for kind in MemoryKind::ALL {
            let provider = gpu.backend.provider(kind, 1, AllocFlags::NONE).unwrap();
            for current in [None, Some(0), Some(1)] {
                let block = provider.alloc(100, 0).unwrap();
                assert_eq!(gpu.block_at(block.address).unwrap().device, 1);
                let free = || {
                    current.inspect(|&device| gpu.native.select_device(device));
                    let before = gpu.native.current();
                    unsafe { provider.free(block) }.unwrap();
                    assert_eq!(gpu.native.current(), before);
                    assert!(provider.alloc(1 << 50, 0).is_err());
                    assert_eq!(gpu.native.current(), before);
                };
                thread::scope(|scope| scope.spawn(free).join().unwrap());
                assert_eq!(gpu.outstanding_bytes(), 0);
            }
        }
    });
}

#[test]
fn an_adopted_context_is_used_and_not_destroyed() {
    on(Vendor::Cuda.driver().devices(2), |gpu| unsafe {
        let context = gpu.native.get("cuCtxCreate_v2", &[0, 1]);
        gpu.native.call("cuCtxSetCurrent", &[0]);
        let cuda = Cuda::adopt(&[context]).unwrap();
        assert_eq!((cuda.devices()[0].native_id, cuda.native_context(0)), (1, Ok(context)));
        let provider = cuda.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
        let block = provider.alloc(100, 0).unwrap();
        provider.transfer().unwrap().fill(block.address, 100, &[1]).unwrap();
        provider.free(block).unwrap();
        drop((cuda, provider));
        assert_eq!(gpu.calls("cuDevicePrimaryCtx*|cuCtxDestroy_v2"), 0);
        assert_eq!((gpu.tally("contexts"), gpu.tally("streams"), gpu.native.current()), (1, 0, 0));

        let other = gpu.native.get("cuCtxCreate_v2", &[0, 1]);
        assert_eq!(Cuda::adopt(&[context, context]).unwrap().devices().len(), 2);
        for bad in [&[][..], &[0], &[context, other]] {
            assert_eq!(kind_of(Cuda::adopt(bad)), Some(ErrorKind::InvalidArgument));
        }
    });
}

#[test]
fn a_device_that_is_listed_twice_is_one_device() {
    on(Vendor::Cuda.driver().devices(2), |gpu| {
        let cuda = Cuda::with_devices(&[1, 1]).unwrap();
        assert_eq!(cuda.devices()[0], cuda.devices()[1]);
        assert_eq!(cuda.native_context(0), cuda.native_context(1));
        assert_eq!(gpu.calls("cuDevicePrimaryCtxRetain"), 1);
    });
}

#[test]
fn memory_that_is_never_freed_keeps_its_context() {
    on(Vendor::Cuda.driver(), |gpu| {
        let block = gpu.provider(MemoryKind::Host).alloc(100, 0).unwrap();
        drop(gpu.backend);
        assert!(gpu.control.block_at(block.address).is_some());
    });
}

#[test]
fn everything_can_be_given_back_after_the_driver_has_shut_down() {
    on_both(|gpu| unsafe {
        let providers = MemoryKind::ALL.map(|kind| gpu.provider(kind));
        let blocks = providers.each_ref().map(|provider| provider.alloc(100, 0).unwrap());
        let mapper = providers[1].virtual_memory().unwrap();
        let (range, mut granule) =
            (mapper.reserve(2 * MIB).unwrap(), mapper.create(2 * MIB).unwrap());
        mapper.map(&mut granule, range).unwrap();
        let stream = gpu.stream();
        let _event = stream.record().unwrap();

        gpu.shut_down();
        assert_eq!(providers[1].alloc(100, 0).unwrap_err().code(), Some(4));
        providers.iter().zip(blocks).for_each(|(provider, block)| provider.free(block).unwrap());
        mapper.unmap(&mut granule, range).unwrap();
        mapper.release(&granule).unwrap();
        mapper.unreserve(range, 2 * MIB).unwrap();
    });
}

#[test]
fn a_forked_child_gets_errors_and_makes_no_call() {
    on_both(|gpu| unsafe {
        let (provider, stream) = (gpu.provider(MemoryKind::Device), gpu.stream());
        let (block, event) = (provider.alloc(100, 0).unwrap(), stream.record().unwrap());
        let mut objects = Some((gpu, provider, stream, event));
        in_forked_child(|| {
            let (gpu, provider, stream, event) = objects.take().unwrap();
            let errors = [
                kind_of(provider.alloc(100, 0)),
                kind_of(provider.free(block)),
                kind_of(stream.synchronize()),
                kind_of(event.is_complete()),
                kind_of(open_backend(gpu.vendor.name())),
            ];
            assert_eq!(errors, [Some(ErrorKind::Forked); 5]);
        });
        objects.unwrap().1.free(block).unwrap();
    });
}
