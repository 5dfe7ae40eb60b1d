//! The harness loads what it says, and lets no failure pass.

use std::panic::catch_unwind;

use libloading::Library;
use usmpool_tests::{Sandbox, Vendor};

fn cu_init(flags: u32) -> Result<i32, libloading::Error> {
    // SAFETY: the library is the simulated driver or an empty file, and this is `cuInit`'s type.
    unsafe { Ok(Library::new("libcuda.so.1")?.get::<extern "C" fn(u32) -> i32>("cuInit")?(flags)) }
}

#[test]
fn each_run_gets_a_fresh_driver_under_its_real_name() {
    for (devices, status) in [(1, 0), (0, 100)] {
        Vendor::Cuda.driver().devices(devices).run(|cuda| {
            assert_eq!(cu_init(0).unwrap(), status);
            assert_eq!(cuda.calls("cuInit"), 1);
        });
    }
}

#[test]
fn a_driver_or_a_symbol_can_be_missing() {
    Sandbox::new([]).run(|| assert!(cu_init(0).is_err()));
    Vendor::Cuda.driver().without(&["cuInit"]).run(|_| assert!(cu_init(0).is_err()));
}

#[test]
fn a_panic_in_the_body_fails_the_test() {
    let output = Sandbox::new([]).try_run(|| panic!("on purpose")).unwrap();
    assert!(!output.status.success());
}

#[test]
fn a_violation_fails_the_test() {
    let panic = catch_unwind(|| Vendor::Cuda.run(|_| _ = cu_init(1))).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("cuInit with flags"));
}
