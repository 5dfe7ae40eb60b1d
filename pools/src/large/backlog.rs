//! Each stream's pending nodes, by length for reuse and by batch for completion.

#![forbid(unsafe_code)]

use std::iter::successors;

use slab::Slab;

use super::NodeKey;
use crate::util::{Ladder, Linked, Links, Lists};

/// Lengths in a bin differ by at most a 16th.
const BINS: Ladder = Ladder::new(512, 4);
const NONE: u32 = u32::MAX;

/// Names a node's entry for as long as the node is pending, and keeps its length.
pub(super) type EntryKey = u32;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) node: NodeKey,
    pub(super) len: usize,
    pub(super) lane: usize,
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

struct Lane {
    bins: Lists,
    oldest: EntryKey,
    newest: EntryKey,
}

#[derive(Default)]
pub(super) struct Backlog {
    entries: Slab<Entry>,
    lanes: Vec<Lane>,
    pub(super) bytes: usize,
}

impl Backlog {
    #[inline]
    pub(super) fn get(&self, key: EntryKey) -> Option<&Entry> {
        self.entries.get(key as usize)
    }

    /// Adds a node. No batch of its stream's other nodes is later.
    #[inline]
    pub(super) fn push(&mut self, node: NodeKey, len: usize, lane: usize, batch: u64) -> EntryKey {
        if lane >= self.lanes.len() {
            let empty = || Lane { bins: Lists::default(), oldest: NONE, newest: NONE };
            self.lanes.resize_with(lane + 1, empty);
        }
        let older = self.lanes[lane].newest;
        self.link(Entry { node, len, lane, batch, links: Links::UNLINKED, older, newer: NONE })
    }

    /// Adds a part of the node of `whole`, with the same place among the batches.
    #[inline]
    pub(super) fn add_part(&mut self, whole: EntryKey, node: NodeKey, len: usize) -> EntryKey {
        self.link(Entry { node, len, older: whole, ..self.entries[whole as usize] })
    }

    #[inline]
    pub(super) fn remove(&mut self, key: EntryKey) {
        let Entry { len, lane, older, newer, .. } = self.entries[key as usize];
        self.lanes[lane].bins.unlink(&mut self.entries, key as usize);
        self.entries.remove(key as usize);
        self.join(lane, older, newer);
        self.bytes -= len;
    }

    /// One more than the highest lane so far.
    /// Gives back the host memory of a lane that is empty, since its stream may never return.
    pub(super) fn shrink(&mut self, lane: usize) {
        if let Some(lane) = self.lanes.get_mut(lane).filter(|lane| lane.oldest == NONE) {
            lane.bins = Lists::default();
        }
    }

    pub(super) fn lanes(&self) -> usize {
        self.lanes.len()
    }

    pub(super) fn oldest(&self, lane: usize) -> Option<&Entry> {
        self.get(self.lanes.get(lane)?.oldest)
    }

    pub(super) fn newest_first(&self, lane: usize) -> impl Iterator<Item = &Entry> {
        let newest = self.lanes.get(lane).and_then(|lane| self.get(lane.newest));
        successors(newest, |entry| self.get(entry.older))
    }

    /// What `choose` makes of the first bin that it accepts, from that of `len` up.
    #[inline]
    pub(super) fn search<T>(
        &self,
        lane: usize,
        len: usize,
        choose: impl Fn(Bin<'_>) -> Option<T>,
    ) -> Option<T> {
        let (bins, mut bin) = (&self.lanes.get(lane)?.bins, BINS.rung(len));
        loop {
            bin = bins.next_occupied(bin)?;
            if let Some(found) = choose(Bin { entries: &self.entries, next: bins.head(bin) }) {
                return Some(found);
            }
            bin += 1;
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let lanes = self.lanes.iter().map(|lane| size_of::<Lane>() + lane.bins.heap_bytes());
        self.entries.capacity() * size_of::<Entry>() + lanes.sum::<usize>()
    }

    #[inline]
    fn link(&mut self, entry: Entry) -> EntryKey {
        let key = self.entries.insert(entry);
        self.lanes[entry.lane].bins.push(&mut self.entries, BINS.rung(entry.len), key);
        self.join(entry.lane, entry.older, key as EntryKey);
        self.join(entry.lane, key as EntryKey, entry.newer);
        self.bytes += entry.len;
        key as EntryKey
    }

    #[inline]
    fn join(&mut self, lane: usize, older: EntryKey, newer: EntryKey) {
        match self.entries.get_mut(older as usize) {
            Some(entry) => entry.newer = newer,
            None => self.lanes[lane].oldest = newer,
        }
        match self.entries.get_mut(newer as usize) {
            Some(entry) => entry.older = older,
            None => self.lanes[lane].newest = older,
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
