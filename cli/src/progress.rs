//! Progress on standard error. It is drawn only on a terminal, and wiped when it is dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A spinner for work of unknown length.
pub(crate) fn spinner(message: &'static str) -> ProgressBar {
    start(None, "{spinner} {msg} {elapsed}").with_message(message)
}

/// A bar that counts events, out of `total` if that is known.
pub(crate) fn events(total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => start(total, "{wide_bar} {human_pos} of {human_len} events, {eta} left"),
        None => start(total, "{spinner} {human_pos} events, {elapsed}"),
    }
}

/// A bar for work of `total` steps that mean nothing to a reader.
pub(crate) fn percent(total: u64, message: &'static str) -> ProgressBar {
    start(Some(total), "{msg} {wide_bar} {percent}%, {eta} left").with_message(message)
}

/// A bar that counts the configs of a search.
pub(crate) fn configs(total: u64) -> ProgressBar {
    start(Some(total), "{wide_bar} {pos} of {len} configs, {eta} left")
}

fn start(total: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    let bar = total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}
