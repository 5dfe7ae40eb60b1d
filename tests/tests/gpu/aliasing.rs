//! Second mappings, and the probe that comes before them.

use usmpool_providers::NoDriverCalls;
use usmpool_providers::conformance::{Outcome, check_backend};

use crate::*;

fn has_aliases(provider: &dyn MemoryProvider) -> bool {
    provider.virtual_memory().unwrap().aliasing().is_some()
}

#[test]
fn only_a_cuda_driver_that_passes_the_probe_has_them() {
    let [cuda, hip] = BOTH.map(Vendor::driver);
    let [refusing, incoherent] = [0, 2].map(|it| cuda.clone().set("aliases", it));
    for (driver, expected) in [(cuda, true), (refusing, false), (incoherent, false), (hip, false)] {
        on(driver, |gpu| {
            let provider = gpu.provider(MemoryKind::Device);
            assert_eq!(has_aliases(&*provider), expected);
            let calls = gpu.calls("*");
            assert_eq!((has_aliases(&*provider), gpu.calls("*")), (expected, calls));
            assert_eq!((gpu.outstanding_bytes(), gpu.bytes("reserved")), (0, 0));

            let checks = check_backend(&*gpu.backend, 0);
            let check = checks.iter().find(|it| it.name == "aliasing").unwrap();
            assert_eq!(check.outcome, if expected { Outcome::Passed } else { Outcome::Skipped });
            let exportable =
                gpu.backend.provider(MemoryKind::Device, 0, AllocFlags::NONE.exportable());
            assert!(!has_aliases(&*exportable.unwrap()));
        });
    }
}

#[test]
fn the_probe_waits_for_a_better_moment() {
    on(Vendor::Cuda.driver().capacity(4 * MIB), |gpu| unsafe {
        let provider = gpu.provider(MemoryKind::Device);
        let section = NoDriverCalls::enter();
        assert!(!has_aliases(&*provider));
        drop(section);

        gpu.native.select_device(0);
        let blocking = gpu.native.get("cuStreamCreate", &[0]);
        gpu.native.begin_capture(blocking);
        assert!(!has_aliases(&*provider));
        assert!(gpu.native.end_capture(blocking).is_some());

        let block = provider.alloc(3 * MIB, 0).unwrap();
        assert!(!has_aliases(&*provider));
        provider.free(block).unwrap();
        assert!(has_aliases(&*provider));
    });
}
