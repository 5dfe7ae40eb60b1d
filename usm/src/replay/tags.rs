//! Where a block's tags lie, and what they hold.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::blocks::Block;

const PAGE: usize = 4096;
pub(super) const TAG_BYTES: usize = 8;

/// Up to eight bytes at an offset in a block.
pub(super) struct Tag {
    pub(super) offset: usize,
    len: usize,
    word: [u8; TAG_BYTES],
}

impl Tag {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.word[..self.len]
    }

    fn new(block: &Block, span: Range<usize>) -> Self {
        // The line tells apart the blocks that have had one id in turn.
        let word = mix(mix(mix(block.id) ^ block.line) ^ span.start as u64);
        Self { offset: span.start, len: span.len(), word: word.to_le_bytes() }
    }
}

fn mix(value: u64) -> u64 {
    let product = u128::from(value ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Cuts a block, as offsets, at the addresses that are multiples of `unit`.
fn cut(block: &Block, within: Range<usize>, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let (base, mut start) = (block.ptr.address(), within.start);
    std::iter::from_fn(move || {
        (start < within.end).then(|| {
            let end = within.end.min(start + unit - (base + start) % unit);
            std::mem::replace(&mut start, end)..end
        })
    })
}

/// A block as pieces of up to `pages` pages, none of which cuts a tag.
pub(super) fn pieces(block: &Block, pages: usize) -> impl Iterator<Item = Range<usize>> {
    cut(block, 0..block.size, pages * PAGE)
}

/// The tags in one of a block's [`pieces`]: at the start of each page's share, and at the block's
/// end. They follow the pages and not the block, so that they collide if one page is mapped twice.
pub(super) fn tags(block: &Block, piece: Range<usize>) -> impl Iterator<Item = Tag> {
    cut(block, piece, PAGE).flat_map(move |page| {
        let first = page.start..page.end.min(page.start + TAG_BYTES);
        let last = first.end.max(block.size.saturating_sub(TAG_BYTES))..page.end;
        let last = (page.end == block.size && !last.is_empty()).then_some(last);
        [first].into_iter().chain(last).map(move |span| Tag::new(block, span))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UsmPtr;

    fn spans(address: usize, size: usize, pages: usize) -> Vec<(usize, usize)> {
        let block = Block { ptr: UsmPtr::from_address(address), size, id: 1, line: 2 };
        let all = pieces(&block, pages).flat_map(|piece| tags(&block, piece));
        all.map(|tag| (tag.offset, tag.len)).collect()
    }

    #[test]
    fn tags_cover_each_page_and_both_ends_once() {
        assert_eq!(spans(512, 3, 1), [(0, 3)]);
        assert_eq!(spans(512, 11, 1), [(0, 8), (8, 3)]);
        assert_eq!(spans(4094, 5, 1), [(0, 2), (2, 3)]);
        for pages in [1, 2, 1024] {
            assert_eq!(spans(512, 8192, pages), [(0, 8), (3584, 8), (7680, 8), (8184, 8)]);
        }
        assert_eq!(spans(usize::MAX - 4095, 4096, 1024), [(0, 8), (4088, 8)]);
    }
}
