//! Draws the rows as SVG: a line for each allocator, in a panel for waste and one for driver work.

use std::fmt::{self, Display, Formatter};

use crate::{ALLOCATORS, CONFIGS, Figure, Row};

const WIDTH: f64 = 960.0;
const TOP: f64 = 62.0;
const LINE: f64 = 30.0;
const BOTTOM: f64 = 80.0;
const PANEL: f64 = 300.0;
const OURS: &str = "#0b6bcb";
const PEERS: &str = "#6b7280";
const NOTES: [&str; 2] = [
    "Small dots are traces; large dots and figures are geometric means. Left is better. Axes are logarithmic.",
    "With virtual memory, usmpool's allocations are single granules, and PyTorch's are steps of growth.",
];

/// One row for each trace, and the overall one last.
pub(crate) struct Plot<'a>(pub(crate) &'a [Row]);

/// A logarithmic axis, with what is drawn along it.
struct Panel {
    left: f64,
    title: &'static str,
    value: fn(Figure) -> f64,
    /// The axis runs from the first to the least of these that is above every value.
    ticks: &'static [f64],
    label: fn(f64) -> String,
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let traces = &self.0[..self.0.len().saturating_sub(1)];
        let has_figure = |&column: &usize| traces.iter().any(|row| row.figures[column].is_some());
        let columns: Vec<_> = (0..ALLOCATORS.len()).filter(has_figure).collect();
        let height = line_y(columns.len()) - LINE / 2.0 + BOTTOM;
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2937">
<title>Footprint and driver allocations of usmpool and its peers</title>
<rect width="{WIDTH}" height="{height}" fill="#fff"/>"##
        )?;
        for (line, &column) in columns.iter().enumerate() {
            let style = format!(r#"text-anchor="end" fill="{}""#, colour(column));
            text(f, (200.0, line_y(line)), &style, ALLOCATORS[column])?;
        }
        let waste = Panel {
            left: 225.0,
            title: "Peak reserved ÷ peak live",
            value: |figure| figure.ratio,
            ticks: &[1.0, 1.2, 1.5, 2.0, 2.5, 3.5, 5.0, 10.0, 100.0, 1e4, 1e7],
            label: |mean| format!("{mean:.3}"),
        };
        let driver_work = Panel {
            left: 600.0,
            title: "Driver allocations per trace",
            value: |figure| figure.allocations as f64,
            ticks: &[1.0, 10.0, 100.0, 1e3, 1e4, 1e5, 1e6, 1e9],
            label: |mean| format!("{mean:.0}"),
        };
        waste.draw(f, traces, &columns)?;
        driver_work.draw(f, traces, &columns)?;
        let style = format!(r#"font-size="12" fill="{PEERS}""#);
        for (note, above_bottom) in NOTES.into_iter().zip([34.0, 16.0]) {
            text(f, (waste.left, height - above_bottom), &style, note)?;
        }
        writeln!(f, "</svg>")
    }
}

impl Panel {
    fn draw(&self, f: &mut Formatter<'_>, traces: &[Row], columns: &[usize]) -> fmt::Result {
        let values =
            |column: usize| traces.iter().map(move |row| row.figures[column].map(self.value));
        let most = columns.iter().flat_map(|&it| values(it).flatten()).fold(1.0, f64::max);
        let count = self.ticks.partition_point(|&tick| tick <= most) + 1;
        let ticks = &self.ticks[..count.min(self.ticks.len())];
        let x = |value: f64| self.left + PANEL * value.log(ticks[ticks.len() - 1]).clamp(0.0, 1.0);

        text(f, (self.left, 24.0), r#"font-size="15" font-weight="bold""#, self.title)?;
        let (top, bottom) = (TOP - LINE / 2.0, line_y(columns.len()) - LINE / 2.0);
        for &tick in ticks {
            let x = x(tick);
            writeln!(f, r##"<path d="M{x:.1} {top}V{bottom}" stroke="#e5e7eb"/>"##)?;
            text(f, (x, bottom + 13.0), r#"text-anchor="middle" font-size="12""#, tick)?;
        }
        for (line, &column) in columns.iter().enumerate() {
            let (y, colour) = (line_y(line), colour(column));
            let mut dot = |value, style: &str| {
                writeln!(f, r#"<circle cx="{:.1}" cy="{y}" fill="{colour}" {style}/>"#, x(value))
            };
            values(column).flatten().try_for_each(|it| dot(it, r#"r="3.5" fill-opacity="0.4""#))?;
            if let Some(mean) = usmpool_benches::geometric_mean(values(column)) {
                dot(mean, r##"r="6" stroke="#fff""##)?;
                let style = format!(r#"text-anchor="end" font-weight="bold" fill="{colour}""#);
                text(f, (self.left + PANEL + 46.0, y), &style, (self.label)(mean))?;
            }
        }
        Ok(())
    }
}

fn line_y(line: usize) -> f64 {
    TOP + LINE * line as f64
}

fn colour(column: usize) -> &'static str {
    if column < CONFIGS.len() { OURS } else { PEERS }
}

/// Text that is centred on `y`. It is never a trace's, so it needs no escaping.
fn text(f: &mut Formatter<'_>, (x, y): (f64, f64), style: &str, text: impl Display) -> fmt::Result {
    writeln!(f, r#"<text x="{x:.1}" y="{:.1}" {style}>{text}</text>"#, y + 4.5)
}
