//! Whether this thread is inside a pool's growth or recovery, and how deep.
//!
//! A provider can be another pool, and a handler can do anything, so these nest. A thread that is
//! inside one holds things that other threads wait for, and must not wait for theirs.

use std::cell::Cell;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Nesting(());

impl Nesting {
    pub(crate) fn enter() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(())
    }

    pub(crate) fn depth() -> u32 {
        DEPTH.get()
    }
}

impl Drop for Nesting {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}
