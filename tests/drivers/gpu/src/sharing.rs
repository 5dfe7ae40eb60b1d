//! IPC handles, descriptors of physical memory, and dma-bufs.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use simdrv_core::{Kind, SharedFile};

use crate::{Attribute, Call, Out, Outcome, Status};

const PAGE: usize = 4096;
const HSA_INVALID_ALLOCATION: Status = Status(0x1003);
const HSA_INVALID_AGENT: Status = Status(0x1004);

/// `CUipcMemHandle` and `hipIpcMemHandle_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle([u8; 64]);

#[allow(missing_docs)]
impl Call {
    pub fn export_allocation(&mut self, handle: Out<IpcHandle>, base: usize) -> Outcome {
        let owner = self.state.owners.get(&base).map(|owner| owner.context);
        self.require(owner.is_some(), "of other than a base pointer")?;
        self.require_current(owner.unwrap_or_default())?;
        handle.set(IpcHandle(self.machine.share(base)?.to_bytes()))
    }

    pub fn open_allocation(&mut self, base: Out<usize>, handle: IpcHandle, flags: u32) -> Outcome {
        let (context, device) = self.current()?;
        if self.is_hip() && self.version() == 5 {
            // The flag's value changed, and a caller cannot tell where.
            (flags == 0).then_some(()).ok_or(Status::INVALID_VALUE)?;
        } else {
            self.require(flags == 1, "with bad flags")?;
        }
        self.check_unsafe_call()?;
        let shared = SharedFile::from_bytes(handle.0);
        if shared.process == std::process::id() {
            return Err(self.violation(Status::INVALID_CONTEXT, "in the exporting process"));
        }
        let address = self.machine.open(device, shared)?;
        self.state.opened.insert(address, context);
        base.set(address)
    }

    pub fn close_allocation(&mut self, base: usize) -> Outcome {
        let context = self.state.opened.get(&base).copied();
        self.require(context.is_some(), "of what is not open")?;
        self.require_current(context.unwrap_or_default())?;
        self.state.opened.remove(&base);
        Ok(self.machine.close(base)?)
    }

    pub fn export_granule(&mut self, out: Out<RawFd>, id: usize, kind: i32, flags: u64) -> Outcome {
        self.current()?;
        let was_asked_for = kind == 1 && flags == 0 && self.state.exportable.contains(&id);
        self.require(was_asked_for, "as other than was asked for at creation")?;
        out.set(self.machine.export_physical(id)?)
    }

    /// Before ROCm 7.1, HIP reads the descriptor through the pointer.
    pub fn import_granule(&mut self, id: Out<usize>, descriptor: usize, kind: i32) -> Outcome {
        let (_, device) = self.current()?;
        let by_pointer = self.is_hip() && self.runtime_version() < 70_100_000;
        let is_pointer = descriptor > RawFd::MAX as usize;
        self.require(kind == 1 && is_pointer == by_pointer, "with the descriptor passed wrongly")?;
        let number = match by_pointer {
            // SAFETY: the C caller passes a pointer to a descriptor.
            true => unsafe { *(descriptor as *const RawFd) },
            false => descriptor as RawFd,
        };
        id.set(self.machine.import_physical(device, number)?)
    }

    /// CUDA's dma-bufs.
    pub fn export_range(
        &mut self,
        out: Out<RawFd>,
        address: usize,
        len: usize,
        kind: i32,
        flags: u64,
    ) -> Outcome {
        self.current()?;
        let is_offered = match self.machine.memory().block_at(address).map(|block| block.kind) {
            Some(Kind::Device) => self.has(Attribute::DmaBuf),
            Some(Kind::Host) => self.has(Attribute::HostDmaBuf),
            _ => false,
        };
        self.require(is_offered && kind == 1 && flags <= 1, "of memory that has no dma-buf")?;
        // CUDA 12.8 added the flag for a PCIe mapping.
        if flags == 1 && self.version() < 13 {
            return Err(Status::INVALID_VALUE);
        }
        let mappings = self.machine.mappings_under(address, len);
        let is_for_rdma = mappings.iter().all(|it| self.state.rdma_mappings.contains(&it.address));
        if !is_for_rdma && self.has(Attribute::Rdma) {
            return Err(Status::INVALID_VALUE);
        }
        self.machine.tally(&format!("dma-bufs:{flags}"), 1);
        self.require((address | len).is_multiple_of(PAGE), "of other than whole pages")?;
        out.set(self.machine.export_range(address, len)?)
    }

    /// HSA's dma-bufs, which hold more than the allocation.
    pub fn export_portable(
        &mut self,
        address: usize,
        len: usize,
        out: Out<RawFd>,
        offset: Out<u64>,
    ) -> Outcome {
        self.has(Attribute::DmaBuf).then_some(()).ok_or(HSA_INVALID_AGENT)?;
        let block = self.machine.memory().block_at(address);
        let Some(block) = block.filter(|it| address + len <= it.address + it.len) else {
            return Err(self.violation(HSA_INVALID_ALLOCATION, "outside one allocation"));
        };
        out.set(self.machine.share(block.address)?.duplicate()?)?;
        self.machine.tally("portable-dma-bufs", 1);
        offset.set((SharedFile::OFFSET + address - block.address) as u64)
    }

    pub fn close_portable(&mut self, number: RawFd) -> Outcome {
        self.require(number >= 0, "of no descriptor")?;
        // SAFETY: the C caller gives up the descriptor.
        drop(unsafe { OwnedFd::from_raw_fd(number) });
        self.machine.tally("portable-dma-bufs", -1);
        Ok(())
    }
}
