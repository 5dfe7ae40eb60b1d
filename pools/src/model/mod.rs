//! Checks the real code of the lock-free protocols with loom. `make test-models` runs this.
//!
//! Each model has to pass as the code stands, and to fail once for each of the orderings that it
//! names, when that one is made relaxed.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub(crate) mod atomics;
pub(crate) mod os;
mod protocols;

use std::panic::{Location, catch_unwind};

/// One line of this crate.
#[derive(Clone, Copy, Debug)]
struct Site {
    file: &'static str,
    line: u32,
}

impl Site {
    /// The first line with `text` in `function`.
    fn find((file, function, text): Place) -> Self {
        let source = std::fs::read_to_string(format!("{}/src/{file}", env!("CARGO_MANIFEST_DIR")));
        let source = source.unwrap();
        let starts =
            |line: &str| ["(", "<"].iter().any(|it| line.contains(&format!("fn {function}{it}")));
        let mut lines = source.lines().zip(1..).skip_while(|(line, _)| !starts(line));
        let found = lines.find(|(line, _)| line.contains(text));
        Self { file, line: found.unwrap_or_else(|| panic!("no `{text}` in {function}")).1 }
    }

    fn is(self, location: &Location<'_>) -> bool {
        location.line() == self.line && location.file().ends_with(self.file)
    }
}

/// A file, a function in it, and some text of a line in that.
type Place = (&'static str, &'static str, &'static str);

/// loom's own stacks are too small for a pool.
fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap()
}

fn explore(model: fn(), weakened: Option<Site>) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.max_branches = 10_000;
    builder.check(move || {
        atomics::begin_execution(weakened);
        spawn(move || {
            (crate::map::forget_everything(), crate::thread::forget_everything(), model())
        })
        .join()
        .unwrap();
    });
}

fn check(model: fn(), needed: &[Place]) {
    // The map's statics are the process's.
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    explore(model, None);
    let holds_without = |place: &&Place| {
        let site = Site::find(**place);
        catch_unwind(|| explore(model, Some(site))).is_ok()
    };
    let unnoticed: Vec<_> = needed.iter().filter(holds_without).collect();
    assert!(unnoticed.is_empty(), "the model passes without {unnoticed:?}");
}
