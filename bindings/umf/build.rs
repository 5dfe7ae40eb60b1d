//! Compiles the variadic functions, which stable Rust cannot define.

fn main() {
    println!("cargo::rerun-if-changed=src/ctl/variadic.c");
    cc::Build::new().file("src/ctl/variadic.c").compile("usmpool_umf_variadic");
}
