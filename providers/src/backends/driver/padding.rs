//! Alignments that a driver does not give.

use crate::traits::{
    Allocation, ErrorKind, Leftover, ProviderError, ProviderInfo, Result, check_request,
};

/// Validates a request and allocates it at any alignment. The driver's own pointer, which is the
/// one to free, goes in [`Allocation::handle`].
///
/// `alloc` takes a length and an alignment of at most `info.max_alignment`. Larger alignments are
/// padded, and so is one that the driver accepts and then ignores.
pub(crate) fn alloc_aligned(
    info: &ProviderInfo,
    size: usize,
    align: usize,
    mut alloc: impl FnMut(usize, usize) -> Result<usize>,
    free: impl Fn(usize) -> Result<()> + Send + 'static,
) -> Result<Allocation> {
    let (len, align) = check_request(info, size, align)?;
    let mut alloc = |len, align| match alloc(len, align)? {
        0 => Err(ProviderError::new(ErrorKind::Driver, "the driver allocated a null pointer")),
        base => Ok(base),
    };
    if align <= info.max_alignment {
        let base = alloc(len, align)?;
        if base.is_multiple_of(align) {
            return Ok(Allocation { address: base, len, handle: base });
        }
        if let Err(error) = free(base) {
            return Err(error.with_leftover(Leftover::new(move || free(base))));
        }
    }
    // `check_request` has seen to it that the sum fits.
    let base = alloc(len + align, info.alignment)?;
    Ok(Allocation { address: base.next_multiple_of(align), len, handle: base })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::traits::MemoryKind;

    /// Allocates on a driver that always answers `base`. Also returns its calls.
    fn alloc_at(base: usize, align: usize) -> (Allocation, Vec<(usize, usize)>, Option<usize>) {
        let mut info = ProviderInfo::new("test", MemoryKind::Device, 128);
        info.max_alignment = 4096;
        let (mut requests, (sender, freed)) = (Vec::new(), mpsc::channel());
        let alloc = |len, align| {
            requests.push((len, align));
            Ok(base)
        };
        let free = move |base| {
            sender.send(base).unwrap();
            Ok(())
        };
        (alloc_aligned(&info, 100, align, alloc, free).unwrap(), requests, freed.try_recv().ok())
    }

    #[test]
    fn an_alignment_that_the_driver_gives_is_not_padded() {
        let block = Allocation { address: 4096, len: 128, handle: 4096 };
        assert_eq!(alloc_at(4096, 4096), (block, vec![(128, 4096)], None));
    }

    #[test]
    fn a_larger_alignment_is_padded() {
        let block = Allocation { address: 8192, len: 128, handle: 128 };
        assert_eq!(alloc_at(128, 8192), (block, vec![(128 + 8192, 128)], None));
    }

    #[test]
    fn an_ignored_alignment_is_freed_and_padded() {
        let block = Allocation { address: 1024, len: 128, handle: 128 };
        assert_eq!(alloc_at(128, 1024), (block, vec![(128, 1024), (128 + 1024, 128)], Some(128)));
    }

    #[test]
    fn a_free_that_fails_is_tried_again_until_it_succeeds_and_no_more() {
        let info = ProviderInfo::new("test", MemoryKind::Device, 128);
        let refused = |outcomes: &[bool]| {
            let (sender, left) = mpsc::channel();
            outcomes.iter().for_each(|succeeds| sender.send(*succeeds).unwrap());
            let (calls, count) = mpsc::channel();
            let free = move |base| {
                calls.send(base).unwrap();
                let busy = || ProviderError::new(ErrorKind::Driver, "busy");
                left.try_recv().unwrap().then_some(()).ok_or_else(busy)
            };
            (alloc_aligned(&info, 100, 128, |_, _| Ok(64), free).unwrap_err(), count)
        };
        let (mut error, calls) = refused(&[false, false, true]);
        let leftover = error.take_leftover().unwrap();
        assert_eq!([0; 3].map(|_| leftover.free().is_ok()), [false, true, true]);
        drop(leftover);
        assert_eq!(Vec::from_iter(calls), [64; 3]);

        let (error, calls) = refused(&[false, true]);
        drop(error);
        assert_eq!(Vec::from_iter(calls), [64; 2]);
    }
}
