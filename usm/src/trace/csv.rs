//! The `op,id,size` format: its header and its rows.

use super::error::excerpt;
use super::input::Text;
use super::rows::{Rows, Span};
use super::{MAX_TITLE_LINES, Op, Record, TraceError, TraceErrorKind, number};

const SEPARATORS: [u8; 4] = *b",;\t|";

/// Each column's name, then the other spellings of it, in letters only.
const COLUMNS: [&[&str]; 4] =
    [&["op", "operation"], &["id"], &["size", "bytes", "sizebytes", "sizeinbytes"], &["stream"]];

const OPS: [(&str, Op); 7] = [
    ("a", Op::Alloc),
    ("f", Op::Free),
    ("alloc", Op::Alloc),
    ("allocate", Op::Alloc),
    ("malloc", Op::Alloc),
    ("free", Op::Free),
    ("deallocate", Op::Free),
];

/// Where the header puts each column.
#[derive(Clone, Copy)]
struct Layout {
    separator: u8,
    width: usize,
    op: usize,
    id: usize,
    size: usize,
    stream: Option<usize>,
}

pub(super) struct CsvTrace<'a> {
    rows: Rows<'a>,
    layout: Layout,
}

impl<'a> CsvTrace<'a> {
    /// Reads past any title lines and the header.
    pub(super) fn new(text: Text<'a>) -> Result<Self, TraceError> {
        let mut rows = Rows::new(text);
        // A faulty header may be a title that mentions the columns, if a good one follows.
        let mut faulty_header = None;
        for _ in 0..=MAX_TITLE_LINES {
            if !rows.advance().map_err(|kind| kind.on_line(rows.line()))? {
                break;
            }
            match header(&mut rows) {
                Some(Ok(layout)) => return Ok(Self { rows, layout }),
                Some(Err(kind)) => faulty_header = Some(kind.on_line(rows.line())),
                None if resembles_event(&mut rows) => {
                    return Err(
                        faulty_header.unwrap_or(TraceErrorKind::NoHeader.on_line(rows.line()))
                    );
                }
                None => {}
            }
        }
        Err(faulty_header.unwrap_or(TraceErrorKind::NoHeader.in_whole()))
    }

    pub(super) fn next_record(&mut self) -> Result<Option<Record>, TraceError> {
        self.find_record().map_err(|kind| kind.on_line(self.rows.line()))
    }

    fn find_record(&mut self) -> Result<Option<Record>, TraceErrorKind> {
        while self.rows.advance()? {
            // A line that starts with `#` is still an event if that is in a column of its own.
            let comment = self.rows.is_comment();
            let span = if comment { Span::OneLine } else { Span::ManyLines };
            let op = self.rows.split(self.layout.separator, span).and_then(|()| self.op());
            match op {
                Ok(Some(op)) => return self.record(op).map(Some),
                Ok(None) => {}
                Err(_) if comment => {}
                // Traces that were joined each bring their header.
                Err(kind @ (TraceErrorKind::UnknownOp(_) | TraceErrorKind::MissingField(_))) => {
                    self.layout = header(&mut self.rows).and_then(Result::ok).ok_or(kind)?;
                }
                Err(kind) => return Err(kind),
            }
        }
        Ok(None)
    }

    /// `None` for a row of empty cells.
    fn op(&self) -> Result<Option<Op>, TraceErrorKind> {
        match self.rows.field(self.layout.op) {
            [] if self.rows.fields().all(<[u8]>::is_empty) => Ok(None),
            [] => Err(TraceErrorKind::MissingField("op")),
            name => {
                op_named(name).map(Some).ok_or_else(|| TraceErrorKind::UnknownOp(excerpt(name)))
            }
        }
    }

    fn record(&self, op: Op) -> Result<Record, TraceErrorKind> {
        let Layout { width, id, size, stream, .. } = self.layout;
        if (width..self.rows.width()).any(|index| !self.rows.field(index).is_empty()) {
            return Err(TraceErrorKind::TooManyFields);
        }
        Ok(Record {
            op,
            id: self.number(id, "id")?.ok_or(TraceErrorKind::MissingField("id"))?,
            size: self.number(size, "size")?,
            stream: stream.map_or(Ok(None), |stream| self.number(stream, "stream"))?,
            line: self.rows.line(),
        })
    }

    fn number<T: TryFrom<u64>>(
        &self,
        index: usize,
        column: &'static str,
    ) -> Result<Option<T>, TraceErrorKind> {
        let field = self.rows.field(index);
        number::read(field, self.layout.separator)
            .and_then(|value| value.map(T::try_from).transpose().map_err(|_| number::TOO_LARGE))
            .map_err(|reason| TraceErrorKind::BadNumber { column, value: excerpt(field), reason })
    }
}

fn op_named(name: &[u8]) -> Option<Op> {
    OPS.iter().find(|(word, _)| name.eq_ignore_ascii_case(word.as_bytes())).map(|&(_, op)| op)
}

/// Reads the row as a header, if it names at least two columns.
fn header(rows: &mut Rows) -> Option<Result<Layout, TraceErrorKind>> {
    SEPARATORS.into_iter().find_map(|separator| {
        rows.split(separator, Span::OneLine).ok()?;
        let columns: Vec<_> = rows.fields().map(column_named).collect();
        (columns.iter().flatten().count() >= 2).then(|| layout(separator, &columns))
    })
}

/// The index in [`COLUMNS`] of a header's field.
fn column_named(field: &[u8]) -> Option<usize> {
    let letters = || field.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let spells = |name: &&str| letters().map(u8::to_ascii_lowercase).eq(name.bytes());
    COLUMNS.iter().position(|names| names.iter().any(spells))
}

fn layout(separator: u8, columns: &[Option<usize>]) -> Result<Layout, TraceErrorKind> {
    let optional = |column: usize| {
        let mut places = (0..columns.len()).filter(|&place| columns[place] == Some(column));
        match (places.next(), places.next()) {
            (place, None) => Ok(place),
            _ => Err(TraceErrorKind::DuplicateColumn(COLUMNS[column][0])),
        }
    };
    let required =
        |column| optional(column)?.ok_or(TraceErrorKind::MissingColumn(COLUMNS[column][0]));
    Ok(Layout {
        separator,
        width: columns.len(),
        op: required(0)?,
        id: required(1)?,
        size: required(2)?,
        stream: optional(3)?,
    })
}

/// Such a row above the header must not be passed over as a title.
fn resembles_event(rows: &mut Rows) -> bool {
    !rows.is_comment()
        && SEPARATORS.into_iter().any(|separator| {
            rows.split(separator, Span::OneLine).is_ok()
                && rows.fields().any(|field| op_named(field).is_some())
                && rows.fields().any(|field| matches!(number::read(field, separator), Ok(Some(_))))
        })
}
