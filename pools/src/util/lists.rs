//! Doubly linked lists threaded through numbered items.

use std::iter::successors;
use std::ops::IndexMut;

use super::{BitSet, Headroom};

const NONE: u32 = u32::MAX;

/// An item's place in a list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Links {
    list: u32,
    previous: u32,
    next: u32,
}

impl Links {
    pub(crate) const UNLINKED: Self = Self { list: NONE, previous: NONE, next: NONE };

    /// The list that the item is on.
    pub(crate) fn list(self) -> Option<usize> {
        index(self.list)
    }
}

/// An item that can be on one list at a time.
pub(crate) trait Linked {
    fn links(&self) -> Links;
    fn links_mut(&mut self) -> &mut Links;
}

/// A `Vec` or a `Slab` of such items.
pub(crate) trait Items: IndexMut<usize, Output: Linked> {}

impl<T: IndexMut<usize, Output: Linked>> Items for T {}

#[derive(Clone, Copy, Debug)]
struct Head {
    first: u32,
    len: u32,
}

/// Numbered last-in, first-out lists.
#[derive(Debug, Default)]
pub(crate) struct Lists {
    heads: Vec<Head>,
    occupied: BitSet,
}

impl Lists {
    /// Puts an unlinked item at the head of `list`.
    #[inline(always)]
    pub(crate) fn push(&mut self, items: &mut impl Items, list: usize, key: usize) {
        if list >= self.heads.len() {
            self.grow(list);
        }
        let head = &mut self.heads[list];
        let next = std::mem::replace(&mut head.first, key as u32);
        head.len += 1;
        *items[key].links_mut() = Links { list: list as u32, previous: NONE, next };
        match index(next) {
            Some(next) => items[next].links_mut().previous = key as u32,
            None => self.occupied.insert(list),
        }
    }

    #[cold]
    fn grow(&mut self, list: usize) {
        Headroom::insist(2 * list * size_of::<Head>());
        self.heads.resize(list + 1, Head { first: NONE, len: 0 });
    }

    /// Takes an item off its list, if it is on one.
    #[inline(always)]
    pub(crate) fn unlink(&mut self, items: &mut impl Items, key: usize) {
        let links = std::mem::replace(items[key].links_mut(), Links::UNLINKED);
        let Some(list) = links.list() else { return };
        let head = &mut self.heads[list];
        head.len -= 1;
        match index(links.previous) {
            Some(previous) => items[previous].links_mut().next = links.next,
            None => head.first = links.next,
        }
        match index(links.next) {
            Some(next) => items[next].links_mut().previous = links.previous,
            None if links.previous == NONE => self.occupied.remove(list),
            None => {}
        }
    }

    #[inline]
    pub(crate) fn head(&self, list: usize) -> Option<usize> {
        index(self.heads.get(list)?.first)
    }

    #[inline]
    pub(crate) fn len(&self, list: usize) -> usize {
        self.heads.get(list).map_or(0, |head| head.len as usize)
    }

    /// The first list from `list` on that has an item.
    #[inline]
    pub(crate) fn next_occupied(&self, list: usize) -> Option<usize> {
        self.occupied.next(list)
    }

    /// The keys on `list`, newest first.
    #[inline]
    pub(crate) fn keys(&self, items: &impl Items, list: usize) -> impl Iterator<Item = usize> {
        successors(self.head(list), |&key| index(items[key].links().next))
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.heads.capacity() * size_of::<Head>() + self.occupied.heap_bytes()
    }
}

#[inline]
fn index(raw: u32) -> Option<usize> {
    (raw != NONE).then_some(raw as usize)
}
