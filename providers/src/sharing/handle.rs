//! What an importer is told, and its form as bytes.
//!
//! Numbers are little-endian. Every format starts with the magic, the version and the whole
//! length. This one ends with a checksum of all that comes before.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use super::error::{IpcError, Result};
use super::export_table::{LeaseId, Token};
use crate::traits::{MemoryKind, NoCancelDrop};

const MAGIC: [u8; 6] = *b"USMIPC";
const VERSION: u16 = 1;
const MAX_LEN: usize = 16 << 20;
const NO_DESCRIPTOR: RawFd = -1;

/// Names exported memory to another process.
///
/// It travels [as bytes](Self::to_bytes) by any means, or [over a Unix socket](Self::send) with
/// its descriptors. It keeps no export alive.
#[derive(Clone)]
pub struct IpcHandle {
    pub(super) provider: String,
    pub(super) kind: MemoryKind,
    pub(super) process: u32,
    pub(super) token: Token,
    /// The exporter's numbers for the two descriptors of its table.
    pub(super) table: RawFd,
    pub(super) liveness_pipe: RawFd,
    pub(super) lease: LeaseId,
    /// All ranges are the exporter's addresses.
    pub(super) bytes: Range<usize>,
    /// Empty if the one part is an allocation.
    pub(super) reservation: Range<usize>,
    pub(super) parts: Vec<Part>,
    pub(super) attached: NoCancelDrop<Attached>,
}

/// The descriptors that travel with a handle.
#[derive(Clone, Default)]
pub(super) struct Attached {
    /// All that the handle names or none, by the exporter's numbers.
    pub(super) by_number: BTreeMap<RawFd, Arc<OwnedFd>>,
    /// The exporter's, if it has one and the others are here.
    pub(super) pidfd: Option<Arc<OwnedFd>>,
}

/// One exported allocation or granule.
#[derive(Clone)]
pub(super) struct Part {
    pub(super) lease: LeaseId,
    pub(super) range: Range<usize>,
    pub(super) offset: usize,
    pub(super) descriptor: Option<RawFd>,
    pub(super) bytes: Vec<u8>,
}

impl IpcHandle {
    /// How many bytes [`encoded_len`](Self::encoded_len) looks at.
    pub const PREFIX_LEN: usize = 12;

    /// The kind of memory.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The name of the provider that it came from, such as `cuda-device`.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// How many bytes it names.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Where those bytes start in their first driver allocation.
    pub fn offset(&self) -> usize {
        self.parts.first().map_or(0, |part| self.bytes.start - part.range.start)
    }

    /// The exporter's address of that allocation.
    #[doc(hidden)] // For the UMF drop-in.
    pub fn base_in_exporter(&self) -> usize {
        self.bytes.start - self.offset()
    }

    /// The identities of the driver allocations that hold the bytes. Memory that is given back
    /// and allocated again has a new one, whatever its address.
    pub fn identities(&self) -> impl ExactSizeIterator<Item = u128> {
        let table = u128::from(self.token[0]) << 64;
        self.parts.iter().map(move |part| table | u128::from(part.lease.serial))
    }

    pub(super) fn descriptor_numbers(&self) -> BTreeSet<RawFd> {
        let parts = self.parts.iter().filter_map(|part| part.descriptor);
        parts.chain([self.table, self.liveness_pipe]).collect()
    }

    /// The length of the handle of one allocation, from the lengths of its provider's name and of
    /// the [driver's bytes](crate::DriverIpcHandle::bytes).
    #[doc(hidden)] // For the UMF drop-in.
    pub const fn len_for(name_len: usize, driver_len: usize) -> usize {
        const FIXED_FIELDS: usize = 145;
        FIXED_FIELDS + name_len + driver_len
    }

    /// Serialises it. Whoever opens these bytes takes the descriptors from the exporter itself.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Writer([&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4]].concat());
        out.sized(self.provider.as_bytes());
        out.0.push(MemoryKind::ALL.iter().position(|kind| *kind == self.kind).unwrap_or(0) as u8);
        out.u32(self.process);
        self.token.into_iter().for_each(|word| out.u64(word));
        [self.table, self.liveness_pipe].into_iter().for_each(|number| out.u32(number as u32));
        out.lease(self.lease);
        out.range(&self.bytes);
        out.range(&self.reservation);
        out.u32(self.parts.len() as u32);
        for part in &self.parts {
            out.lease(part.lease);
            out.range(&part.range);
            out.u64(part.offset as u64);
            out.u32(part.descriptor.unwrap_or(NO_DESCRIPTOR) as u32);
            out.sized(&part.bytes);
        }
        let len = (out.0.len() + size_of::<u64>()) as u32;
        out.0[8..Self::PREFIX_LEN].copy_from_slice(&len.to_le_bytes());
        out.u64(checksum(&out.0));
        out.0
    }

    /// The whole length of the serialised handle that starts with `prefix`.
    pub fn encoded_len(prefix: &[u8]) -> Result<usize> {
        if !MAGIC.starts_with(&prefix[..prefix.len().min(MAGIC.len())]) {
            return Err(IpcError::Corrupt);
        }
        let prefix = prefix.get(MAGIC.len()..Self::PREFIX_LEN).ok_or(IpcError::Truncated)?;
        let mut reader = Reader(prefix);
        match (reader.array().map(u16::from_le_bytes)?, reader.u32()? as usize) {
            (VERSION, len) if (Self::len_for(0, 0)..=MAX_LEN).contains(&len) => Ok(len),
            (VERSION, _) => Err(IpcError::Corrupt),
            (version, _) => Err(IpcError::Version(version)),
        }
    }

    /// Reads and checks what [`to_bytes`](Self::to_bytes) wrote. Bytes after it are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.get(..Self::encoded_len(bytes)?).ok_or(IpcError::Truncated)?;
        let (body, sum) = bytes.split_last_chunk().ok_or(IpcError::Corrupt)?;
        if checksum(body) != u64::from_le_bytes(*sum) {
            return Err(IpcError::Corrupt);
        }
        let mut from = Reader(&body[Self::PREFIX_LEN..]);
        let handle = Self {
            provider: String::from_utf8(from.sized()?).or(Err(IpcError::Corrupt))?,
            kind: *MemoryKind::ALL.get(from.take(1)?[0] as usize).ok_or(IpcError::Corrupt)?,
            process: from.u32()?,
            token: [from.u64()?, from.u64()?],
            table: from.u32()? as RawFd,
            liveness_pipe: from.u32()? as RawFd,
            lease: from.lease()?,
            bytes: from.range()?,
            reservation: from.range()?,
            parts: (0..from.u32()?).map(|_| from.part()).collect::<Result<_>>()?,
            attached: NoCancelDrop::default(),
        };
        if from.0.is_empty() && handle.is_coherent() { Ok(handle) } else { Err(IpcError::Corrupt) }
    }

    /// Whether the parts follow each other, and hold the bytes.
    pub(super) fn is_coherent(&self) -> bool {
        let (Some(first), Some(last)) = (self.parts.first(), self.parts.last()) else {
            return false;
        };
        let all = first.range.start..last.range.end;
        !self.bytes.is_empty()
            && covers(&all, &self.bytes)
            && self.parts.iter().all(|part| !part.range.is_empty())
            && self.parts.windows(2).all(|pair| pair[0].range.end == pair[1].range.start)
            && match self.reservation.is_empty() {
                true => self.parts.len() == 1,
                false => covers(&self.reservation, &all),
            }
    }
}

impl fmt::Debug for IpcHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IpcHandle")
            .field("provider", &self.provider)
            .field("process", &self.process)
            .field("offset", &self.offset())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

pub(super) fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// FNV-1a, which any change of one byte alters.
fn checksum(bytes: &[u8]) -> u64 {
    let step = |sum: u64, byte: &u8| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

struct Writer(Vec<u8>);

impl Writer {
    fn u32(&mut self, value: u32) {
        self.0.extend(value.to_le_bytes());
    }

    fn u64(&mut self, value: u64) {
        self.0.extend(value.to_le_bytes());
    }

    fn sized(&mut self, bytes: &[u8]) {
        self.u32(bytes.len() as u32);
        self.0.extend(bytes);
    }

    fn lease(&mut self, lease: LeaseId) {
        self.u32(lease.slot);
        self.u64(lease.serial);
    }

    fn range(&mut self, range: &Range<usize>) {
        self.u64(range.start as u64);
        self.u64(range.len() as u64);
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take(&mut self, len: usize) -> Result<&[u8]> {
        self.0.split_off(..len).ok_or(IpcError::Corrupt)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().or(Err(IpcError::Corrupt))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A length or an offset, small enough for two to be added.
    fn size(&mut self) -> Result<usize> {
        Ok(isize::try_from(self.u64()?).or(Err(IpcError::Corrupt))? as usize)
    }

    fn sized(&mut self) -> Result<Vec<u8>> {
        let len = self.u32()?;
        self.take(len as usize).map(<[u8]>::to_vec)
    }

    fn lease(&mut self) -> Result<LeaseId> {
        Ok(LeaseId { slot: self.u32()?, serial: self.u64()? })
    }

    fn range(&mut self) -> Result<Range<usize>> {
        let start = self.u64()? as usize;
        Ok(start..start.checked_add(self.size()?).ok_or(IpcError::Corrupt)?)
    }

    fn part(&mut self) -> Result<Part> {
        Ok(Part {
            lease: self.lease()?,
            range: self.range()?,
            offset: self.size()?,
            descriptor: Some(self.u32()? as RawFd).filter(|number| *number != NO_DESCRIPTOR),
            bytes: self.sized()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> IpcHandle {
        let lease = LeaseId { slot: 2, serial: 1 };
        let part =
            Part { lease, range: 4096..8192, offset: 0, descriptor: None, bytes: vec![7; 64] };
        IpcHandle {
            provider: "cuda-device".into(),
            kind: MemoryKind::Device,
            process: 1,
            token: [3, 4],
            table: 5,
            liveness_pipe: 6,
            lease,
            bytes: 5120..5632,
            reservation: 0..0,
            parts: vec![part],
            attached: NoCancelDrop::default(),
        }
    }

    #[test]
    fn bytes_come_back_the_same_and_have_the_promised_length() {
        let bytes = sample().to_bytes();
        assert_eq!(bytes.len(), IpcHandle::len_for("cuda-device".len(), 64));
        assert_eq!(IpcHandle::from_bytes(&bytes).unwrap().to_bytes(), bytes);
    }

    #[test]
    fn parts_that_do_not_hold_the_bytes_are_refused_despite_a_good_checksum() {
        let changes: [fn(&mut IpcHandle); 5] = [
            |it| it.parts.clear(),
            |it| it.bytes = 0..512,
            |it| it.bytes.end = 8193,
            |it| it.reservation = 0..6000,
            |it| it.parts.push(Part { range: 8192..12288, ..it.parts[0].clone() }),
        ];
        for change in changes {
            let mut handle = sample();
            change(&mut handle);
            assert_eq!(IpcHandle::from_bytes(&handle.to_bytes()).err(), Some(IpcError::Corrupt));
        }
    }
}
