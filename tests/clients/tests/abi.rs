//! The hand-written Level Zero, OpenCL and Neuron declarations agree with their headers.

use libloading::Library;
use usmpool_clients::abi::Header;
use usmpool_clients::installed;
use usmpool_providers::{level_zero, neuron, opencl};

fn level_zero_header() -> Header {
    Header::new(installed("debian/usr/include"), "#include <level_zero/ze_api.h>")
}

#[test]
fn level_zero_agrees_with_the_header_of_specification_1_4() {
    let [from_1_4, _] = level_zero::declarations();
    level_zero_header().check(&from_1_4);
}

/// No newer header is packaged, so the later additions are checked only this far.
#[test]
fn the_current_loader_exports_every_level_zero_function() {
    // SAFETY: it is the real loader, whose symbols are only looked up.
    unsafe {
        let loader = Library::new(installed("conda/lib/libze_loader.so.1")).unwrap();
        for function in level_zero::declarations().iter().flat_map(|part| &part.functions) {
            assert!(loader.get::<*const ()>(function.name).is_ok(), "{}", function.name);
        }
    }
}

#[test]
fn opencl_agrees_with_the_header() {
    let prelude = "#define CL_TARGET_OPENCL_VERSION 300\n#include <CL/cl_ext.h>";
    Header::new(installed("conda/include"), prelude).check(&opencl::declarations());
}

/// Neuron's header is not packaged. This compares with a second transcription, in C.
#[test]
fn neuron_agrees_with_its_published_signatures() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
    Header::new(folder.into(), "#include <nrt_excerpt.h>").check(&neuron::declarations());
}

#[test]
fn a_wrong_constant_offset_or_argument_is_noticed() {
    let [mut wrong, _] = level_zero::declarations();
    wrong.constants[0].value += 1;
    wrong.layouts[0].fields[1].offset += 4;
    wrong.functions[1].arguments[0] = "*int8".to_owned();
    let differences = level_zero_header().differences(&wrong);
    assert_eq!(differences.len(), 3, "{differences:#?}");
}
