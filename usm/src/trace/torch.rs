//! PyTorch's memory snapshots: the blocks at one moment, and each device's history before it.

use std::collections::{BTreeMap, HashMap};

use super::input::Input;
use super::pickle::{Pickle, Value};
use super::{MAX_SNAPSHOT_ENTRIES, Op, Record, Skipped, TraceErrorKind};

type Result<T> = std::result::Result<T, TraceErrorKind>;

/// The keys and values that are read.
const WORDS: [&str; 21] = [
    "segments",
    "device_traces",
    "device",
    "address",
    "stream",
    "blocks",
    "size",
    "requested_size",
    "state",
    "inactive",
    "active_allocated",
    "active_pending_free",
    "active_awaiting_free",
    "action",
    "addr",
    "time_us",
    "alloc",
    "free",
    "free_requested",
    "free_completed",
    "oom",
];

/// How many entries a pickle may stand for beyond those it holds, by using a list more than once.
const SHARED_ENTRIES: usize = 1 << 16;

#[derive(Clone, Copy)]
struct Entry {
    op: Op,
    device: usize,
    address: u64,
    size: usize,
    stream: Option<u64>,
    time_us: Option<u64>,
}

/// What the history has said of an address so far.
#[derive(Clone, Copy)]
enum State {
    Live,
    /// Its free was requested by the entry with this index, and may yet be completed.
    Requested(usize),
    Free,
}

pub(super) struct TorchTrace {
    entries: std::vec::IntoIter<Entry>,
    events_read: u64,
}

impl TorchTrace {
    pub(super) fn new(source: Input, skipped: &mut Skipped) -> Result<Self> {
        let (pickle, root) = Pickle::read(source, &WORDS)?;
        let mut snapshot = Snapshot {
            pickle: &pickle,
            entries_left: MAX_SNAPSHOT_ENTRIES.min(pickle.items() + SHARED_ENTRIES),
            live_at_end: BTreeMap::new(),
            live_at_start: Vec::new(),
            history: Vec::new(),
        };
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        let segments = pickle.get(root, "segments").or(pickle.members(root).map(|_| root));
        let traces = pickle.get(root, "device_traces");
        if segments.or(traces).is_none() {
            let reason = "has neither `segments` nor `device_traces`";
            return Err(bad_snapshot("the pickle".into(), reason));
        }
        segments.map_or(Ok(()), |segments| snapshot.read_segments(segments))?;
        if let Some(traces) = traces {
            for (device, trace) in snapshot.list(traces, || "device_traces".into())?.enumerate() {
                snapshot.read_history(device, trace, skipped)?;
            }
        }
        Ok(Self { entries: snapshot.into_entries().into_iter(), events_read: 0 })
    }

    pub(super) fn next_record(&mut self) -> Option<Record> {
        let Entry { op, device, address, size, stream, time_us } = self.entries.next()?;
        self.events_read += 1;
        Some(Record {
            size: (op == Op::Alloc).then_some(size),
            stream,
            device,
            id_space: device,
            time_ns: time_us.and_then(|time| time.checked_mul(1000)),
            ..Record::new(op, address, self.events_read)
        })
    }
}

struct Snapshot<'a> {
    pickle: &'a Pickle,
    /// How many more list members may be visited.
    entries_left: usize,
    /// The segments' live blocks that no history has mentioned so far, by device and address.
    live_at_end: BTreeMap<(usize, u64), Entry>,
    live_at_start: Vec<Entry>,
    /// `None` is a request to free that its completion has replaced.
    history: Vec<Option<Entry>>,
}

fn bad_snapshot(place: String, reason: &'static str) -> TraceErrorKind {
    TraceErrorKind::BadSnapshot { place, reason }
}

impl<'a> Snapshot<'a> {
    fn list(
        &mut self,
        list: Value,
        place: impl FnOnce() -> String,
    ) -> Result<impl Iterator<Item = Value> + 'a> {
        let not_a_list = || bad_snapshot(place(), "is not a list of what a snapshot has there");
        let (len, members) = self.pickle.members(list).ok_or_else(not_a_list)?;
        self.entries_left =
            self.entries_left.checked_sub(len).ok_or(TraceErrorKind::TooManyEntries)?;
        Ok(members)
    }

    fn number(&self, dict: Value, key: &str) -> Option<u64> {
        let Value::Number(number) = self.pickle.get(dict, key)? else { return None };
        Some(number)
    }

    fn read_segments(&mut self, segments: Value) -> Result<()> {
        for (index, segment) in self.list(segments, || "segments".into())?.enumerate() {
            let place = || format!("segments[{index}].blocks");
            let blocks = self.pickle.get(segment, "blocks").unwrap_or(Value::Other);
            let device = self.number(segment, "device").unwrap_or(0) as usize;
            let stream = self.number(segment, "stream");
            // Older releases give a block no address: it follows the one before.
            let mut next = self.number(segment, "address");
            for (number, block) in self.list(blocks, place)?.enumerate() {
                let invalid = |reason| bad_snapshot(format!("{}[{number}]", place()), reason);
                let address = self.number(block, "address").or(next);
                let address = address.ok_or_else(|| invalid("has no `address`"))?;
                let len = self.number(block, "size").ok_or_else(|| invalid("has no `size`"))?;
                next = address.checked_add(len);
                match self.pickle.get(block, "state").and_then(|state| self.pickle.word(state)) {
                    Some("inactive") => continue,
                    Some(state) if state.starts_with("active") => {}
                    _ => return Err(invalid("has no known `state`")),
                }
                let size = self.number(block, "requested_size").filter(|&size| size > 0);
                let size = size.unwrap_or(len) as usize;
                let entry = Entry { op: Op::Alloc, device, address, size, stream, time_us: None };
                if size > 0 && self.live_at_end.insert((device, address), entry).is_some() {
                    return Err(invalid("has the address of another block"));
                }
            }
        }
        Ok(())
    }

    /// A block is freed when its free completes: until then, another stream may be using it.
    fn read_history(&mut self, device: usize, trace: Value, skipped: &mut Skipped) -> Result<()> {
        let place = || format!("device_traces[{device}]");
        let (mut states, mut time_us) = (HashMap::new(), None);
        for (index, item) in self.list(trace, place)?.enumerate() {
            let invalid = |reason| bad_snapshot(format!("{}[{index}]", place()), reason);
            let action =
                self.pickle.get(item, "action").ok_or_else(|| invalid("has no `action`"))?;
            let (op, state) = match self.pickle.word(action) {
                Some("alloc") => (Op::Alloc, State::Live),
                Some("free_requested") => (Op::Free, State::Requested(self.history.len())),
                Some("free_completed" | "free") => (Op::Free, State::Free),
                action => {
                    skipped.failed_allocations += u64::from(action == Some("oom"));
                    continue;
                }
            };
            let address =
                self.number(item, "addr").ok_or_else(|| invalid("has no valid `addr`"))?;
            let size = self.number(item, "size").ok_or_else(|| invalid("has no valid `size`"))?;
            if size == 0 {
                skipped.empty_allocations += u64::from(op == Op::Alloc);
                continue;
            }
            // Never backwards, so that sorting by time keeps each device's order.
            time_us = time_us.max(self.number(item, "time_us"));
            let (size, stream) = (size as usize, self.number(item, "stream"));
            let entry = Entry { op, device, address, size, stream, time_us };
            match (op, states.insert(address, state)) {
                (Op::Alloc, Some(State::Live)) => {
                    return Err(invalid("allocates a live address"));
                }
                (Op::Free, Some(State::Free)) => {
                    return Err(invalid("frees an address twice"));
                }
                (Op::Free, Some(State::Requested(request))) => self.history[request] = None,
                (Op::Free, None) => {
                    self.live_at_start.push(Entry { op: Op::Alloc, time_us: None, ..entry });
                }
                _ => {}
            }
            self.history.push(Some(entry));
        }
        for (address, state) in states {
            let is_still_live = self.live_at_end.remove(&(device, address)).is_some();
            if let (State::Requested(request), true) = (state, is_still_live) {
                self.history[request] = None;
            }
        }
        Ok(())
    }

    /// The blocks that were live when recording began, then the devices' histories merged by time.
    fn into_entries(self) -> Vec<Entry> {
        let mut entries = self.live_at_start;
        entries.extend(self.live_at_end.into_values());
        entries.sort_unstable_by_key(|entry| (entry.device, entry.address));
        entries.extend(self.history.into_iter().flatten());
        entries.sort_by_key(|entry| entry.time_us);
        entries
    }
}
