//! Opening blocks in another process.

use usmpool::providers::file::{FileProvider, Visibility};

use super::*;

/// Shares blocks of each size, over the socket and as plain bytes. The importer answers in place.
fn exchange(target: Target, config: &str) {
    // The alignment makes a driver's allocation start before the block.
    let shapes = [(512, 0), (512, 0), (300_000, 0), (5 * MIB, 0), (1000, 8 * MIB), (3 * MIB, 0)];
    let exporter = |link: &mut Link| {
        let (before, pool) = (open_descriptors(), target.pool(config));
        let mut shared = Vec::new();
        for (seed, (size, align)) in (0..).zip(shapes) {
            let block = UsmBlock::new(&pool, DEVICE, size, align).unwrap();
            unsafe { pool.context().write(block.ptr(), &sample(size, seed)) }.unwrap();
            let export = pool.export_ipc(block.ptr()).unwrap();
            match seed % 2 {
                0 => send(link, export.handle()),
                _ => link.send(&export.handle().to_bytes()),
            }
            shared.push((block, export));
        }
        assert_close_on_exec(&before);
        link.meet();
        for (seed, (block, _)) in (100..).zip(&shared) {
            let mut bytes = vec![0; block.size()];
            unsafe { pool.context().read(&mut bytes, block.ptr()) }.unwrap();
            assert!(bytes == sample(block.size(), seed));
        }
    };
    target.pair(exporter, |link| {
        let (before, context) = (open_descriptors(), target.context());
        for (seed, (size, _)) in (0..).zip(shapes) {
            let handle = match seed % 2 {
                0 => receive(link),
                _ => IpcHandle::from_bytes(&link.receive()).unwrap(),
            };
            let import = context.open_ipc(&handle, 0).unwrap();
            assert_close_on_exec(&before);
            assert_holds(&import, size, seed);
            let answer = filled(context.default_pool(), size, seed + 100);
            unsafe { import.copy_from(0, answer.ptr(), size) }.unwrap();
            assert!(unsafe { import.write(import.size() - 1, &[0; 2]) }.is_err());
        }
        assert_eq!(context.trim_imports(), 0);
        link.meet();
    });
}

#[test]
fn system() {
    for config in ["vmm=on", "vmm=off", "1;4M,4,64K;large_blocks=off", "0"] {
        on_system(|target| exchange(target, config));
    }
}

fn exchange_on(drivers: impl IntoIterator<Item = Driver>) {
    for driver in drivers {
        for config in ["vmm=on", "vmm=off", "0"] {
            on_driver(driver.clone(), |target| exchange(target, config));
        }
    }
}

#[test]
fn cuda() {
    let cuda = || Vendor::Cuda.driver();
    exchange_on([cuda(), cuda().set("descriptors", 0).set("dma-buf", 0)]);
}

#[test]
fn hip() {
    exchange_on(Vendor::Hip.versions().into_iter().chain([Vendor::Hip.driver().set("minor", 1)]));
}

#[test]
fn level_zero() {
    let old = Vendor::LevelZero.driver().set("spec", 4).without(&["zeMemPutIpcHandle"]);
    exchange_on([Vendor::LevelZero.driver(), old.set("dma-buf", 0)]);
}

#[test]
fn the_third_chunk_of_a_slab_has_its_offset_and_opens_no_second_allocation() {
    everywhere(|target, config| {
        let config =
            format!("1;4M,4,64K;{}", if config == "vmm=on" { "" } else { "large_blocks=off" });
        let exporter = |link: &mut Link| {
            let pool = target.pool(&config);
            let mut blocks = [0; 3].map(|_| UsmBlock::new(&pool, DEVICE, 512, 0).unwrap());
            blocks.sort_by_key(UsmBlock::ptr);
            for (seed, block) in (0..).zip(&blocks) {
                unsafe { pool.context().write(block.ptr(), &sample(512, seed)) }.unwrap();
            }
            let first = pool.export_ipc(blocks[0].ptr()).unwrap();
            let calls = target.calls();
            let third = pool.export_ipc(blocks[2].ptr()).unwrap();
            assert_eq!(target.calls(), calls);
            assert_eq!(third.handle().offset(), first.handle().offset() + 1024);
            assert!(third.handle().identities().eq(first.handle().identities()));
            [&first, &third].iter().for_each(|export| send(link, export.handle()));
            link.meet();
        };
        target.pair(exporter, |link| {
            let context = target.context();
            let first = context.open_ipc(&receive(link), 0).unwrap();
            let calls = target.calls();
            let third = context.open_ipc(&receive(link), 0).unwrap();
            assert_eq!((target.calls(), third.ptr()), (calls, first.ptr().offset(1024)));
            drop(first);
            assert_holds(&third, 512, 2);
            assert_eq!(context.trim_imports(), 1);
            drop(third);
            link.meet();
        });
    });
}

#[test]
fn blocks_that_share_granules_open_each_once() {
    for driver in [Vendor::Cuda.driver(), Vendor::Hip.driver()] {
        on_driver(driver, |target| {
            let control = target.0.unwrap().control();
            let exporter = |link: &mut Link| {
                let pool = target.pool("vmm=on");
                let blocks = [0, 1, 2].map(|seed| filled(&pool, 3 * MIB, seed));
                let exports = blocks.each_ref().map(|it| pool.export_ipc(it.ptr()).unwrap());
                assert!(exports.iter().all(|export| export.handle().identities().len() == 2));
                assert_eq!(control.calls("cuMemExportTo*|hipMemExportTo*"), 5);
                exports.iter().rev().for_each(|export| send(link, export.handle()));
                link.meet();
            };
            target.pair(exporter, |link| {
                let context = target.context();
                let imports =
                    [2, 1, 0].map(|seed| (context.open_ipc(&receive(link), 0).unwrap(), seed));
                for (import, seed) in imports {
                    assert_holds(&import, 3 * MIB, seed);
                }
                assert_eq!(control.calls("cuMemImportFrom*|hipMemImportFrom*"), 5);
                link.meet();
            });
        });
    }
}

#[test]
fn a_block_with_more_descriptors_than_one_message_takes_arrives_whole() {
    const GRANULES: usize = 260;
    on_driver(Vendor::Cuda.driver().capacity(1 << 30), |target| {
        let marks = || (0..GRANULES).map(|index| (index * 2 * MIB, index.to_ne_bytes()));
        let exporter = |link: &mut Link| {
            let pool = target.pool("vmm=on");
            let block = UsmBlock::new(&pool, DEVICE, GRANULES * 2 * MIB, 0).unwrap();
            let export = pool.export_ipc(block.ptr()).unwrap();
            assert!(export.handle().identities().len() > 253);
            for (at, mark) in marks() {
                unsafe { pool.context().write(block.ptr().offset(at), &mark) }.unwrap();
            }
            send(link, export.handle());
            link.meet();
        };
        target.pair(exporter, |link| {
            let import = target.context().open_ipc(&receive(link), 0).unwrap();
            for (at, mark) in marks() {
                let mut found = [0; size_of::<usize>()];
                unsafe { import.read(at, &mut found) }.unwrap();
                assert_eq!(found, mark);
            }
            drop(import);
            link.meet();
        });
    });
}

#[test]
fn the_exporter_opens_its_own_handle_in_place() {
    everywhere(|target, config| {
        target.leaving_nothing(|| {
            let pool = target.pool(config);
            let block = filled(&pool, 5 * MIB, 1);
            let export = pool.export_ipc(block.ptr().offset(251)).unwrap();
            let import = pool.context().open_ipc(export.handle(), 0).unwrap();
            assert_eq!(import.ptr(), block.ptr().offset(251));
            assert_holds(&import, 5 * MIB - 251, 1);
            drop(export);
            assert_eq!(ipc_error(import.check()), IpcError::Stale);
        });
    });
}

#[test]
fn an_isolated_block_is_all_of_its_allocation() {
    everywhere(|target, _| {
        let exporter = |link: &mut Link| {
            let context = target.context();
            let blocks = [0; 2].map(|_| context.alloc_isolated(DEVICE, 1000).unwrap());
            let [a, b] = blocks.each_ref().map(|it| it.pool().export_ipc(it.ptr()).unwrap());
            assert!(a.handle().identities().ne(b.handle().identities()));
            assert_eq!(
                (a.handle().offset(), a.handle().size()),
                (0, blocks[0].pool().stats().reserved())
            );
            send(link, a.handle());
            link.meet();
        };
        target.pair(exporter, |link| {
            let import = target.context().open_ipc(&receive(link), 0).unwrap();
            let mut bytes = vec![1; import.size()];
            unsafe { import.read(0, &mut bytes) }.unwrap();
            assert!(bytes == vec![0; bytes.len()]);
            drop(import);
            link.meet();
        });
    });
}

#[test]
fn a_pool_in_a_shared_file_is_exportable_and_one_in_a_private_file_is_not() {
    let open = |visibility| {
        let file = FileProvider::temporary(std::env::temp_dir(), visibility).unwrap();
        let descriptor = PoolDescriptor::new().exportable(true);
        Context::with_devices(file.into_backend(), &[0], descriptor).unwrap()
    };
    let exporter = |link: &mut Link| {
        for visibility in [Visibility::Private, Visibility::Shared] {
            let context = open(visibility);
            let pool = context.default_pool();
            assert_unsupported(pool.alloc(DEVICE, 1, 0));
            assert_unsupported(context.alloc_isolated(Memory::host(), 1));
            let blocks = SIZES.map(|size| UsmBlock::new(pool, Memory::host(), size, 0).unwrap());
            unsafe { context.write(blocks[2].ptr(), &sample(SIZES[2], 3)) }.unwrap();
            let export = pool.export_ipc(blocks[2].ptr());
            if visibility == Visibility::Private {
                assert_unsupported(export);
            } else {
                send(link, export.as_ref().unwrap().handle());
                link.meet();
            }
        }
    };
    on_system(|target| {
        target.pair(exporter, |link| {
            let import = open(Visibility::Shared).open_ipc(&receive(link), 0).unwrap();
            assert_holds(&import, SIZES[2], 3);
            link.meet();
        });
    });
}

#[test]
fn an_export_shows_no_earlier_bytes_after_a_recorded_use() {
    on_driver(Vendor::Cuda.driver(), |target| {
        let pool = target.pool("1");
        let context = pool.context();
        let stream = context.create_stream(0, usmpool::StreamOrder::InOrder).unwrap();
        let earlier = pool.alloc(DEVICE, MIB, 0).unwrap();
        unsafe { context.fill(earlier, MIB, &[7]).and_then(|()| pool.free(earlier)) }.unwrap();
        let block = pool.alloc_on(&stream, DEVICE, MIB, 0).unwrap();
        assert_eq!(block, earlier);
        stream.record_use(block).unwrap();
        let export = pool.export_ipc(block).unwrap();
        let (import, mut byte) = (context.open_ipc(export.handle(), 0).unwrap(), [1]);
        unsafe { import.read(0, &mut byte) }.unwrap();
        assert_eq!(byte, [0]);
    });
}
