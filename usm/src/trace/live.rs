//! Pairs frees with their allocations, whatever format they came in.

use std::collections::hash_map::{Entry, HashMap};

use foldhash::fast::RandomState;

use super::{Event, Op, Record, TraceError, TraceErrorKind};
use crate::config::PoolKind;

#[derive(Default)]
pub(super) struct LiveBlocks {
    by_id: HashMap<(usize, u64), Block, RandomState>,
    vacant_slots: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Block {
    slot: usize,
    size: usize,
    line: u64,
    kind: Option<PoolKind>,
    device: usize,
    alignment: usize,
}

impl LiveBlocks {
    /// A record that is refused changes nothing.
    pub(super) fn apply(&mut self, record: &Record) -> Result<Event, TraceError> {
        let &Record { op, id, stream, line, time_ns, .. } = record;
        let block = match op {
            Op::Alloc => self.alloc(record),
            Op::Free => self.free(record),
        };
        let Block { slot, size, kind, device, alignment, .. } =
            block.map_err(|kind| kind.on_line(line))?;
        Ok(Event { op, id, slot, size, stream, line, kind, device, alignment, time_ns })
    }

    fn alloc(&mut self, record: &Record) -> Result<Block, TraceErrorKind> {
        let &Record { id_space, id, size, line, kind, device, alignment, .. } = record;
        let live = self.by_id.len();
        match (size, self.by_id.entry((id_space, id))) {
            (None, _) => Err(TraceErrorKind::MissingField("size")),
            (Some(0), _) => Err(TraceErrorKind::ZeroSize),
            (_, Entry::Occupied(earlier)) => {
                Err(TraceErrorKind::IdInUse { id, allocated_on: earlier.get().line })
            }
            (Some(size), Entry::Vacant(entry)) => {
                let slot = self.vacant_slots.pop().unwrap_or(live);
                Ok(*entry.insert(Block { slot, size, line, kind, device, alignment }))
            }
        }
    }

    fn free(
        &mut self,
        &Record { id_space, id, size, .. }: &Record,
    ) -> Result<Block, TraceErrorKind> {
        let Entry::Occupied(entry) = self.by_id.entry((id_space, id)) else {
            return Err(TraceErrorKind::UnknownId(id));
        };
        let Block { slot, size: allocated, line: allocated_on, .. } = *entry.get();
        // Some tools fill empty cells with 0.
        if let Some(freed) = size.filter(|&freed| freed != 0 && freed != allocated) {
            return Err(TraceErrorKind::SizeMismatch { freed, allocated, allocated_on });
        }
        self.vacant_slots.push(slot);
        Ok(entry.remove())
    }
}
