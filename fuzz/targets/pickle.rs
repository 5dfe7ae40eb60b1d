//! PyTorch's memory snapshots.

#![no_main]

/// Keeps every input on the way to the pickle reader.
const PROTOCOL: &[u8] = b"\x80\x04";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| usmpool_fuzz::check_trace(&[PROTOCOL, bytes].concat()));
