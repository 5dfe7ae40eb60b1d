//! A closure in a forked copy of this process.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{io, thread};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Ends a child whose parent is no longer there to kill it.
const ORPHAN_SECONDS: u32 = 300;

/// A forked child. Dropping it kills the child.
#[derive(Debug)]
#[must_use]
pub struct Fork {
    id: libc::pid_t,
}

/// Starts `body` in a forked child, which exits with 0 after it, or with 1 if it panics.
///
/// The child has only this thread. So if `body` needs a lock that another test may hold, call this
/// inside [`alone`](crate::alone()).
pub fn fork(body: impl FnOnce()) -> Fork {
    // SAFETY: the child runs only `body`, and leaves without running exit handlers.
    unsafe {
        let id = libc::fork();
        assert!(id >= 0, "fork: {}", io::Error::last_os_error());
        if id == 0 {
            libc::alarm(ORPHAN_SECONDS);
            // Some children are meant to crash.
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        Fork { id }
    }
}

/// Whether `body` runs to its end in a forked child.
#[track_caller]
pub fn succeeds_in_child(body: impl FnOnce()) -> bool {
    fork(body).wait().success()
}

/// Runs `body` in a forked child, which has to exit with 0.
#[track_caller]
pub fn in_forked_child(body: impl FnOnce()) {
    let status = fork(body).wait();
    assert!(status.success(), "the forked child failed with {status}");
}

impl Fork {
    /// How the child ended. The test fails if that takes more than a minute.
    #[track_caller]
    pub fn wait(self) -> ExitStatus {
        self.wait_for(TIMEOUT)
    }

    /// How the child ended. The test fails if that takes longer than `timeout`.
    #[track_caller]
    pub fn wait_for(self, timeout: Duration) -> ExitStatus {
        let start = Instant::now();
        loop {
            if let Some(status) = self.reap(libc::WNOHANG) {
                std::mem::forget(self);
                return status;
            }
            assert!(start.elapsed() < timeout, "the forked child timed out after {timeout:?}");
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(20)));
        }
    }

    fn reap(&self, options: libc::c_int) -> Option<ExitStatus> {
        let mut status = 0;
        // SAFETY: it writes only `status`.
        let id = unsafe { libc::waitpid(self.id, &raw mut status, options) };
        (id == self.id).then(|| ExitStatus::from_raw(status))
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        // SAFETY: it touches no memory. The child is not reaped yet, so the id is still its.
        unsafe { libc::kill(self.id, libc::SIGKILL) };
        self.reap(0);
    }
}
