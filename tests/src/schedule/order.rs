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

/// Streams are numbered as they are added. Every use counts as a write.
#[derive(Default)]
pub(super) struct Order {
    streams: Vec<Timeline>,
    /// What the host has seen finish.
    host: Clock,
    /// The last use of each range, by its start: its end and the use. They do not overlap.
    last_uses: BTreeMap<usize, (usize, Use)>,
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
        self.last_uses.insert(range.start, (range.end, this));
    }

    /// Cuts `range` out of the last uses, and returns those that it touched.
    fn take_last_uses(&mut self, range: &Range<usize>) -> Vec<Use> {
        let mut touched = Vec::new();
        while let Some((&start, &(end, last))) = self.last_uses.range(..range.end).next_back()
            && end > range.start
        {
            self.last_uses.remove(&start);
            if start < range.start {
                self.last_uses.insert(start, (range.start, last));
            }
            if end > range.end {
                self.last_uses.insert(range.end, (end, last));
            }
            touched.push(last);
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
}
