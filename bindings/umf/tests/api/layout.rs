//! The drop-in's files import each other one way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path from the crate's root.
type Module = Vec<String>;

/// Each file's code, less its comments and tests.
fn read(folder: &Path, parent: &Module, files: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut module = parent.clone();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        module.extend(Some(stem.to_owned()).filter(|it| it != "mod" && it != "lib"));
        if path.is_dir() {
            read(&path, &module, files);
        } else if path.extension().is_some_and(|it| it == "rs") {
            let text = fs::read_to_string(path).unwrap();
            let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
            let code = lines.map(|line| line.split("//").next().unwrap());
            files.insert(module, Vec::from_iter(code).join("\n"));
        }
    }
}

/// Every path with a `::` in `code`, with the groups of `use` spelled out.
fn paths(code: &str) -> Vec<String> {
    let (mut found, mut groups, mut path) = (Vec::new(), Vec::new(), String::new());
    for letter in code.chars() {
        if letter.is_alphanumeric() || "_:".contains(letter) {
            path.push(letter);
            continue;
        }
        match letter {
            '{' if path.ends_with("::") => groups.push(path.clone()),
            _ if path.contains("::") && !path.ends_with("::") => found.push(path.clone()),
            _ => {}
        }
        if letter == '}' {
            groups.pop();
        }
        path = groups.last().cloned().unwrap_or_default();
    }
    found
}

/// The other files that each one names.
fn imports(files: &BTreeMap<Module, String>) -> BTreeMap<&Module, BTreeSet<&Module>> {
    let resolve = |from: &Module, path: &str| {
        let mut at = from.clone();
        for name in path.split("::") {
            match name {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                _ => at.push(name.into()),
            }
        }
        let module = (0..=at.len()).rev().find_map(|len| files.get_key_value(&at[..len]));
        module.map(|(module, _)| module).filter(|module| *module != from)
    };
    let named = |(from, code): (_, &String)| {
        (from, paths(code).iter().filter_map(|path| resolve(from, path)).collect())
    };
    files.iter().map(named).collect()
}

/// The files that are in a cycle, or that import one.
fn unordered(files: &BTreeMap<Module, String>) -> Vec<String> {
    let mut left = imports(files);
    while let Some(&lowest) =
        left.keys().find(|it| !left[*it].iter().any(|it| left.contains_key(it)))
    {
        left.remove(lowest);
    }
    left.keys().map(|module| module.join("::")).collect()
}

#[test]
fn no_files_import_each_other() {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Module::new(), &mut files);
    assert_eq!(unordered(&files), [""; 0]);

    let lowest = files.get_mut(&["tracker".to_owned()][..]).unwrap();
    lowest.push_str("use crate::{abi, pool::{UmfPool}};");
    assert!(unordered(&files).contains(&"tracker".into()), "the check misses a cycle");
}
