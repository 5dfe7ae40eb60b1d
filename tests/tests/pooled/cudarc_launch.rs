//! Buffers as arguments of a `cudarc` kernel.

use std::sync::Arc;

use usmpool::providers::cuda::Cuda;
use usmpool::providers::cuda::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use usmpool::providers::cuda::cudarc::nvrtc::Ptx;
use usmpool::{DeviceBuffer, HostBuffer, SharedBuffer, StreamBuffer, StreamOrder};

use crate::*;

#[test]
fn a_kernel_reads_and_writes_pooled_buffers_in_an_adopted_context() {
    for driver in Vendor::Cuda.versions() {
        on(driver.devices(2), |control| {
            let theirs = CudaContext::new(1).unwrap();
            let stream = theirs.new_stream().unwrap();
            let module = theirs.load_module(Ptx::from_src("")).unwrap();
            let [saxpy, add_one] = ["saxpy", "add_one"].map(|it| module.load_function(it).unwrap());
            let backend = Arc::new(Cuda::from_cudarc(theirs).unwrap()) as _;
            let context = context_with(&backend, Config::default());
            let pool = context.default_pool();

            let x = HostBuffer::from_slice(pool, &[1_f32, 2.0, 3.0]).unwrap();
            let [low, mut y, high] =
                [0; 3].map(|_| DeviceBuffer::filled(pool, 0, 4, 10_f32).unwrap());
            let mut counts = SharedBuffer::from_slice(pool, 0, &[1_u32, 2, 3]).unwrap();
            let (last_count, threads) = (counts.ptr().offset(8), LaunchConfig::for_num_elems(3));
            unsafe {
                let mut launch = stream.launch_builder(&saxpy);
                launch.arg(&2_f32).arg(&x).arg(&mut y).arg(&3_u32).launch(threads).unwrap();
                let mut launch = stream.launch_builder(&add_one);
                launch.arg(&mut counts).arg(&3_u32).launch(threads).unwrap();
                let mut launch = stream.launch_builder(&add_one);
                launch.arg(&last_count).arg(&1_u32).launch(threads).unwrap();
            }
            assert_eq!(control.pending(), 3);
            stream.synchronize().unwrap();

            assert_eq!(control.block_at(y.ptr().address()).unwrap().device, 1);
            assert_eq!(y.to_vec().unwrap(), [12.0, 14.0, 16.0, 10.0]);
            assert_eq!([low, high].map(|it| it.to_vec().unwrap()), [[10.0; 4]; 2]);
            assert_eq!(*counts, [2, 3, 5]);
        });
    }
}

#[test]
fn reads_and_the_next_owner_wait_for_a_launch() {
    on(Vendor::Cuda.driver(), |control| {
        let theirs = CudaContext::new(0).unwrap();
        let stream = theirs.new_stream().unwrap();
        let add_one =
            theirs.load_module(Ptx::from_src("")).unwrap().load_function("add_one").unwrap();
        let backend = Arc::new(Cuda::from_cudarc(theirs).unwrap()) as _;
        let context = context_with(&backend, Config::default());
        let pool = context.default_pool();
        let launch = |buffer: &mut DeviceBuffer<u32>| {
            let mut launch = stream.launch_builder(&add_one);
            unsafe { launch.arg(buffer).arg(&2_u32).launch(LaunchConfig::for_num_elems(2)) }
                .unwrap();
        };

        let mut buffer = DeviceBuffer::from_slice(pool, 0, &[1, 2]).unwrap();
        launch(&mut buffer);
        assert_eq!(buffer.to_vec().unwrap(), [2, 3]);
        launch(&mut buffer);
        drop(buffer);
        let mut next = DeviceBuffer::from_slice(pool, 0, &[7, 8]).unwrap();
        control.drain();
        assert_eq!(next.to_vec().unwrap(), [7, 8]);

        launch(&mut next);
        let ours = context.create_stream(0, StreamOrder::InOrder).unwrap();
        let tied = StreamBuffer::from_buffer(next, &ours).unwrap();
        let download = tied.download(HostBuffer::zeroed(pool, 2).unwrap()).unwrap();
        assert_eq!(*download.wait().unwrap(), [8, 9]);
    });
}
