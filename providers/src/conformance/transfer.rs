//! Blocking copies and fills, each against a model in host memory.

use super::subject::{Subject, compare, noise};
use super::tally::{Step, expect_invalid, offered};

/// Odd, and longer than a staging buffer.
const LARGE: usize = (1 << 20) + 4099;
pub(super) const SMALL: usize = 16 << 10;

/// Offsets and lengths that fit in `len` bytes: whole, empty, odd, across a page, and at the end.
fn parts(len: usize) -> impl Iterator<Item = (usize, usize)> {
    let last = len.saturating_sub(1);
    [(1, 1), (0, 0), (3, 61), (256, 512), (4093, 4103), (last, 1), (5, last / 2), (0, len)]
        .into_iter()
        .filter(move |(offset, part_len)| offset + part_len <= len)
}

pub(super) fn write_and_read(subject: &Subject<'_>) -> Step {
    let transfer = offered(subject.provider.transfer())?;
    let (span, mut model) = subject.alloc_noise(LARGE, 0)?;
    for (seed, (offset, len)) in (1..).zip(parts(span.len)) {
        let bytes = noise(seed, len);
        let mut found = vec![0; len];
        // SAFETY: the part lies inside the span.
        unsafe {
            transfer.write(span.address + offset, &bytes)?;
            transfer.read(&mut found, span.address + offset)?;
        }
        compare(&found, &bytes, &format!("on reading {len} bytes at offset {offset}"))?;
        model[offset..offset + len].copy_from_slice(&bytes);
        subject.expect(span, &model, &format!("after writing {len} bytes at offset {offset}"))?;
    }
    Ok(())
}

/// Copies from one allocation to another, asking each side's provider in turn.
pub(super) fn copy_between(from: &Subject<'_>, to: &Subject<'_>) -> Step {
    let sides = [offered(from.provider.transfer())?, offered(to.provider.transfer())?];
    let (src, source) = from.alloc_noise(LARGE, 1)?;
    let (dst, mut model) = to.alloc_noise(LARGE, 2)?;
    let common = src.len.min(dst.len);
    for (transfer, (offset, len)) in sides.iter().cycle().zip(parts(common)) {
        let src_offset = common - len - offset;
        // SAFETY: the parts lie inside two different spans.
        unsafe { transfer.copy(dst.address + offset, src.address + src_offset, len) }?;
        model[offset..offset + len].copy_from_slice(&source[src_offset..src_offset + len]);
        let when = format!("after copying {len} bytes from offset {src_offset} to {offset}");
        to.expect(dst, &model, &when)?;
    }
    from.expect(src, &source, "in the source of a copy")?;

    let third = common / 3;
    // SAFETY: the parts lie inside the span, apart from each other.
    unsafe { sides[1].copy(dst.address + common - third, dst.address, third) }?;
    model.copy_within(..third, common - third);
    to.expect(dst, &model, "after a copy inside one allocation")
}

/// Offsets, lengths and patterns that fit in `len` bytes.
pub(super) fn fills(len: usize) -> impl Iterator<Item = (usize, usize, Vec<u8>)> {
    let shapes = [1, 2, 3, 4, 7, 8, 16, 24, 128, 256, 1001].into_iter().flat_map(|pattern_len| {
        [(0, 8), (1, 5), (258, 1), (4096, 0)].map(|(offset, count)| (offset, count, pattern_len))
    });
    (1..)
        .zip(shapes)
        .map(|(seed, (offset, count, period))| (offset, count * period, noise(seed, period)))
        .filter(move |(offset, fill_len, _)| offset + fill_len <= len)
}

pub(super) fn fill_model(model: &mut [u8], pattern: &[u8]) {
    model.iter_mut().zip(pattern.iter().cycle()).for_each(|(byte, value)| *byte = *value);
}

pub(super) fn fill(subject: &Subject<'_>) -> Step {
    let transfer = offered(subject.provider.transfer())?;
    let (span, mut model) = subject.alloc_noise(LARGE, 0)?;
    let long = [vec![0], vec![1, 2, 3], vec![4, 5, 6, 7]].map(|pattern| {
        let offset = pattern.len() % 2;
        (offset, span.len.saturating_sub(offset) / pattern.len() * pattern.len(), pattern)
    });
    for (offset, len, pattern) in fills(span.len).chain(long) {
        // SAFETY: the part lies inside the span.
        unsafe { transfer.fill(span.address + offset, len, &pattern) }?;
        fill_model(&mut model[offset..offset + len], &pattern);
        let period = pattern.len();
        let when =
            format!("after filling {len} bytes at offset {offset} with a pattern of {period}");
        let near = span.part(0, offset + len + SMALL);
        subject.expect(near, &model[..near.len], &when)?;
    }
    for (what, pattern) in [("an empty pattern", &[][..]), ("a pattern cut short", &[1, 2])] {
        // SAFETY: an allocation has at least one byte.
        expect_invalid(what, unsafe { transfer.fill(span.address, 1, pattern) })?;
    }
    subject.expect(span, &model, "after refused fills")
}
