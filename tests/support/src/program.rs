//! Other programs, such as a compiler and what it has built.

use std::process::{Command, Output, Stdio};

use crate::alone::{TIMEOUT, describe, wait};

/// Runs a program to its end, and returns how that was and what it wrote.
#[track_caller]
pub fn output_of(command: &mut Command) -> Output {
    run_to_end(command.stdout(Stdio::piped()).stderr(Stdio::piped()))
}

/// Runs a program to its end, with the standard streams that `command` gives it.
#[track_caller]
pub fn run_to_end(command: &mut Command) -> Output {
    match command.spawn() {
        Ok(child) => wait(child, TIMEOUT),
        Err(error) => panic!("{} does not start: {error}", command.get_program().display()),
    }
}

/// The standard output of a program, which has to exit with 0.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = output_of(command);
    assert!(output.status.success(), "{}: {}", command.get_program().display(), describe(&output));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
