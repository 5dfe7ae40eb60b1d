//! What an importer finds in a block, and how long its own kernels keep the mapping.

use usmpool::StreamOrder;

use super::*;

/// The bytes that an importer reads past the end of a 600-byte block that follows one of 1,024.
fn what_follows(pool: &UsmPool, is_on_stream: bool) -> [u8; 424] {
    let (context, mut found) = (pool.context(), [0xee; 424]);
    let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
    let earlier = pool.alloc(DEVICE, 1024, 0).unwrap();
    unsafe { context.fill(earlier, 1024, &[7]).and_then(|()| pool.free(earlier)) }.unwrap();
    let ptr = if is_on_stream {
        pool.alloc_on(&stream, DEVICE, 600, 0)
    } else {
        pool.alloc(DEVICE, 600, 0)
    };
    assert_eq!(ptr, Ok(earlier));
    let export = pool.export_ipc(earlier).unwrap();
    unsafe { context.open_ipc(export.handle(), 0).unwrap().read(600, &mut found) }.unwrap();
    drop(export);
    unsafe { pool.free(earlier) }.unwrap();
    pool.trim(0).unwrap();
    found
}

#[test]
fn an_exportable_pool_zeroes_its_blocks_unless_told_not_to() {
    everywhere(|target, config| {
        let pool = target.pool(config);
        assert_eq!([false, true].map(|it| what_follows(&pool, it)), [[0; 424]; 2]);
        let keeping =
            PoolDescriptor::from(pool.config().clone()).zero_initialise(false).exportable(true);
        assert_eq!(what_follows(&UsmPool::new(&pool.context(), keeping).unwrap(), false), [7; 424]);
    });
}

#[test]
fn a_lent_import_closes_only_after_its_kernel() {
    on_driver(Vendor::Cuda.driver(), |target| {
        let exporter = |link: &mut Link| {
            let block = filled(&target.pool("vmm=on"), 512, 1);
            let export = block.pool().export_ipc(block.ptr()).unwrap();
            send(link, export.handle());
            link.meet();
            let mut bytes = [0; 512];
            unsafe { block.pool().context().read(&mut bytes, block.ptr()) }.unwrap();
            assert_eq!(bytes, [9; 512]);
        };
        target.pair(exporter, |link| {
            let context = target.context();
            let import = context.open_ipc(&receive(link), 0).unwrap();
            let stream = context.create_stream(0, StreamOrder::InOrder).unwrap();
            unsafe { stream.driver().unwrap().fill(import.ptr().address(), 512, &[9]) }.unwrap();
            drop(import);
            link.meet();
        });
    });
}

#[test]
fn an_isolated_block_outlives_its_handle_and_goes_with_its_free() {
    everywhere(|target, _| {
        target.leaving_nothing(|| {
            let context = target.context();
            let before = open_descriptors();
            for _ in 0..20 {
                let ptr = context.alloc_isolated(DEVICE, 100).unwrap().into_ptr();
                unsafe { context.write(ptr, b"kept") }.unwrap();
                let pool = context.pointer_info(ptr).unwrap().pool;
                assert_eq!(pool.context(), context);
                drop(pool.export_ipc(ptr).unwrap());
                unsafe { context.free(ptr) }.unwrap();
                pool.trim(0).unwrap();
            }
            context.default_pool().trim(0).unwrap();
            assert_eq!(open_descriptors(), before);
            context.alloc_isolated(DEVICE, 100).unwrap().into_ptr();
        });
    });
}

#[test]
fn an_isolated_block_outlives_its_export_after_into_ptr() {
    let context = Context::open("system").unwrap();
    let block = context.alloc_isolated(Memory::host(), 100).unwrap();
    let export = block.pool().export_ipc(block.ptr()).unwrap();
    let ptr = block.into_ptr();
    drop(export);
    assert!(context.pointer_info(ptr).is_ok());
}
