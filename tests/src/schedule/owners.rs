//! The steps of safe owners, which lend their addresses and tell the pool nothing else.

use std::ops::Range;

use usmpool::{Stream, StreamOrder, UsmBlock};

use super::Flaw;
use super::program::Program;

const MOST_OWNERS: usize = 4;

#[derive(Default)]
pub(super) struct Owners {
    live: Vec<UsmBlock>,
    pub(super) loans: usize,
}

impl Owners {
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = self.live.iter().map(|it| (it.untracked_ptr().address(), it.size()));
        starts.map(|(start, size)| start..start + size)
    }
}

impl Program<'_> {
    pub(super) fn step_owners(&mut self, stream: &Stream) {
        if self.random.usize(..MOST_OWNERS) >= self.owners.live.len() {
            return self.lend_new_block(stream);
        }
        let block = self.owners.live.swap_remove(self.random.usize(..self.owners.live.len()));
        if self.random.u32(0..8) > 0 {
            self.owners.loans += 1;
            return;
        }
        // This is what a read does first.
        self.retry(|| block.synchronize());
        let start = block.untracked_ptr().address();
        self.watch.order().use_on_host(start..start + block.size());
    }

    fn lend_new_block(&mut self, stream: &Stream) {
        let (memory, size) = (self.schedule.memory, self.any_size());
        let Some(ptr) = self.take(None, memory, size, 0) else { return };
        // SAFETY: the block is new.
        let block = unsafe { UsmBlock::from_ptr(&self.pool, memory, ptr, size) };
        if self.schedule.flaw != Some(Flaw::ForgetsLoans) {
            block.ptr();
        }
        let context = self.pool.context();
        let streams = context.backend().streams().expect("there are streams");
        if streams.device_wait().is_some() && self.random.bool() {
            // The context never hears of this stream, which is gone before the block is.
            let unknown =
                self.retry(|| Ok(streams.create_stream(stream.device(), StreamOrder::InOrder)?));
            // SAFETY: the block is live, and has no other work.
            self.retry(|| Ok(unsafe { unknown.fill(ptr.address(), size, &[1]) }?));
        } else {
            self.kernel(stream, ptr, 0..size);
        }
        self.owners.live.push(block);
    }
}
