//! Compares hand-written declarations with a vendor's header, through the C++ compiler.

use std::path::PathBuf;
use std::process::Command;

use usmpool_providers::abi::Declarations;
use usmpool_test_support::{output_of, stdout_of};

/// A vendor's header.
#[derive(Clone, Debug)]
pub struct Header {
    include_folder: PathBuf,
    prelude: String,
}

/// A C++ expression, and what it prints if the declaration is right.
struct Fact {
    expression: String,
    declared: String,
}

impl Header {
    /// The header that `prelude`, a few lines of `#define` and `#include`, brings in.
    pub fn new(include_folder: PathBuf, prelude: &str) -> Self {
        Self { include_folder, prelude: prelude.to_owned() }
    }

    /// Panics unless the header has every declaration, and agrees with it.
    pub fn check(&self, declarations: &Declarations) {
        let differences = self.differences(declarations);
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }

    /// Each fact on which the header disagrees, or the compiler's errors if it lacks a name.
    pub fn differences(&self, declarations: &Declarations) -> Vec<String> {
        let facts = facts(declarations);
        assert!(!facts.is_empty(), "nothing is declared");
        let printed = match self.evaluate(&facts) {
            Ok(printed) => printed,
            Err(errors) => return vec![errors],
        };
        assert_eq!(printed.lines().count(), facts.len());
        let wrong = facts.iter().zip(printed.lines()).filter(|(fact, real)| fact.declared != *real);
        wrong
            .map(|(Fact { expression, declared }, real)| {
                format!("{expression} is {real}, but declared as {declared}")
            })
            .collect()
    }

    fn evaluate(&self, facts: &[Fact]) -> Result<String, String> {
        let print = |fact: &Fact| format!("std::cout << {} << '\\n';\n", fact.expression);
        let body: String = facts.iter().map(print).collect();
        let shapes = include_str!("shapes.hpp");
        let folder = tempfile::tempdir().expect("a temporary folder");
        let (source, program) = (folder.path().join("abi.cpp"), folder.path().join("abi"));
        let text = format!("{}\n{shapes}\nint main() {{\n{body}}}\n", self.prelude);
        std::fs::write(&source, text).expect("the folder is writable");

        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-w", "-I"]).arg(&self.include_folder);
        let compiled = output_of(compiler.arg(source).arg("-o").arg(&program));
        if !compiled.status.success() {
            return Err(String::from_utf8_lossy(&compiled.stderr).into_owned());
        }
        Ok(stdout_of(&mut Command::new(program)))
    }
}

fn facts(declarations: &Declarations) -> Vec<Fact> {
    let mut facts = Vec::new();
    let mut add = |expression, declared: &dyn ToString| {
        facts.push(Fact { expression, declared: declared.to_string() });
    };
    for constant in &declarations.constants {
        add(format!("(long long) ({})", constant.name), &(constant.value as i64));
    }
    for layout in &declarations.layouts {
        let name = layout.name;
        add(format!("sizeof({name})"), &layout.size);
        add(format!("alignof({name})"), &layout.align);
        for field in &layout.fields {
            add(format!("offsetof({name}, {})", field.name), &field.offset);
            add(format!("sizeof({name}::{})", field.name), &field.size);
        }
    }
    for function in &declarations.functions {
        let declared = format!("fn({}){}", function.arguments.join(","), function.result);
        add(format!("shape<decltype({})>()", function.name), &declared);
    }
    facts
}
