//! Pools in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::thread;

use usmpool_pools::PoolError;
use usmpool_providers::ErrorKind;

use crate::support::*;

/// Runs the current test in a process of its own, where no other test's thread holds a lock.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "USMPOOL_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

/// Whether `work` runs to its end in a forked child.
fn succeeds_in_child(work: impl FnOnce()) -> bool {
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

#[test]
fn system_memory_stays_private() {
    alone(|| {
        for params in EVERY_DESIGN {
            let subject = Subject::on_system(params);
            let mut model = Model::new(&subject, 0);
            assert_eq!(model.churn(200, 8 * MIB), []);
            assert!(model.len() > 0);
            assert!(succeeds_in_child(|| {
                // Frees the parent's blocks, writes over their memory, and moves their granules.
                model.free_all();
                assert_eq!(model.churn(200, 16 * MIB), []);
                model.free_all();
                subject.assert_trims_to_nothing();
            }));
            model.free_all();
            subject.assert_trims_to_nothing();
        }
    });
}

#[test]
fn a_device_pool_cannot_grow_in_the_child() {
    alone(|| {
        for params in EVERY_DESIGN {
            let (_, pool) = pool_on(sim(), params);
            burst(&pool, 1, MIB);
            assert!(succeeds_in_child(|| {
                let outcome = pool.alloc(GIB, 0);
                assert!(
                    matches!(outcome, Err(PoolError::Provider(it)) if it.kind() == ErrorKind::Forked)
                );
            }));
        }
    });
}
