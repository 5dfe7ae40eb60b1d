//! Tests that need a process of their own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Output};
use std::thread;

/// Runs the current test again in a new process, which `prepare` sets up. That process runs
/// `inside` and gets `None`.
pub(crate) fn run_alone(
    prepare: impl FnOnce(&mut Command),
    inside: impl FnOnce(),
) -> Option<Output> {
    const MARK: &str = "USMPOOL_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        inside();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(MARK, "1");
    prepare(&mut command);
    Some(command.output().unwrap())
}

/// Runs `test` where no other test can see what it does to the process.
pub(crate) fn alone(test: impl FnOnce()) {
    if let Some(output) = run_alone(|_| (), test) {
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success() && out.contains(" 1 passed"), "{out}{err}");
    }
}

/// Whether `work` runs to its end in a forked child.
pub(crate) fn succeeds_in_child(work: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child leaves through `_exit`, or through the alarm if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        assert!(child > 0 && libc::waitpid(child, &raw mut status, 0) == child);
    }
    status == 0
}
