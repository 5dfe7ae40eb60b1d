//! Bad handles, bad requests and failing drivers.

use std::io::Write;
use std::os::unix::net::{UnixDatagram, UnixStream};

use usmpool::PoolError;

use super::*;

#[test]
fn every_cut_and_every_changed_byte_of_a_handle_is_an_error() {
    let pool = Target::SYSTEM.pool("vmm=on");
    let block = filled(&pool, 5 * MIB, 1);
    let bytes = pool.export_ipc(block.ptr()).unwrap().handle().to_bytes();
    for at in 0..bytes.len() {
        assert_eq!(IpcHandle::from_bytes(&bytes[..at]).err(), Some(IpcError::Truncated));
        for flip in [1, 0x80, 0xff] {
            let mut changed = bytes.clone();
            changed[at] ^= flip;
            let error = IpcHandle::from_bytes(&changed).unwrap_err();
            assert_eq!(
                matches!(error, IpcError::Version(_)),
                (6..8).contains(&at),
                "{at}: {error}"
            );
        }
    }
}

#[test]
fn a_message_that_is_cut_or_no_handle_leaks_no_descriptor() {
    on_system(|target| {
        target.leaving_nothing(|| {
            let pool = target.pool("vmm=on");
            let block = filled(&pool, 512, 1);
            let export = pool.export_ipc(block.ptr()).unwrap();
            let bytes = export.handle().to_bytes();
            let messages = [
                (&bytes[..40], IpcError::PeerGone),
                (&bytes, IpcError::PeerGone),
                (b"GET / HTTP/1.1", IpcError::Corrupt),
            ];
            for (message, expected) in messages {
                let (mut ours, theirs) = UnixStream::pair().unwrap();
                ours.write_all(message).unwrap();
                drop(ours);
                assert_eq!(IpcHandle::receive(theirs, Link::PATIENCE).err(), Some(expected));
            }
            let (datagrams, _) = UnixDatagram::pair().unwrap();
            let refused = export.handle().send(datagrams, Link::PATIENCE);
            assert!(matches!(refused, Err(IpcError::Provider(_))), "{refused:?}");
        });
    });
}

#[test]
fn a_handle_opens_on_no_other_back_end() {
    let vendors = [Vendor::Cuda, Vendor::Hip, Vendor::LevelZero];
    Sandbox::new(Vendor::ALL.map(Vendor::driver)).run(|| {
        for from in vendors.map(Some).into_iter().chain([None]).map(Target) {
            let pool = from.pool("vmm=on");
            let block = filled(&pool, 512, 1);
            let export = pool.export_ipc(block.ptr()).unwrap();
            let others = Vendor::ALL.map(Some).into_iter().chain([None]).map(Target);
            let others = others.filter(|to| *to != from).map(Target::context);
            for context in others.chain([Context::open("sim").unwrap()]) {
                let error = ipc_error(context.open_ipc(export.handle(), 0));
                assert!(matches!(error, IpcError::Foreign { .. }), "{error}");
            }
            let error = pool.context().open_ipc(export.handle(), 1).unwrap_err();
            assert!(matches!(error, Error::NoSuchDevice { .. }), "{error}");
        }
    });
}

#[test]
fn only_live_blocks_of_an_exportable_pool_are_exported() {
    let pool = Target::SYSTEM.pool("vmm=on");
    let plain = UsmPool::new(&pool.context(), PoolDescriptor::new()).unwrap();
    let block = filled(&plain, 512, 1);
    assert_unsupported(plain.export_ipc(block.ptr()));
    assert!(matches!(pool.export_ipc(block.ptr()), Err(Error::Pool(PoolError::WrongPool(_)))));
    let freed = filled(&pool, 512, 1).ptr();
    assert!(matches!(pool.export_ipc(freed), Err(Error::UnknownPointer(_))));
    for size in [0, usize::MAX] {
        assert!(matches!(pool.context().alloc_isolated(DEVICE, size), Err(Error::Pool(_))));
    }
}

#[test]
fn memory_without_ipc_says_so() {
    let without = Vendor::Cuda.driver().without(&["cuIpcOpenMemHandle_v2"]);
    for driver in Vendor::ALL.map(Vendor::driver).into_iter().chain([without]).enumerate() {
        let device_has_ipc = driver.0 < 3;
        on_driver(driver.1, |target| {
            let pool = target.pool("vmm=on");
            for &kind in kinds(target.0.unwrap()) {
                let block = UsmBlock::new(&pool, Memory::of_kind(kind, 0), 512, 0).unwrap();
                match pool.export_ipc(block.ptr()) {
                    outcome if device_has_ipc && kind == MemoryKind::Device => {
                        drop(outcome.unwrap())
                    }
                    outcome => assert_unsupported(outcome),
                }
            }
        });
    }
}

/// Fails each of `functions`' calls in turn, until `attempt` gets past all of them.
fn fail_each<T>(target: Target, functions: &str, attempt: impl Fn() -> usmpool::Result<T>) -> T {
    let control = target.0.unwrap().control();
    for nth in 1.. {
        control.fail_nth(functions, nth, 999);
        match (attempt(), control.stop_failing()) {
            (Ok(value), true) if nth > 1 => return value,
            (Err(error), false) => assert_eq!(error.provider_error().unwrap().code(), Some(999)),
            (_, _) => panic!("call {nth} of {functions} failed unnoticed, or there is none"),
        }
    }
    unreachable!()
}

#[test]
fn a_failed_driver_call_loses_nothing_and_the_next_try_works() {
    const EXPORTING: &str = "cuIpcGet*|cuMemExport*|hipIpcGet*|hipMemExport*|zeMemGetIpc*";
    const OPENING: &str = "cuIpcOpen*|cuMemImport*|cuMemMap|cuMemSetAccess|\
                           hipIpcOpen*|hipMemImport*|hipMemMap|hipMemSetAccess|zeMemOpenIpc*";
    for vendor in [Vendor::Cuda, Vendor::Hip, Vendor::LevelZero] {
        for config in ["vmm=on", "vmm=off"] {
            on_driver(vendor.driver(), |target| {
                let exporter = |link: &mut Link| {
                    let pool = target.pool(config);
                    let block = filled(&pool, 5 * MIB, 1);
                    let export = fail_each(target, EXPORTING, || pool.export_ipc(block.ptr()));
                    send(link, export.handle());
                    link.meet();
                };
                target.pair(exporter, |link| {
                    let handle = receive(link);
                    let import =
                        fail_each(target, OPENING, || target.context().open_ipc(&handle, 0));
                    assert_holds(&import, 5 * MIB, 1);
                    drop(import);
                    link.meet();
                });
            });
        }
    }
}
