//! Hard conditions for the current process. Use them inside [`alone`](crate::alone()).

use std::ffi::c_int;
use std::{io, thread};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
}

/// Runs `body` on a new thread that has been asked to cancel. Reaching a cancellation point there
/// aborts the process.
#[track_caller]
pub fn with_cancellation_pending(body: impl FnOnce() + Send) {
    /// Disables cancellation before the thread ends, even after a panic.
    struct Disable(c_int);
    impl Drop for Disable {
        fn drop(&mut self) {
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut self.0);
        }
    }
    let run = || {
        let mut disable = Disable(0);
        // SAFETY: cancellation is deferred, so this only notes the request.
        assert_eq!(unsafe { libc::pthread_cancel(libc::pthread_self()) }, 0);
        body();
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut disable.0);
        assert_ne!(disable.0, PTHREAD_CANCEL_DISABLE, "cancellation was left disabled");
    };
    thread::scope(|scope| scope.spawn(run).join()).expect("the thread ends");
}

/// Sets the soft limit on a resource, such as `libc::RLIMIT_FSIZE`.
#[track_caller]
pub fn set_limit(resource: impl Into<i64>, value: u64) {
    let (resource, mut limit) = (resource.into() as _, libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    // SAFETY: each call touches only `limit`.
    let status = unsafe {
        libc::getrlimit(resource, &raw mut limit);
        limit.rlim_cur = value;
        libc::setrlimit(resource, &raw const limit)
    };
    assert_eq!(status, 0, "setrlimit: {}", io::Error::last_os_error());
}

/// Makes a system call fail with `errno` on this thread from now on, as a container's filter does.
#[track_caller]
pub fn refuse_system_call(number: libc::c_long, errno: c_int) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, number as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let [on, unused, mode] = [1, 0, libc::SECCOMP_MODE_FILTER as libc::c_ulong];
    // SAFETY: the kernel only reads the filter.
    let status = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused);
        libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter)
    };
    assert_eq!(status, 0, "seccomp: {}", io::Error::last_os_error());
}
