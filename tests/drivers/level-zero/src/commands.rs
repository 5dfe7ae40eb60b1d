//! Immediate command lists.

use simdrv_core::{Guard, Job, Kind, Machine, Order, SignalId, Work};

use crate::devices::{COMPUTE_GROUP, MAX_PATTERN};
use crate::events::{handles, timeout};
use crate::objects::{
    Event, List, check_context, find_device, find_event, find_event_pool, find_list, new_handle,
    objects,
};
use crate::status::{Result, Tagged, put, require, since, spec, tagged};

const IN_ORDER: u32 = 2;
const SYNCHRONOUS: u32 = 1;

fn event_for(machine: &mut Machine, list: &List, handle: usize) -> Result<Event> {
    let event = find_event(machine, handle)?;
    let is_ours = find_event_pool(machine, event.pool)?.context == list.context;
    require(machine, is_ours, "an event of another context").map(|()| event)
}

fn arm(machine: &mut Machine, list: &List, handle: usize) -> Result<SignalId> {
    let mut event = event_for(machine, list, handle)?;
    if find_event_pool(machine, event.pool)?.is_counter_based {
        event.signal = machine.create_signal();
    }
    let is_reset = !machine.is_set(event.signal);
    require(machine, is_reset, "an event is signalled again without a reset")?;
    objects().events.insert(handle, Event { device: list.device, ..event });
    Ok(event.signal)
}

fn append(
    machine: &mut Guard,
    handle: usize,
    mut job: Job,
    signal: usize,
    waits: &[usize],
) -> Result {
    let list = find_list(machine, handle)?;
    for wait in waits {
        job.wait_for.push(event_for(machine, &list, *wait)?.signal);
    }
    if signal != 0 {
        job.signal = Some(arm(machine, &list, signal)?);
    }
    let ticket = machine.submit(list.queue, job)?;
    if !list.is_synchronous {
        return Ok(());
    }
    objects().entered_lists.insert(handle);
    let outcome = machine.wait(list.device, &[ticket]);
    objects().entered_lists.remove(&handle);
    outcome
}

fn append_hint(machine: &mut Guard, list: usize, address: usize, size: usize) -> Result {
    let is_shared = machine.memory().block_at(address).is_some_and(|it| it.kind == Kind::Shared);
    require(machine, is_shared, "a hint for what is not shared memory")?;
    let work = Work::Kernel { uses: vec![(address, size)], run: Box::new(|_| Ok(())) };
    append(machine, list, work.into(), 0, &[])
}

entry_points! {
    fn zeCommandListCreateImmediate(
        machine, context: usize, device: usize, desc: *mut Tagged<[u32; 5]>, out: *mut usize,
    ) {
        check_context(machine, context)?;
        let device = find_device(machine, device)?;
        machine.check_device(device)?;
        let [group, index, flags, mode, _] = tagged(machine, desc, 0xe)?.body;
        require(machine, group <= COMPUTE_GROUP && index == 0, "no such queue")?;
        let is_known = flags & IN_ORDER == 0 || spec(machine) >= 7;
        require(machine, is_known, "an in-order list before specification 1.7")?;
        let order = if flags & IN_ORDER == 0 { Order::OutOfOrder } else { Order::InOrder };
        let handle = new_handle(machine, "lists");
        let queue = machine.create_queue(device, order, handle);
        let (is_synchronous, can_fill) = (mode == SYNCHRONOUS, group == COMPUTE_GROUP);
        objects().lists.insert(handle, List { context, device, queue, is_synchronous, can_fill });
        put(machine, out, handle)
    }

    fn zeCommandListDestroy(machine, handle: usize) {
        let list = find_list(machine, handle)?;
        let is_idle = machine.jobs_of(list.queue).is_empty();
        let is_lost = machine.check_device(list.device).is_err();
        require(machine, is_idle || is_lost, "destruction of a command list that has work")?;
        machine.destroy_queue(list.queue);
        objects().lists.remove(&handle);
        machine.tally("lists", -1);
        Ok(())
    }

    fn zeCommandListHostSynchronize(machine, list: usize, nanoseconds: u64) {
        since(machine, 6)?;
        let (list, signal) = (find_list(machine, list)?, machine.create_signal());
        let end = Job { signal: Some(signal), after_earlier: true, ..Job::default() };
        machine.submit(list.queue, end)?;
        machine.wait_signal(list.device, signal, timeout(nanoseconds))
    }

    fn zeCommandListAppendBarrier(
        machine, list: usize, signal: usize, count: u32, waits: *const usize,
    ) {
        // A wait list takes the place of the earlier commands.
        let job = Job { after_earlier: count == 0, before_later: true, ..Job::default() };
        append(machine, list, job, signal, handles(count, waits))
    }

    fn zeCommandListAppendWaitOnEvents(machine, list: usize, count: u32, waits: *const usize) {
        append(machine, list, Job { before_later: true, ..Job::default() }, 0, handles(count, waits))
    }

    fn zeCommandListAppendSignalEvent(machine, list: usize, signal: usize) {
        append(machine, list, Job::default(), signal, &[])
    }

    fn zeCommandListAppendMemoryCopy(
        machine, list: usize, dst: usize, src: usize, len: usize, signal: usize, count: u32,
        waits: *const usize,
    ) {
        // Intel's driver would import the first granule alone, and keep it for good.
        let device = find_list(machine, list)?.device;
        let is_own = |at| machine.mappings_under(at, len).iter().all(|it| it.device == device);
        let is_own = is_own(dst) && is_own(src);
        require(machine, is_own, "a copy of another device's virtual memory")?;
        append(machine, list, Work::Copy { dst, src, len }.into(), signal, handles(count, waits))
    }

    fn zeCommandListAppendMemoryFill(
        machine, list: usize, dst: usize, pattern: *const u8, pattern_len: usize, len: usize,
        signal: usize, count: u32, waits: *const usize,
    ) {
        let max_pattern = if find_list(machine, list)?.can_fill { MAX_PATTERN } else { 1 };
        let is_native = pattern_len.is_power_of_two()
            && pattern_len <= max_pattern
            && (dst | len).is_multiple_of(pattern_len);
        require(machine, is_native, "a fill pattern that does not suit the range or the queue")?;
        let pattern = std::slice::from_raw_parts(pattern, pattern_len).to_vec();
        append(machine, list, Work::Fill { dst, len, pattern }.into(), signal, handles(count, waits))
    }

    fn zeCommandListAppendMemoryPrefetch(machine, list: usize, address: usize, size: usize) {
        append_hint(machine, list, address, size)
    }

    fn zeCommandListAppendMemAdvise(
        machine, list: usize, device: usize, address: usize, size: usize, advice: u32,
    ) {
        find_device(machine, device)?;
        let last_known = if spec(machine) >= 7 { 9 } else { 7 };
        require(machine, advice <= last_known, "unknown advice")?;
        machine.tally(&format!("advice-{advice}"), 1);
        append_hint(machine, list, address, size)
    }
}
