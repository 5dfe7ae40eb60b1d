//! Native events, which are reused once nothing refers to them and they have been signalled.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::api::{self, call};
use super::context::NativeContext;
use crate::backends::driver::{Handle, if_supported, optional};
use crate::traits::{ErrorKind, Result, no_cancel};

const EVENTS_PER_POOL: u32 = 256;
/// How many busy events each new one looks at. More than one, so that the queue shrinks.
const RECYCLING_STEPS: usize = 3;

/// Something that a queued command uses, such as a staging buffer or another event.
pub(super) type InUse = Box<dyn Send + Sync>;

/// An event that a queued command will signal.
pub(super) struct Signal {
    pub(super) event: Handle,
    is_complete: AtomicBool,
    _in_use: Option<InUse>,
}

impl Signal {
    /// # Safety
    ///
    /// `event` stays a live event, which is not reset, while the result is used.
    pub(super) unsafe fn new(event: Handle, in_use: Option<InUse>) -> Arc<Self> {
        Arc::new(Self { event, is_complete: AtomicBool::new(false), _in_use: in_use })
    }

    /// Whether it is signalled within `timeout`.
    pub(super) fn poll(&self, context: &NativeContext, timeout: Duration) -> Result<bool> {
        if self.is_complete.load(Ordering::Acquire) {
            return Ok(true);
        }
        let api = &context.driver.api;
        let synchronize = optional(api.zeEventHostSynchronize, "zeEventHostSynchronize")?;
        // SAFETY: the event is live, and so is the context.
        unsafe {
            let status = no_cancel(|| synchronize(self.event, timeout.as_nanos() as u64));
            if status == api::ZE_RESULT_NOT_READY {
                // A lost device may leave its events pending for ever.
                if_supported(call!(api, zeContextGetStatus?(context.handle)))?;
                return Ok(false);
            }
            api::check("zeEventHostSynchronize", status)?;
        }
        self.is_complete.store(true, Ordering::Release);
        Ok(true)
    }

    pub(super) fn wait(&self, context: &NativeContext) -> Result<()> {
        while !self.poll(context, Duration::from_millis(100))? {}
        Ok(())
    }
}

#[derive(Default)]
struct Allocated {
    pools: Vec<Handle>,
    /// How many events the last pool has room for.
    room: u32,
    all: Vec<Handle>,
    unsignalled: Vec<Handle>,
}

/// The events of a context. Drop it only after [`drain`](Self::drain) has succeeded.
pub(super) struct EventPool {
    context: Arc<NativeContext>,
    allocated: Mutex<Allocated>,
    /// Every signal handed out, so that dropping one takes no driver call.
    busy: Mutex<VecDeque<Arc<Signal>>>,
}

impl EventPool {
    pub(super) fn new(context: Arc<NativeContext>) -> Self {
        Self { context, allocated: Mutex::default(), busy: Mutex::default() }
    }

    /// Fails unless the driver can make events.
    pub(super) fn prepare(&self) -> Result<()> {
        optional(self.context.driver.api.zeEventHostSynchronize, "zeEventHostSynchronize")?;
        let event = self.take()?;
        self.allocated.lock().unsignalled.push(event);
        Ok(())
    }

    /// Has `append` queue a command that signals a fresh event, and keeps `in_use` until it has.
    pub(super) fn signal(
        &self,
        in_use: Option<InUse>,
        append: impl FnOnce(Handle) -> Result<()>,
    ) -> Result<Arc<Signal>> {
        self.recycle();
        let event = self.take()?;
        append(event).inspect_err(|_| self.allocated.lock().unsignalled.push(event))?;
        // SAFETY: the event is reset or destroyed only when `busy` holds the last reference.
        let signal = unsafe { Signal::new(event, in_use) };
        self.busy.lock().push_back(Arc::clone(&signal));
        Ok(signal)
    }

    fn recycle(&self) {
        let steps = self.busy.lock().len().min(RECYCLING_STEPS);
        for _ in 0..steps {
            let Some(mut signal) = self.busy.lock().pop_front() else { return };
            let is_done = Arc::get_mut(&mut signal)
                .is_some_and(|signal| signal.poll(&self.context, Duration::ZERO) == Ok(true));
            if !is_done {
                self.busy.lock().push_back(signal);
                continue;
            }
            // SAFETY: it is signalled, and a command that waits for it would hold a reference.
            if unsafe { call!(self.context.driver.api, zeEventHostReset?(signal.event)) }.is_ok() {
                self.allocated.lock().unsignalled.push(signal.event);
            }
        }
    }

    fn take(&self) -> Result<Handle> {
        let mut allocated = self.allocated.lock();
        if let Some(event) = allocated.unsignalled.pop() {
            return Ok(event);
        }
        let pool = match allocated.pools.last() {
            Some(pool) if allocated.room != 0 => *pool,
            _ => {
                let pool = self.create_pool()?;
                allocated.pools.push(pool);
                allocated.room = EVENTS_PER_POOL;
                pool
            }
        };
        let desc = api::ze_event_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_EVENT_DESC,
            pNext: Handle::NULL,
            index: EVENTS_PER_POOL - allocated.room,
            signal: api::ZE_EVENT_SCOPE_FLAG_HOST,
            wait: api::ZE_EVENT_SCOPE_FLAG_HOST,
        };
        let mut event = Handle::NULL;
        // SAFETY: the pool is live, and the index is unused.
        unsafe { call!(self.context.driver.api, zeEventCreate?(pool, &desc, &raw mut event)) }?;
        allocated.room -= 1;
        allocated.all.push(event);
        Ok(event)
    }

    fn create_pool(&self) -> Result<Handle> {
        let NativeContext { driver, handle: context, .. } = &*self.context;
        let desc = api::ze_event_pool_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            pNext: Handle::NULL,
            flags: api::ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
            count: EVENTS_PER_POOL,
        };
        let mut devices: Vec<_> = driver.devices.iter().map(|device| device.handle).collect();
        devices.sort_by_key(|device| device.0);
        devices.dedup();
        let (count, mut pool) = (devices.len() as u32, Handle::NULL);
        // SAFETY: the devices belong to the live context.
        unsafe {
            call!(
                driver.api,
                zeEventPoolCreate?(*context, &desc, count, devices.as_ptr(), &raw mut pool)
            )
        }?;
        Ok(pool)
    }

    /// Whether, within `grace`, no queued command uses an event any more.
    pub(super) fn drain(&self, grace: Duration) -> bool {
        let deadline = Instant::now() + grace;
        self.busy.lock().iter().all(|signal| {
            let timeout = deadline.saturating_duration_since(Instant::now());
            signal.poll(&self.context, timeout).unwrap_or_else(|error| {
                error.kind() == ErrorKind::DeviceLost
                    || self.context.driver.released(Err(error)).is_ok()
            })
        })
    }
}

impl Drop for EventPool {
    fn drop(&mut self) {
        // The lists that these keep go before their events.
        self.busy.get_mut().clear();
        let (api, allocated) = (&self.context.driver.api, self.allocated.get_mut());
        // SAFETY: no command uses the events any more, and each pool goes after its events.
        unsafe {
            for event in &allocated.all {
                let _ = call!(api, zeEventDestroy?(*event));
            }
            for pool in &allocated.pools {
                let _ = call!(api, zeEventPoolDestroy?(*pool));
            }
        }
    }
}
