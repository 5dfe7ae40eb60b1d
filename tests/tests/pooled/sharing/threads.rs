//! Sharing while threads are cancelled, and while the process forks.

use std::sync::{Arc, Barrier};

use usmpool::providers::sharing::{Importer, Tracked};
use usmpool::providers::{
    AllocFlags, Allocation, DriverIpcHandle, Ipc, MemoryProvider, Piece, ProviderInfo, Result,
};
use usmpool_test_support::{in_forked_child, with_cancellation_pending};

use super::*;

fn exportable(target: Target) -> Arc<dyn MemoryProvider> {
    let backend = open_backend(target.0.map_or("system", Vendor::name)).unwrap();
    backend.provider(MemoryKind::Device, 0, AllocFlags::NONE.exportable()).unwrap()
}

#[test]
fn no_call_is_a_cancellation_point() {
    let share = |target: Target| {
        let exporter = |link: &mut Link| {
            with_cancellation_pending(|| {
                let tracked = Tracked::new(exportable(target), Vec::new());
                let memory = tracked.alloc(2 * MIB, 0).unwrap();
                let bytes = memory.address..memory.address + memory.len;
                let export = tracked.export(bytes.clone()).unwrap();
                let dma_bufs = unsafe { tracked.export_dma_buf(bytes) };
                assert_eq!(dma_bufs.is_ok(), target != Target::SYSTEM);
                send(link, export.handle());
                // The answer, which unlike the link's own messages is no cancellation point.
                drop((receive(link), export));
                unsafe { tracked.free(memory) }.unwrap();
            });
        };
        with_peer(exporter, |link| {
            with_cancellation_pending(|| {
                let (importer, handle) = (Importer::new(exportable(target)), receive(link));
                importer.open(&handle).unwrap().check().unwrap();
                assert_eq!(importer.trim(), 0);
                send(link, &handle);
            });
        });
    };
    on_system(share);
    for vendor in [Vendor::Cuda, Vendor::Hip, Vendor::LevelZero] {
        on_driver(vendor.driver(), share);
    }
}

/// Meets another thread twice in the middle of opening.
struct Pausing(Arc<dyn MemoryProvider>, Barrier);

unsafe impl MemoryProvider for Pausing {
    fn info(&self) -> &ProviderInfo {
        self.0.info()
    }

    fn alloc(&self, size: usize, align: usize) -> Result<Allocation> {
        self.0.alloc(size, align)
    }

    unsafe fn free(&self, allocation: Allocation) -> Result<()> {
        unsafe { self.0.free(allocation) }
    }

    fn ipc(&self) -> Option<&dyn Ipc> {
        Some(self)
    }
}

impl Ipc for Pausing {
    unsafe fn export(&self, piece: Piece) -> Result<DriverIpcHandle> {
        unsafe { self.0.ipc().unwrap().export(piece) }
    }

    unsafe fn open(&self, handle: &DriverIpcHandle, len: usize) -> Result<Allocation> {
        self.1.wait();
        self.1.wait();
        unsafe { self.0.ipc().unwrap().open(handle, len) }
    }

    unsafe fn close(&self, opened: Allocation) -> Result<()> {
        unsafe { self.0.ipc().unwrap().close(opened) }
    }
}

#[test]
fn a_child_that_was_forked_while_a_thread_opened_a_handle_gets_an_error() {
    on_system(|target| {
        let pool = target.pool("vmm=off");
        let block = filled(&pool, 512, 1);
        let export = pool.export_ipc(block.ptr()).unwrap();
        let pausing = Arc::new(Pausing(exportable(target), Barrier::new(2)));
        let importer = Importer::new(pausing.clone()).opening_own_handles();
        std::thread::scope(|scope| {
            scope.spawn(|| importer.open(export.handle()).unwrap());
            pausing.1.wait();
            let child = usmpool_test_support::fork(|| {
                let Err(IpcError::Provider(error)) = importer.open(export.handle()) else {
                    panic!("the child got no error of the provider's");
                };
                assert_eq!((error.kind(), importer.trim()), (ErrorKind::Forked, 0));
            });
            pausing.1.wait();
            assert!(child.wait().success());
        });
        in_forked_child(|| assert_eq!(importer.trim(), 0));
    });
}
