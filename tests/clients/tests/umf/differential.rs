//! The same calls on both libraries. `docs/umf.md` lists every difference that these allow.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::{Library, build, facts, stdout_of};

const SEEDS: usize = 40;

static CALLS: LazyLock<PathBuf> = LazyLock::new(|| build("umf_calls.c", &["-lumf"]));

fn on_both(program: &Path, arguments: &[impl AsRef<OsStr>]) -> [String; 2] {
    Library::BOTH.map(|library| {
        let mut command = Command::new(program);
        stdout_of(command.args(arguments).env_clear().env("LD_LIBRARY_PATH", library.folder()))
    })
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
fn for_unpooled_blocks_and_whole_slabs_every_result_and_provider_call_is_the_same() {
    for (workload, seed) in (0..SEEDS).flat_map(|seed| [("proxy", seed), ("slabs", seed)]) {
        let both = on_both(&CALLS, &[workload, &seed.to_string()]);
        assert_same_lines(both.each_ref().map(|it| it.lines()), &format!("{workload} {seed}"));
    }
}

/// Threads cache chunks, so a slab of them may come and go at other times.
#[test]
fn for_chunks_the_results_are_the_same_and_the_provider_sees_the_same_slabs() {
    for seed in 0..SEEDS {
        let both = on_both(&CALLS, &["chunks", &seed.to_string()]);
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
fn at_the_edges_only_the_documented_answers_differ() {
    let folder = tempfile::tempdir().unwrap();
    let both = on_both(&build("umf_edges.c", &["-lumf"]), &[folder.path().join("file")]);
    let [umf, ours] = both.map(|text| facts(&text));
    assert!(umf.len() > 100 && umf.keys().eq(ours.keys()));
    let differences = umf.iter().filter(|(name, value)| ours[*name] != **value);
    let differences: Vec<_> = differences
        .map(|(name, value)| (name.as_str(), value.as_str(), ours[name].as_str()))
        .collect();
    let documented = [
        ("disjoint: alignment of a page, as asked", "4096", "0"),
        ("disjoint: free inside", "0", "3"),
        ("disjoint: full of idle memory", "2", "0"),
        ("disjoint: full, pooled", "1", "2"),
        ("disjoint: left after destroy", "5000001", "0"),
        ("disjoint: logger", "0", "5"),
        ("disjoint: size inside large", "5000001", "4999993"),
        ("disjoint: size of a free chunk", "0", "3"),
        ("file: calloc", "5", "0"),
        ("file: too large", "2147483646", "2"),
        ("fixed: calloc", "5", "0"),
        ("os: alignment 3", "3", "4"),
        ("os: calloc", "5", "0"),
        ("proxy: left after destroy", "5000001", "0"),
        ("table: memspace", "1", "0"),
        ("table: unknown node", "0", "-9"),
    ];
    assert_eq!(differences, documented);
}
