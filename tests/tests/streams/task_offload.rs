//! The example, on the simulated CUDA driver. `make test-clients` runs it on PoCL.

#[allow(dead_code, reason = "its `main` only prints")]
#[path = "../../../usm/examples/task_offload/main.rs"]
mod example;

use crate::*;

const ALLOCATING: &str = "cuMemAlloc*|cuMemHostAlloc|cuMemCreate";

#[test]
fn every_result_is_right_and_a_warm_pool_allocates_nothing() {
    Vendor::Cuda.run(|control| {
        let mut kernel = example::open(None).unwrap();
        let pooled = example::offload::run(&mut *kernel, Config::default()).unwrap();
        assert_eq!((pooled.tasks, pooled.driver_allocations), (10_000, 0));
        assert!(control.calls("cuLaunchKernel") > 10_000 && control.calls(ALLOCATING) < 10);

        let direct = example::offload::run(&mut *kernel, "0".parse().unwrap()).unwrap();
        assert_eq!((direct.tasks, direct.driver_allocations), (10_000, 40_000));
        wait_until(|| control.outstanding_bytes() == 0);
    });
}
