//! The bytes of an IPC handle. No handle is opened, since it could name any process.

#![no_main]

use usmpool::sharing::IpcHandle;

const CHECKSUM_LEN: usize = 8;

fn check(bytes: &[u8]) {
    let Ok(handle) = IpcHandle::from_bytes(bytes) else { return };
    let len = IpcHandle::encoded_len(bytes).unwrap();
    assert_eq!(handle.to_bytes(), bytes[..len]);
    assert!(IpcHandle::from_bytes(&bytes[..len - 1]).is_err());
    assert!(handle.size() > 0 && handle.identities().count() > 0, "{handle:?}");
    let start = handle.base_in_exporter().checked_add(handle.offset());
    assert!(start.and_then(|start| start.checked_add(handle.size())).is_some(), "{handle:?}");
}

/// `bytes` with the right length and checksum, which hardly any mutation would have.
fn sealed(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut body = bytes[..bytes.len().checked_sub(CHECKSUM_LEN)?].to_vec();
    let len = (bytes.len() as u32).to_le_bytes();
    *body.get_mut(..IpcHandle::PREFIX_LEN)?.last_chunk_mut()? = len;
    let fnv1a = |sum: u64, byte: &u8| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    body.extend(body.iter().fold(0xcbf2_9ce4_8422_2325, fnv1a).to_le_bytes());
    Some(body)
}

/// Fails once the format has moved on from the seeds or from `sealed`, and nothing would get in.
fn check_seed() {
    let seed = sealed(include_bytes!("../seeds/ipc/chunk")).unwrap();
    IpcHandle::from_bytes(&seed).unwrap();
}

libfuzzer_sys::fuzz_target!(init: check_seed(), |bytes: &[u8]| {
    check(bytes);
    check(&sealed(bytes).unwrap_or_default());
});
