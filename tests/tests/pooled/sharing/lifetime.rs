//! How long exports last, and what happens when either side goes.

use std::time::Duration;

use usmpool::StreamOrder;
use usmpool_test_support::{fork, in_forked_child};

use super::*;

#[test]
fn exported_memory_is_not_reused_moved_or_given_back() {
    everywhere(|target, config| {
        let exporter = |link: &mut Link| {
            let pool = target.pool(config);
            let exports = SIZES.map(|size| {
                let block = filled(&pool, size, 1);
                pool.export_ipc(block.ptr()).unwrap()
            });
            pool.trim(0).unwrap();
            drop([512, 300_000, 5 * MIB, 9 * MIB].map(|size| filled(&pool, size, 2)));
            pool.trim(0).unwrap();
            assert!(pool.stats().pending() >= SIZES.iter().sum());
            exports.iter().for_each(|export| send(link, export.handle()));
            link.meet();
            drop(exports);
            pool.trim(0).unwrap();
            assert_eq!(pool.stats().reserved(), 0);
        };
        target.pair(exporter, |link| {
            let context = target.context();
            for size in SIZES {
                assert_holds(&context.open_ipc(&receive(link), 0).unwrap(), size, 1);
            }
            drop(context);
            link.meet();
        });
    });
}

#[test]
fn an_exported_block_that_is_freed_on_a_stream_is_not_reused_on_it() {
    everywhere(|target, config| {
        let pool = target.pool(config);
        let stream = pool.context().create_stream(0, StreamOrder::InOrder).unwrap();
        for size in SIZES {
            let ptr = pool.alloc_on(&stream, DEVICE, size, 0).unwrap();
            let export = pool.export_ipc(ptr).unwrap();
            unsafe { stream.free(ptr) }.unwrap();
            for _ in 0..2 {
                let next = pool.alloc_on(&stream, DEVICE, size, 0).unwrap();
                assert!(next.address().abs_diff(ptr.address()) >= size);
                unsafe { stream.free(next) }.unwrap();
                stream.synchronize().unwrap();
                pool.trim(0).unwrap();
            }
            pool.context().open_ipc(export.handle(), 0).unwrap();
        }
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().reserved(), 0);
    });
}

#[test]
fn memory_that_comes_back_has_a_new_identity_and_leaves_no_old_mapping() {
    everywhere(|target, config| {
        let exporter = |link: &mut Link| {
            let pool = target.pool(config);
            // It keeps the pool's addresses, and the exporter known to the importer.
            let anchor = filled(&pool, 2 * MIB, 0);
            let anchor = pool.export_ipc(anchor.ptr()).unwrap();
            send(link, anchor.handle());
            let (mut after_first, mut first_ptr) = (None, None);
            for seed in 1..6 {
                let block = filled(&pool, 4 * MIB, seed);
                // Where the addresses are the pool's own, and not the driver's choice.
                if config == "vmm=on" && target.0 != Some(Vendor::LevelZero) {
                    assert_eq!(*first_ptr.get_or_insert(block.ptr()), block.ptr());
                }
                let export = pool.export_ipc(block.ptr()).unwrap();
                send(link, export.handle());
                link.meet();
                drop((block, export));
                pool.trim(0).unwrap();
                link.meet();
                let open = open_descriptors().len();
                assert_eq!(*after_first.get_or_insert(open), open);
            }
            link.meet();
        };
        target.pair(exporter, |link| {
            let context = target.context();
            let _anchor = context.open_ipc(&receive(link), 0).unwrap();
            let (mut seen, mut after_first) = (Vec::new(), None);
            for seed in 1..6 {
                let handle = receive(link);
                assert!(handle.identities().all(|identity| !seen.contains(&identity)));
                seen.extend(handle.identities());
                assert_holds(&context.open_ipc(&handle, 0).unwrap(), 4 * MIB, seed);
                let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
                let mapped = maps.lines().filter(|line| line.contains("memfd:")).map(|line| {
                    let mut ends = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16));
                    let start = ends.next().unwrap().unwrap();
                    ends.next().unwrap().unwrap() - start
                });
                let open = (open_descriptors().len(), mapped.sum::<usize>());
                assert_eq!(*after_first.get_or_insert(open), open);
                link.meet();
                link.meet();
                if seed == 5 {
                    let plain = IpcHandle::from_bytes(&handle.to_bytes()).unwrap();
                    for handle in [handle, plain] {
                        let error = ipc_error(context.open_ipc(&handle, 0));
                        assert_eq!(error, IpcError::Stale);
                    }
                }
            }
            link.meet();
        });
    });
}

#[test]
fn a_handle_is_stale_once_its_export_ends_though_its_slab_is_open() {
    everywhere(|target, config| {
        let exporter = |link: &mut Link| {
            let pool = target.pool(config);
            let block = filled(&pool, 512, 1);
            let (old, ptr) = (pool.export_ipc(block.ptr()).unwrap(), block.ptr());
            send(link, old.handle());
            link.meet();
            drop(old);
            // The block is lent, so it is reused only after the trim has waited for the devices.
            let keeps_slab = filled(&pool, 512, 3);
            drop(block);
            pool.trim(usize::MAX).unwrap();
            let blocks =
                Vec::from_iter((0..128).map(|_| filled(&pool, 512, 2)).chain([keeps_slab]));
            assert!(blocks.iter().any(|block| block.ptr() == ptr));
            let new = pool.export_ipc(ptr).unwrap();
            send(link, new.handle());
            link.meet();
        };
        target.pair(exporter, |link| {
            let (context, old) = (target.context(), receive(link));
            let import = context.open_ipc(&old, 0).unwrap();
            link.meet();
            assert_holds(&context.open_ipc(&receive(link), 0).unwrap(), 512, 2);
            assert_eq!(ipc_error(context.open_ipc(&old, 0)), IpcError::Stale);
            assert_eq!(ipc_error(unsafe { import.read(0, &mut [0]) }), IpcError::Stale);
            link.meet();
        });
    });
}

#[test]
fn an_importer_outlives_a_killed_exporter() {
    everywhere(|target, config| {
        let importer = |link: &mut Link| {
            let context = target.context();
            let (opened, unopened) = (receive(link), receive(link));
            let import = context.open_ipc(&opened, 0).unwrap();
            link.kill_peer();
            assert_eq!(ipc_error(import.check()), IpcError::PeerGone);
            let plain = IpcHandle::from_bytes(&unopened.to_bytes()).unwrap();
            for context in [context, target.context()] {
                for handle in [&opened, &unopened, &plain] {
                    assert_eq!(ipc_error(context.open_ipc(handle, 0)), IpcError::PeerGone);
                }
            }
            assert_eq!(IpcHandle::receive(link, Link::PATIENCE).err(), Some(IpcError::PeerGone));
        };
        target.pair(importer, |link| {
            let pool = target.pool(config);
            let blocks = [512, 5 * MIB].map(|size| filled(&pool, size, 1));
            let exports = blocks.each_ref().map(|it| pool.export_ipc(it.ptr()).unwrap());
            exports.iter().for_each(|export| send(link, export.handle()));
            link.receive();
        });
    });
}

#[test]
fn a_worker_does_not_hide_the_death_of_the_exporter_that_forked_it() {
    on_system(|target| {
        let importer = |link: &mut Link| {
            let sent = receive(link);
            let plain = IpcHandle::from_bytes(&sent.to_bytes()).unwrap();
            let imports = [&sent, &plain].map(|it| target.context().open_ipc(it, 0).unwrap());
            link.meet();
            imports.iter().for_each(|import| import.check().unwrap());
            link.kill_peer();
            for import in imports {
                assert_eq!(ipc_error(import.check()), IpcError::PeerGone);
            }
            assert_eq!(ipc_error(target.context().open_ipc(&sent, 0)), IpcError::PeerGone);
            // The worker has been there all along, and now ends.
            link.meet();
        };
        with_peer(importer, |link| {
            let pool = target.pool("vmm=on");
            let block = filled(&pool, 512, 1);
            let export = pool.export_ipc(block.ptr()).unwrap();
            send(link, export.handle());
            let worker = fork(|| (0..2).for_each(|_| link.meet()));
            worker.wait();
        });
    });
}

#[test]
fn without_pidfds_the_pipe_shows_the_exporters_death() {
    on_system(|target| {
        usmpool_test_support::refuse_system_call(libc::SYS_pidfd_open, libc::ENOSYS);
        let importer = |link: &mut Link| {
            let sent = receive(link);
            let plain = IpcHandle::from_bytes(&sent.to_bytes()).unwrap();
            let imports = [&sent, &plain].map(|it| target.context().open_ipc(it, 0).unwrap());
            link.kill_peer();
            for import in imports {
                assert_eq!(ipc_error(import.check()), IpcError::PeerGone);
            }
        };
        with_peer(importer, |link| {
            let pool = target.pool("vmm=on");
            let block = filled(&pool, 512, 1);
            let export = pool.export_ipc(block.ptr()).unwrap();
            send(link, export.handle());
            link.receive();
        });
    });
}

#[test]
fn an_exporter_outlives_a_silent_and_then_killed_importer() {
    everywhere(|target, config| {
        let exporter = |link: &mut Link| {
            let pool = target.pool(config);
            let block = filled(&pool, 5 * MIB, 1);
            let export = pool.export_ipc(block.ptr()).unwrap();
            let (handle, moment) = (export.handle(), Duration::from_millis(1));
            send(link, handle);
            link.receive();
            assert_eq!(IpcHandle::receive(&link, moment).err(), Some(IpcError::TimedOut));
            // Without descriptors, since the kernel limits how many may be on their way.
            let plain = IpcHandle::from_bytes(&handle.to_bytes()).unwrap();
            let mut sends = std::iter::repeat_with(|| plain.send(&link, moment));
            assert_eq!(sends.find_map(Result::err), Some(IpcError::TimedOut));
            link.kill_peer();
            assert_eq!(handle.send(link, Link::PATIENCE), Err(IpcError::PeerGone));
        };
        target.pair(exporter, |link| {
            let _import = target.context().open_ipc(&receive(link), 0).unwrap();
            link.send(&[]);
            std::thread::sleep(Link::PATIENCE);
        });
    });
}

#[test]
fn a_forked_child_leaves_its_parents_exports_and_memory_alone() {
    on_system(|target| {
        let pool = target.pool("vmm=on");
        let block = filled(&pool, 5 * MIB, 1);
        let export = pool.export_ipc(block.ptr()).unwrap();
        let mut owned = Some((pool, block, export));
        in_forked_child(|| {
            let (pool, block, export) = owned.take().unwrap();
            assert_holds(&target.context().open_ipc(export.handle(), 0).unwrap(), 5 * MIB, 1);
            for error in [pool.export_ipc(block.ptr()).err(), pool.alloc(DEVICE, 64 * MIB, 0).err()]
            {
                assert_eq!(error.unwrap().provider_error().unwrap().kind(), ErrorKind::Forked);
            }
        });
        let (pool, _block, export) = owned.unwrap();
        assert_holds(&pool.context().open_ipc(export.handle(), 0).unwrap(), 5 * MIB, 1);
    });
}
