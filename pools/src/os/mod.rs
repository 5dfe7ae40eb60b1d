//! All that this crate asks of the operating system and the CPU.

/// A symbol's name, under which two versions of this crate can be in one program.
macro_rules! versioned {
    ($name:literal) => {
        concat!($name, "_", env!("CARGO_PKG_VERSION_MAJOR"), "_", env!("CARGO_PKG_VERSION_MINOR"))
    };
}

#[cfg(not(loom))]
pub(crate) mod barrier;
pub(crate) mod clock;
pub(crate) mod pages;
pub(crate) mod process;
pub(crate) mod sanitizer;
#[cfg(not(loom))]
pub(crate) mod thread_word;

#[cfg(loom)]
pub(crate) use crate::model::os::{barrier, thread_word};
