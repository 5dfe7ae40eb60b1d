//! The Level Zero back end on the real loaders: with the simulated driver, and with none.

use std::path::Path;

use usmpool_clients::installed;
use usmpool_providers::level_zero::{LevelZero, LevelZeroOptions};
use usmpool_providers::{Backend, ErrorKind, Result};
use usmpool_tests::{Sandbox, Vendor, assert_conformance, kind_and_code};

const CURRENT_LOADER: &str = "conda/lib/libze_loader.so.1";

/// Call this inside a sandbox, since a loader looks for its drivers only once.
fn open(loader: &str, driver: &Path, environment: &[&str]) -> Result<LevelZero> {
    // SAFETY: no other thread of the child process uses the environment, and it is the real loader.
    LevelZero::open_with(unsafe {
        std::env::set_var("ZE_ENABLE_ALT_DRIVERS", driver);
        environment.iter().for_each(|variable| std::env::set_var(variable, "1"));
        LevelZeroOptions::default().library(installed(loader))
    })
}

#[test]
fn the_simulated_driver_conforms_behind_the_real_loader() {
    // With the second, the loader wraps every handle, as it does for several drivers.
    for environment in [&[][..], &["ZE_ENABLE_LOADER_INTERCEPT"]] {
        for spec in [4, 17] {
            Vendor::LevelZero.driver().devices(2).set("spec", spec).run(|ze| {
                let driver = Vendor::LevelZero.library_path();
                let backend = open(CURRENT_LOADER, &driver, environment).unwrap();
                assert_eq!(backend.devices()[1].name, "Simulated Level Zero GPU 1");
                assert_conformance(&backend, 1, &["purge", "split_merge"]);
                assert!(ze.calls("zeMemAllocDevice") > 0);
                assert_eq!(ze.outstanding_bytes(), 0);
            });
        }
    }
}

#[test]
fn a_real_loader_without_a_driver_gives_a_clean_error() {
    let old_loader =
        format!("debian/usr/lib/{}-linux-gnu/libze_loader.so.1", std::env::consts::ARCH);
    for loader in [CURRENT_LOADER, &old_loader] {
        Sandbox::new([]).run(|| {
            let opened = open(loader, Path::new("libze_absent.so.1"), &[]);
            assert_eq!(kind_and_code(opened), (ErrorKind::Unavailable, Some(0x7800_0001)));
        });
    }
}
