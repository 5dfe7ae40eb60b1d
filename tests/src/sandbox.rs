//! Child processes that see only the simulated drivers.

use std::cell::Cell;
use std::process::{Command, Output};
use std::{env, fs, thread};

use crate::{Driver, Vendor};

/// Tells a child which of its test's calls of [`Sandbox::run`] it was started for.
const RUN_VARIABLE: &str = "USMPOOL_TESTS_RUN";
/// Shows that the child reached the body, since a filter that matches no test also succeeds.
const STARTED: &str = "[the body has started]";

thread_local! {
    static RUNS: Cell<usize> = const { Cell::new(0) };
}

/// A machine with some simulated drivers installed, and no real one of those vendors.
#[derive(Clone, Debug)]
pub struct Sandbox {
    drivers: Vec<Driver>,
}

impl Sandbox {
    /// A machine with these drivers.
    pub fn new(drivers: impl IntoIterator<Item = Driver>) -> Self {
        Self { drivers: drivers.into_iter().collect() }
    }

    /// Runs a program to its end, and panics if it broke a driver's rules.
    pub fn output(&self, command: &mut Command) -> Output {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let folder = folder.path();
        for driver in &self.drivers {
            driver.install(folder);
            let variable = driver.vendor.variable();
            command.env(format!("{variable}_LIBRARY"), folder.join(&driver.soname));
            command.env(variable, driver.setup.join(";"));
        }
        // The loader stops at an empty file, so it never goes on to a real driver.
        for soname in Vendor::ALL.iter().flat_map(|vendor| vendor.sonames()) {
            if !folder.join(soname).exists() {
                fs::write(folder.join(soname), "").expect("the folder is writable");
            }
        }
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let search = [folder.to_owned()].into_iter().chain(env::split_paths(&inherited));
        let search = env::join_paths(search.filter(|path| !path.as_os_str().is_empty()));
        let log = folder.join("violations");
        command.env("LD_LIBRARY_PATH", search.expect("a plain path"));
        let output = command.env("SIMDRV_VIOLATIONS", &log).output().expect("the program starts");

        if let Ok(violations) = fs::read_to_string(log) {
            panic!("a driver's rules were broken:\n{violations}{}", self.describe(&output));
        }
        output
    }

    /// Runs `body` in a child process, which has to exit with 0.
    ///
    /// The child runs the current test again from its start, skips the test's earlier calls of
    /// this method, and exits after `body`. So call this from the test's own thread, and keep
    /// side effects inside `body`.
    pub fn run(&self, body: impl FnOnce()) {
        if let Some(output) = self.try_run(body) {
            assert!(output.status.success(), "{}", self.describe(&output));
        }
    }

    /// Like [`run`](Self::run), but returns how the child ended. That is `None` in the child of a
    /// later call.
    pub fn try_run(&self, body: impl FnOnce()) -> Option<Output> {
        let run = RUNS.replace(RUNS.get() + 1).to_string();
        if let Ok(chosen) = env::var(RUN_VARIABLE) {
            if chosen != run {
                return None;
            }
            println!("{STARTED}");
            body();
            std::process::exit(0);
        }
        let test = thread::current().name().expect("this is a test's thread").to_owned();
        let mut child = Command::new(env::current_exe().expect("the test has a path"));
        child.args([&test, "--exact", "--nocapture", "--include-ignored"]).env(RUN_VARIABLE, run);
        let output = self.output(&mut child);
        let started = String::from_utf8_lossy(&output.stdout).contains(STARTED);
        assert!(started, "the child never reached the body\n{}", self.describe(&output));
        Some(output)
    }

    fn describe(&self, output: &Output) -> String {
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        format!("{} with {:?}\n{out}{err}", output.status, self.drivers)
    }
}
