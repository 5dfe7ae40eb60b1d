//! Splits text into lines and fields, in bounded memory.
//!
//! The `csv` crate is not used because it never refuses a row: a stray quote would swallow the
//! events after it without a word.

use std::io::{self, BufRead};
use std::ops::Range;

use super::input::Text;
use super::{MAX_LINE_BYTES, TraceErrorKind};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();

/// Whether a quoted field may take in further lines.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Span {
    OneLine,
    ManyLines,
}

pub(super) struct Rows<'a> {
    text: Text<'a>,
    row: Vec<u8>,
    fields: Vec<Range<usize>>,
    lines_read: u64,
    row_line: u64,
    after_carriage_return: bool,
    allows_padding: bool,
    is_unended: bool,
}

impl<'a> Rows<'a> {
    pub(super) fn new(text: Text<'a>) -> Self {
        Self {
            text,
            row: Vec::new(),
            fields: Vec::new(),
            lines_read: 0,
            row_line: 0,
            after_carriage_return: false,
            allows_padding: false,
            is_unended: false,
        }
    }

    /// Lets a run of NUL bytes end the text, as in a file that was sized ahead of its writer.
    pub(super) fn allow_padding(&mut self, allow: bool) {
        self.allows_padding = allow;
    }

    /// Whether the text ends in this row, with no line break.
    pub(super) fn is_unended(&self) -> bool {
        self.is_unended
    }

    /// Moves to the next line that is not blank. False at the end.
    pub(super) fn advance(&mut self) -> Result<bool, TraceErrorKind> {
        loop {
            self.row.clear();
            self.row_line = self.lines_read + 1;
            if !self.append_line()? {
                return Ok(false);
            }
            // Files that were joined have a mark at each seam, and `copy` ends them with a Ctrl-Z.
            self.row.pop_if(|byte| *byte == 0x1a);
            let marks = self.row.chunks(3).take_while(|&bytes| bytes == BYTE_ORDER_MARK).count();
            self.row.drain(..marks * BYTE_ORDER_MARK.len());
            if !trim(&self.row).is_empty() {
                return Ok(true);
            }
        }
    }

    /// The line that the row starts on.
    pub(super) fn line(&self) -> u64 {
        self.row_line
    }

    /// A Markdown fence, which comes along with pasted text, counts as a comment.
    pub(super) fn is_comment(&self) -> bool {
        matches!(trim(&self.row), [b'#', ..] | [b'`', b'`', b'`', ..])
    }

    /// Finds the row's fields. It may be split again with another separator.
    pub(super) fn split(&mut self, separator: u8, span: Span) -> Result<(), TraceErrorKind> {
        self.fields.clear();
        let mut start = 0;
        loop {
            let mut end = self.field_end(start, separator);
            let spaces = self.row[start..end].iter().take_while(|&&byte| byte == b' ').count();
            if self.row.get(start + spaces) == Some(&b'"') {
                let open = start + spaces + 1;
                let close = self.closing_quote(open, span)?;
                end = self.field_end(close, separator);
                if !trim(&self.row[close + 1..end]).is_empty() {
                    return Err(TraceErrorKind::TextAfterQuote);
                }
                self.fields.push(open..close);
            } else {
                self.fields.push(start..end);
            }
            if end == self.row.len() {
                return Ok(());
            }
            start = end + 1;
        }
    }

    pub(super) fn width(&self) -> usize {
        self.fields.len()
    }

    /// A field without its quotes and white space. Empty if the row is too short to have it.
    pub(super) fn field(&self, index: usize) -> &[u8] {
        self.fields.get(index).map_or(&[], |range| trim(&self.row[range.clone()]))
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|index| self.field(index))
    }

    fn field_end(&self, start: usize, separator: u8) -> usize {
        let length = self.row[start..].iter().position(|&byte| byte == separator);
        length.map_or(self.row.len(), |length| start + length)
    }

    fn closing_quote(&mut self, mut at: usize, span: Span) -> Result<usize, TraceErrorKind> {
        loop {
            match self.row[at..] {
                [b'"', b'"', ..] => at += 2,
                [b'"', ..] => return Ok(at),
                [_, ..] => at += 1,
                [] if span == Span::OneLine => return Err(TraceErrorKind::UnclosedQuote),
                [] => {
                    self.row.push(b'\n');
                    match self.append_line() {
                        Ok(true) => {}
                        Ok(false) | Err(TraceErrorKind::LineTooLong) => {
                            return Err(TraceErrorKind::UnclosedQuote);
                        }
                        Err(other) => return Err(other),
                    }
                }
            }
        }
    }

    /// Adds a line to the row, without its LF, CRLF or CR. False at the end.
    fn append_line(&mut self) -> Result<bool, TraceErrorKind> {
        let start = self.row.len();
        loop {
            let buffer = match self.text.fill_buf() {
                Ok([]) if self.row.len() == start => return Ok(false),
                Ok([]) => {
                    self.is_unended = true;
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
            let stop = buffer.iter().position(|&it| it == b'\n' || it == b'\r' || it == padding);
            let (length, end) = (stop.unwrap_or(buffer.len()), stop.filter(|&at| buffer[at] != 0));
            if self.row.len() + length > MAX_LINE_BYTES {
                return Err(TraceErrorKind::LineTooLong);
            }
            self.row.extend_from_slice(&buffer[..length]);
            self.after_carriage_return = buffer.get(length) == Some(&b'\r');
            self.text.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                break;
            }
        }
        self.lines_read += 1;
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

fn trim(mut text: &[u8]) -> &[u8] {
    loop {
        text = text.trim_ascii();
        match text.strip_prefix(NO_BREAK_SPACE).or_else(|| text.strip_suffix(NO_BREAK_SPACE)) {
            Some(shorter) => text = shorter,
            None => return text,
        }
    }
}
