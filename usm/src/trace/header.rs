//! The header of a CSV trace: which tool's format it is, and where each column stands.

use super::TraceErrorKind;
use super::rows::{Rows, SEPARATORS, Span};

/// Each column's name, then the other spellings of it.
type Columns = [&'static [&'static str]; 8];

const SIZE: &[&str] = &["size", "bytes", "sizebytes", "sizeinbytes"];
const OURS: Columns = [
    &["op", "operation"],
    &["id"],
    SIZE,
    &["stream"],
    &["time_ns"],
    &["kind"],
    &["device"],
    &["alignment", "align"],
];
const RMM: Columns = [&["action"], &["pointer"], SIZE, &["stream"], &["time"], &[], &[], &[]];

/// Where the header puts each column.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) is_rmm: bool,
    pub(super) separator: u8,
    pub(super) width: usize,
    pub(super) op: usize,
    pub(super) id: usize,
    pub(super) size: usize,
    pub(super) stream: Option<usize>,
    pub(super) time: Option<usize>,
    pub(super) kind: Option<usize>,
    pub(super) device: Option<usize>,
    pub(super) alignment: Option<usize>,
}

impl Header {
    /// Reads the row as a header, if it names enough of a format's columns.
    pub(super) fn read(rows: &mut Rows) -> Option<Result<Self, TraceErrorKind>> {
        SEPARATORS.into_iter().find_map(|separator| {
            rows.split(separator, Span::OneLine).ok()?;
            let [ours, rmm] = [&OURS, &RMM].map(|columns| {
                rows.fields().map(|field| column_named(columns, field)).collect::<Vec<_>>()
            });
            let count = |found: &[Option<usize>], first: usize| {
                (0..first).filter(|&column| found.contains(&Some(column))).count()
            };
            if count(&rmm, 2) > count(&ours, 2) && count(&rmm, 4) >= 2 {
                Some(Self::new(true, separator, &rmm))
            } else {
                (count(&ours, 4) >= 2).then(|| Self::new(false, separator, &ours))
            }
        })
    }

    fn new(is_rmm: bool, separator: u8, found: &[Option<usize>]) -> Result<Self, TraceErrorKind> {
        let name = |column: usize| if is_rmm { RMM[column][0] } else { OURS[column][0] };
        let optional = |column: usize| {
            let mut positions =
                (0..found.len()).filter(|&position| found[position] == Some(column));
            match (positions.next(), positions.next()) {
                (position, None) => Ok(position),
                _ => Err(TraceErrorKind::DuplicateColumn(name(column))),
            }
        };
        let required =
            |column| optional(column)?.ok_or(TraceErrorKind::MissingColumn(name(column)));
        Ok(Self {
            is_rmm,
            separator,
            width: found.len(),
            op: required(0)?,
            id: required(1)?,
            size: required(2)?,
            stream: optional(3)?,
            time: optional(4)?,
            kind: optional(5)?,
            device: optional(6)?,
            alignment: optional(7)?,
        })
    }

    /// Whether a running program writes such a file, so that a kill can cut it anywhere.
    pub(super) fn is_log(&self) -> bool {
        self.is_rmm || self.time.is_some()
    }
}

fn column_named(columns: &Columns, field: &[u8]) -> Option<usize> {
    columns.iter().position(|names| names.iter().any(|name| matches_name(field, name)))
}

/// Whether `field` is `name`, apart from letter case and punctuation.
pub(super) fn matches_name(field: &[u8], name: &str) -> bool {
    let letters = field.iter().filter(|byte| byte.is_ascii_alphanumeric());
    letters.map(u8::to_ascii_lowercase).eq(name.bytes().filter(u8::is_ascii_alphanumeric))
}
