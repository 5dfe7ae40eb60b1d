//! Intel's unmodified runtimes on both libraries, over the real loader and the simulated driver.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use usmpool_clients::installed;
use usmpool_test_support::describe;
use usmpool_tests::{Sandbox, Vendor};

use crate::{Library, build, facts, source};

/// The versions of Unified Runtime's Level Zero adapter.
const ADAPTERS: [usize; 2] = [1, 2];
const KINDS: [&str; 3] = ["Device", "Host", "Shared"];

static WITNESS: LazyLock<PathBuf> =
    LazyLock::new(|| build("witness.c", &["-shared", "-fPIC", "-ldl"]));
static UR: LazyLock<PathBuf> =
    LazyLock::new(|| build("ur.cpp", &["-std=c++17", "-O1", "-lur_loader"]));

#[derive(Clone, Copy)]
struct Setup {
    library: Library,
    adapter: usize,
    config: &'static str,
    device_mib: usize,
}

/// What a program and the witness have printed.
#[derive(Debug)]
struct Report(BTreeMap<String, String>);

impl Report {
    fn number(&self, name: &str) -> usize {
        self.0[name].parse().unwrap()
    }

    fn driver_allocations(&self, kind: &str) -> usize {
        self.number(&format!("calls zeMemAlloc{kind}"))
    }

    fn outstanding(&self, kind: &str) -> usize {
        self.number(&format!("bytes {}", kind.to_lowercase()))
    }
}

impl Setup {
    fn new(library: Library, adapter: usize) -> Self {
        Self { library, adapter, config: "", device_mib: 1024 }
    }

    /// Fails unless the chosen library was the only `libumf` loaded, and the driver's rules held.
    fn run(self, program: &Path, argument: impl AsRef<std::ffi::OsStr>) -> Report {
        let folders = [self.library.folder(), installed("python/lib"), installed("conda/lib")];
        let search = std::env::join_paths(folders).unwrap();
        // Through `env`, since the sandbox puts its stand-in for the loader first on the path.
        let mut command = Command::new("env");
        command.env_clear().args([
            format!("LD_LIBRARY_PATH={}", search.display()),
            format!("LD_PRELOAD={}", WITNESS.display()),
            "LD_DEBUG=files".to_owned(),
            format!("ZE_ENABLE_ALT_DRIVERS={}", Vendor::LevelZero.library_path().display()),
            format!("UR_LOADER_USE_LEVEL_ZERO_V2={}", self.adapter - 1),
            // The simulated driver has no command queues.
            "UR_L0_USE_IMMEDIATE_COMMANDLISTS=1".to_owned(),
            format!("USMPOOL_CONFIG={}", self.config),
        ]);
        let sandbox = Sandbox::new([Vendor::LevelZero.driver().capacity(self.device_mib << 20)]);
        let output = sandbox.output(command.arg(program).arg(argument));
        assert!(output.status.success(), "{}", describe(&output));
        let report = Report(facts(&String::from_utf8_lossy(&output.stdout)));

        let log = String::from_utf8_lossy(&output.stderr);
        let loaded = log.lines().filter_map(|line| Some(line.split_once("calling init: ")?.1));
        let mut loaded: Vec<_> =
            loaded.filter(|path| path.contains("/libumf")).map(PathBuf::from).collect();
        loaded.dedup();
        assert_eq!(loaded, [self.library.file()]);
        report
    }
}

/// Runs a program on each adapter and library, and returns the drop-in's reports.
fn compare(program: &Path, argument: &Path, expected: &[(&str, &str)]) -> [Report; 2] {
    ADAPTERS.map(|adapter| {
        let [umf, ours] = Library::BOTH.map(|it| Setup::new(it, adapter).run(program, argument));
        for (name, value) in expected {
            assert_eq!([&umf.0[*name], &ours.0[*name]], [value; 2], "adapter {adapter}");
        }
        for kind in KINDS {
            assert!(ours.driver_allocations(kind) > 1, "{ours:?}");
            assert!(ours.outstanding(kind) <= umf.outstanding(kind), "{ours:?} but {umf:?}");
        }
        ours
    })
}

#[test]
fn unified_runtime_allocates_copies_and_frees_all_kinds() {
    for (adapter, report) in ADAPTERS.into_iter().zip(compare(&UR, "work".as_ref(), &[])) {
        assert_eq!(report.number("adapter"), adapter);
        assert_eq!(KINDS.map(|kind| report.outstanding(kind)), [0; 3]);
    }
}

/// Only the drop-in is asked for large alignments. UMF takes slabs to be aligned to their page,
/// and the simulated driver aligns no more than it has to.
#[test]
fn the_override_pools_large_blocks_under_unified_runtime() {
    for adapter in ADAPTERS {
        let setup = Setup::new(Library::DropIn, adapter);
        let [plain, tuned] = ["", "1"].map(|config| Setup { config, ..setup }.run(&UR, "aligned"));
        for kind in ["Device", "Host"] {
            let [plain, tuned] = [&plain, &tuned].map(|it| it.driver_allocations(kind));
            assert!(tuned * 2 < plain, "adapter {adapter}, {kind}: {tuned} and {plain}");
        }
        assert_eq!(tuned.driver_allocations("Shared"), plain.driver_allocations("Shared"));
        assert_eq!(KINDS.map(|kind| tuned.outstanding(kind)), [0; 3]);
    }
}

/// UMF hides the driver's error behind a host failure, and keeps its idle slabs.
#[test]
fn exhaustion_is_unified_runtimes_error_and_idle_memory_goes_first() {
    for adapter in ADAPTERS {
        let outcomes = Library::BOTH.map(|library| {
            let report =
                Setup { device_mib: 64, ..Setup::new(library, adapter) }.run(&UR, "exhaust");
            ["blocks", "error", "large", "bytes device"].map(|name| report.0[name].clone())
        });
        let expected = [["16", "host", "refused", "0"], ["16", "device", "served", "0"]];
        assert_eq!(outcomes, expected, "adapter {adapter}");
    }
}

#[test]
fn a_threaded_sycl_program_runs() {
    let program = build("sycl.cpp", &["-std=c++17", "-w", "-lsycl", "-pthread"]);
    compare(&program, "".as_ref(), &[("round trips", "400"), ("too large", "refused")]);
}

#[test]
fn dpctl_runs() {
    let expected = [("round trips", "18"), ("too large", "refused")];
    compare(&installed("python/bin/python"), &source("dpctl_client.py"), &expected);
}
