//! The live blocks of a replay.

use super::streams::Streams;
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
    /// Each block, with the label of the stream that it was allocated on.
    slots: Vec<Option<(Block, Option<u64>)>>,
    streams: Streams,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(pool: &'a UsmPool, memory: Memory, verifier: Option<Verifier<'a>>) -> Self {
        let streams = Streams::new(pool.context(), memory.device_number().unwrap_or(0));
        Self { pool, memory, verifier, slots: Vec::new(), streams }
    }

    /// Adds the slot and the stream that `event` will need.
    pub(super) fn make_room(&mut self, event: &Event) -> Result<(), ReplayError> {
        let missing = event.slot.saturating_add(1).saturating_sub(self.slots.len());
        self.slots
            .try_reserve(missing)
            .map_err(|_| Fault::Inconsistent.at(event.line, event.id))?;
        self.slots.resize(self.slots.len() + missing, None);
        self.streams.add(event.stream).map_err(|fault| fault.at(event.line, event.id))
    }

    #[inline]
    pub(super) fn apply(&mut self, event: &Event) -> Result<(), ReplayError> {
        let outcome = match (event.op, self.slots[event.slot]) {
            (Op::Alloc, None) => self.alloc(event),
            (Op::Free, Some((block, origin))) if block.size == event.size => {
                self.free(event.slot, &block, origin, event.stream)
            }
            _ => Err(Fault::Inconsistent),
        };
        outcome.map_err(|fault| fault.at(event.line, event.id))
    }

    /// Checks and frees the blocks that the trace left live.
    pub(super) fn finish(mut self) -> Result<(), ReplayError> {
        (0..self.slots.len()).try_for_each(|slot| match self.slots[slot] {
            Some((block, origin)) => {
                self.free(slot, &block, origin, origin).map_err(|it| it.at(block.line, block.id))
            }
            None => Ok(()),
        })?;
        self.streams.synchronize().map_err(ReplayError::Setup)
    }

    #[inline]
    fn alloc(&mut self, event: &Event) -> Result<(), Fault> {
        let stream = self.streams.get(event.stream);
        let ptr = match stream {
            Some(stream) => self.pool.alloc_on(stream, self.memory, event.size, 0)?,
            None => self.pool.alloc(self.memory, event.size, 0)?,
        };
        let block = Block { ptr, size: event.size, id: event.id, line: event.line };
        self.slots[event.slot] = Some((block, event.stream));
        // SAFETY: the block is new, and of the verifier's pool.
        self.verifier.as_mut().map_or(Ok(()), |it| unsafe { it.admit(&block, stream) })
    }

    /// Frees on the stream `label` a block that was allocated on `origin`.
    #[inline]
    fn free(
        &mut self,
        slot: usize,
        block: &Block,
        origin: Option<u64>,
        label: Option<u64>,
    ) -> Result<(), Fault> {
        let (first, stream) = (self.streams.get(origin), self.streams.get(label));
        if let Some(verifier) = &mut self.verifier {
            // SAFETY: the block is live, and was admitted, or the replay would have ended.
            unsafe { verifier.dismiss(block, stream) }?;
        }
        // A trace does not say how the program ordered the two streams, so the pool has to.
        if let Some(first) = first.filter(|_| origin != label) {
            first.record_use(block.ptr)?;
        }
        // SAFETY: the slot owns the block, and is emptied with it.
        unsafe {
            match stream {
                Some(stream) => self.pool.free_on(stream, block.ptr),
                None => self.pool.free(block.ptr),
            }
        }?;
        self.slots[slot] = None;
        Ok(())
    }
}

impl Drop for Blocks<'_> {
    fn drop(&mut self) {
        for (block, origin) in self.slots.iter().flatten() {
            let _ = self.streams.get(*origin).map(|stream| stream.record_use(block.ptr));
            // SAFETY: the slot owns the block. One that is refused goes back with the pool.
            let _ = unsafe { self.pool.free(block.ptr) };
        }
    }
}
