//! Keeping a block's memory as it is, whether or not the block is freed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// While this lives, the memory of the blocks that it [holds](crate::Pool::hold) is not reused,
/// moved or given back. They can still be freed, and are then pending. It keeps no pool alive.
#[derive(Debug, Default)]
pub struct Hold(pub(crate) Arc<HoldState>);

impl Hold {
    /// A hold on no block yet.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.is_released.store(true, Release);
    }
}

/// What pools see of a [`Hold`]. They notice its end when they next collect pending blocks.
#[derive(Debug, Default)]
pub(crate) struct HoldState {
    is_released: AtomicBool,
}

impl HoldState {
    pub(crate) fn is_released(&self) -> bool {
        self.is_released.load(Acquire)
    }
}
