//! Reads allocation traces as a stream of checked events.
//!
//! A trace is CSV with the columns `op`, `id`, `size` and optionally `stream`, plain or compressed
//! with xz or gzip. `docs/traces.md` describes the format.
//!
//! ```
//! use usmpool::trace::{Op, TraceReader};
//!
//! let (mut live, mut peak) = (0, 0);
//! for event in TraceReader::new("op,id,size\na,7,100\na,8,50\nf,7,\n".as_bytes())? {
//!     let event = event?;
//!     match event.op {
//!         Op::Alloc => live += event.size,
//!         Op::Free => live -= event.size,
//!     }
//!     peak = peak.max(live);
//! }
//! assert_eq!((live, peak), (50, 150));
//! # Ok::<(), usmpool::trace::TraceError>(())
//! ```

mod csv;
mod error;
mod input;
mod live;
mod number;
mod rows;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::iter::FusedIterator;
use std::path::{Path, PathBuf};

use csv::CsvTrace;
pub use error::{TraceError, TraceErrorKind};
use live::LiveBlocks;

/// The longest line in bytes, counting all the lines that a quoted field joins.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// The most lines with text on them that may stand above the header.
pub const MAX_TITLE_LINES: usize = 1000;

/// What an event does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Allocates a block.
    Alloc,
    /// Frees a live block.
    Free,
}

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What the event does.
    pub op: Op,
    /// The block's id in the trace.
    pub id: u64,
    /// An index that is the block's alone while it lives. A new slot is one more than the highest
    /// so far, and is only used when no old one is vacant, so slots suit a `Vec`.
    pub slot: usize,
    /// The block's size in bytes, on a free too. Never 0.
    pub size: usize,
    /// The label of the stream that the event is ordered on, if the trace gives one.
    pub stream: Option<u64>,
    /// The line that the event starts on, from 1.
    pub line: u64,
}

/// An event as a file format gives it, before its id is checked.
struct Record {
    op: Op,
    id: u64,
    size: Option<usize>,
    stream: Option<u64>,
    line: u64,
}

/// An iterator over the events of a trace, in memory bounded by the live blocks.
///
/// A bad line yields an error and has no other effect, so reading on finds the next one. An error
/// that [is fatal](TraceError::is_fatal) is the last item.
pub struct TraceReader<'a> {
    /// `None` once the trace has ended.
    records: Option<CsvTrace<'a>>,
    live: LiveBlocks,
    path: Option<PathBuf>,
}

impl TraceReader<'static> {
    /// Opens a file, or standard input for `-`, and reads up to its header. Errors name the file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        let path = path.as_ref();
        if path.as_os_str() == "-" {
            return Self::new(io::stdin());
        }
        match File::open(path).map_err(TraceError::from).and_then(Self::new) {
            Ok(reader) => Ok(Self { path: Some(path.into()), ..reader }),
            Err(error) => Err(error.in_file(Some(path))),
        }
    }
}

impl<'a> TraceReader<'a> {
    /// Reads `source` up to its header. The source needs no buffer of its own.
    pub fn new(source: impl Read + 'a) -> Result<Self, TraceError> {
        let records = CsvTrace::new(input::text(input::decompress(source)?)?)?;
        Ok(Self { records: Some(records), live: LiveBlocks::default(), path: None })
    }
}

impl Iterator for TraceReader<'_> {
    type Item = Result<Event, TraceError>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.records.as_mut()?.next_record().transpose();
        if record.as_ref().is_none_or(|record| record.as_ref().is_err_and(TraceError::is_fatal)) {
            self.records = None;
        }
        let event = record?.and_then(|record| self.live.apply(&record));
        Some(event.map_err(|error| error.in_file(self.path.as_deref())))
    }
}

impl FusedIterator for TraceReader<'_> {}

impl fmt::Debug for TraceReader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceReader").field("path", &self.path).finish_non_exhaustive()
    }
}
