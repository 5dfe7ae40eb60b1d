//! Running the steps of a check, and summing them up.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::subject::Subject;
use super::{Check, Outcome};
use crate::traits::{ErrorKind, ProviderError, Result};

pub(super) type Step<T = ()> = std::result::Result<T, Stop>;

/// Why a step ended early.
pub(super) enum Stop {
    Skip(String),
    Fail(String),
}

impl From<ProviderError> for Stop {
    fn from(error: ProviderError) -> Self {
        match error.kind() {
            ErrorKind::Unsupported => Self::Skip(error.to_string()),
            _ => Self::Fail(error.to_string()),
        }
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::conformance::tally::Stop::Fail(format!($($message)+)));
        }
    };
}
pub(super) use ensure;

pub(super) fn offered<T>(capability: Option<T>) -> Step<T> {
    capability.ok_or_else(|| Stop::Skip("not offered".to_owned()))
}

pub(super) fn expect_invalid<T>(what: &str, result: Result<T>) -> Step {
    match result {
        Err(error) if error.kind() == ErrorKind::InvalidArgument => Ok(()),
        Err(error) => Err(Stop::Fail(format!("{what} is not an invalid argument but: {error}"))),
        Ok(_) => Err(Stop::Fail(format!("{what} was accepted"))),
    }
}

#[derive(Default)]
pub(super) struct Tally {
    passed: Vec<String>,
    failed: Vec<String>,
    /// Each reason, with the labels of the steps skipped for it.
    skipped: Vec<(String, Vec<String>)>,
}

impl Tally {
    /// Runs a step and frees what it left with `subjects`.
    pub(super) fn run(
        &mut self,
        label: &str,
        subjects: &[&Subject<'_>],
        step: impl FnOnce() -> Step,
    ) {
        if self.attempt(label, step).is_some() {
            self.passed.push(label.to_owned());
        }
        for subject in subjects {
            self.attempt(label, || subject.free_all());
            for (part, reason) in subject.take_unsupported() {
                self.skip(format!("{label} {part}"), reason);
            }
        }
    }

    /// Runs something whose success alone passes nothing.
    pub(super) fn attempt<T>(&mut self, label: &str, step: impl FnOnce() -> Step<T>) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(Stop::Fail(format!("panicked: {text}")))
        });
        match result {
            Ok(value) => return Some(value),
            Err(Stop::Fail(why)) => self.failed.push(format!("{label}: {why}")),
            Err(Stop::Skip(reason)) => self.skip(label.to_owned(), reason),
        }
        None
    }

    fn skip(&mut self, label: String, reason: String) {
        match self.skipped.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, labels)) => labels.push(label),
            None => self.skipped.push((reason, vec![label])),
        }
    }

    pub(super) fn finish(self, name: &'static str) -> Check {
        let skipped = self.skipped.iter();
        let skipped = skipped.map(|(reason, labels)| format!("{}: {reason}", labels.join(", ")));
        let (outcome, parts) = if !self.failed.is_empty() {
            (Outcome::Failed, self.failed)
        } else if !self.passed.is_empty() {
            let skipped = skipped.map(|part| format!("skipped {part}"));
            (Outcome::Passed, [self.passed.join(", ")].into_iter().chain(skipped).collect())
        } else if self.skipped.is_empty() {
            (Outcome::Skipped, vec!["no memory to check".to_owned()])
        } else {
            (Outcome::Skipped, skipped.collect())
        };
        Check { name, outcome, detail: parts.join("; ") }
    }
}
