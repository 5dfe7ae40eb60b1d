//! Part of a test in a fresh process.

use std::cell::Cell;
use std::ffi::OsStr;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(300);
/// Tells a child which of its test's calls it was started for.
const CALL_VARIABLE: &str = "USMPOOL_TESTS_CALL";
/// Shows that the child reached the body, since a filter that matches no test also succeeds.
const STARTED: &str = "[the body has started]";

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Runs `body` in a fresh process, which has to exit with 0. See [`Alone`].
#[track_caller]
pub fn alone(body: impl FnOnce()) {
    Alone::new().run(body);
}

/// A fresh process for part of a test.
///
/// The child runs the current test again from its start, skips the test's earlier calls of
/// [`run`](Self::run) and [`output`](Self::output), and exits after the body. So call those from
/// the test's own thread, and keep side effects inside the body.
#[derive(Debug)]
#[must_use]
pub struct Alone {
    command: Command,
    timeout: Duration,
    is_first_call: bool,
}

impl Default for Alone {
    fn default() -> Self {
        Self::new()
    }
}

impl Alone {
    /// A child with this process's environment, and five minutes to run.
    pub fn new() -> Self {
        let mut command = Command::new(env::current_exe().expect("the test has a path"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, timeout: TIMEOUT, is_first_call: false }
    }

    /// Whether this process is such a child. It exits without dropping what its test has made.
    pub fn is_child() -> bool {
        env::var_os(CALL_VARIABLE).is_some()
    }

    /// Sets an environment variable in the child.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.prepare(|command| _ = command.env(name, value))
    }

    /// Changes anything else about the child, except its standard output.
    pub fn prepare(mut self, prepare: impl FnOnce(&mut Command)) -> Self {
        prepare(&mut self.command);
        self
    }

    /// Kills the child and fails the test after this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes the child run the body of the test's first call instead, get `None`, and return from
    /// the test by itself. That suits a test which starts one program many times and checks its
    /// effects in between.
    pub fn at_first_call(self) -> Self {
        Self { is_first_call: true, ..self }
    }

    /// Runs `body` in the child, which has to exit with 0.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        if let Some(output) = self.output(body) {
            assert!(output.status.success(), "{}", describe(&output));
        }
    }

    /// Runs `body` in the child, and returns how that ended and what it wrote. The child of a
    /// later call gets `None` here, and has to go on to that call.
    #[track_caller]
    pub fn output(mut self, body: impl FnOnce()) -> Option<Output> {
        static IS_IN_BODY: AtomicBool = AtomicBool::new(false);
        assert!(!IS_IN_BODY.load(SeqCst), "a body cannot start a process of its own: use `fork`");
        let call = CALLS.replace(CALLS.get() + 1);
        if let Ok(chosen) = env::var(CALL_VARIABLE) {
            if chosen != call.to_string() {
                return None;
            }
            IS_IN_BODY.store(true, SeqCst);
            println!("{STARTED}");
            body();
            if self.is_first_call {
                return None;
            }
            std::process::exit(0);
        }
        let test = thread::current().name().expect("this is a test's thread").to_owned();
        self.command.args([&test, "--exact", "--nocapture", "--include-ignored"]);
        self.command.env(CALL_VARIABLE, if self.is_first_call { 0 } else { call }.to_string());
        let output = wait(self.command.spawn().expect("the child starts"), self.timeout);
        let has_started = String::from_utf8_lossy(&output.stdout).contains(STARTED);
        assert!(has_started, "the child never reached the body\n{}", describe(&output));
        Some(output)
    }
}

#[track_caller]
pub(crate) fn wait(child: Child, timeout: Duration) -> Output {
    let (id, (send, receive)) = (child.id().cast_signed(), mpsc::channel());
    thread::spawn(move || send.send(child.wait_with_output().expect("it is our child")));
    if let Ok(output) = receive.recv_timeout(timeout) {
        return output;
    }
    // SAFETY: it touches no memory. The thread has not reaped the child, so the id is still its.
    unsafe { libc::kill(id, libc::SIGKILL) };
    // A process that the child forked may keep the pipes open.
    let output = receive.recv_timeout(Duration::from_secs(2));
    panic!(
        "the child timed out after {timeout:?}\n{}",
        output.as_ref().map_or("".into(), describe)
    );
}

/// How a process ended and all that it wrote, for the message of an assertion.
pub fn describe(output: &Output) -> String {
    let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    format!("{}\n{out}{err}", output.status)
}
