//! The state of one simulated driver.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::OpenOptions;
use std::io::Write;

use crate::memory::Memory;
use crate::queue::Scheduler;

/// Why a call failed. Each vendor turns it into a status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverError {
    /// The call fails with this status code of the vendor's. Injected failures arrive this way.
    Code(i64),
    /// The device, or the host, has no room.
    OutOfMemory,
    /// The device is lost.
    Lost,
    /// An argument is not valid.
    Invalid,
    /// The call came from a host callback, or from a forked child.
    Forbidden,
    /// The driver has shut down.
    ShutDown,
    /// The work did not finish in the time given.
    NotReady,
}

/// Makes the `countdown`th next call of `function` fail, and the `repeats - 1` after it.
pub(crate) struct Injection {
    pub(crate) function: String,
    pub(crate) countdown: u64,
    pub(crate) repeats: u64,
    pub(crate) code: i64,
}

/// Devices with their memory and queues. Get it from [`Driver`](crate::Driver).
#[derive(Default)]
pub struct Machine {
    pub(crate) name: &'static str,
    pub(crate) settings: BTreeMap<String, i64>,
    pub(crate) calls: BTreeMap<&'static str, u64>,
    pub(crate) tallies: BTreeMap<String, i64>,
    pub(crate) injections: Vec<Injection>,
    pub(crate) violations: Vec<String>,
    pub(crate) violations_expected: bool,
    pub(crate) lost: BTreeSet<usize>,
    pub(crate) shut_down: bool,
    pub(crate) memory: Memory,
    pub(crate) scheduler: Scheduler,
}

impl Machine {
    /// A number that the test has set, or `default`. Vendors may invent keys.
    pub fn setting(&self, key: &str, default: i64) -> i64 {
        self.settings.get(key).copied().unwrap_or(default)
    }

    /// The number of devices: the setting `devices`, or 1.
    pub fn device_count(&self) -> usize {
        self.setting("devices", 1) as usize
    }

    /// The bytes of memory on each device: the setting `capacity`, or 16 GiB.
    pub fn capacity(&self) -> usize {
        self.setting("capacity", 16 << 30) as usize
    }

    /// Fails if the device does not exist, or is lost.
    pub fn check_device(&self, device: usize) -> Result<(), DriverError> {
        if device >= self.device_count() {
            Err(DriverError::Invalid)
        } else if self.lost.contains(&device) {
            Err(DriverError::Lost)
        } else {
            Ok(())
        }
    }

    /// Loses a device for good. Its queued work is dropped, and its callbacks are told.
    pub fn lose(&mut self, device: usize) {
        self.lost.insert(device);
        self.scheduler.changes += 1;
    }

    /// Adds to a counter that tests can read, such as the number of live events.
    pub fn tally(&mut self, name: &str, change: i64) {
        *self.tallies.entry(name.to_owned()).or_default() += change;
    }

    /// Records that the caller broke a rule, and returns [`DriverError::Invalid`]. Unless the test
    /// expects violations, it fails.
    pub fn violation(&mut self, what: impl Into<String>) -> DriverError {
        let what = what.into();
        if !self.violations_expected {
            log_violation(self.name, &what);
        }
        self.violations.push(what);
        DriverError::Invalid
    }

    pub(crate) fn count_call(&mut self, function: &'static str) -> Result<(), DriverError> {
        *self.calls.entry(function).or_default() += 1;
        let mut outcome = Ok(());
        for injection in &mut self.injections {
            if matches(&injection.function, function) {
                injection.countdown = injection.countdown.saturating_sub(1);
                if injection.countdown == 0 {
                    injection.repeats -= 1;
                    outcome = Err(DriverError::Code(injection.code));
                }
            }
        }
        self.injections.retain(|injection| injection.repeats > 0);
        outcome
    }
}

/// Whether `function` is one of the names in `pattern`. `|` parts them, and `*` may end each.
pub(crate) fn matches(pattern: &str, function: &str) -> bool {
    pattern.split('|').any(|name| match name.strip_suffix('*') {
        Some(prefix) => function.starts_with(prefix),
        None => name == function,
    })
}

/// Appends to the file that the harness reads once the process has ended.
pub(crate) fn log_violation(driver: &str, what: &str) {
    let line = format!("{driver}: {what}\n");
    let log = std::env::var_os("SIMDRV_VIOLATIONS")
        .and_then(|path| OpenOptions::new().create(true).append(true).open(path).ok());
    if log.is_none_or(|mut log| log.write_all(line.as_bytes()).is_err()) {
        eprint!("violation in the simulated driver {line}");
    }
}
