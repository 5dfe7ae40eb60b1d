//! The same calls on both libraries. `differences.tsv` has each difference that these allow, with
//! the row of `docs/umf.md` that tells of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use usmpool_clients::installed;
use usmpool_test_support::describe;
use usmpool_tests::{Sandbox, Vendor};

use crate::{Library, build, stdout_of};

const SEEDS: usize = 40;
/// Each line of these is `NAME=VALUE`.
const PARTS: [&str; 6] = ["edges", "providers", "pools", "controls", "memspaces", "gpus"];

/// It binds each function on its first call, and lends the libraries its stand-ins for hardware.
static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| build("umf", &["-lumf", "-ldl", "-rdynamic", "-Wl,-z,lazy"]));

/// The sysfs of two sockets. The first has fast memory beside it, and the second large and slow memory.
static MACHINE: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("machine");
    let write = |path: &str, text: &dyn std::fmt::Display| {
        let path = root.join("sys/devices/system").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    write("cpu/online", &"0-1");
    write("node/online", &"0-3");
    for (node, mib, bandwidth, latency) in
        [(0, 64, 100, 80), (1, 48, 100, 80), (2, 16, 400, 120), (3, 128, 30, 300)]
    {
        let cpus = if node < 2 { 1 << node } else { 0 };
        write(&format!("node/node{node}/cpumap"), &cpus);
        write(
            &format!("node/node{node}/meminfo"),
            &format!("Node {node} MemTotal: {} kB", mib << 10),
        );
        let access = format!("node/node{node}/access1/initiators");
        write(&format!("{access}/node{}", node % 2), &"");
        for way in ["read", "write"] {
            write(&format!("{access}/{way}_bandwidth"), &bandwidth);
            write(&format!("{access}/{way}_latency"), &latency);
        }
        for sharers in ["core_cpus", "package_cpus"].into_iter().filter(|_| cpus != 0) {
            write(&format!("cpu/cpu{node}/topology/{sharers}"), &cpus);
        }
    }
    root
});

/// What the program prints. The loader logs its bindings into the folder `log`, if there is one.
fn run(library: Library, part: &str, seed: usize, log: Option<&Path>) -> String {
    let drivers = [Vendor::Cuda, Vendor::LevelZero].map(|it| it.driver().capacity(64 << 20));
    let sandbox = Sandbox::new(drivers.into_iter().filter(|_| part == "gpus"));
    let folders = [library.folder(), installed("openmp/lib")].map(|it| it.display().to_string());
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    // The sandbox sets the search path, and the shell adds to it.
    let script = r#"LD_LIBRARY_PATH=$0:$LD_LIBRARY_PATH exec "$@""#;
    let mut command = Command::new("/bin/sh");
    command.env_clear().current_dir(&scratch).args(["-c", script, &folders.join(":")]);
    command.arg(&*PROGRAM).args([part, &seed.to_string()]).env("HWLOC_FSROOT", &*MACHINE);
    command.env("HWLOC_THISSYSTEM", "1").env("HWLOC_COMPONENTS", "-x86");
    command.env("UMF_ZE_LOADER_LIB_NAME", installed("conda/lib/libze_loader.so.1"));
    command.env("ZE_ENABLE_ALT_DRIVERS", Vendor::LevelZero.library_path());
    if let Some(log) = log {
        command.env("LD_DEBUG", "bindings").env("LD_DEBUG_OUTPUT", log.join(part));
    }
    let output = sandbox.output(&mut command);
    let is_quiet = library == Library::Umf || output.stderr.is_empty();
    assert!(output.status.success() && is_quiet, "{library:?} {part}: {}", describe(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn on_both(part: &str, seed: usize) -> [String; 2] {
    Library::BOTH.map(|library| run(library, part, seed, None))
}

/// The values that each name had.
fn answers(text: &str) -> BTreeMap<String, Vec<String>> {
    let mut answers = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in text.lines().map(|line| line.rsplit_once('=').unwrap()) {
        answers.entry(name.into()).or_default().push(value.into());
    }
    answers
}

fn assert_same_lines<'a>(both: [impl Iterator<Item = &'a str>; 2], case: &str) {
    let [umf, ours] = both.map(Vec::from_iter);
    assert!(umf.len() > 2000, "{case}");
    for (at, (umf, ours)) in umf.iter().zip(&ours).enumerate() {
        assert_eq!(ours, umf, "{case}, line {at}");
    }
    assert_eq!(ours.len(), umf.len(), "{case}");
}

#[test]
fn for_direct_calls_unpooled_blocks_whole_slabs_and_memspaces_every_result_and_provider_call_is_the_same()
 {
    let workloads = ["direct", "proxy", "slabs", "filters"];
    for (workload, seed) in (0..SEEDS).flat_map(|seed| workloads.map(|it| (it, seed))) {
        let both = on_both(workload, seed);
        assert_same_lines(both.each_ref().map(|it| it.lines()), &format!("{workload} {seed}"));
    }
}

/// Threads cache chunks, so a slab of them may come and go at other times.
#[test]
fn for_chunks_the_results_are_the_same_and_the_provider_sees_the_same_slabs() {
    for seed in 0..SEEDS {
        let both = on_both("chunks", seed);
        let results = both.each_ref().map(|it| it.lines().filter(|it| !it.starts_with("provider")));
        assert_same_lines(results, &format!("chunks {seed}"));
        let [umf, ours] = both.each_ref().map(|text| {
            text.lines().filter(|line| line.starts_with("provider alloc ")).collect::<Vec<_>>()
        });
        assert_eq!(BTreeSet::from_iter(&ours), BTreeSet::from_iter(&umf), "{seed}");
        // Under shared limits the caches take up room that UMF has for empty slabs.
        let most = if both[0].starts_with("unlimited") { umf.len() } else { 2 * umf.len() };
        assert!(ours.len() <= most, "{seed}: {} and {}", ours.len(), umf.len());
    }
}

#[test]
fn only_the_documented_answers_differ() {
    let mut found = Vec::new();
    for part in PARTS {
        let [umf, ours] = on_both(part, 0).map(|it| answers(&it));
        assert!(umf.len() > 40, "{part}");
        for name in BTreeSet::from_iter(umf.keys().chain(ours.keys())) {
            let [umf, ours] =
                [&umf, &ours].map(|it| it.get(name).map_or("-".into(), |it| it.join(",")));
            found.extend((umf != ours).then(|| format!("{name}\t{umf}\t{ours}")));
        }
    }
    let manual = include_str!("../../../../docs/umf.md");
    let mut listed = Vec::new();
    for line in include_str!("differences.tsv").lines().skip(1) {
        let (row, difference) = line.split_once('\t').unwrap();
        assert!(manual.contains(&format!("\n| {row}")), "the manual has no row `{row}`");
        listed.push(difference.to_owned());
    }
    let [found, listed] = [found, listed].map(BTreeSet::from_iter);
    assert_eq!(Vec::from_iter(found.difference(&listed)), [""; 0], "not listed");
    assert_eq!(Vec::from_iter(listed.difference(&found)), [""; 0], "listed, and not found");
}

#[test]
fn every_exported_function_is_called() {
    let relocations = stdout_of(Command::new("readelf").arg("-Wr").arg(&*PROGRAM));
    let mut of_umf = relocations.lines().filter(|it| it.contains(" umf"));
    assert!(of_umf.all(|it| it.contains("JUMP_SLOT")), "a function is bound without a call");

    let log = tempfile::tempdir().unwrap();
    for part in PARTS.into_iter().chain(["slabs"]) {
        run(Library::DropIn, part, 0, Some(log.path()));
    }
    let files = log.path().read_dir().unwrap();
    let logs = String::from_iter(files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()));
    let caller = format!("binding file {} ", PROGRAM.display());
    let bindings = logs.lines().filter(|it| it.contains(&caller));
    let called = BTreeSet::from_iter(bindings.filter_map(|it| it.split(['`', '\'']).nth(1)));
    let exported =
        stdout_of(Command::new("nm").args(["-D", "--defined-only"]).arg(Library::Umf.file()));
    let exported =
        exported.lines().filter_map(|it| Some(it.split_once(" T ")?.1.split_once('@')?.0));
    let (reached, missed): (Vec<_>, Vec<_>) = exported.partition(|it| called.contains(it));
    assert_eq!((reached.len(), missed), (146, vec![]));
}
