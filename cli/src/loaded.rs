//! A whole trace in memory, for replaying more than once.

use std::collections::HashMap;

use usmpool::trace::{Event, Op, TraceError};

const IS_FREE: u8 = 1;
const HAS_STREAM: u8 = 2;
const HAS_TIME: u8 = 4;
const IS_SYNCHRONIZATION: u8 = 8;

/// The events of a trace, packed into 10 to 20 bytes each. Standard input can be read only once, and
/// a file would be slow to parse for each replay.
#[derive(Default)]
pub(crate) struct LoadedTrace {
    bytes: Vec<u8>,
    /// An event for each combination of kind, device and alignment, which most events share.
    templates: Vec<Event>,
    len: u64,
    peak_live: usize,
    /// How many events it takes to reach the peak.
    peak_after: u64,
}

/// The allocations of more than half of `up_to` bytes, and at most that many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SizeBin {
    /// A power of two.
    pub(crate) up_to: usize,
    /// How many there are.
    pub(crate) allocations: u64,
    /// Their bytes that are live when the trace's live bytes peak.
    pub(crate) bytes_at_peak: usize,
}

/// The fields that are stored as the difference from the event before.
#[derive(Default)]
struct Previous {
    id: u64,
    line: u64,
    stream: u64,
    time_ns: u64,
}

impl LoadedTrace {
    /// Takes `events` up to the first error.
    pub(crate) fn load(
        events: impl IntoIterator<Item = Result<Event, TraceError>>,
    ) -> Result<Self, TraceError> {
        let (mut trace, mut previous) = (Self::default(), Previous::default());
        let (mut numbers, mut template, mut live) = (HashMap::new(), 0, 0_usize);
        let key = |event: &Event| (event.kind, event.device, event.alignment);
        for event in events {
            let event = event?;
            if trace.templates.get(template).map(key) != Some(key(&event)) {
                template = *numbers.entry(key(&event)).or_insert_with(|| {
                    trace.templates.push(event);
                    trace.templates.len() - 1
                });
            }
            trace.push(&event, template, &mut previous);
            live = bytes_after(&event, live);
            if live > trace.peak_live {
                (trace.peak_live, trace.peak_after) = (live, trace.len);
            }
        }
        Ok(trace)
    }

    /// The number of events.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The most bytes live at once, as they were asked for.
    pub(crate) fn peak_live_bytes(&self) -> usize {
        self.peak_live
    }

    /// The events, as they were loaded.
    pub(crate) fn events(&self) -> impl Iterator<Item = Event> {
        let (mut bytes, mut previous) = (self.bytes.iter(), Previous::default());
        std::iter::from_fn(move || {
            let (&flags, bytes) = (bytes.next()?, &mut bytes);
            let mut event = self.templates[take(bytes) as usize];
            event.op = match flags & (IS_FREE | IS_SYNCHRONIZATION) {
                0 => Op::Alloc,
                IS_FREE => Op::Free,
                _ => Op::Synchronize,
            };
            event.slot = take(bytes) as usize;
            event.size = take(bytes) as usize;
            event.id = take_change(bytes, &mut previous.id);
            event.line = take_change(bytes, &mut previous.line);
            event.stream =
                (flags & HAS_STREAM != 0).then(|| take_change(bytes, &mut previous.stream));
            event.time_ns =
                (flags & HAS_TIME != 0).then(|| take_change(bytes, &mut previous.time_ns));
            Some(event)
        })
    }

    /// A histogram of the sizes, from the lowest bin that has any to the highest.
    pub(crate) fn sizes(&self) -> Vec<SizeBin> {
        let bin = |power: u32| SizeBin { up_to: 1 << power, ..SizeBin::default() };
        let mut bins: Vec<_> = (0..usize::BITS).map(bin).collect();
        for (number, event) in (0..).zip(self.events()) {
            let power = event.size.checked_next_power_of_two().unwrap_or(usize::MAX).ilog2();
            let bin = &mut bins[power as usize];
            bin.allocations += u64::from(event.op == Op::Alloc);
            if number < self.peak_after {
                bin.bytes_at_peak = bytes_after(&event, bin.bytes_at_peak);
            }
        }
        bins.truncate(bins.iter().rposition(|bin| bin.allocations > 0).map_or(0, |last| last + 1));
        bins.into_iter().skip_while(|bin| bin.allocations == 0).collect()
    }

    fn push(&mut self, event: &Event, template: usize, previous: &mut Previous) {
        let bytes = &mut self.bytes;
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        bytes.push(
            flag(event.op == Op::Free, IS_FREE)
                | flag(event.op == Op::Synchronize, IS_SYNCHRONIZATION)
                | flag(event.stream.is_some(), HAS_STREAM)
                | flag(event.time_ns.is_some(), HAS_TIME),
        );
        for number in [template, event.slot, event.size] {
            put(bytes, number as u64);
        }
        put_change(bytes, event.id, &mut previous.id);
        put_change(bytes, event.line, &mut previous.line);
        if let Some(stream) = event.stream {
            put_change(bytes, stream, &mut previous.stream);
        }
        if let Some(time) = event.time_ns {
            put_change(bytes, time, &mut previous.time_ns);
        }
        self.len += 1;
    }
}

/// A count of live bytes after `event`. One that no machine could hold saturates.
pub(crate) fn bytes_after(event: &Event, live: usize) -> usize {
    match event.op {
        Op::Alloc => live.saturating_add(event.size),
        Op::Free => live.saturating_sub(event.size),
        _ => live,
    }
}

/// Seven bits to a byte, the lowest first. The top bit says that more follow.
fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
fn take(bytes: &mut std::slice::Iter<'_, u8>) -> u64 {
    let (mut number, mut shift) = (0, 0);
    for byte in bytes {
        number |= u64::from(byte & 0x7f) << shift;
        shift += 7;
        if *byte < 0x80 {
            break;
        }
    }
    number
}

/// The sign goes into the lowest bit, so that a small step either way is short.
fn put_change(bytes: &mut Vec<u8>, value: u64, previous: &mut u64) {
    let change = value.wrapping_sub(std::mem::replace(previous, value)).cast_signed();
    put(bytes, (change << 1 ^ change >> 63).cast_unsigned());
}

#[inline]
fn take_change(bytes: &mut std::slice::Iter<'_, u8>, previous: &mut u64) -> u64 {
    let folded = take(bytes);
    *previous = previous.wrapping_add(folded >> 1 ^ (folded & 1).wrapping_neg());
    *previous
}

#[cfg(test)]
mod tests {
    use usmpool::trace::TraceReader;

    use super::*;

    #[test]
    fn events_come_back_as_they_were_read() {
        let text = "op,id,size,stream,kind,device,alignment,time_ns\n\
                    a,0xffffffffffffffff,18446744073709551615,7,host,,0,900\n\n\
                    a,0,1,,shared,3,4096,\n\
                    a,0x8000000000000000,128,0xffffffffffffffff,,,,5\n\
                    f,0,,0,,,,18446744073709551615\n\
                    sync,,,7,,,,\n\
                    a,0,127,,host,,,0\n";
        let read = || TraceReader::new(text.as_bytes()).unwrap();
        let trace = LoadedTrace::load(read()).unwrap();
        assert_eq!(Vec::from_iter(trace.events()), Vec::from_iter(read().map(Result::unwrap)));
        assert_eq!((trace.len(), trace.peak_live_bytes()), (6, usize::MAX));
    }
}
