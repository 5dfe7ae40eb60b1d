//! The parts of holes that queued work may still use.
//!
//! A block that is freed on a stream becomes a hole at once, and merges with its neighbours. Its range
//! is noted here. To its own stream it is then free memory, and other requests go around it.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::util::Headroom;

/// A stream's work up to the end of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Work {
    pub(crate) stream: usize,
    pub(crate) batch: u64,
}

/// The work that a request is ordered after.
#[derive(Clone, Copy)]
pub(super) struct Order<'a> {
    /// All of this stream's, unless it is 0.
    pub(super) stream: usize,
    pub(super) after: &'a [Work],
}

impl Order<'_> {
    fn follows(self, work: Work) -> bool {
        work.stream == self.stream
            || self.after.iter().any(|it| it.stream == work.stream && it.batch >= work.batch)
    }
}

/// A region's key and an address in it, since no range goes on from one region into the next.
pub(super) type Position = (usize, usize);

#[derive(Default)]
pub(super) struct PendingRanges {
    /// The end and the work of each range. Ranges do not overlap.
    by_start: BTreeMap<Position, (usize, Work)>,
    by_work: BTreeSet<(Work, Position)>,
    pub(super) bytes: usize,
}

impl PendingRanges {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Whether a request may use all of them.
    #[inline]
    pub(super) fn are_all_before(&self, order: Order<'_>) -> bool {
        self.is_empty()
            || [self.by_work.first(), self.by_work.last()]
                .iter()
                .flatten()
                .all(|it| it.0.stream == order.stream)
    }

    /// Adds a range that overlaps none, and merges it with neighbours that wait for the same work.
    pub(super) fn insert(&mut self, region: usize, mut range: Range<usize>, work: Work) {
        Headroom::insist(0);
        let below = self.overlapping(region, range.start.saturating_sub(1)..range.start).next();
        if let Some((below, _)) = below.filter(|it| it.1 == work) {
            range.start = self.remove((region, below.start)).start;
        }
        if self.by_start.get(&(region, range.end)).is_some_and(|it| it.1 == work) {
            range.end = self.remove((region, range.end)).end;
        }
        self.add(region, range, work);
    }

    /// Takes out whatever lies in `range`, and shows `visit` each such part.
    pub(super) fn take(
        &mut self,
        region: usize,
        range: &Range<usize>,
        mut visit: impl FnMut(Range<usize>),
    ) {
        while let Some((whole, work)) = { self.overlapping(region, range.clone()).next() } {
            self.remove((region, whole.start));
            self.add(region, whole.start..range.start, work);
            self.add(region, range.end..whole.end, work);
            visit(whole.start.max(range.start)..whole.end.min(range.end));
        }
    }

    /// Takes out a range whose work is over once `done` is.
    pub(super) fn pop_finished(&mut self, done: Work) -> Option<(usize, Range<usize>)> {
        let (_, position) = self.of(done.stream).next().filter(|(work, _)| *work <= done)?;
        Some((position.0, self.remove(position)))
    }

    /// A stream's ranges, oldest first.
    pub(super) fn of(&self, stream: usize) -> impl DoubleEndedIterator<Item = (Work, Position)> {
        let edge = |batch, position| (Work { stream, batch }, (position, position));
        self.by_work.range(edge(0, 0)..=edge(u64::MAX, usize::MAX)).copied()
    }

    pub(super) fn bytes_of(&self, stream: usize) -> usize {
        self.of(stream).filter_map(|(_, at)| Some(self.by_start.get(&at)?.0 - at.1)).sum()
    }

    /// The ranges that overlap `range`, from the highest down.
    pub(super) fn overlapping(
        &self,
        region: usize,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Work)> {
        let below = self.by_start.range(..(region, range.end)).rev();
        let inside =
            below.take_while(move |(start, (end, _))| start.0 == region && *end > range.start);
        inside.map(|(start, &(end, work))| (start.1..end, work))
    }

    /// The longest parts of `range` that a request may use, from the highest down. Some are empty.
    pub(super) fn usable(
        &self,
        region: usize,
        range: Range<usize>,
        order: Order<'_>,
    ) -> impl Iterator<Item = Range<usize>> {
        let Range { start, mut end } = range;
        let blocked =
            self.overlapping(region, range).filter(move |(_, work)| !order.follows(*work));
        blocked.map(|(range, _)| range).chain(std::iter::once(start..start)).map(move |blocked| {
            let top = std::mem::replace(&mut end, blocked.start.max(start));
            blocked.end.min(top)..top
        })
    }

    fn add(&mut self, region: usize, range: Range<usize>, work: Work) {
        if !range.is_empty() {
            self.bytes += range.len();
            self.by_start.insert((region, range.start), (range.end, work));
            self.by_work.insert((work, (region, range.start)));
        }
    }

    fn remove(&mut self, position: Position) -> Range<usize> {
        let Some((end, work)) = self.by_start.remove(&position) else {
            return position.1..position.1;
        };
        self.by_work.remove(&(work, position));
        self.bytes -= end - position.1;
        position.1..end
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // A B-tree's nodes are at least half full.
        self.by_start.len()
            * 2
            * (size_of::<(Position, usize, Work)>() + size_of::<(Work, Position)>())
    }
}
