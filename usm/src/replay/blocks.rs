//! The live blocks of a replay.

use super::targets::{Device, Targets};
use super::{Fault, ReplayError};
use crate::trace::{Event, Op};
use crate::{Memory, UsmPool, UsmPtr};

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) ptr: UsmPtr,
    pub(super) size: usize,
    pub(super) id: u64,
    /// The line of its allocation.
    pub(super) line: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    block: Block,
    target: usize,
    /// The label of the stream that it was allocated on.
    origin: Option<u64>,
}

/// Owns the blocks in its slots, and frees them on drop.
pub(super) struct Blocks {
    pub(super) targets: Targets,
    slots: Vec<Option<Slot>>,
}

impl Blocks {
    pub(super) fn new(pool: &UsmPool, memory: Memory, verify: bool) -> Result<Self, ReplayError> {
        let targets = Targets::new(pool, memory, verify).map_err(ReplayError::Setup)?;
        Ok(Self { targets, slots: Vec::new() })
    }

    /// Adds the slot, the pool and the stream that `event` will need, and returns its target.
    pub(super) fn prepare(&mut self, event: &Event) -> Result<usize, ReplayError> {
        if event.op == Op::Synchronize {
            return Ok(0);
        }
        let at = |fault: Fault| fault.at(event.line, event.id);
        let missing = event.slot.saturating_add(1).saturating_sub(self.slots.len());
        self.slots.try_reserve(missing).map_err(|_| at(Fault::Inconsistent))?;
        self.slots.resize(self.slots.len() + missing, None);
        let target = self.targets.route(event).map_err(at)?;
        let device = self.targets.all[target].device;
        self.targets.devices[device].streams.add(event.stream).map_err(at)?;
        Ok(target)
    }

    #[inline]
    pub(super) fn apply(&mut self, event: &Event, target: usize) -> Result<(), ReplayError> {
        let outcome = match (event.op, self.slots.get(event.slot).copied().flatten()) {
            (Op::Synchronize, _) => self.synchronize(event.stream).map_err(Fault::from),
            (Op::Alloc, None) => self.alloc(event, target),
            (Op::Free, Some(slot)) if (slot.block.size, slot.target) == (event.size, target) => {
                self.free(event.slot, &slot, event.stream)
            }
            _ => Err(Fault::Inconsistent),
        };
        outcome.map_err(|fault| fault.at(event.line, event.id))
    }

    /// Checks and frees the blocks that the trace left live.
    pub(super) fn finish(mut self) -> Result<(), ReplayError> {
        (0..self.slots.len()).try_for_each(|index| match self.slots[index] {
            Some(slot @ Slot { block, origin, .. }) => {
                self.free(index, &slot, origin).map_err(|it| it.at(block.line, block.id))
            }
            None => Ok(()),
        })?;
        self.synchronize(None).map_err(ReplayError::Setup)
    }

    fn synchronize(&self, label: Option<u64>) -> crate::Result<()> {
        self.targets.devices.iter().try_for_each(|device| device.streams.synchronize(label))
    }

    #[inline]
    fn alloc(&mut self, event: &Event, number: usize) -> Result<(), Fault> {
        let target = &mut self.targets.all[number];
        let Device { pool, streams, .. } = &mut self.targets.devices[target.device];
        let stream = streams.get(event.stream);
        let ptr = match stream {
            Some(stream) => pool.alloc_on(stream, target.memory, event.size, event.alignment)?,
            None => pool.alloc(target.memory, event.size, event.alignment)?,
        };
        let block = Block { ptr, size: event.size, id: event.id, line: event.line };
        self.slots[event.slot] = Some(Slot { block, target: number, origin: event.stream });
        // SAFETY: the block is new, and of the verifier's pool.
        unsafe {
            match (&mut target.verifier, event.stream) {
                (Some(verifier), _) => verifier.tag(&block, stream),
                (None, Some(label)) => Ok(streams.use_block(label, ptr)?),
                (None, None) => Ok(()),
            }
        }
    }

    /// Frees the block in the slot `index` on the stream `label`.
    #[inline]
    fn free(&mut self, index: usize, slot: &Slot, label: Option<u64>) -> Result<(), Fault> {
        let (Slot { block, origin, .. }, target) = (slot, &mut self.targets.all[slot.target]);
        let Device { pool, streams, .. } = &self.targets.devices[target.device];
        let (first, stream) = (streams.get(*origin), streams.get(label));
        if let Some(verifier) = &mut target.verifier {
            // SAFETY: the block is live, and was tagged, or the replay would have ended.
            unsafe { verifier.check(block, stream) }?;
        }
        // A trace does not say how the program ordered the two streams, so the pool has to.
        if let Some(first) = first.filter(|_| *origin != label) {
            first.record_use(block.ptr)?;
        }
        // SAFETY: the slot owns the block, and is emptied with it.
        unsafe {
            match stream {
                Some(stream) => pool.free_on(stream, block.ptr),
                None => pool.free(block.ptr),
            }
        }?;
        self.slots[index] = None;
        Ok(())
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        for Slot { block, target, origin } in self.slots.iter().flatten() {
            let Device { pool, streams, .. } =
                &self.targets.devices[self.targets.all[*target].device];
            let _ = streams.get(*origin).map(|stream| stream.record_use(block.ptr));
            // SAFETY: the slot owns the block. One that is refused goes back with the pool.
            let _ = unsafe { pool.free(block.ptr) };
        }
    }
}
