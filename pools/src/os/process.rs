//! The process's forks, its limits and its signals.

use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::ptr;

/// Has `before` run on the thread that forks, and then one of the others.
pub(crate) fn on_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the C library forgets the handlers of a library that is unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}

/// Whether the process may use only so many addresses.
pub(crate) fn has_address_limit() -> bool {
    rustix::process::getrlimit(rustix::process::Resource::As).current.is_some()
}

/// The length past which a write to a file raises `SIGXFSZ`.
pub(crate) fn max_file_len() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Writes to a pipe. A reader that has gone is an error, where it would raise `SIGPIPE`.
pub(crate) fn write_to_pipe(mut pipe: &File, bytes: &[u8]) -> io::Result<()> {
    let (mut signal, mut mask) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(signal.as_mut_ptr());
        libc::sigaddset(signal.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signal.as_ptr(), mask.as_mut_ptr());
        let outcome = pipe.write_all(bytes);
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            libc::sigtimedwait(signal.as_ptr(), ptr::null_mut(), &raw const at_once);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, mask.as_ptr(), ptr::null_mut());
        outcome
    }
}

/// Writes a line that the user has asked for to standard error, in one piece and with no lock.
pub(crate) fn tell(line: std::fmt::Arguments<'_>) {
    tell_fixed(&format!("usmpool: {line}\n"));
}

/// The same for a whole line, with no allocation.
pub(crate) fn tell_fixed(text: &str) {
    let mut rest = text.as_bytes();
    while let Ok(written @ 1..) = rustix::io::write(io::stderr(), rest) {
        rest = &rest[written..];
    }
}
