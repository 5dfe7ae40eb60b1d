//! Splits lines into fields with the `csv` crate's parser.
//!
//! The parser is given one line at a time. On its own it never refuses a row, so a stray quote
//! would swallow the events after it without a word.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::TraceErrorKind;
use super::input::Input;
use super::lines::Lines;

pub(super) const SEPARATORS: [u8; 4] = *b",;\t|";

/// Whether a quoted field may take in further lines.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Span {
    OneLine,
    ManyLines,
}

pub(super) struct Rows<'a> {
    pub(super) lines: Lines<'a>,
    /// One for each of `SEPARATORS`.
    parsers: [Reader; 4],
    /// The lines of the row, each with an LF.
    row: Vec<u8>,
    first_line: u64,
    unquoted: Vec<u8>,
    /// Field `n` is `unquoted[bounds[n]..bounds[n + 1]]`.
    bounds: Vec<usize>,
    width: usize,
}

impl<'a> Rows<'a> {
    pub(super) fn new(text: Input<'a>) -> Self {
        Self {
            lines: Lines::new(text),
            parsers: SEPARATORS.map(|separator| ReaderBuilder::new().delimiter(separator).build()),
            row: Vec::new(),
            first_line: 0,
            unquoted: Vec::new(),
            bounds: Vec::new(),
            width: 0,
        }
    }

    /// Moves to the next line that is not blank. False at the end.
    pub(super) fn advance(&mut self) -> Result<bool, TraceErrorKind> {
        loop {
            self.row.clear();
            self.first_line = self.lines.count + 1;
            if !self.lines.append_to(&mut self.row)? {
                return Ok(false);
            }
            // Joined files have a byte-order mark at each seam, and `copy` ends them with a Ctrl-Z.
            self.row.pop_if(|byte| *byte == 0x1a);
            let mut rest = &self.row[..];
            while let [0xef, 0xbb, 0xbf, after @ ..] | [b' ', after @ ..] = rest {
                rest = after;
            }
            if !trim(rest).is_empty() {
                if rest.len() < self.row.len() {
                    self.row = rest.to_vec();
                }
                self.end_line();
                return Ok(true);
            }
        }
    }

    /// The line that the row starts on.
    pub(super) fn line(&self) -> u64 {
        self.first_line
    }

    /// A Markdown fence, which comes along with pasted text, counts as a comment.
    pub(super) fn is_comment(&self) -> bool {
        matches!(trim(&self.row), [b'#', ..] | [b'`', b'`', b'`', ..])
    }

    /// Finds the row's fields. It may be split again with another of `SEPARATORS`.
    pub(super) fn split(&mut self, separator: u8, span: Span) -> Result<(), TraceErrorKind> {
        let index = SEPARATORS.iter().take_while(|&&other| other != separator).count();
        let parser = &mut self.parsers[index];
        parser.reset();
        if memchr::memchr(b'"', &self.row).is_some() {
            return self.split_quoted(index, span);
        }
        (.., self.width) = parser.read_record(&self.row, &mut self.unquoted, &mut self.bounds[1..]);
        Ok(())
    }

    /// Goes field by field, to check the quotes of each.
    fn split_quoted(&mut self, parser: usize, span: Span) -> Result<(), TraceErrorKind> {
        let (mut read, mut written) = (0, 0);
        self.width = 0;
        loop {
            // People type a space before a quote, which the parser would then take as text.
            read += self.row[read..].iter().take_while(|&&byte| byte == b' ').count();
            let (raw_start, start) = (read, written);
            let is_last = loop {
                let (input, output) = (&self.row[read..], &mut self.unquoted[written..]);
                let (result, taken, given) = self.parsers[parser].read_field(input, output);
                (read, written) = (read + taken, written + given);
                match result {
                    ReadFieldResult::Field { record_end } => break record_end,
                    _ if span == Span::OneLine => return Err(TraceErrorKind::UnclosedQuote),
                    _ => self.join_next_line()?,
                }
            };
            if has_text_after_quote(&self.row[raw_start..read - 1], &self.unquoted[start..written])
            {
                return Err(TraceErrorKind::TextAfterQuote);
            }
            self.width += 1;
            self.bounds[self.width] = written;
            if is_last {
                // Lines that were joined under another separator must not be dropped.
                return (read == self.row.len()).then_some(()).ok_or(TraceErrorKind::UnclosedQuote);
            }
        }
    }

    fn join_next_line(&mut self) -> Result<(), TraceErrorKind> {
        match self.lines.append_to(&mut self.row) {
            Ok(true) => {
                self.end_line();
                Ok(())
            }
            Ok(false) | Err(TraceErrorKind::LineTooLong) => Err(TraceErrorKind::UnclosedQuote),
            Err(other) => Err(other),
        }
    }

    /// Adds the LF, and sees to it that the parser cannot run out of room for its output.
    fn end_line(&mut self) {
        self.row.push(b'\n');
        if self.unquoted.len() < self.row.len() {
            self.unquoted.resize(self.row.len().next_power_of_two(), 0);
            self.bounds.resize(self.unquoted.len() + 1, 0);
        }
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    /// A field without its quotes and white space. Empty if the row is too short to have it.
    pub(super) fn field(&self, index: usize) -> &[u8] {
        if index >= self.width {
            return &[];
        }
        trim(&self.unquoted[self.bounds[index]..self.bounds[index + 1]])
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|index| self.field(index))
    }
}

/// The parser reads `"3"4` as 34. In a well-formed field, all quotes but the outer two are doubled.
fn has_text_after_quote(raw: &[u8], unquoted: &[u8]) -> bool {
    let [b'"', inside @ ..] = raw else { return false };
    let quotes = |text: &[u8]| text.iter().filter(|&&byte| byte == b'"').count();
    match (trim(inside), quotes(unquoted)) {
        ([inside @ .., b'"'], count) => count > 0 && quotes(inside) != 2 * count,
        _ => true,
    }
}

/// Removes ASCII white space and no-break spaces from both ends.
fn trim(mut text: &[u8]) -> &[u8] {
    loop {
        text = match text {
            [] | [b'!'..=b'~'] | [b'!'..=b'~', .., b'!'..=b'~'] => return text,
            [space, rest @ ..] | [rest @ .., space] if space.is_ascii_whitespace() => rest,
            [0xc2, 0xa0, rest @ ..] | [rest @ .., 0xc2, 0xa0] => rest,
            _ => return text,
        };
    }
}
