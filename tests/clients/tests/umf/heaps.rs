//! Real programs whose heap is a pool: Intel's OpenMP runtime, and Python.

use std::fs;
use std::os::unix::fs::symlink;

use usmpool_test_support::output_of;

use crate::*;

#[test]
fn openmp_serves_its_large_capacity_space_from_either_library() {
    let (include, lib) = (installed("openmp/opt/compiler/include"), installed("openmp/lib"));
    let (include, search) = (include.to_str().unwrap(), format!("-L{}", lib.display()));
    let options = ["-fopenmp", "-isystem", include, &search, "-Wl,--as-needed", "-liomp5", "-ldl"];
    let program = build("openmp.c", &options);
    for library in Library::BOTH {
        // The runtime opens the `libumf.so` that lies beside it.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::copy(lib.join("libiomp5.so"), folder.path().join("libiomp5.so")).unwrap();
        symlink(library.folder().join("libumf.so"), folder.path().join("libumf.so")).unwrap();
        let search = std::env::join_paths([folder.path(), &library.folder(), &lib]).unwrap();
        let mut command = Command::new(&program);
        command.env_clear().env("LD_LIBRARY_PATH", search).env("UMF_ENABLE", "1");
        let report = facts(&stdout_of(&mut command));
        assert_eq!(report["served"], "200", "{library:?}");
        let loaded = Path::new(&report["library"]).canonicalize().unwrap();
        assert_eq!(loaded.parent(), library.file().canonicalize().unwrap().parent());
    }
}

#[test]
fn python_runs_with_its_malloc_on_a_pool() {
    let heap = build("heap.c", &["-shared", "-fPIC", "-lumf"]);
    let mut python = Command::new(installed("python/bin/python"));
    python.env_clear().env("LD_LIBRARY_PATH", Library::DropIn.folder()).env("LD_PRELOAD", heap);
    let output = output_of(python.env("PYTHONMALLOC", "malloc").arg(source("heap_client.py")));
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert_eq!([printed, errors], ["round trips=12\nchild=0\n", ""]);
    assert!(output.status.success());
}
