//! The CUDA and HIP declarations agree with the vendors', and their real libraries give a clean
//! error on a machine with no GPU.

use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::Library;
use usmpool_clients::abi::Header;
use usmpool_clients::{bindings, installed};
use usmpool_providers::abi::Declarations;
use usmpool_providers::{ErrorKind, cuda, hip, open_backend};
use usmpool_test_support::Alone;
use usmpool_tests::Sandbox;

/// Debian's folder of libraries, or conda's folder of CUDA: the one whose name has the CPU's.
fn for_this_cpu(parent: &str) -> PathBuf {
    let cpu = if parent.starts_with("conda") && env::consts::ARCH == "aarch64" {
        "sbsa"
    } else {
        env::consts::ARCH
    };
    let mut folders = fs::read_dir(installed(parent)).unwrap().map(|entry| entry.unwrap().path());
    folders.find(|path| path.file_name().unwrap().to_str().unwrap().starts_with(cpu)).unwrap()
}

/// ROCm 5.2 lacks these, and the back end does without them.
const AFTER_ROCM_5_2: [&str; 5] = [
    "hipLaunchHostFunc",
    "hipUserObjectCreate",
    "hipGraphRetainUserObject",
    "hipUserObjectNoDestructorSync",
    "hipGraphUserObjectMove",
];

fn hip_without(names: &[&str]) -> Declarations {
    let mut all = hip::declarations();
    all.constants.retain(|it| !names.contains(&it.name));
    all.layouts.retain(|it| !names.contains(&it.name));
    all.functions.retain(|it| !names.contains(&it.name));
    all
}

/// `bindgen` leaves out macros with a cast, so only the header has these.
fn hip_for_bindings(is_rocm_5: bool) -> Declarations {
    let changed = if is_rocm_5 { "hipIpcMemLazyEnablePeerAccess" } else { "" };
    hip_without(&["hipCpuDeviceId", "hipStreamPerThread", changed])
}

fn hip_runtime_sys() -> PathBuf {
    installed("crates/sources/hip-runtime-sys/src/bindings.rs")
}

#[test]
fn cuda_agrees_with_the_header() {
    // Without this, the header turns the older names of functions into the newest.
    let prelude = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>";
    let include = for_this_cpu("conda/targets").join("include");
    Header::new(include, prelude).check(&cuda::declarations());
}

#[test]
fn hip_agrees_with_the_header_of_rocm_5_2() {
    let prelude = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n\
                   #include <hip/hip_runtime_api.h>";
    let left_to_the_bindings = [
        // C++ overloads hide its type.
        "hipMallocAsync",
        // These came or changed later, and the back end does without them on this version.
        "hipDeviceAttributeVirtualMemoryManagementSupported",
        "hipMemAllocationProp",
        // It is 0 there, which the back end tries second.
        "hipIpcMemLazyEnablePeerAccess",
    ];
    Header::new(installed("debian/usr/include"), prelude)
        .check(&hip_without(&[&left_to_the_bindings[..], &AFTER_ROCM_5_2].concat()));
}

#[test]
fn hip_agrees_with_hip_runtime_sys_and_the_bindings_of_rocm_6_and_7() {
    let newer = ["41134", "43484", "51831", "60850"].map(|build| {
        installed(&format!("crates/sources/cubecl-hip-sys/src/bindings/bindings_{build}.rs"))
    });
    for file in [hip_runtime_sys()].into_iter().chain(newer) {
        let declarations = hip_for_bindings(file == hip_runtime_sys());
        let differences = bindings::differences(&file, &declarations);
        assert!(differences.is_empty(), "{}:\n{}", file.display(), differences.join("\n"));
    }
}

#[test]
fn hsa_agrees_with_the_header() {
    Header::new(installed("conda/include"), "#include <hsa/hsa_ext_amd.h>")
        .check(&hip::hsa_declarations());
}

#[test]
fn a_difference_from_bindings_is_noticed() {
    let mut wrong = hip_for_bindings(true);
    wrong.constants[0].value += 1;
    wrong.layouts[0].fields[1].offset += 4;
    wrong.functions[1].arguments[0] = "*int8".to_owned();
    let differences = bindings::differences(&hip_runtime_sys(), &wrong);
    assert_eq!(differences.len(), 3, "{differences:#?}");
}

fn assert_exports(library: &Path, declarations: &Declarations) {
    // SAFETY: it is the vendor's library, whose symbols are only looked up. It stays loaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new(library).unwrap()));
        for function in &declarations.functions {
            assert!(library.get::<*const ()>(function.name).is_ok(), "{}", function.name);
        }
    }
}

fn assert_unavailable(backend: &str, code: i64, naming: &str) {
    let error = open_backend(backend).err().unwrap();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Unavailable, Some(code)), "{error}");
    assert!(error.message().contains(naming), "{error}");
}

#[test]
fn the_cuda_stub_has_every_function_and_is_recognised() {
    Sandbox::new([]).run(|| {
        // Once loaded, it answers to the driver's name.
        let stub = for_this_cpu("conda/targets").join("lib/stubs/libcuda.so");
        assert_exports(&stub, &cuda::declarations());
        assert_unavailable("cuda", 34, "stub");
    });
}

/// Runs `body` in a child that looks for libraries in `folder` first, and sees no AMD GPU.
fn with_libraries(folder: &Path, body: impl FnOnce()) {
    Alone::new().env("LD_LIBRARY_PATH", folder).env("HIP_VISIBLE_DEVICES", "-1").run(body);
}

#[test]
fn rocm_5_2_has_its_functions_and_reports_no_device() {
    let folder = for_this_cpu("debian/usr/lib");
    with_libraries(&folder, || {
        assert_exports(&folder.join("libamdhip64.so.5"), &hip_without(&AFTER_ROCM_5_2));
        assert_unavailable("hip", 101, "no usable hip device");
    });
}

#[test]
fn rocm_6_has_every_function_and_reports_no_device() {
    with_libraries(&installed("conda/lib"), || {
        assert_exports(&installed("conda/lib/libamdhip64.so.6"), &hip::declarations());
        assert_exports(&installed("conda/lib/libamdhip64.so.6"), &hip::hsa_declarations());
        assert_unavailable("hip", 100, "no usable hip device");
    });
}
