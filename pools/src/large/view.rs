//! Views: address ranges that are mapped onto granules from several places in the arena.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::NodeKey;
use crate::map::Span;

/// A range of one region.
pub(super) type Piece = (usize, Range<usize>);

/// A block in a view starts where that does, and holds as much of the pieces as it needs. A view is
/// kept when its block is freed, since a program's next step tends to leave the same holes.
pub(super) struct View {
    pub(super) span: &'static Span,
    pub(super) range: Range<usize>,
    /// Whole granules, in the view's order.
    pub(super) pieces: Vec<Piece>,
    /// How far from its start all granules are mapped.
    pub(super) intact: usize,
    /// How many of them are, and one more while it is being made.
    pub(super) mappings: usize,
    pub(super) block: Option<NodeKey>,
    /// The nodes in the arena that its block holds.
    pub(super) held: Vec<NodeKey>,
}

impl View {
    pub(super) fn new(span: &'static Span) -> Self {
        Self {
            span,
            range: span.range(),
            pieces: Vec::new(),
            intact: 0,
            mappings: 0,
            block: None,
            held: Vec::new(),
        }
    }

    /// The pieces under its first `len` bytes.
    pub(super) fn first(&self, mut len: usize) -> impl Iterator<Item = Piece> {
        self.pieces.iter().map_while(move |(region, range)| {
            let part = len.min(range.len());
            len -= part;
            (part > 0).then_some((*region, range.start..range.start + part))
        })
    }

    /// Whether all of its pieces are still mapped.
    pub(super) fn is_whole(&self) -> bool {
        self.intact == self.pieces.iter().map(|(_, it)| it.len()).sum()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of::<Self>()
            + self.span.heap_bytes()
            + size_of_val(&*self.pieces)
            + size_of_val(&*self.held)
    }
}
