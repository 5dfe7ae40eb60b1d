//! Child processes that see only the simulated drivers.

use std::process::{Command, Output};
use std::{env, fs};

use tempfile::TempDir;
use usmpool_test_support::{Alone, describe, output_of};

use crate::{Driver, Vendor};

const VIOLATIONS: &str = "violations";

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
        self.install(&folder, command);
        let output = output_of(command);
        self.assert_no_violations(&folder, &output);
        output
    }

    /// Runs `body` in a child process, which has to exit with 0. [`Alone`] says how the child
    /// gets there.
    pub fn run(&self, body: impl FnOnce()) {
        if let Some(output) = self.try_run(body) {
            assert!(output.status.success(), "{}", self.describe(&output));
        }
    }

    /// Like [`run`](Self::run), but returns how the child ended. That is `None` in the child of a
    /// later call.
    pub fn try_run(&self, body: impl FnOnce()) -> Option<Output> {
        if Alone::is_child() {
            return Alone::new().output(body);
        }
        let folder = tempfile::tempdir().expect("a temporary folder");
        let output = Alone::new().prepare(|command| self.install(&folder, command)).output(body)?;
        self.assert_no_violations(&folder, &output);
        Some(output)
    }

    /// Puts the drivers into `folder`, and makes `command` look there.
    fn install(&self, folder: &TempDir, command: &mut Command) {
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
        command.env("LD_LIBRARY_PATH", search.expect("a plain path"));
        command.env("SIMDRV_VIOLATIONS", folder.join(VIOLATIONS));
    }

    fn assert_no_violations(&self, folder: &TempDir, output: &Output) {
        if let Ok(violations) = fs::read_to_string(folder.path().join(VIOLATIONS)) {
            panic!("a driver's rules were broken:\n{violations}{}", self.describe(output));
        }
    }

    fn describe(&self, output: &Output) -> String {
        format!("with {:?}: {}", self.drivers, describe(output))
    }
}
