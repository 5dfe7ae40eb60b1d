//! What the speed and footprint programs share.

use std::fmt;
use std::path::{Path, PathBuf};

/// The traces in `benches/traces`, by name.
pub fn bundled_traces() -> std::io::Result<Vec<PathBuf>> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("traces").read_dir()?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// A trace's file name, up to its first dot.
pub fn trace_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split('.').next().unwrap_or_default().to_owned()
}

/// The geometric mean, unless there are no values or one is missing.
pub fn geometric_mean(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    let logarithms: Vec<f64> =
        values.into_iter().map(|it| it.map(f64::ln)).collect::<Option<_>>()?;
    let count = logarithms.len() as f64;
    (count > 0.0).then(|| (logarithms.iter().sum::<f64>() / count).exp())
}

/// A Markdown table of figures, with a label on each row.
#[derive(Debug)]
pub struct Table {
    columns: usize,
    lines: Vec<String>,
}

impl Table {
    /// A table with these headings.
    pub fn new(corner: &str, headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let headings: Vec<_> = headings.into_iter().map(|it| Some(it.into())).collect();
        let mut table = Self { columns: headings.len(), lines: Vec::new() };
        table.row(corner, headings);
        table.lines.push(format!("|---|{}", "--:|".repeat(table.columns)));
        table
    }

    /// Adds a row, unless it has no figure at all.
    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = Option<String>>) {
        let mut cells: Vec<_> = cells.into_iter().collect();
        if cells.iter().any(Option::is_some) {
            cells.resize(self.columns, None);
            let cells: Vec<_> = cells.iter().map(|cell| cell.as_deref().unwrap_or("-")).collect();
            self.lines.push(format!("| {label} | {} |", cells.join(" | ")));
        }
    }
}

/// A table with no rows prints nothing. Any other is followed by a blank line.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lines.len() > 2 { write!(f, "{}\n\n", self.lines.join("\n")) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_needs_every_value() {
        assert!((geometric_mean([Some(2.0), Some(8.0)]).unwrap() - 4.0).abs() < 1e-12);
        assert_eq!([geometric_mean([Some(2.0), None]), geometric_mean([])], [None, None]);
    }

    #[test]
    fn a_table_leaves_out_empty_rows() {
        let mut table = Table::new("x", ["a", "b"]);
        table.row("none", [None, None]);
        assert_eq!(table.to_string(), "");
        table.row("one", [Some("1".into())]);
        assert_eq!(table.to_string(), "| x | a | b |\n|---|--:|--:|\n| one | 1 | - |\n\n");
    }
}
