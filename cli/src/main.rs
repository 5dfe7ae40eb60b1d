//! The `usmpool` command.

fn main() {}
