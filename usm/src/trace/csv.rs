//! The rows of a CSV trace: `op,id,size` with its optional columns, or RMM's log.

use super::error::excerpt;
use super::header::{Header, matches_name};
use super::input::Input;
use super::rows::{Rows, SEPARATORS, Span};
use super::{MAX_TITLE_LINES, Op, Record, Skipped, TraceError, TraceErrorKind, number};
use crate::config::PoolKind;

const OPS: [(&str, Op); 9] = [
    ("a", Op::Alloc),
    ("f", Op::Free),
    ("alloc", Op::Alloc),
    ("allocate", Op::Alloc),
    ("malloc", Op::Alloc),
    ("free", Op::Free),
    ("deallocate", Op::Free),
    ("sync", Op::Synchronize),
    ("synchronize", Op::Synchronize),
];

const DAY_NS: u64 = 86_400_000_000_000;

pub(super) struct CsvTrace<'a> {
    rows: Rows<'a>,
    header: Header,
    /// The last time of an RMM log, whose clock starts again at midnight.
    clock_ns: u64,
}

impl<'a> CsvTrace<'a> {
    /// Reads past any title lines and the header.
    pub(super) fn new(text: Input<'a>) -> Result<Self, TraceError> {
        let mut rows = Rows::new(text);
        // A faulty header may be a title that mentions the columns, if a good one follows.
        let mut header_error = None;
        for _ in 0..=MAX_TITLE_LINES {
            if !rows.advance().map_err(|kind| kind.on_line(rows.line()))? {
                break;
            }
            match Header::read(&mut rows) {
                Some(Ok(header)) => {
                    rows.lines.allows_padding = header.is_log();
                    return Ok(Self { rows, header, clock_ns: 0 });
                }
                Some(Err(kind)) => header_error = Some(kind.on_line(rows.line())),
                None if resembles_event(&mut rows) => {
                    return Err(
                        header_error.unwrap_or(TraceErrorKind::NoHeader.on_line(rows.line()))
                    );
                }
                None => {}
            }
        }
        Err(header_error.unwrap_or(TraceErrorKind::NoHeader.without_line()))
    }

    pub(super) fn next_record(
        &mut self,
        skipped: &mut Skipped,
    ) -> Result<Option<Record>, TraceError> {
        self.find_record(skipped).map_err(|kind| kind.on_line(self.rows.line()))
    }

    fn find_record(&mut self, skipped: &mut Skipped) -> Result<Option<Record>, TraceErrorKind> {
        while self.rows.advance()? {
            // A line that starts with `#` is still an event if that is in a column of its own.
            let comment = self.rows.is_comment();
            let span = if comment { Span::OneLine } else { Span::ManyLines };
            let split = self.rows.split(self.header.separator, span);
            if !comment && self.is_cut_short() {
                skipped.cut_lines += 1;
                continue;
            }
            match split.and_then(|()| self.op(skipped)) {
                Ok(Some(op)) => match self.record(op)? {
                    // RMM logs requests for no bytes, and their frees.
                    Record { size: Some(0), .. } if self.header.is_rmm => {
                        skipped.empty_allocations += u64::from(op == Op::Alloc);
                    }
                    record => return Ok(Some(record)),
                },
                Ok(None) => {}
                Err(_) if comment => {}
                // Traces that were joined each bring their header.
                Err(kind @ (TraceErrorKind::UnknownOp(_) | TraceErrorKind::MissingField(_))) => {
                    self.header = Header::read(&mut self.rows).and_then(Result::ok).ok_or(kind)?;
                    self.rows.lines.allows_padding = self.header.is_log();
                }
                Err(kind) => return Err(kind),
            }
        }
        Ok(None)
    }

    /// Whether this is a log's last line, and lacks a part that matters.
    fn is_cut_short(&self) -> bool {
        let Header { width, stream, .. } = self.header;
        self.header.is_log()
            && self.rows.lines.lacks_final_break
            && (self.rows.width() < width
                || stream == Some(width - 1)
                    && self.number::<u64>(self.field(stream), "stream").is_err())
    }

    /// `None` for a row with no event.
    fn op(&self, skipped: &mut Skipped) -> Result<Option<Op>, TraceErrorKind> {
        match self.rows.field(self.header.op) {
            [] if self.rows.fields().all(<[u8]>::is_empty) => Ok(None),
            [] if self.header.is_rmm => Err(TraceErrorKind::MissingField("action")),
            [] => Err(TraceErrorKind::MissingField("op")),
            name => match op_named(name) {
                None if self.header.is_rmm && matches_name(name, "allocate failure") => {
                    skipped.failed_allocations += 1;
                    Ok(None)
                }
                None => Err(TraceErrorKind::UnknownOp(excerpt(name))),
                op => Ok(op),
            },
        }
    }

    fn record(&mut self, op: Op) -> Result<Record, TraceErrorKind> {
        let Header { is_rmm, width, id, size, stream, alignment, .. } = self.header;
        if (width..self.rows.width()).any(|index| !self.rows.field(index).is_empty()) {
            return Err(TraceErrorKind::TooManyFields);
        }
        if op == Op::Synchronize {
            let stream = self.number(self.field(stream), "stream")?;
            return Ok(Record {
                stream,
                time_ns: self.time(),
                ..Record::new(op, 0, self.rows.line())
            });
        }
        let id_name = if is_rmm { "pointer" } else { "id" };
        let id = self.number(self.field(Some(id)), id_name)?;
        let id = id.ok_or(TraceErrorKind::MissingField(id_name))?;
        let mut record = Record {
            size: self.number(self.field(Some(size)), "size")?,
            stream: self.number(self.field(stream), "stream")?,
            time_ns: self.time(),
            may_be_unmatched: is_rmm,
            ..Record::new(op, id, self.rows.line())
        };
        if op == Op::Alloc {
            (record.kind, record.device) = (self.kind()?, self.device()?);
            record.alignment = self.number(self.field(alignment), "alignment")?.unwrap_or(0);
            if !record.alignment.max(1).is_power_of_two() {
                let (value, reason) = (excerpt(self.field(alignment)), "is not a power of two");
                return Err(TraceErrorKind::BadNumber { column: "alignment", value, reason });
            }
        }
        Ok(record)
    }

    fn field(&self, column: Option<usize>) -> &[u8] {
        match column.map(|column| self.rows.field(column)) {
            Some(field) if self.header.is_rmm && field.eq_ignore_ascii_case(b"(nil)") => b"0",
            field => field.unwrap_or_default(),
        }
    }

    fn number<T: TryFrom<u64>>(
        &self,
        field: &[u8],
        column: &'static str,
    ) -> Result<Option<T>, TraceErrorKind> {
        number::read(field, self.header.separator)
            .and_then(|value| value.map(T::try_from).transpose().map_err(|_| number::TOO_LARGE))
            .map_err(|reason| TraceErrorKind::BadNumber { column, value: excerpt(field), reason })
    }

    fn kind(&self) -> Result<Option<PoolKind>, TraceErrorKind> {
        let field = self.field(self.header.kind);
        if field.is_empty() {
            return Ok(None);
        }
        match PoolKind::ALL.into_iter().find(|kind| matches_name(field, kind.name())) {
            None if number::read(field, self.header.separator) != Ok(None) => {
                Err(TraceErrorKind::UnknownKind(excerpt(field)))
            }
            kind => Ok(kind),
        }
    }

    /// A number, perhaps after a name as in `cuda:1`.
    fn device(&self) -> Result<usize, TraceErrorKind> {
        let field = self.field(self.header.device);
        let name = field.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let digits = field[name..].strip_prefix(b":").unwrap_or(field);
        Ok(self.number(digits, "device")?.unwrap_or(0))
    }

    /// No replay depends on the time, so one that cannot be read is left out and is no error.
    fn time(&mut self) -> Option<u64> {
        let field = self.rows.field(self.header.time?);
        if !self.header.is_rmm {
            return number::read(field, self.header.separator).ok()?;
        }
        let time = number::clock_ns(field)?;
        let days = self.clock_ns.saturating_sub(time).saturating_add(DAY_NS / 2) / DAY_NS;
        self.clock_ns = time.checked_add(days.checked_mul(DAY_NS)?)?;
        Some(self.clock_ns)
    }
}

fn op_named(name: &[u8]) -> Option<Op> {
    OPS.iter().find(|(word, _)| name.eq_ignore_ascii_case(word.as_bytes())).map(|&(_, op)| op)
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
