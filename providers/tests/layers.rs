//! Rules for the source that the compiler does not check.

use std::fs;
use std::path::{Path, PathBuf};

/// The folders of `src`. Each may import only from itself and from those before it.
const LAYERS: [&str; 4] = ["traits", "backends", "sharing", "conformance"];

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Every file in the folders, by its path from `src`, without its comments and documentation.
fn sources() -> Vec<(PathBuf, String)> {
    let (mut found, mut paths) = (Vec::new(), LAYERS.map(|it| source_folder().join(it)).to_vec());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let code = text
                .lines()
                .filter(|line| !line.trim_start().starts_with("//") && !line.contains("#[doc ="));
            let name = path.strip_prefix(source_folder()).unwrap().to_owned();
            found.push((name, code.collect::<Vec<_>>().join("\n")));
        }
    }
    found
}

/// The lines that name a later layer, or that go through the crate's root, which would hide one.
fn upward_imports<'a>(file: &Path, code: &'a str) -> Vec<&'a str> {
    let layer = LAYERS.iter().position(|layer| file.starts_with(layer)).unwrap();
    let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
    let to_root = "super::".repeat(depth);
    let is_allowed = |path: &str| LAYERS[..=layer].iter().any(|it| path.starts_with(it));
    let is_upward = |line: &&str| {
        ["crate::", &to_root].iter().any(|root| !line.split(root).skip(1).all(is_allowed))
    };
    code.lines().filter(is_upward).collect()
}

#[test]
fn all_code_is_in_a_layer() {
    for entry in source_folder().read_dir().unwrap() {
        let name = entry.unwrap().file_name();
        assert!(name == "lib.rs" || LAYERS.iter().any(|layer| name == *layer), "{name:?}");
    }
}

#[test]
fn no_import_runs_upward() {
    for (file, code) in sources() {
        assert_eq!(upward_imports(&file, &code), [""; 0], "in {}", file.display());
    }
}

#[test]
fn an_upward_import_is_noticed() {
    let count = |file, code| upward_imports(Path::new(file), code).len();
    assert_eq!(count("sharing/peer.rs", "use crate::backends::os;\nuse super::handle;"), 0);
    assert_eq!(count("backends/os.rs", "use crate::sharing::IpcHandle;"), 1);
    assert_eq!(count("traits/error.rs", "use crate::{sim::Sim};\ncrate::open_backend(name)"), 2);
    assert_eq!(count("traits/mod.rs", "use super::backends::os;"), 1);
}

/// A vendor's back end refuses a forked child before it takes any lock. `sim` counts its lock's users.
#[test]
fn other_code_takes_only_the_lock_that_notices_a_fork() {
    let exempt =
        ["driver", "gpu", "level_zero", "neuron", "opencl", "sim/mod.rs", "sim/control.rs"];
    let is_exempt = |file: &Path| {
        file == Path::new("traits/lock.rs")
            || exempt.iter().any(|it| file.starts_with(Path::new("backends").join(it)))
    };
    for (file, code) in sources().into_iter().filter(|(file, _)| !is_exempt(file)) {
        let mut words = code.split(|it: char| !it.is_alphanumeric());
        let lock =
            words.find(|it| ["Mutex", "RwLock", "Once", "OnceLock", "LazyLock"].contains(it));
        assert_eq!(lock, None, "in {}", file.display());
    }
}
