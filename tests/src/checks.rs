//! Assertions that the tests of all back ends share.

use usmpool_providers::conformance::{Outcome, check_backend};
use usmpool_providers::{
    Advice, AllocFlags, Backend, ErrorKind, MemoryKind, MemoryProvider, Placement, Result,
    StreamOrder,
};

/// Runs the conformance suite, in which the checks named in `skipped` have to be skipped and all
/// others have to pass. It is for back ends without second mappings.
pub fn assert_conformance(backend: &dyn Backend, device: usize, skipped: &[&str]) {
    for check in check_backend(backend, device) {
        let is_absent = skipped.contains(&check.name) || check.name == "aliasing";
        let expected = if is_absent { Outcome::Skipped } else { Outcome::Passed };
        assert_eq!(check.outcome, expected, "{check}");
    }
}

/// The kind and the driver's code of a call that has to have failed.
#[track_caller]
pub fn kind_and_code<T>(outcome: Result<T>) -> (ErrorKind, Option<i64>) {
    let Err(error) = outcome else { panic!("the call succeeded") };
    (error.kind(), error.code())
}

/// Makes one call of each sort, outside the conformance suite, which shields what it runs from
/// panics and from cancellation.
pub fn use_every_capability(backend: &dyn Backend) {
    const LEN: usize = 4096;
    backend.memory_usage(0).unwrap();
    let providers = MemoryKind::ALL.map(|kind| backend.provider(kind, 0, AllocFlags::NONE));
    assert!(providers.iter().flatten().count() >= 2);
    for provider in providers.into_iter().flatten() {
        let allocation = provider.alloc(2 * LEN, 0).unwrap();
        let (at, transfer, mut bytes) =
            (allocation.address, provider.transfer().unwrap(), [0; LEN]);
        // SAFETY: every range lies in the allocation, and each call's work ends before the next.
        unsafe {
            transfer.write(at, &bytes).and(transfer.fill(at, LEN, &[7])).unwrap();
            transfer.copy(at + LEN, at, LEN).and(transfer.read(&mut bytes, at + LEN)).unwrap();
            assert_eq!(bytes, [7; LEN]);
            if let Some(hints) = provider.hints() {
                hints.prefetch(at, LEN, Placement::Device).unwrap();
                let advised = hints.advise(at, LEN, Advice::ReadMostly);
                assert_eq!(advised.is_ok(), backend.name() != "opencl", "{advised:?}");
            }
            if let Some(streams) = backend.streams() {
                let stream = streams.create_stream(0, StreamOrder::InOrder).unwrap();
                stream.fill(at, LEN, &[1]).and(stream.copy(at + LEN, at, LEN)).unwrap();
                let event = stream.record().unwrap();
                stream.wait(&event).and(stream.on_completion(Box::new(drop))).unwrap();
                stream.synchronize().and(event.synchronize()).unwrap();
                assert_eq!((event.is_complete(), stream.is_capturing()), (Ok(true), Ok(false)));
                streams.device_wait().map(|it| it.synchronize_devices()).transpose().unwrap();
            }
            provider.free(allocation).unwrap();
        }
        map_a_granule(&*provider);
    }
}

fn map_a_granule(provider: &dyn MemoryProvider) {
    let Some(memory) = provider.virtual_memory() else { return };
    let len = memory.granularity();
    let (range, mut granule) = (memory.reserve(len).unwrap(), memory.create(len).unwrap());
    // SAFETY: both are new, and nothing uses the memory.
    unsafe {
        memory.map(&mut granule, range).and(memory.unmap(&mut granule, range)).unwrap();
        memory.release(&granule).and(memory.unreserve(range, len)).unwrap();
    }
}
