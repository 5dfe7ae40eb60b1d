//! No failure of a child passes unnoticed.

use std::panic::catch_unwind;
use std::process::Command;
use std::time::Duration;
use std::{env, process, thread};

use usmpool_test_support::{
    Alone, alone, fork, stdout_of, succeeds_in_child, with_cancellation_pending,
};

fn hang() {
    loop {
        thread::park();
    }
}

fn panic_of(body: fn()) -> String {
    *catch_unwind(body).unwrap_err().downcast().unwrap()
}

#[test]
fn each_call_runs_its_own_body_with_its_own_environment() {
    for code in [3, 4] {
        let body = || {
            eprint!("{}", env::var("WORD").unwrap());
            process::exit(code);
        };
        let Some(output) = Alone::new().env("WORD", "said").output(body) else { continue };
        assert_eq!((output.status.code(), &*output.stderr), (Some(code), &b"said"[..]));
    }
}

#[test]
fn a_panic_in_a_fresh_process_fails_the_test() {
    assert!(panic_of(|| alone(|| panic!("on purpose"))).contains("on purpose"));
}

#[test]
fn a_fresh_process_that_hangs_fails_the_test() {
    let said = panic_of(|| Alone::new().timeout(Duration::from_millis(100)).run(hang));
    assert!(said.contains("timed out"), "{said}");
}

#[test]
fn a_forked_child_succeeds_fails_or_times_out() {
    alone(|| {
        assert!(succeeds_in_child(|| ()));
        assert_eq!(fork(|| panic!("on purpose")).wait().code(), Some(1));
        let said = panic_of(|| _ = fork(hang).wait_for(Duration::from_millis(50)));
        assert!(said.contains("timed out"), "{said}");
    });
}

#[test]
fn a_program_that_fails_or_is_missing_fails_the_test() {
    assert_eq!(stdout_of(Command::new("echo").arg("said")), "said\n");
    assert!(panic_of(|| _ = stdout_of(&mut Command::new("false"))).contains("exit status: 1"));
    assert!(panic_of(|| _ = stdout_of(&mut Command::new("/absent"))).contains("does not start"));
}

#[test]
fn a_cancellation_point_fails_the_test() {
    alone(|| {
        assert!(succeeds_in_child(|| with_cancellation_pending(|| ())));
        assert!(!succeeds_in_child(
            || with_cancellation_pending(|| _ = std::fs::read("/dev/null"))
        ));
    });
}
