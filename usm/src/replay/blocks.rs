//! The live blocks of a replay.

use super::verify::Verifier;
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

/// Owns the blocks in its slots, and frees them on drop.
pub(super) struct Blocks<'a> {
    pool: &'a UsmPool,
    memory: Memory,
    verifier: Option<Verifier<'a>>,
    slots: Vec<Option<Block>>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(pool: &'a UsmPool, memory: Memory, verifier: Option<Verifier<'a>>) -> Self {
        Self { pool, memory, verifier, slots: Vec::new() }
    }

    /// Adds the slot that `event` will need.
    pub(super) fn make_room(&mut self, event: &Event) -> Result<(), ReplayError> {
        let missing = event.slot.saturating_add(1).saturating_sub(self.slots.len());
        self.slots
            .try_reserve(missing)
            .map_err(|_| Fault::Inconsistent.at(event.line, event.id))?;
        self.slots.resize(self.slots.len() + missing, None);
        Ok(())
    }

    #[inline]
    pub(super) fn apply(&mut self, event: &Event) -> Result<(), ReplayError> {
        let outcome = match (event.op, self.slots[event.slot]) {
            (Op::Alloc, None) => self.alloc(event),
            (Op::Free, Some(block)) if block.size == event.size => self.free(event.slot, &block),
            _ => Err(Fault::Inconsistent),
        };
        outcome.map_err(|fault| fault.at(event.line, event.id))
    }

    /// Checks and frees the blocks that the trace left live.
    pub(super) fn finish(mut self) -> Result<(), ReplayError> {
        (0..self.slots.len()).try_for_each(|slot| match self.slots[slot] {
            Some(block) => self.free(slot, &block).map_err(|it| it.at(block.line, block.id)),
            None => Ok(()),
        })
    }

    #[inline]
    fn alloc(&mut self, event: &Event) -> Result<(), Fault> {
        let ptr = self.pool.alloc(self.memory, event.size, 0)?;
        let block = Block { ptr, size: event.size, id: event.id, line: event.line };
        self.slots[event.slot] = Some(block);
        // SAFETY: the block is new, and of the verifier's pool.
        self.verifier.as_mut().map_or(Ok(()), |verifier| unsafe { verifier.admit(&block) })
    }

    #[inline]
    fn free(&mut self, slot: usize, block: &Block) -> Result<(), Fault> {
        if let Some(verifier) = &mut self.verifier {
            // SAFETY: the block is live, and was admitted, or the replay would have ended.
            unsafe { verifier.dismiss(block) }?;
        }
        // SAFETY: the slot owns the block, and is emptied with it.
        unsafe { self.pool.free(block.ptr) }?;
        self.slots[slot] = None;
        Ok(())
    }
}

impl Drop for Blocks<'_> {
    fn drop(&mut self) {
        for block in self.slots.iter().flatten() {
            // SAFETY: the slot owns the block. One that is refused goes back with the pool.
            let _ = unsafe { self.pool.free(block.ptr) };
        }
    }
}
