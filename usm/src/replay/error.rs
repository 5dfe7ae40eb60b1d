//! Why a replay stopped.

use crate::Error;
use crate::trace::TraceError;

/// Why a replay stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The memory is not to be had or cannot be verified, or the streams failed at the end.
    #[error(transparent)]
    Setup(Error),
    /// The trace could not be read.
    #[error(transparent)]
    Trace(#[from] TraceError),
    /// An event could not be replayed.
    #[error("line {line}: id {id}: {fault}")]
    #[non_exhaustive]
    Event {
        /// The event's line. For a block that the trace never frees, that of its allocation.
        line: u64,
        /// The block's id in the trace.
        id: u64,
        /// What went wrong.
        fault: Fault,
    },
}

impl ReplayError {
    /// Whether the device's memory, or a limit of the config, was exhausted.
    pub fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Setup(error) | Self::Event { fault: Fault::Refused(error), .. } => {
                error.is_out_of_memory()
            }
            _ => false,
        }
    }
}

/// What went wrong with one event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The pool or the driver refused a call.
    #[error(transparent)]
    Refused(#[from] Error),
    /// A tag is not as it was written.
    #[error("the block from line {allocated_on} was overwritten at offset {offset}")]
    Overwritten {
        /// The line of the block's allocation.
        allocated_on: u64,
        /// Where in the block the tag starts.
        offset: usize,
    },
    /// The new block shares addresses with a live one.
    #[error("the block overlaps the live one from line {other_line}")]
    Overlap {
        /// The line of the other block's allocation.
        other_line: u64,
    },
    /// The trace names more streams than a replay creates.
    #[error("the trace has more than {0} streams")]
    TooManyStreams(usize),
    /// The trace names more devices than a replay makes pools for.
    #[error("the trace has more than {0} devices")]
    TooManyDevices(usize),
    /// The event's slot, size or memory contradicts earlier events. A trace reader's never do.
    #[error("the event does not fit the events before it")]
    Inconsistent,
}

impl Fault {
    pub(super) fn at(self, line: u64, id: u64) -> ReplayError {
        ReplayError::Event { line, id, fault: self }
    }
}
