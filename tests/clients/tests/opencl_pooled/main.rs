//! Pools and buffers on PoCL, a real driver for the CPU.

mod streams;

use std::sync::Arc;

use usmpool::buffer::{Device, Host, Kind, Shared};
use usmpool::providers::opencl::OpenCl;
use usmpool::providers::{StreamOrder, Streams, open_backend};
use usmpool::{Buffer, Config, Memory, MemoryKind, UsmPool};
use usmpool_clients::installed;
use usmpool_clients::opencl::{Argument, Kernel};
use usmpool_tests::pooled::{assert_copies_go_around, assert_pools_work, configs, context_with};

fn open() -> Arc<OpenCl> {
    installed("conda/etc/OpenCL/vendors/pocl.icd");
    Arc::new(OpenCl::open().unwrap())
}

fn pool_on(backend: &Arc<OpenCl>, config: Config) -> UsmPool {
    context_with(&(backend.clone() as _), config).default_pool().clone()
}

#[test]
fn it_passes_the_pooled_suite() {
    assert_pools_work(&(open() as _), &MemoryKind::ALL, |_| {});
}

#[test]
fn copies_go_to_other_back_ends_and_contexts() {
    let sim = context_with(&open_backend("sim").unwrap(), Config::default());
    let [first, second] = [0; 2].map(|_| pool_on(&open(), Config::default()));
    assert_copies_go_around(&[first, second, sim.default_pool().clone()]);
}

#[test]
fn a_block_longer_than_the_driver_allows_is_exhaustion_with_its_code() {
    let backend = open();
    for config in configs() {
        let pool = pool_on(&backend, config);
        let total = pool.context().memory_usage(0).unwrap().total.unwrap();
        let error = pool.alloc_device(0, 2 * total, 0).unwrap_err();
        assert!(error.is_out_of_memory(), "{error}");
        assert_eq!(error.provider_error().unwrap().code(), Some(-61));
    }
}

/// Has the kernel write every other one of many buffers that share a driver allocation.
fn write_alternate_buffers<K: Kind>(backend: &Arc<OpenCl>, kernel: &mut Kernel) {
    const LEN: u32 = 128;
    let pool = pool_on(backend, "1;shared:1M".parse().unwrap());
    let memory = Memory::of_kind(K::KIND, 0);
    let buffers =
        [0; 64].map(|_| Buffer::<u32, K>::filled_in(&pool, memory, LEN as usize, 7).unwrap());
    assert_eq!(pool.stats().of(memory).calls.allocations(), 1);

    let stream = backend.create_stream(0, StreamOrder::InOrder).unwrap();
    for (number, buffer) in (0..).zip(&buffers).skip(1).step_by(2) {
        let arguments = [Argument::Pointer(buffer.ptr().address()), Argument::Uint(number * LEN)];
        // SAFETY: the buffer has that many words, and is not used until the wait below is over.
        unsafe { kernel.launch(stream.native_handle(), LEN as usize, &arguments) };
    }
    stream.synchronize().unwrap();
    for (number, buffer) in (0..).zip(&buffers) {
        let expected = (0..LEN).map(|at| if number % 2 == 1 { number * LEN + at } else { 7 });
        assert_eq!(buffer.to_vec().unwrap(), Vec::from_iter(expected), "{memory:?}");
    }
}

#[test]
fn a_kernel_writes_to_pooled_buffers_and_not_to_their_neighbours() {
    const SOURCE: &str = "kernel void count(global uint *out, uint first) {
        out[get_global_id(0)] = first + get_global_id(0);
    }";
    let backend = open();
    let mut kernel = Kernel::build(&backend, SOURCE, "count");
    write_alternate_buffers::<Device>(&backend, &mut kernel);
    write_alternate_buffers::<Shared>(&backend, &mut kernel);
    write_alternate_buffers::<Host>(&backend, &mut kernel);
}
