//! The bytes of device memory, kept sparsely.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::POISON;

/// Writes are cut into runs of this length, so that a remnant keeps little alive.
const MAX_RUN: usize = 64 << 10;
const WORD: usize = 8;

/// Bytes that repeat for ever. A plain run is a pattern that is used once.
#[derive(Clone)]
enum Pattern {
    /// Needs no allocation, which keeps tags and simple fills small.
    Word([u8; WORD]),
    Long {
        bytes: Arc<Vec<u8>>,
        phase: usize,
    },
}

impl Pattern {
    /// `bytes`, which is not empty, repeated over `len` bytes.
    fn new(bytes: &[u8], len: usize) -> Self {
        let is_uniform = || bytes.iter().all(|byte| *byte == bytes[0]);
        if len <= WORD || WORD.is_multiple_of(bytes.len()) || is_uniform() {
            return Self::Word(std::array::from_fn(|index| bytes[index % bytes.len()]));
        }
        Self::Long { bytes: Arc::new(bytes.to_vec()), phase: 0 }
    }

    fn skip(&self, count: usize) -> Self {
        match self {
            Self::Word(word) => Self::Word(std::array::from_fn(|at| word[(count + at) % WORD])),
            Self::Long { bytes, phase } => {
                Self::Long { bytes: Arc::clone(bytes), phase: (phase + count) % bytes.len() }
            }
        }
    }

    fn expand(&self, out: &mut [u8]) {
        let (bytes, phase) = match self {
            Self::Word(word) => (&word[..], 0),
            Self::Long { bytes, phase } => (&bytes[..], *phase),
        };
        let mut done = 0;
        for piece in [&bytes[phase..], &bytes[..phase]] {
            let len = piece.len().min(out.len() - done);
            out[done..done + len].copy_from_slice(&piece[..len]);
            done += len;
        }
        while done < out.len() {
            let len = done.min(out.len() - done);
            out.copy_within(..len, done);
            done += len;
        }
    }
}

struct Extent {
    len: usize,
    pattern: Pattern,
}

/// Extents that do not overlap, by address or by offset in a granule. What none covers reads as [`POISON`].
#[derive(Default)]
pub(super) struct Contents(BTreeMap<usize, Extent>);

impl Contents {
    pub(super) fn clear(&mut self, address: usize, len: usize) {
        let end = address + len;
        let Some((&last, extent)) = self.0.range(..end).next_back() else { return };
        if last + extent.len <= address {
            return;
        }
        self.cut(end);
        self.cut(address);
        self.0.extract_if(address..end, |_, _| true).for_each(drop);
    }

    pub(super) fn fill(&mut self, address: usize, len: usize, pattern: &[u8]) {
        if len != 0 {
            self.clear(address, len);
            self.0.insert(address, Extent { len, pattern: Pattern::new(pattern, len) });
        }
    }

    pub(super) fn write(&mut self, address: usize, bytes: &[u8]) {
        for (index, run) in bytes.chunks(MAX_RUN).enumerate() {
            self.fill(address + index * MAX_RUN, run.len(), run);
        }
    }

    pub(super) fn read(&self, out: &mut [u8], address: usize) {
        out.fill(POISON);
        for (offset, extent) in self.within(address, out.len()) {
            extent.pattern.expand(&mut out[offset..offset + extent.len]);
        }
    }

    /// Puts a range of `source` at `dst`, where nothing is written yet.
    pub(super) fn paste(&mut self, dst: usize, source: &Self, src: usize, len: usize) {
        self.0.extend(source.within(src, len).map(|(offset, extent)| (dst + offset, extent)));
    }

    /// The parts of extents that lie in a range, with their offsets in it, last first.
    fn within(&self, address: usize, len: usize) -> impl Iterator<Item = (usize, Extent)> {
        let end = address + len;
        self.0.range(..end).rev().map_while(move |(&start, extent)| {
            let (from, to) = (start.max(address), (start + extent.len).min(end));
            let part = || Extent { len: to - from, pattern: extent.pattern.skip(from - start) };
            (from < to).then(|| (from - address, part()))
        })
    }

    /// Makes sure that no extent straddles `at`.
    fn cut(&mut self, at: usize) {
        if let Some((&start, extent)) = self.0.range_mut(..at).next_back()
            && start + extent.len > at
        {
            let kept = at - start;
            let rest = Extent { len: extent.len - kept, pattern: extent.pattern.skip(kept) };
            extent.len = kept;
            self.0.insert(at, rest);
        }
    }
}
