//! Which ranges of the file are taken.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

#[derive(Debug, Default)]
pub(super) struct Space {
    /// The lengths of the free ranges below `end`, by offset. None touches another, or `end`.
    holes: BTreeMap<usize, usize>,
    end: usize,
}

impl Space {
    /// Takes the lowest free range of `len` bytes, and returns its offset.
    pub(super) fn take(&mut self, len: usize) -> usize {
        let Some((&offset, &room)) = self.holes.iter().find(|(_, room)| **room >= len) else {
            self.end += len;
            return self.end - len;
        };
        self.holes.remove(&offset);
        if room > len {
            self.holes.insert(offset + len, room - len);
        }
        offset
    }

    pub(super) fn give_back(&mut self, offset: usize, len: usize) {
        let end = offset + len + self.holes.remove(&(offset + len)).unwrap_or(0);
        let start = match self.holes.range(..offset).next_back() {
            Some((&below, &room)) if below + room == offset => below,
            _ => offset,
        };
        if end == self.end {
            self.holes.remove(&start);
            self.end = start;
        } else {
            self.holes.insert(start, end - start);
        }
    }
}
