//! Reads and counts lines that end in LF, CRLF or CR, in bounded memory.

use std::io::{self, BufRead};

use super::input::Input;
use super::{MAX_LINE_BYTES, TraceErrorKind};

pub(super) struct Lines<'a> {
    text: Input<'a>,
    /// How many lines have been read.
    pub(super) count: u64,
    /// Lets a run of NUL bytes end the text, as in a file that was sized ahead of its writer.
    pub(super) allows_padding: bool,
    /// Whether the text has ended in a line with no line break.
    pub(super) lacks_final_break: bool,
    after_carriage_return: bool,
}

impl<'a> Lines<'a> {
    pub(super) fn new(text: Input<'a>) -> Self {
        Self {
            text,
            count: 0,
            allows_padding: false,
            lacks_final_break: false,
            after_carriage_return: false,
        }
    }

    /// Adds a line to `row`, without its line break. False at the end.
    pub(super) fn append_to(&mut self, row: &mut Vec<u8>) -> Result<bool, TraceErrorKind> {
        let start = row.len();
        loop {
            let buffer = match self.text.fill_buf() {
                Ok([]) if row.len() == start => return Ok(false),
                Ok([]) => {
                    self.lacks_final_break = true;
                    break;
                }
                Ok([0, ..]) if self.allows_padding => {
                    self.skip_padding()?;
                    continue;
                }
                Ok(buffer) => buffer,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error.into()),
            };
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.text.consume(1);
                continue;
            }
            let padding = if self.allows_padding { 0 } else { b'\n' };
            let stop = memchr::memchr3(b'\n', b'\r', padding, buffer);
            let (length, end) = (stop.unwrap_or(buffer.len()), stop.filter(|&at| buffer[at] != 0));
            if row.len() + length > MAX_LINE_BYTES {
                return Err(TraceErrorKind::LineTooLong);
            }
            row.extend_from_slice(&buffer[..length]);
            self.after_carriage_return = buffer.get(length) == Some(&b'\r');
            self.text.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                break;
            }
        }
        self.count += 1;
        Ok(true)
    }

    fn skip_padding(&mut self) -> Result<(), TraceErrorKind> {
        loop {
            let length = match self.text.fill_buf() {
                Ok([]) => return Ok(()),
                // An editor adds a line break at the end.
                Ok(buffer) if buffer.iter().all(|byte| b"\0\r\n".contains(byte)) => buffer.len(),
                Ok(_) => return Err(TraceErrorKind::TextAfterPadding),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
                Err(error) => return Err(error.into()),
            };
            self.text.consume(length);
        }
    }
}
