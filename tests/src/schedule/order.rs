//! Happens-before by vector clocks. It knows only what was asked of the driver, and no pool.

use std::collections::BTreeMap;
use std::ops::Range;

use usmpool::StreamOrder;

/// For each stream, how many of its uses have finished at some point. A prefix is enough for an
/// out-of-order stream too, since an event covers all that was queued before it.
#[derive(Clone, Default)]
pub(super) struct Clock(BTreeMap<usize, u64>);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&stream, &count) in &other.0 {
            let known = self.0.entry(stream).or_default();
            *known = count.max(*known);
        }
    }

    fn covers(&self, earlier: Use) -> bool {
        self.0.get(&earlier.stream).is_some_and(|&count| count >= earlier.number)
    }
}

#[derive(Clone, Copy, Debug)]
struct Use {
    stream: usize,
    number: u64,
}

struct Timeline {
    order: StreamOrder,
    device: usize,
    /// What has finished when all that is queued has.
    queued: Clock,
    /// What has finished before the next use starts.
    before_next: Clock,
}

/// A granule's number, or 0 for memory in none; and offsets in it, or addresses.
type Bytes = (usize, Range<usize>);

struct Mapping {
    len: usize,
    granule: usize,
    /// The uses that went through these addresses.
    uses: Clock,
}

/// Streams and granules are numbered as they are added. Every use counts as a write.
#[derive(Default)]
pub(super) struct Order {
    streams: Vec<Timeline>,
    /// What the host has seen finish.
    host: Clock,
    /// By address.
    mappings: BTreeMap<usize, Mapping>,
    granules: usize,
    /// The last use of each range, by its granule and start: its end and the use. They do not overlap.
    last_uses: BTreeMap<(usize, usize), (usize, Use)>,
    pub(super) races: Vec<String>,
    /// Uses that followed another stream's, which the host had not seen finish.
    pub(super) handovers: usize,
}

impl Order {
    pub(super) fn add_stream(&mut self, order: StreamOrder, device: usize) -> usize {
        self.streams.push(Timeline {
            order,
            device,
            queued: Clock::default(),
            before_next: Clock::default(),
        });
        self.streams.len() - 1
    }

    pub(super) fn record(&self, stream: usize) -> Clock {
        self.streams[stream].queued.clone()
    }

    /// What has finished when all streams of the devices that are `chosen` have.
    pub(super) fn record_devices(&self, chosen: impl Fn(usize) -> bool) -> Clock {
        let mut all = Clock::default();
        self.streams.iter().filter(|it| chosen(it.device)).for_each(|it| all.join(&it.queued));
        all
    }

    pub(super) fn wait(&mut self, stream: usize, event: &Clock) {
        self.streams[stream].queued.join(event);
        self.streams[stream].before_next.join(event);
    }

    pub(super) fn host_saw(&mut self, event: &Clock) {
        self.host.join(event);
    }

    /// Maps a granule for the first time, and returns its number.
    pub(super) fn map(&mut self, address: usize, len: usize) -> usize {
        self.granules += 1;
        self.map_alias(self.granules, address, len);
        self.granules
    }

    pub(super) fn map_alias(&mut self, granule: usize, address: usize, len: usize) {
        self.mappings.insert(address, Mapping { len, granule, uses: Clock::default() });
    }

    /// Work through the granule's other mappings may go on.
    pub(super) fn unmap(&mut self, address: usize) {
        let uses = self.mappings.remove(&address).expect("it is mapped").uses.0;
        let uses = uses.into_iter().map(|(stream, number)| Use { stream, number });
        for earlier in uses.filter(|&it| !self.host.covers(it)) {
            self.races.push(format!("unmapping {address:#x} races with {earlier:?}"));
        }
    }

    /// Whether two ranges of addresses have a byte of memory in common.
    pub(super) fn share_memory(&self, first: &Range<usize>, second: &Range<usize>) -> bool {
        let second = self.bytes_of(second);
        self.bytes_of(first).iter().any(|(granule, one)| {
            second
                .iter()
                .any(|(it, other)| it == granule && one.start < other.end && other.start < one.end)
        })
    }

    /// A range lies in mappings, or outside all of them.
    fn bytes_of(&self, range: &Range<usize>) -> Vec<Bytes> {
        let below = self.mappings.range(..range.end).rev();
        let under = below.take_while(|(start, it)| *start + it.len > range.start);
        let bytes = Vec::from_iter(under.map(|(&start, it)| {
            (it.granule, range.start.saturating_sub(start)..it.len.min(range.end - start))
        }));
        if bytes.is_empty() { vec![(0, range.clone())] } else { bytes }
    }

    pub(super) fn use_on_host(&mut self, range: Range<usize>) {
        for earlier in self.take_last_uses(&range) {
            if !self.host.covers(earlier) {
                self.races.push(format!("the host races with {earlier:?} in {range:#x?}"));
            }
        }
    }

    pub(super) fn use_on(&mut self, stream: usize, range: Range<usize>) {
        let earlier_uses = self.take_last_uses(&range);
        let timeline = &mut self.streams[stream];
        let number = timeline.queued.0.entry(stream).or_default();
        *number += 1;
        let this = Use { stream, number: *number };
        for earlier in earlier_uses.into_iter().filter(|&it| !self.host.covers(it)) {
            if !timeline.before_next.covers(earlier) {
                self.races.push(format!("{this:?} races with {earlier:?} in {range:x?}"));
            }
            self.handovers += usize::from(earlier.stream != stream);
        }
        if timeline.order == StreamOrder::InOrder {
            timeline.before_next.0.insert(stream, this.number);
        }
        for (granule, bytes) in self.bytes_of(&range) {
            self.last_uses.insert((granule, bytes.start), (bytes.end, this));
        }
        let below = self.mappings.range_mut(..range.end).rev();
        for (_, mapping) in below.take_while(|(start, it)| *start + it.len > range.start) {
            mapping.uses.0.insert(stream, this.number);
        }
    }

    /// Cuts `range` out of the last uses, and returns those that it touched.
    fn take_last_uses(&mut self, range: &Range<usize>) -> Vec<Use> {
        let mut touched = Vec::new();
        for (granule, bytes) in self.bytes_of(range) {
            let uses = &mut self.last_uses;
            while let Some((&(_, start), &(end, last))) =
                uses.range((granule, 0)..(granule, bytes.end)).next_back()
                && end > bytes.start
            {
                uses.remove(&(granule, start));
                if start < bytes.start {
                    uses.insert((granule, start), (bytes.start, last));
                }
                if end > bytes.end {
                    uses.insert((granule, bytes.end), (end, last));
                }
                touched.push(last);
            }
        }
        touched
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_shared_byte_is_a_race_unless_an_event_orders_it() {
        let mut order = Order::default();
        let [a, b] =
            [StreamOrder::InOrder, StreamOrder::OutOfOrder].map(|it| order.add_stream(it, 0));
        order.use_on(a, 0..100);
        let early = order.record(a);
        order.use_on(a, 40..60);
        order.wait(b, &early);
        order.use_on(b, 0..40);
        order.use_on(b, 60..200);
        assert_eq!(order.races.len(), 0);
        order.use_on(b, 59..60);
        order.use_on(b, 0..1);
        order.use_on_host(199..300);
        assert_eq!(order.races.len(), 3);
        order.host_saw(&order.record(b));
        order.use_on(a, 0..300);
        assert_eq!(order.races.len(), 3);
    }

    #[test]
    fn uses_of_one_granule_race_through_any_mapping() {
        let mut order = Order::default();
        let [a, b] = [StreamOrder::InOrder; 2].map(|it| order.add_stream(it, 0));
        let granule = order.map(1000, 100);
        order.map(2000, 100);
        [2100, 3000].into_iter().for_each(|at| order.map_alias(granule, at, 100));
        order.use_on(a, 1050..1100);
        order.use_on(b, 2000..2150);
        order.unmap(3000);
        assert_eq!(order.races.len(), 0);
        order.use_on(b, 2150..2151);
        assert_eq!(order.races.len(), 1);
        order.unmap(2100);
        assert_eq!(order.races.len(), 2);
    }
}
