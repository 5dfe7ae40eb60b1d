//! Runs the `usmpool` binary as a user does.

mod config;
mod usage;

use std::process::Command;

fn usmpool(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_usmpool"));
    command.args(args);
    for name in ["USMPOOL_CONFIG", "UR_L0_USM_ALLOCATOR", "SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR"] {
        command.env_remove(name);
    }
    command
}

/// The standard output of a run that succeeds without a word on standard error.
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
    String::from_utf8(output.stdout).unwrap()
}

/// The standard error of a run that exits with `code` and prints nothing else.
fn fails(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), output.stdout.len()),
        (Some(code), 0),
        "{command:?}: {stderr}"
    );
    stderr
}

fn json(args: &[&str]) -> serde_json::Value {
    serde_json::from_str(&succeeds(usmpool(args).arg("--json"))).unwrap()
}
