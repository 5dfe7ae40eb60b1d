//! The order of the modules in `src/lib.rs` is that of the layers.

use std::fs;
use std::path::{Path, PathBuf};

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|it| !it.is_empty())
}

/// The position of the module that a name at the crate's root is, or comes from.
fn layer_of(root: &str, name: &str) -> usize {
    let import = root
        .lines()
        .find(|it| it.contains("use ") && it.ends_with(';') && words(it).any(|it| it == name));
    let module =
        import.and_then(|it| words(it).find(|it| !["pub", "use"].contains(it))).unwrap_or(name);
    let mut modules = root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    modules.position(|it| it == module).unwrap_or_else(|| panic!("{name} is not at the root"))
}

/// The names at the crate's root that a file uses from later layers.
fn upward_imports(root: &str, file: &Path, text: &str) -> Vec<String> {
    let code: String = text.lines().filter(|it| !it.trim_start().starts_with("//")).collect();
    let own = layer_of(root, words(file.to_str().unwrap()).next().unwrap());
    let to_root =
        "super::".repeat(file.components().count() - usize::from(file.ends_with("mod.rs")));
    let paths = code.split("crate::").skip(1).chain(code.split(&to_root).skip(1));
    let names = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(list) => words(list.split('}').next().unwrap()).collect(),
        None => Vec::from_iter(words(path).next()),
    });
    names.filter(|name| layer_of(root, name) > own).map(Into::into).collect()
}

fn root() -> String {
    fs::read_to_string(source_folder().join("lib.rs")).unwrap()
}

#[test]
fn no_import_runs_upward() {
    let (root, mut paths, mut checked) = (root(), vec![source_folder()], 0);
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if !path.ends_with("lib.rs") {
            let (file, text) =
                (path.strip_prefix(source_folder()).unwrap(), fs::read_to_string(&path).unwrap());
            // The model checker's stand-ins replace the lowest layers.
            let text = text.replace("use crate::model::", "");
            assert_eq!(upward_imports(&root, file, &text), [""; 0], "in {}", file.display());
            checked += 1;
        }
    }
    assert!(checked > 50);
}

#[test]
fn an_upward_import_is_noticed() {
    let found = |file, code| upward_imports(&root(), Path::new(file), code);
    assert_eq!(found("small/mod.rs", "use crate::map::Span;\nuse crate::{Block, Limit};"), [""; 0]);
    assert_eq!(found("small/mod.rs", "use crate::{Block, Stream};"), ["Stream"]);
    assert_eq!(found("source.rs", "let _ = crate::pool::Core::new();"), ["pool"]);
    assert_eq!(found("map/span.rs", "super::super::route::f()"), ["route"]);
}
