use usmpool_providers::conformance::{Outcome, check_backend};
use usmpool_providers::sim::{Call, Fault, SimOptions};

use super::*;

#[test]
fn faults_hit_the_nth_call_once_or_until_cleared() {
    let (sim, device) = device();
    let outcomes = || [(); 4].map(|()| sim.memory_usage(0).and(device.alloc(1, 0)).is_ok());
    sim.inject(Fault::nth(3, ErrorKind::Driver));
    assert_eq!(outcomes(), [true, false, true, true]);
    sim.inject(Fault::nth(3, ErrorKind::OutOfMemory).of(Call::Alloc).until_cleared());
    assert_eq!(outcomes(), [true, true, false, false]);
    let error = device.alloc(1, 0).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(2)));
    sim.clear_faults();

    let before = sim.calls();
    assert_eq!(outcomes(), [true; 4]);
    let made = Vec::from_iter(sim.calls().since(&before).iter());
    assert_eq!(made, [(Call::Alloc, 4), (Call::MemoryUsage, 4)]);
    assert_eq!((sim.calls().total(), sim.injected_failures()), (25, 4));
    assert_eq!(sim.outstanding().allocations, 10);
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn the_conformance_suite_notices_a_fault_in_each_type_of_call() {
    let unused = [Call::MemoryUsage, Call::OnGraphEnd, Call::Launch];
    for &call in Call::ALL.iter().filter(|call| !unused.contains(call)) {
        let sim = Sim::with_options(SimOptions::default().max_allocation(match call {
            Call::Reserve | Call::Unreserve | Call::Create => GRANULE,
            Call::Map | Call::Unmap | Call::Release => GRANULE,
            _ => 4096,
        }))
        .unwrap();
        sim.inject(Fault::next(ErrorKind::Driver).of(call).until_cleared());
        let checks = check_backend(&sim, 0);
        assert!(checks.iter().any(|check| check.outcome == Outcome::Failed), "{call}");
        assert_eq!(sim.violations(), [""; 0], "{call}");
    }
}
