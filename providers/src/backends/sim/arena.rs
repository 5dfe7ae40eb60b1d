//! Addresses for allocations, cut from a few large mappings.

use std::collections::{BTreeMap, BTreeSet};

use super::refusal::{Checked, Refusal};
use crate::backends::os::{self, PageKind};
use crate::traits::ErrorKind;

const MIN_CHUNK: usize = 256 << 20;
const MAX_CHUNK: usize = 16 << 30;

enum Source {
    Os(PageKind),
    /// Everything from this address up, with no mapping behind it.
    Above(usize),
}

/// A best-fit allocator of addresses.
pub(super) struct Arena {
    source: Source,
    mappings: BTreeMap<usize, usize>,
    next_chunk: usize,
    free_by_address: BTreeMap<usize, usize>,
    free_by_len: BTreeSet<(usize, usize)>,
    taken: usize,
}

impl Arena {
    pub(super) fn mapped(pages: PageKind) -> Self {
        Self::new(Source::Os(pages))
    }

    pub(super) fn above(base: usize) -> Self {
        let mut arena = Self::new(Source::Above(base));
        arena.add_free(base, usize::MAX - base);
        arena
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            mappings: BTreeMap::new(),
            next_chunk: MIN_CHUNK,
            free_by_address: BTreeMap::new(),
            free_by_len: BTreeSet::new(),
            taken: 0,
        }
    }

    /// Whether `address` is the arena's, taken or not.
    pub(super) fn contains(&self, address: usize) -> bool {
        match self.source {
            Source::Above(base) => address >= base,
            Source::Os(_) => {
                let last = self.mappings.range(..=address).next_back();
                last.is_some_and(|(start, len)| address - start < *len)
            }
        }
    }

    /// Takes `len` addresses, from an odd multiple of `align`.
    pub(super) fn take(&mut self, len: usize, align: usize) -> Checked<usize> {
        let roomy = len.saturating_add(2 * align);
        let fit = |arena: &Self, at_least| {
            let &(free_len, start) = arena.free_by_len.range((at_least, 0)..).next()?;
            let skip = align.wrapping_sub(start) % (2 * align);
            (skip <= free_len - len).then_some((start, free_len, skip))
        };
        let mut found = [len, roomy - align, roomy].into_iter().find_map(|len| fit(self, len));
        if found.is_none() {
            self.grow(roomy)?;
            found = fit(self, roomy);
        }
        let (start, free_len, skip) = found.ok_or_else(|| {
            Refusal::new(ErrorKind::OutOfMemory, format!("no {len} addresses are left"))
        })?;
        self.remove_free(start, free_len);
        self.add_free(start, skip);
        self.add_free(start + skip + len, free_len - skip - len);
        self.taken += len;
        Ok(start + skip)
    }

    /// Gives back any run of addresses from [`take`](Self::take).
    pub(super) fn give_back(&mut self, address: usize, len: usize) {
        self.taken -= len;
        self.add_free(address, len);
    }

    /// Like [`take`](Self::take), for ranges so large that the process needs them back afterwards.
    pub(super) fn reserve(&mut self, len: usize, align: usize) -> Checked<usize> {
        let Source::Os(pages) = self.source else { return self.take(len, align) };
        let address = os::map(len, align, pages)?;
        self.mappings.insert(address, len);
        self.taken += len;
        Ok(address)
    }

    /// Gives back exactly one range from [`reserve`](Self::reserve).
    pub(super) fn unreserve(&mut self, address: usize, len: usize) -> Checked<()> {
        if self.mappings.get(&address) != Some(&len) {
            self.give_back(address, len);
            return Ok(());
        }
        // SAFETY: the mapping is the arena's, and its user has given it back.
        unsafe { os::unmap(address, len) }?;
        self.mappings.remove(&address);
        self.taken -= len;
        Ok(())
    }

    fn grow(&mut self, at_least: usize) -> Checked<()> {
        if let Source::Os(pages) = self.source {
            let len = at_least.checked_next_multiple_of(self.next_chunk).unwrap_or(at_least);
            let address = os::map(len, 1, pages)?;
            self.mappings.insert(address, len);
            self.add_free(address, len);
            self.next_chunk = MAX_CHUNK.min(2 * self.next_chunk);
        }
        Ok(())
    }

    fn add_free(&mut self, mut address: usize, mut len: usize) {
        if len == 0 {
            return;
        }
        if let Some(&after) = self.free_by_address.get(&(address + len)) {
            self.remove_free(address + len, after);
            len += after;
        }
        if let Some((&start, &before)) = self.free_by_address.range(..address).next_back()
            && start + before == address
        {
            self.remove_free(start, before);
            (address, len) = (start, before + len);
        }
        self.free_by_address.insert(address, len);
        self.free_by_len.insert((len, address));
    }

    fn remove_free(&mut self, address: usize, len: usize) {
        self.free_by_address.remove(&address);
        self.free_by_len.remove(&(len, address));
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // An allocation that was never freed stays valid.
        if self.taken == 0 {
            for (&address, &len) in &self.mappings {
                // SAFETY: the mapping is the arena's, and all of it has been given back.
                let _ = unsafe { os::unmap(address, len) };
            }
        }
    }
}
