//! Exit codes, and output that has nowhere to go.

use std::io::{self, PipeWriter};
use std::process::Stdio;

use usmpool_test_support::run_to_end;

use crate::{fails, succeeds, usmpool};

#[test]
fn bad_usage_exits_with_2() {
    for args in [
        &[][..],
        &["confg"],
        &["config"],
        &["config", "--jsno"],
        &["config", "1", "2"],
        &["config", "1", "--defaults", "best"],
        &["replay"],
        &["replay", "-", "--backend", "metal"],
        &["replay", "-", "--kind", "managed"],
        &["replay", "-", "--device", "first"],
        &["replay", "-", "--config", "--json"],
        &["devices", "cuda"],
        &["selftest", "--backend", "metal"],
    ] {
        assert!(fails(&mut usmpool(args), 2).contains("--help"), "{args:?}");
    }
}

#[test]
fn help_and_version() {
    assert!(succeeds(&mut usmpool(&["config", "-h"])).contains("--defaults"));
    let version = concat!("usmpool ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(succeeds(&mut usmpool(&["--version"])), version);
}

fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

#[test]
fn a_closed_pipe_leaves_the_exit_code_alone() {
    for (args, code) in [
        (&["config", "1"][..], 0),
        (&["config", "1", "--json"], 0),
        (&["--help"], 0),
        (&["config", "bad"], 1),
        (&["config"], 2),
    ] {
        let status = run_to_end(usmpool(args).stdout(closed_pipe()).stderr(closed_pipe())).status;
        assert_eq!(status.code(), Some(code), "{args:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_a_failure() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = run_to_end(usmpool(&["config", "1"]).stdout(full).stderr(Stdio::piped()));
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1));
    assert!(message.starts_with("error: cannot write to standard output"), "{message}");
}
