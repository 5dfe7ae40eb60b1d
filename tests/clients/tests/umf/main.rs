//! The drop-in `libumf.so.1` beside the real one: their interfaces, their answers, and Intel's
//! runtimes on top of each.

mod differential;
mod heaps;
mod interface;
mod runtimes;
mod tools;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use usmpool_clients::installed;
use usmpool_test_support::stdout_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Library {
    Umf,
    DropIn,
}

impl Library {
    const BOTH: [Self; 2] = [Self::Umf, Self::DropIn];

    fn folder(self) -> PathBuf {
        installed(if self == Self::Umf { "python/lib" } else { "drop-in" })
    }

    fn file(self) -> PathBuf {
        self.folder().join("libumf.so.1")
    }
}

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)
}

/// Builds a file or a folder of `programs/` against Intel's headers and libraries.
fn build(name: &str, options: &[&str]) -> PathBuf {
    let (include, lib) = (installed("python/include"), installed("python/lib"));
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name.replace('.', "_"));
    let is_cpp = name.ends_with(".cpp");
    let mut compiler = Command::new(if is_cpp { "c++" } else { "cc" });
    if !is_cpp {
        compiler.args(["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]);
    }
    match source(name).read_dir() {
        Ok(folder) => {
            let files = folder.map(|it| it.unwrap().path());
            compiler.args(files.filter(|it| it.extension().is_some_and(|it| it == "c")))
        }
        Err(_) => compiler.arg(source(name)),
    };
    compiler.arg("-I").arg(include.join("unified-runtime")).arg("-I").arg(include);
    compiler.arg("-L").arg(&lib).arg(format!("-Wl,-rpath-link,{}", lib.display()));
    stdout_of(compiler.arg("-o").arg(&built).args(options));
    built
}

/// The lines of the form `NAME=VALUE`.
fn facts(text: &str) -> BTreeMap<String, String> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
