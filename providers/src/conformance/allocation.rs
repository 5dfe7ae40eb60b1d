//! Allocating and freeing.

use super::subject::{Span, Subject};
use super::tally::{Step, ensure, expect_invalid};
use crate::traits::ProviderInfo;

const LARGEST_ALIGNMENT_TRIED: usize = 2 << 20;

pub(super) fn basics(subject: &Subject<'_>) -> Step {
    check_info(&subject.info)?;
    let sizes = [1, 1, 7, 256, 4095, 4097, 100_000, (1 << 20) + 1];
    let alloc = |size: usize, seed| -> Step<_> {
        let block = subject.alloc(size.min(subject.info.max_allocation), 0)?;
        Ok((block, subject.scribble(Span::from(block), seed)?))
    };
    let mut blocks =
        sizes.iter().zip(0..).map(|(size, seed)| alloc(*size, seed)).collect::<Step<Vec<_>>>()?;
    for (index, size) in sizes.into_iter().enumerate().step_by(2) {
        subject.free(blocks[index].0)?;
        blocks[index] = alloc(size + 1, sizes.len() + index)?;
    }

    for size in [0, usize::MAX, usize::MAX - 7] {
        expect_invalid(&format!("the size {size}"), subject.provider.alloc(size, 0))?;
    }
    ensure!(subject.provider.alloc(1 << 60, 0).is_err(), "2^60 bytes were allocated");
    alloc(1, 0)?;

    for (block, bytes) in blocks {
        subject.expect(Span::from(block), &bytes, "after other blocks came and went")?;
    }
    ensure!(*subject.provider.info() == subject.info, "the provider's info changed");
    Ok(())
}

fn check_info(info: &ProviderInfo) -> Step {
    ensure!(!info.name.is_empty(), "the name is empty");
    for (name, value) in [
        ("alignment", info.alignment),
        ("max_alignment", info.max_alignment),
        ("cache_line", info.cache_line),
        ("min_page_size", info.min_page_size),
        ("recommended_page_size", info.recommended_page_size),
    ] {
        ensure!(value.is_power_of_two(), "{name} is {value}, which is not a power of two");
    }
    ensure!(info.max_alignment >= info.alignment, "max_alignment is below alignment");
    for (name, value) in [
        ("recommended_page_size", info.recommended_page_size),
        ("max_allocation", info.max_allocation),
    ] {
        ensure!(value >= info.min_page_size, "{name} is below min_page_size");
    }
    Ok(())
}

pub(super) fn alignment(subject: &Subject<'_>) -> Step {
    subject.alloc(1, 0)?;
    for align in (0..=LARGEST_ALIGNMENT_TRIED.ilog2()).map(|shift| 1 << shift) {
        // One block could be aligned by luck.
        for size in [1, 300, 4097].map(|size| subject.info.max_allocation.min(size)) {
            match subject.provider.alloc(size, align) {
                Ok(block) => _ = subject.accept(block, size, align)?,
                Err(error) => {
                    let may_fail = align > subject.info.max_alignment;
                    ensure!(may_fail, "the alignment {align} was refused: {error}");
                }
            }
        }
        subject.free_all()?;
    }
    [3, 48, usize::MAX].into_iter().try_for_each(|align| {
        expect_invalid(&format!("the alignment {align}"), subject.provider.alloc(64, align))
    })
}
