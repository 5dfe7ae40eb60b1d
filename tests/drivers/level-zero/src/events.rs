//! Event pools and events.

use std::time::Duration;

use simdrv_core::{DriverError, Guard};

use crate::objects::{
    Event, EventPool, check_context, find_device, find_event, find_event_pool, new_handle, objects,
};
use crate::status::{Result, Tagged, chained, put, require, tagged};

const SCOPE_HOST: u32 = 4;

/// A C array, which may be null if it is empty.
pub(crate) unsafe fn handles<'a>(count: u32, first: *const usize) -> &'a [usize] {
    // SAFETY: the array has that many items.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count as usize) } }
}

pub(crate) fn timeout(nanoseconds: u64) -> Option<Duration> {
    (nanoseconds != u64::MAX).then(|| Duration::from_nanos(nanoseconds))
}

fn wait(machine: &mut Guard, event: usize, nanoseconds: u64) -> Result {
    let event = find_event(machine, event)?;
    require(machine, event.is_host_visible, "the host waits for an event that it cannot see")?;
    let outcome = match nanoseconds {
        0 if machine.poll_signal(event.signal) => Ok(()),
        0 => machine.check_device(event.device).and(Err(DriverError::NotReady)),
        _ => machine.wait_signal(event.device, event.signal, timeout(nanoseconds)),
    };
    match outcome {
        Err(DriverError::Lost) if machine.setting("silent-loss", 0) != 0 => {
            Err(DriverError::NotReady)
        }
        outcome => outcome,
    }
}

entry_points! {
    fn zeEventPoolCreate(
        machine, context: usize, desc: *mut Tagged<[u32; 2]>, count: u32, devices: *const usize,
        out: *mut usize,
    ) {
        check_context(machine, context)?;
        handles(count, devices).iter().try_for_each(|it| find_device(machine, *it).map(drop))?;
        let desc = tagged(machine, desc, 0x10)?;
        let [flags, capacity] = desc.body;
        require(machine, capacity != 0, "an event pool of size 0")?;
        let is_counter_based = chained::<u32>(desc.next, 0x2_0014).is_some();
        let pool = EventPool { context, capacity, is_host_visible: flags & 1 != 0, is_counter_based };
        let handle = new_handle(machine, "event-pools");
        objects().event_pools.insert(handle, pool);
        put(machine, out, handle)
    }

    fn zeEventPoolDestroy(machine, pool: usize) {
        find_event_pool(machine, pool)?;
        let is_empty = objects().events.values().all(|event| event.pool != pool);
        require(machine, is_empty, "destruction of an event pool that has events")?;
        objects().event_pools.remove(&pool);
        machine.tally("event-pools", -1);
        Ok(())
    }

    fn zeEventCreate(machine, pool: usize, desc: *mut Tagged<[u32; 3]>, out: *mut usize) {
        let EventPool { capacity, is_host_visible, .. } = find_event_pool(machine, pool)?;
        let [index, signal_scope, _] = tagged(machine, desc, 0x11)?.body;
        let is_unused = objects().events.values().all(|it| (it.pool, it.index) != (pool, index));
        require(machine, index < capacity && is_unused, "an event's index is taken or too large")?;
        let is_host_visible = is_host_visible && signal_scope & SCOPE_HOST != 0;
        let event = Event { pool, index, signal: machine.create_signal(), is_host_visible, device: 0 };
        let handle = new_handle(machine, "events");
        objects().events.insert(handle, event);
        put(machine, out, handle)
    }

    fn zeEventDestroy(machine, event: usize) {
        let signal = find_event(machine, event)?.signal;
        machine.destroy_signal(signal);
        objects().events.remove(&event);
        machine.tally("events", -1);
        Ok(())
    }

    fn zeEventHostSignal(machine, event: usize) {
        find_event(machine, event).map(|event| machine.set_signal(event.signal, true))
    }

    fn zeEventHostReset(machine, event: usize) {
        find_event(machine, event).map(|event| machine.set_signal(event.signal, false))
    }

    fn zeEventQueryStatus(machine, event: usize) {
        wait(machine, event, 0)
    }

    fn zeEventHostSynchronize(machine, event: usize, nanoseconds: u64) {
        wait(machine, event, nanoseconds)
    }
}
