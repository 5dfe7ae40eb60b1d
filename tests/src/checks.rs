//! Assertions that the tests of all back ends share.

use usmpool_providers::conformance::{Outcome, check_backend};
use usmpool_providers::{Backend, ErrorKind, Result};

/// Runs the conformance suite, in which the checks named in `skipped` have to be skipped and all
/// others have to pass.
pub fn assert_conformance(backend: &dyn Backend, device: usize, skipped: &[&str]) {
    for check in check_backend(backend, device) {
        let is_absent = skipped.contains(&check.name);
        let expected = if is_absent { Outcome::Skipped } else { Outcome::Passed };
        assert_eq!(check.outcome, expected, "{check}");
    }
}

/// The kind and the driver's code of a call that has to have failed.
#[track_caller]
pub fn kind_and_code<T>(outcome: Result<T>) -> (ErrorKind, Option<i64>) {
    let Err(error) = outcome else { panic!("the call succeeded") };
    (error.kind(), error.code())
}
