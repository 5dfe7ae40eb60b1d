//! Compares hand-written declarations with bindings that `bindgen` made, through the Rust compiler.
//! Nothing is linked, so the vendor's library need not be there.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use usmpool_providers::abi::Declarations;
use usmpool_test_support::{output_of, stdout_of};

/// Each fact on which the bindings in `file` disagree, or the compiler's errors for a missing name.
pub fn differences(file: &Path, declarations: &Declarations) -> Vec<String> {
    let bindings = std::fs::read_to_string(file).expect("the bindings are readable");
    let mut checks = String::new();
    let mut expect = |what: &str, expression: String, declared: &dyn ToString| {
        let declared = declared.to_string();
        writeln!(checks, "expect({what:?}, {expression}, {declared:?});").expect("a string");
    };
    for constant in &declarations.constants {
        let path = constant_path(&bindings, constant.name);
        expect(constant.name, format!("{path} as i128"), &constant.value);
    }
    for layout in &declarations.layouts {
        let name = layout.name;
        expect(name, format!("size_of::<{name}>()"), &layout.size);
        expect(name, format!("align_of::<{name}>()"), &layout.align);
        for field in &layout.fields {
            let (what, path) =
                (format!("{name}.{}", field.name), field_path(&bindings, name, field.name));
            expect(&what, format!("std::mem::offset_of!({name}, {path})"), &field.offset);
            expect(&what, format!("field_size(|it: {name}| unsafe {{ it.{path} }})"), &field.size);
        }
    }
    for function in &declarations.functions {
        let holes = vec!["_"; function.arguments.len()].join(",");
        let pointer = format!("|| {} as unsafe extern \"C\" fn({holes}) -> _", function.name);
        let declared = format!("*fn({}){}", function.arguments.join(","), function.result);
        expect(function.name, format!("shape_of({pointer})"), &declared);
    }
    let source = [include_str!("shapes.rs.in"), &shapes(&bindings), "fn main() {", &checks, "}"];
    run(&bindings, &source.join("\n"))
}

/// An enumerator is a variant, or a constant with its enum's name in front.
fn constant_path(bindings: &str, name: &str) -> String {
    let mut last_enum = "";
    for line in bindings.lines() {
        match line.split([' ', ':']).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
            ["pub", "enum", enum_name, ..] => last_enum = enum_name,
            [variant, "=", ..] if variant == name => return format!("{last_enum}::{name}"),
            ["pub", "const", full, ..] if full.ends_with(&format!("_{name}")) => {
                return full.into();
            }
            _ => {}
        }
    }
    name.to_owned()
}

/// A field that is not in the struct itself is in its anonymous union.
fn field_path(bindings: &str, owner: &str, name: &str) -> String {
    let name = if name == "type" { "type_" } else { name };
    let after = bindings.split(&format!("pub struct {owner} {{")).nth(1).unwrap_or_default();
    let body = after.split("\n}").next().unwrap_or_default();
    if body.contains(&format!("pub {name}:")) {
        name.into()
    } else {
        format!("__bindgen_anon_1.{name}")
    }
}

/// Gives each enum and struct of the bindings its shape.
fn shapes(bindings: &str) -> String {
    let shape = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        ["pub", "enum", name, "{"] => Some(format!("sized!(\"int\": {name});\n")),
        ["pub", "struct", name, "{"] if !name.contains('<') => {
            Some(format!("sized!(\"struct\": {name});\n"))
        }
        _ => None,
    };
    bindings.lines().filter_map(shape).collect()
}

fn run(bindings: &str, source: &str) -> Vec<String> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let write =
        |name, text: &str| std::fs::write(folder.path().join(name), text).expect("it is writable");
    write("bindings.rs", &bindings.replace("::libc::", "::std::ffi::"));
    write("check.rs", source);
    let mut compiler = Command::new("rustc");
    compiler
        .args(["--edition=2021", "--out-dir"])
        .arg(folder.path())
        .arg(folder.path().join("check.rs"));
    let compiled = output_of(&mut compiler);
    if !compiled.status.success() {
        return vec![String::from_utf8_lossy(&compiled.stderr).into_owned()];
    }
    stdout_of(&mut Command::new(folder.path().join("check"))).lines().map(str::to_owned).collect()
}
