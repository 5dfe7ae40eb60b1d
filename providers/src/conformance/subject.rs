//! A provider under test, with what has been taken from it.

use std::cell::RefCell;

use super::tally::{Step, Stop, Tally, ensure};
use crate::backends::cpu_transfer::CpuTransfer;
use crate::traits::{
    AddressSpace, Allocation, ErrorKind, MemoryProvider, ProviderInfo, Result, Transfer,
};

pub(super) struct Subject<'a> {
    pub(super) provider: &'a dyn MemoryProvider,
    pub(super) info: ProviderInfo,
    /// Freed after a step and not on drop, where a provider's second panic would abort.
    live: RefCell<Vec<Allocation>>,
    unsupported: RefCell<Vec<(String, String)>>,
}

/// A range that stays live, and unused by anything else, for as long as the suite accesses it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) address: usize,
    pub(super) len: usize,
}

impl From<Allocation> for Span {
    fn from(Allocation { address, len, .. }: Allocation) -> Self {
        Self { address, len }
    }
}

impl Span {
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { address: self.address + offset, len: len.min(self.len - offset) }
    }
}

/// Bytes that differ by seed and do not repeat, so that a misplaced copy shows.
pub(super) fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut state = (seed as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    (0..len).map(|_| next()).collect()
}

pub(super) fn compare(found: &[u8], expected: &[u8], when: &str) -> Step {
    if found != expected {
        for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
            ensure!(found == expected, "byte {at} is {found:#04x}, not {expected:#04x}, {when}");
        }
    }
    Ok(())
}

impl<'a> Subject<'a> {
    pub(super) fn new(provider: &'a dyn MemoryProvider) -> Self {
        let info = provider.info().clone();
        Self { provider, info, live: RefCell::default(), unsupported: RefCell::default() }
    }

    pub(super) fn label(&self) -> &'static str {
        super::kind_name(self.info.kind)
    }

    pub(super) fn run(&self, tally: &mut Tally, step: fn(&Self) -> Step) {
        tally.run(self.label(), &[self], || step(self));
    }

    /// Allocates, and checks what came back before anything touches it.
    pub(super) fn alloc(&self, size: usize, align: usize) -> Step<Allocation> {
        self.accept(self.provider.alloc(size, align)?, size, align)
    }

    /// Takes charge of the result of asking for `size` and `align`.
    pub(super) fn accept(&self, block: Allocation, size: usize, align: usize) -> Step<Allocation> {
        let Allocation { address, len, .. } = block;
        let Some(end) = address.checked_add(len).filter(|_| address != 0) else {
            return Err(Stop::Fail(format!("{len} bytes at {address:#x} are not a valid range")));
        };
        let overlaps = |live: &Allocation| live.address < end && address < live.address + live.len;
        let is_apart = !self.live.borrow().iter().any(overlaps);
        ensure!(is_apart, "{len} bytes at {address:#x} overlap a live allocation");
        self.live.borrow_mut().push(block);
        ensure!(len >= size, "asked for {size} bytes and got {len}");
        let align = align.max(self.info.alignment);
        ensure!(address.is_multiple_of(align), "{address:#x} is not aligned to {align}");
        Ok(block)
    }

    /// Allocates `len` bytes, or as many as the provider allows, and returns them with the noise
    /// that they now hold.
    pub(super) fn alloc_noise(&self, len: usize, seed: usize) -> Step<(Span, Vec<u8>)> {
        let len = len.min(self.info.max_allocation);
        let span = Span::from(self.alloc(len, 0)?).part(0, len);
        Ok((span, self.scribble(span, seed)?))
    }

    /// Stops tracking an allocation that no longer exists.
    pub(super) fn forget(&self, block: Allocation) {
        self.live.borrow_mut().retain(|live| *live != block);
    }

    /// Leaks all allocations, because queued work may still use them.
    pub(super) fn abandon_all(&self) {
        self.live.take();
    }

    pub(super) fn free(&self, block: Allocation) -> Step {
        self.forget(block);
        // SAFETY: the block was tracked, so it is live, and the suite is done with it.
        unsafe { self.provider.free(block) }.map_err(|error| Stop::Fail(format!("free: {error}")))
    }

    pub(super) fn free_all(&self) -> Step {
        let results: Vec<_> = self.live.take().into_iter().map(|block| self.free(block)).collect();
        results.into_iter().collect()
    }

    /// Lets a step go on without a `part` that the driver does not support.
    pub(super) fn optional<T>(&self, part: &str, result: Result<T>) -> Step<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.unsupported.borrow_mut().push((part.to_owned(), error.to_string()));
                Ok(None)
            }
            result => Ok(Some(result?)),
        }
    }

    pub(super) fn take_unsupported(&self) -> Vec<(String, String)> {
        self.unsupported.take()
    }

    /// The CPU's own view, if it can reach the memory.
    pub(super) fn cpu(&self) -> Option<&dyn Transfer> {
        (self.info.address_space == AddressSpace::Host).then_some(&CpuTransfer)
    }

    /// Every way to reach the bytes.
    fn views(&self) -> impl Iterator<Item = &dyn Transfer> {
        self.cpu().into_iter().chain(self.provider.transfer())
    }

    /// Writes noise, if there is a way to, and returns it.
    pub(super) fn scribble(&self, span: Span, seed: usize) -> Step<Vec<u8>> {
        let bytes = noise(seed, span.len);
        if let Some(view) = self.views().next() {
            // SAFETY: a span is live and the suite's alone.
            unsafe { view.write(span.address, &bytes) }?;
        }
        Ok(bytes)
    }

    /// Fails unless every view of `span` shows `expected`.
    pub(super) fn expect(&self, span: Span, expected: &[u8], when: &str) -> Step {
        self.views().try_for_each(|view| {
            let mut found = vec![0; span.len];
            // SAFETY: a span is live and the suite's alone.
            unsafe { view.read(&mut found, span.address) }?;
            compare(&found, expected, when)
        })
    }
}
