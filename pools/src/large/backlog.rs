//! Each stream's pending nodes, by length for reuse and by batch for completion.

#![forbid(unsafe_code)]

use std::iter::successors;

use slab::Slab;

use super::NodeKey;
use crate::util::{Headroom, Linked, Links, Lists, LogBins};

/// Lengths in a bin differ by at most a 16th.
const BINS: LogBins = LogBins::new(512, 4);
const NONE: u32 = u32::MAX;

/// Names a node's entry for as long as the node is pending, and keeps its length.
pub(super) type EntryKey = u32;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) node: NodeKey,
    pub(super) len: usize,
    pub(super) list: usize,
    pub(super) batch: u64,
    links: Links,
    older: EntryKey,
    newer: EntryKey,
}

impl Linked for Entry {
    #[inline]
    fn links(&self) -> Links {
        self.links
    }

    #[inline]
    fn links_mut(&mut self) -> &mut Links {
        &mut self.links
    }
}

struct List {
    bins: Lists,
    oldest: EntryKey,
    newest: EntryKey,
}

#[derive(Default)]
pub(super) struct Backlog {
    entries: Slab<Entry>,
    lists: Vec<List>,
    pub(super) bytes: usize,
}

impl Backlog {
    #[inline]
    pub(super) fn get(&self, key: EntryKey) -> Option<&Entry> {
        self.entries.get(key as usize)
    }

    /// Adds a node. No batch of its stream's other nodes is later.
    #[inline]
    pub(super) fn push(&mut self, node: NodeKey, len: usize, list: usize, batch: u64) -> EntryKey {
        if list >= self.lists.len() {
            Headroom::insist(2 * list * size_of::<List>());
            let empty = || List { bins: Lists::default(), oldest: NONE, newest: NONE };
            self.lists.resize_with(list + 1, empty);
        }
        let older = self.lists[list].newest;
        self.link(Entry { node, len, list, batch, links: Links::UNLINKED, older, newer: NONE })
    }

    /// Adds a part of the node of `whole`, with the same place among the batches.
    #[inline]
    pub(super) fn add_part(&mut self, whole: EntryKey, node: NodeKey, len: usize) -> EntryKey {
        self.link(Entry { node, len, older: whole, ..self.entries[whole as usize] })
    }

    #[inline]
    pub(super) fn remove(&mut self, key: EntryKey) {
        let Entry { len, list, older, newer, .. } = self.entries[key as usize];
        self.lists[list].bins.unlink(&mut self.entries, key as usize);
        self.entries.remove(key as usize);
        self.join(list, older, newer);
        self.bytes -= len;
    }

    /// Gives back the host memory of a list that is empty, since its stream may never return.
    pub(super) fn shrink(&mut self, list: usize) {
        if let Some(list) = self.lists.get_mut(list).filter(|list| list.oldest == NONE) {
            list.bins = Lists::default();
        }
    }

    pub(super) fn oldest(&self, list: usize) -> Option<&Entry> {
        self.get(self.lists.get(list)?.oldest)
    }

    pub(super) fn newest_first(&self, list: usize) -> impl Iterator<Item = &Entry> {
        let newest = self.lists.get(list).and_then(|list| self.get(list.newest));
        successors(newest, |entry| self.get(entry.older))
    }

    /// What `choose` makes of the first bin that it accepts, from that of `len` up.
    #[inline]
    pub(super) fn search<T>(
        &self,
        list: usize,
        len: usize,
        choose: impl Fn(Bin<'_>) -> Option<T>,
    ) -> Option<T> {
        let (bins, mut bin) = (&self.lists.get(list)?.bins, BINS.bin(len));
        loop {
            bin = bins.next_occupied(bin)?;
            if let Some(found) = choose(Bin { entries: &self.entries, next: bins.head(bin) }) {
                return Some(found);
            }
            bin += 1;
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let lists = self.lists.iter().map(|list| size_of::<List>() + list.bins.heap_bytes());
        self.entries.capacity() * size_of::<Entry>() + lists.sum::<usize>()
    }

    #[inline]
    fn link(&mut self, entry: Entry) -> EntryKey {
        if self.entries.len() == self.entries.capacity() {
            Headroom::insist(2 * self.entries.len() * size_of::<Entry>());
        }
        let key = self.entries.insert(entry);
        self.lists[entry.list].bins.push(&mut self.entries, BINS.bin(entry.len), key);
        self.join(entry.list, entry.older, key as EntryKey);
        self.join(entry.list, key as EntryKey, entry.newer);
        self.bytes += entry.len;
        key as EntryKey
    }

    #[inline]
    fn join(&mut self, list: usize, older: EntryKey, newer: EntryKey) {
        match self.entries.get_mut(older as usize) {
            Some(entry) => entry.newer = newer,
            None => self.lists[list].oldest = newer,
        }
        match self.entries.get_mut(newer as usize) {
            Some(entry) => entry.older = older,
            None => self.lists[list].newest = older,
        }
    }
}

/// The entries of about one length, the last added first.
pub(super) struct Bin<'a> {
    entries: &'a Slab<Entry>,
    next: Option<usize>,
}

impl<'a> Iterator for Bin<'a> {
    type Item = &'a Entry;

    #[inline]
    fn next(&mut self) -> Option<&'a Entry> {
        let entry = &self.entries[self.next?];
        self.next = entry.links.next();
        Some(entry)
    }
}
