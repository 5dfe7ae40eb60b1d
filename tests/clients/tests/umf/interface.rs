//! The symbols, constants and tables are UMF's.

use std::process::Command;

use usmpool_clients::abi::Header;
use usmpool_clients::installed;
use usmpool_providers::abi::{Constant, Declarations, Field, Layout};
use usmpool_umf::abi::{CONSTANTS, LAYOUTS};

use crate::{Library, stdout_of};

fn inspect(tool: &str, options: &[&str], library: Library) -> String {
    stdout_of(Command::new(tool).args(options).arg(library.file()))
}

#[test]
fn both_export_the_same_symbols_in_the_same_version_nodes() {
    let [umf, ours] = Library::BOTH.map(|library| {
        let listing = inspect("nm", &["--dynamic", "--defined-only"], library);
        listing.lines().map(|line| line.split_once(' ').unwrap().1.to_owned()).collect::<Vec<_>>()
    });
    assert_eq!(umf.iter().filter(|symbol| symbol.contains("@@UMF_1.")).count(), 146);
    assert_eq!(ours, umf);
}

#[test]
fn the_drop_in_has_the_soname_stays_loaded_and_needs_no_driver() {
    let dynamic = inspect("readelf", &["--dynamic"], Library::DropIn);
    assert!(dynamic.contains("[libumf.so.1]") && dynamic.contains("NODELETE"), "{dynamic}");
    let system = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "libgcc_s.so", "ld-linux"];
    for needed in dynamic.lines().filter(|line| line.contains("NEEDED")) {
        assert!(system.iter().any(|name| needed.contains(name)), "{needed}");
    }
}

#[test]
fn the_constants_and_tables_agree_with_the_headers() {
    let constants = CONSTANTS.iter().map(|&(name, value)| Constant { name, value: value.into() });
    let layouts = LAYOUTS.iter().map(|&(name, size, fields)| {
        let word = size_of::<usize>();
        let fields = fields.iter().map(|&(name, offset)| Field { name, offset, size: word });
        Layout { name, size, align: word, fields: fields.collect() }
    });
    let declarations = Declarations {
        constants: constants.collect(),
        layouts: layouts.collect(),
        functions: vec![],
    };
    let providers = ["os_memory", "file_memory", "fixed_memory", "devdax_memory", "level_zero"]
        .map(|name| format!("#include <umf/providers/provider_{name}.h>\n"));
    let prelude =
        format!("#include <umf.h>\n#include <umf/experimental/memspace.h>\n{}", providers.concat());
    Header::new(installed("python/include"), &prelude).check(&declarations);
}
