//! Which ranges of a file are taken.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

/// Hands out ranges by first fit.
#[derive(Debug, Default)]
pub struct FileSpace {
    /// The lengths of the free ranges below `end`, by offset. None touches another, or `end`.
    holes: BTreeMap<usize, usize>,
    end: usize,
}

impl FileSpace {
    /// Hands out nothing below `offset`.
    pub fn starting_at(offset: usize) -> Self {
        Self { holes: BTreeMap::new(), end: offset }
    }

    /// Takes the lowest free range of `len` bytes at a multiple of `align`, and returns its offset.
    pub fn take(&mut self, len: usize, align: usize) -> usize {
        let mut holes = self.holes.iter().map(|(&start, &room)| start..start + room);
        let hole = holes.find(|hole| hole.start.next_multiple_of(align) + len <= hole.end);
        let hole = hole.unwrap_or_else(|| self.end..self.end.next_multiple_of(align) + len);
        let offset = hole.start.next_multiple_of(align);
        self.end = self.end.max(hole.end);
        self.holes.remove(&hole.start);
        let rests = [hole.start..offset, offset + len..hole.end];
        self.holes.extend(rests.iter().filter(|it| !it.is_empty()).map(|it| (it.start, it.len())));
        offset
    }

    /// Frees any taken range.
    pub fn give_back(&mut self, offset: usize, len: usize) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_used_again_and_everything_joins_up() {
        let mut space = FileSpace::default();
        let requests = [(1, 1), (8, 8), (2, 4), (3, 1), (3, 1)];
        let offsets = requests.map(|(len, align)| space.take(len, align));
        assert_eq!(offsets, [0, 8, 4, 1, 16]);
        offsets.into_iter().zip(requests).for_each(|(at, (len, _))| space.give_back(at, len));
        assert_eq!((space.end, space.holes.len()), (0, 0));
    }
}
