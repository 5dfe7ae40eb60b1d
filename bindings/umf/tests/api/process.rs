//! Forks and cancelled threads.

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use usmpool_test_support::{Alone, alone, fork};

use crate::MIB;
use crate::c::*;
use crate::ipc::{close, export, open, put, shared_os_provider};
use crate::mock::Mock;

unsafe extern "C" {
    fn pthread_setcancelstate(state: i32, old: &mut i32) -> i32;
    fn pthread_testcancel();
}

const PATIENCE: Duration = Duration::from_secs(20);

#[test]
fn a_fork_waits_for_a_thread_that_is_opening_a_handle() {
    static HAS_ENTERED: AtomicBool = AtomicBool::new(false);
    alone(|| {
        let mock = Mock::new();
        let pool = Pool::disjoint(mock.sharing_provider());
        let (_, handle) = export(pool.alloc(100).unwrap()).unwrap();
        mock.state().on_call = Some(|| {
            if !HAS_ENTERED.swap(true, SeqCst) {
                thread::sleep(Duration::from_millis(200));
            }
        });
        thread::scope(|scope| {
            scope.spawn(|| open(pool, &handle).unwrap());
            while !HAS_ENTERED.load(SeqCst) {
                thread::yield_now();
            }
            assert!(fork(|| ok(close(open(pool, &handle).unwrap()))).wait_for(PATIENCE).success());
        });
    });
}

#[test]
fn a_child_that_is_forked_during_the_first_reading_of_the_defaults_works() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("defaults");
    Alone::new().env("UMF_CONF_FILE", &pipe).run(|| {
        let pipe = std::env::var("UMF_CONF_FILE").unwrap();
        ok(unsafe { libc::mkfifo(std::ffi::CString::new(&*pipe).unwrap().as_ptr(), 0o600) });
        let is_reading = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(os_provider);
            scope.spawn(|| {
                let _writer = std::fs::File::create(&pipe).unwrap();
                is_reading.wait();
                thread::sleep(Duration::from_millis(200));
            });
            is_reading.wait();
            let child = fork(|| Pool::disjoint(os_provider()).cycle(100));
            assert!(child.wait_for(PATIENCE).success());
        });
    });
}

#[test]
fn no_call_acts_on_a_pending_cancellation() {
    let (enabled, disabled) = (0, 1);
    Alone::new().env("UMF_LOG", "level:error").env("UMF_CONF_FILE", "/dev/null").run(|| {
        let mock = Mock::new();
        mock.state().on_call = Some(|| unsafe { pthread_testcancel() });
        ok(unsafe { libc::pthread_cancel(libc::pthread_self()) });
        for provider in [mock.sharing_provider(), shared_os_provider()] {
            let pool = Pool::disjoint(provider);
            pool.cycle(5 * MIB);
            let (handle, bytes) = export(pool.alloc(100).unwrap()).unwrap();
            ok(close(open(pool, &bytes).unwrap()));
            ok(put(handle));
            assert_eq!(open(pool, &bytes), Err(INVALID_ARGUMENT));
            pool.destroy();
        }
        let mut state = disabled;
        ok(unsafe { pthread_setcancelstate(disabled, &mut state) });
        assert_eq!(state, enabled);
    });
}
