//! Prints `usmpool.h`. Run it with `make -C bindings/c header`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = cbindgen::Config::from_file("cbindgen.toml")?;
    let builder = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs");
    builder.generate()?.write(std::io::stdout());
    Ok(())
}
