//! Writes every allocation and free of the process to the file that `USMPOOL_TRACE` names.
//!
//! Each event is one write, so that a process that is killed loses none.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process;
use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::Mutex;

use super::Label;
use super::destination::{Destination, HEADER};
use crate::os::process::{max_file_len, tell, write_to_pipe};

const VARIABLE: &str = "USMPOOL_TRACE";

/// One row, less its id and time.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) label: Label,
    pub(super) size: usize,
    pub(super) align: usize,
    pub(super) stream: Option<usize>,
}

pub(super) struct Recorder {
    /// A forked child records nothing, since its blocks would be mixed with the parent's.
    process: u32,
    started: Instant,
    /// `None` after an error.
    output: Mutex<Option<Output>>,
}

struct Output {
    file: File,
    path: PathBuf,
    /// The bytes written and the most that may be. `None` for a pipe, a device or a standard stream.
    extent: Option<(u64, u64)>,
    next_id: NonZeroU64,
    line: String,
}

impl Recorder {
    /// The process's recorder, which the first call starts if the environment asks for one.
    pub(super) fn get() -> Option<&'static Self> {
        static RECORDER: OnceLock<Option<Recorder>> = OnceLock::new();
        let start = || {
            let name = super::variable(VARIABLE)?;
            let output = Output::create(&name)
                .inspect_err(|error| tell(format_args!("cannot record to {name:?}: {error}")));
            let output = Mutex::new(Some(output.ok()?));
            Some(Self { process: process::id(), started: Instant::now(), output })
        };
        RECORDER.get_or_init(start).as_ref()
    }

    /// Returns the block's id, unless the recording has stopped.
    pub(super) fn alloc(&self, row: Row) -> Option<NonZeroU64> {
        self.write('a', None, row)
    }

    pub(super) fn free(&self, id: NonZeroU64, row: Row) {
        self.write('f', Some(id), row);
    }

    fn write(&self, op: char, id: Option<NonZeroU64>, row: Row) -> Option<NonZeroU64> {
        let mut locked = (process::id() == self.process).then(|| self.output.lock())?;
        let output = locked.as_mut()?;
        let id = id.unwrap_or(output.next_id);
        output.next_id = output.next_id.max(id.saturating_add(1));
        let Row { label, size, align, stream } = row;
        let (line, time) = (&mut output.line, self.started.elapsed().as_nanos());
        // Writing to a string cannot fail.
        let _ = write!(line, "{op},{id},{size},");
        let _ = stream.map(|stream| write!(line, "{stream:#x}"));
        let _ = writeln!(line, ",{},{},{align},{time}", label.kind_name(), label.device);
        if let Err(error) = output.flush() {
            tell(format_args!("the recording to {:?} has stopped: {error}", output.path));
            *locked = None;
        }
        Some(id)
    }
}

impl Output {
    fn create(name: &OsStr) -> io::Result<Self> {
        let Destination { file, path, is_own } = Destination::open(name)?;
        let extent = is_own.then(|| (0, max_file_len()));
        let mut output = Self { file, path, extent, next_id: NonZeroU64::MIN, line: HEADER.into() };
        output.flush().map(|()| output)
    }

    fn flush(&mut self) -> io::Result<()> {
        let line = self.line.as_bytes();
        match &mut self.extent {
            None => write_to_pipe(&self.file, line)?,
            Some((len, max)) if *len + line.len() as u64 > *max => {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            Some((len, _)) => {
                // Half a row could read as a whole one with other numbers.
                (&self.file).write_all(line).inspect_err(|_| drop(self.file.set_len(*len)))?;
                *len += line.len() as u64;
            }
        }
        self.line.clear();
        Ok(())
    }
}
