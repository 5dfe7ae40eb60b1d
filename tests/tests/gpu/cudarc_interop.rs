//! Sharing a context, streams and memory with `cudarc`.

use usmpool_providers::cuda::Cuda;
use usmpool_providers::cuda::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use usmpool_providers::cuda::cudarc::nvrtc::Ptx;

use crate::*;

#[test]
fn a_cudarc_kernel_works_on_our_memory_in_order_with_our_stream() {
    for driver in Vendor::Cuda.versions() {
        driver.devices(2).lazy().run(|control| unsafe {
            let context = CudaContext::new(1).unwrap();
            let theirs = context.new_stream().unwrap();
            let module = context.load_module(Ptx::from_src("")).unwrap();
            let cuda = Cuda::from_cudarc(context).unwrap();
            let handle = theirs.cu_stream() as usize;
            let ours =
                cuda.streams().unwrap().adopt_stream(0, handle, StreamOrder::InOrder).unwrap();
            let provider = cuda.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
            let y = provider.alloc(16, 0).unwrap().address;
            let x = theirs.clone_htod(&[1f32, 2.0, 3.0]).unwrap();

            ours.fill(y, 16, &10f32.to_ne_bytes()).unwrap();
            let [saxpy, add_one] = ["saxpy", "add_one"].map(|it| module.load_function(it).unwrap());
            let threads = LaunchConfig::for_num_elems(3);
            theirs
                .launch_builder(&saxpy)
                .arg(&2f32)
                .arg(&x)
                .arg(&y)
                .arg(&3u32)
                .launch(threads)
                .unwrap();
            theirs.launch_builder(&add_one).arg(&(y + 12)).arg(&1u32).launch(threads).unwrap();
            assert_ne!(control.pending(), 0);
            ours.synchronize().unwrap();

            let expected = [12.0, 14.0, 16.0, 10f32.next_up()].map(f32::to_ne_bytes);
            assert_eq!(contents(&*provider, y, 16), expected.as_flattened());
        });
    }
}

#[test]
fn a_cudarc_context_lives_as_long_as_its_last_provider() {
    Vendor::Cuda.run(|control| unsafe {
        let native = Native::new(Vendor::Cuda);
        let cuda = Cuda::from_cudarc(CudaContext::new_non_primary(0, 0).unwrap()).unwrap();
        let provider = cuda.provider(MemoryKind::Device, 0, AllocFlags::NONE).unwrap();
        drop(cuda);
        native.select_device(0);
        let current = native.current();
        provider.free(provider.alloc(100, 0).unwrap()).unwrap();
        assert_eq!(control.tally("contexts"), 2);
        drop(provider);
        assert_eq!((control.tally("contexts"), native.current()), (1, current));
    });
}
