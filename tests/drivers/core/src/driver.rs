//! Entering the driver, waiting, and the thread that runs late work.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock};
use std::time::{Duration, Instant};

use crate::machine::log_violation;
use crate::{DriverError, JobId, Machine, SignalId};

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// One simulated driver.
pub struct Driver {
    name: &'static str,
    /// With the process that it belongs to.
    state: OnceLock<(u32, Mutex<Machine>)>,
    changed: Condvar,
    worker: Once,
}

/// The locked [`Machine`].
pub struct Guard {
    driver: &'static Driver,
    /// `None` only while waiting.
    machine: Option<MutexGuard<'static, Machine>>,
    announced: u64,
}

impl Driver {
    /// A driver that starts by running the [commands](Self::command) in the environment variable
    /// `SIMDRV_<NAME>`: the name in upper case, with `_` for `-`. `;` parts the commands.
    pub const fn new(name: &'static str) -> Self {
        Self { name, state: OnceLock::new(), changed: Condvar::new(), worker: Once::new() }
    }

    fn state(&self) -> &(u32, Mutex<Machine>) {
        self.state.get_or_init(|| {
            let mut machine = Machine { name: self.name, ..Machine::default() };
            let variable = format!("SIMDRV_{}", self.name.to_uppercase().replace('-', "_"));
            for line in std::env::var(&variable).unwrap_or_default().split_terminator(';') {
                if machine.command(line).is_none() {
                    machine.violation(format!("{variable} has the bad command {line:?}"));
                }
            }
            (std::process::id(), Mutex::new(machine))
        })
    }

    /// Locks the machine, without counting or checking a call.
    pub fn lock(&'static self) -> Guard {
        let machine = self.state().1.lock().expect("the driver has not panicked");
        Guard { driver: self, announced: machine.scheduler.changes, machine: Some(machine) }
    }

    /// Starts a call of an exported function: counts it and locks the machine.
    ///
    /// # Errors
    ///
    /// [`DriverError::Forbidden`] (a violation) in a callback or a forked child, [`DriverError::ShutDown`], or
    /// an injected [`DriverError::Code`].
    pub fn enter(&'static self, function: &'static str) -> Result<Guard, DriverError> {
        // Any function of a real driver may be a cancellation point.
        pthread_testcancel();
        // The lock may have been held at the fork, so a child never takes it.
        if self.state().0 != std::process::id() {
            log_violation(self.name, &format!("{function} in a forked child"));
            return Err(DriverError::Forbidden);
        }
        let mut machine = self.lock();
        let injected = machine.count_call(function);
        if IN_CALLBACK.get() {
            machine.violation(format!("{function} in a host callback"));
            return Err(DriverError::Forbidden);
        }
        if machine.shut_down {
            return Err(DriverError::ShutDown);
        }
        injected.map(|()| machine)
    }

    fn work_forever(&'static self) {
        IN_CALLBACK.set(true);
        let mut machine = self.lock();
        loop {
            let next_due = machine.scheduler.want_overdue();
            machine.run_ready();
            if let Some((job_id, callback, outcome)) = machine.start_callback() {
                drop(machine);
                callback(outcome);
                machine = self.lock();
                machine.scheduler.finish(job_id, outcome.is_ok());
            } else {
                machine.sleep(next_due.unwrap_or(Duration::from_millis(50)));
            }
        }
    }
}

impl Guard {
    fn announce(&mut self) {
        let (driver, changes) = (self.driver, self.scheduler.changes);
        if std::mem::replace(&mut self.announced, changes) != changes {
            driver.worker.call_once(|| _ = std::thread::spawn(|| driver.work_forever()));
            driver.changed.notify_all();
        }
    }

    fn sleep(&mut self, limit: Duration) {
        self.announce();
        let machine = self.machine.take().expect("the lock is held");
        let woken = self.driver.changed.wait_timeout(machine, limit);
        self.machine = Some(woken.expect("the driver has not panicked").0);
        self.announced = self.scheduler.changes;
    }

    /// Runs work and lets other threads in until `done`. Waiting longer than the setting
    /// `patience-ms` (20 s) counts as a hang: a violation that loses the device.
    fn wait_until(
        &mut self,
        device: usize,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Machine) -> bool,
    ) -> Result<(), DriverError> {
        let patience = Duration::from_millis(self.setting("patience-ms", 20_000) as u64);
        let start = Instant::now();
        loop {
            let finished = done(self) || {
                self.run_ready();
                done(self)
            };
            self.check_device(device)?;
            if finished {
                return Ok(());
            }
            let waited = start.elapsed();
            if timeout.is_some_and(|timeout| waited >= timeout) {
                return Err(DriverError::NotReady);
            }
            if waited >= patience {
                self.violation("a wait for work that never finishes");
                self.lose(device);
            }
            self.sleep(timeout.unwrap_or(patience).min(patience).saturating_sub(waited));
        }
    }

    /// Blocks until no wanted job can run any more.
    pub(crate) fn settle(&mut self) {
        self.run_ready();
        while self.has_callback_to_finish() {
            self.sleep(Duration::from_millis(50));
            self.run_ready();
        }
    }

    /// Blocks until the jobs have finished, or `device` is lost. The machine is unlocked
    /// meanwhile, so hold no lock of your own.
    pub fn wait(&mut self, device: usize, job_ids: &[JobId]) -> Result<(), DriverError> {
        self.scheduler.want(job_ids.to_vec());
        self.wait_until(device, None, |machine| job_ids.iter().rev().all(|&it| machine.is_done(it)))
    }

    /// Like [`wait`](Self::wait), for a signal. After `timeout` it is [`DriverError::NotReady`].
    pub fn wait_signal(
        &mut self,
        device: usize,
        signal: SignalId,
        timeout: Option<Duration>,
    ) -> Result<(), DriverError> {
        self.wait_until(device, timeout, |machine| machine.poll_signal(signal))
    }
}

impl Deref for Guard {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        self.machine.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Machine {
        self.machine.as_mut().expect("the lock is held")
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.announce();
    }
}
