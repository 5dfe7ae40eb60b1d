//! The Neuron back end on its simulated runtime.

use std::ffi::c_char;
use std::sync::Arc;

use usmpool_providers::neuron::{Neuron, NeuronOptions};
use usmpool_providers::{
    AllocFlags, Backend, ErrorKind, MemoryKind, MemoryProvider, MemoryUsage, NoDriverCalls,
    open_backend,
};
use usmpool_tests::{Driver, Sandbox, Vendor, assert_conformance, in_forked_child, kind_and_code};

const MIB: usize = 1 << 20;
const FAILURE: i64 = 1;
const RESOURCE: i64 = 4;
const HW_ERROR: i64 = 6;

fn runtime() -> Driver {
    Vendor::Neuron.driver()
}

fn open() -> Neuron {
    Neuron::open().unwrap()
}

fn on_core(backend: &Neuron, core: usize) -> Arc<dyn MemoryProvider> {
    backend.provider(MemoryKind::Device, core, AllocFlags::NONE).unwrap()
}

#[test]
fn it_conforms_on_current_and_old_runtimes() {
    let later = ["nrt_tensor_memset", "nrt_tensor_copy", "nrt_get_vnc_memory_stats"];
    let old = runtime().without(&later).without(&["nrt_get_visible_vnc_count"]);
    for driver in [runtime(), old, runtime().set("alignment", 64)] {
        driver.devices(2).run(|nrt| {
            assert_conformance(
                &*open_backend("neuron").unwrap(),
                1,
                &["shared", "hints", "streams"],
            );
            assert_eq!((nrt.outstanding_bytes(), nrt.calls("nrt_close")), (0, 0));
        });
    }
}

#[test]
fn cores_are_claimed_once_and_only_for_device_memory() {
    runtime().devices(2).capacity(8 * MIB).run(|nrt| {
        let backend = open();
        assert_eq!(backend.devices()[1].name, "NeuronCore 1");
        assert_eq!(backend.memory_usage(0), Ok(MemoryUsage::default()));
        let host = backend.provider(MemoryKind::Host, 0, AllocFlags::NONE).unwrap();
        host.alloc(1, 0).unwrap();
        assert_eq!((&*host.info().name, nrt.calls("nrt_init|nrt_tensor*")), ("neuron-host", 0));

        std::thread::scope(|scope| {
            _ = [0, 1, 0, 1].map(|core| scope.spawn(move || on_core(&open(), core)))
        });
        let device = on_core(&backend, 1);
        assert_eq!((&*device.info().name, nrt.calls("nrt_init")), ("neuron-device", 1));
        device.alloc(MIB, 0).unwrap();
        let usage = MemoryUsage::new(Some(8 * MIB), Some(7 * MIB));
        assert_eq!((backend.memory_usage(1), device.info().total_memory), (Ok(usage), usage.total));
    });
}

#[test]
fn an_adopted_runtime_is_not_initialised_again() {
    runtime().run(|nrt| {
        type Init = extern "C" fn(i32, *const c_char, *const c_char) -> i32;
        // SAFETY: that is the function's type, and the runtime is never closed.
        let backend = unsafe {
            assert_eq!(nrt.symbol::<Init>("nrt_init")(3, c"2.9".as_ptr(), c"".as_ptr()), 0);
            Neuron::adopt(NeuronOptions::default()).unwrap()
        };
        on_core(&backend, 0).alloc(1, 0).unwrap();
        drop(backend);
        assert_eq!((nrt.calls("nrt_init"), nrt.calls("nrt_close")), (1, 0));
    });
}

#[test]
fn what_is_missing_is_named() {
    let assert_names = |what: &str| {
        let error = Neuron::open().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.message().contains(what),
            "{error}"
        );
    };
    Sandbox::new([]).run(|| assert_names("libnrt.so.1"));
    runtime().without(&["nrt_tensor_get_va"]).run(|_| assert_names("nrt_tensor_get_va"));
    runtime().devices(0).run(|_| assert_names("NeuronCore"));
}

#[test]
fn any_interior_address_has_its_tensor_and_offset() {
    runtime().devices(2).run(|nrt| {
        let backend = open();
        let device = on_core(&backend, 1);
        let allocations = [(1, 0), (5000, 0), (4096, 2 * MIB)]
            .map(|(size, align)| device.alloc(size, align).unwrap());
        assert_eq!(allocations.map(|allocation| allocation.len), [4096, 8192, 4096]);
        for allocation in allocations {
            let block = nrt.block_at(allocation.address).unwrap();
            for address in [0, 77, allocation.len - 1].map(|offset| allocation.address + offset) {
                let at = backend.locate(address).unwrap();
                assert_eq!((at.tensor, at.offset), (allocation.handle, address - block.address));
                assert_eq!((at.device, at.tensor_len), (1, block.len));
            }
            assert_eq!(backend.locate(block.address + block.len), None);
            // SAFETY: it is live and unused.
            unsafe { device.free(allocation) }.unwrap();
            assert_eq!(backend.locate(allocation.address), None);
        }
    });
}

#[test]
fn a_fill_uses_memset_or_a_bounded_staging_buffer() {
    for (driver, staged) in [(runtime(), 0), (runtime().without(&["nrt_tensor_memset"]), MIB)] {
        driver.run(|nrt| {
            let device = on_core(&open(), 0);
            let (address, mut bytes) =
                (device.alloc(8 * MIB, 0).unwrap().address, vec![0; 8 * MIB]);
            let transfer = device.transfer().unwrap();
            // SAFETY: the ranges are live.
            unsafe {
                transfer.fill(address, 8 * MIB, &[1]).unwrap();
                transfer.fill(address + 3, 8 * MIB - 4, &[9, 9]).unwrap();
                transfer.read(&mut bytes, address).unwrap();
            }
            assert!(bytes == [vec![1; 3], vec![9; 8 * MIB - 4], vec![1]].concat());
            assert_eq!(nrt.tally("largest-write"), staged as i64);
        });
    }
}

#[test]
fn bad_ranges_and_copies_between_cores_never_reach_the_runtime() {
    runtime().devices(2).run(|nrt| {
        let backend = open();
        let [first, second] = [0, 1].map(|core| on_core(&backend, core));
        let [near, far] = [&first, &second].map(|provider| provider.alloc(4096, 0).unwrap());
        let transfer = first.transfer().unwrap();
        let invalid = (ErrorKind::InvalidArgument, None);
        // SAFETY: this back end looks each range up before it uses it.
        unsafe {
            let across = transfer.copy(near.address, far.address, 64);
            assert_eq!(kind_and_code(across), (ErrorKind::Unsupported, None));
            assert_eq!(kind_and_code(transfer.write(near.address + 4095, &[0; 2])), invalid);
            assert_eq!(kind_and_code(transfer.fill(near.address - 1, 1, &[0])), invalid);
            assert_eq!(kind_and_code(first.free(far)), invalid);
        }
        assert_eq!(
            nrt.calls("nrt_tensor_copy|nrt_tensor_write|nrt_tensor_memset|nrt_tensor_free"),
            0
        );
    });
}

#[test]
fn dropping_a_provider_frees_its_tensors_and_no_others() {
    runtime().run(|nrt| {
        let backend = open();
        let [first, second] = [0; 2].map(|_| on_core(&backend, 0));
        for provider in [&first, &first, &second] {
            provider.alloc(1, 0).unwrap();
        }
        drop(first);
        assert_eq!(nrt.tally("tensors"), 1);
        let section = NoDriverCalls::enter();
        drop(second);
        assert_eq!(nrt.tally("tensors"), 1);
        drop(section);
        backend.memory_usage(0).unwrap();
        assert_eq!(nrt.tally("tensors"), 0);
    });
}

#[test]
fn each_failure_has_its_kind_and_code_and_the_next_call_works() {
    runtime().capacity(MIB).run(|nrt| {
        let backend = open();
        for function in ["nrt_init", "nrt_get_vnc_memory_stats"] {
            nrt.fail_next(function, FAILURE);
            let refused = backend.provider(MemoryKind::Device, 0, AllocFlags::NONE);
            assert_eq!(kind_and_code(refused), (ErrorKind::Driver, Some(FAILURE)));
        }
        let device = on_core(&backend, 0);
        assert_eq!(
            kind_and_code(device.alloc(2 * MIB, 0)),
            (ErrorKind::OutOfMemory, Some(RESOURCE))
        );
        nrt.fail_next("nrt_tensor_get_va", FAILURE);
        assert_eq!(kind_and_code(device.alloc(MIB, 0)), (ErrorKind::Driver, None));

        let address = device.alloc(MIB, 0).unwrap().address;
        nrt.lose_device(0);
        // SAFETY: the range is live.
        let written = unsafe { device.transfer().unwrap().write(address, &[1]) };
        assert_eq!(kind_and_code(written), (ErrorKind::DeviceLost, Some(HW_ERROR)));
        drop(device);
        assert_eq!(nrt.outstanding_bytes(), 0);
    });
}

#[test]
fn freeing_succeeds_after_the_runtime_has_closed() {
    runtime().run(|nrt| {
        let device = on_core(&open(), 0);
        let [allocation, _left_for_drop] = [0; 2].map(|_| device.alloc(1, 0).unwrap());
        nrt.shut_down();
        assert_eq!(kind_and_code(device.alloc(1, 0)), (ErrorKind::Unavailable, Some(14)));
        // SAFETY: it is live and unused.
        unsafe { device.free(allocation) }.unwrap();
    });
}

#[test]
fn a_forked_child_keeps_only_host_memory() {
    runtime().run(|_| {
        let backend = open();
        let host = backend.provider(MemoryKind::Host, 0, AllocFlags::NONE).unwrap();
        let device = on_core(&backend, 0);
        device.alloc(1, 0).unwrap();
        in_forked_child(move || {
            assert_eq!(kind_and_code(device.alloc(1, 0)), (ErrorKind::Forked, None));
            host.alloc(1, 0).unwrap();
        });
    });
}

#[test]
fn the_runtime_is_also_looked_for_in_the_vendors_folder() {
    const INSTALLED: &str = "/opt/aws/neuron/lib/libnrt.so.1";
    usmpool_tests::Sandbox::new([]).run(|| {
        let error = usmpool_providers::open_backend("neuron").err();
        let is_named = error.is_some_and(|it| it.message().contains(INSTALLED));
        assert!(is_named || std::path::Path::new(INSTALLED).exists());
    });
}
