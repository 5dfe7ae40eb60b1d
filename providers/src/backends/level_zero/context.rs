//! A context, its command lists, and the order in which they are destroyed.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::api::{self, call};
use super::driver::{DEFERRED, Device, Driver, FORK, enter};
use super::events::{EventPool, Signal};
use crate::backends::driver::Handle;
use crate::traits::{ErrorKind, ProviderError, Result};

/// A native context. Whatever is made in it holds it, so it is destroyed last.
pub(super) struct NativeContext {
    pub(super) driver: Arc<Driver>,
    pub(super) handle: Handle,
    pub(super) is_owned: bool,
}

impl NativeContext {
    pub(super) fn create(driver: Arc<Driver>) -> Result<Self> {
        let desc = api::ze_context_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_CONTEXT_DESC,
            ..Default::default()
        };
        let mut handle = Handle::NULL;
        // SAFETY: the driver's handle stays valid for the life of the process.
        unsafe { call!(driver.api, zeContextCreate(driver.handle, &desc, &raw mut handle)) }?;
        Ok(Self { driver, handle, is_owned: true })
    }

    /// # Safety
    ///
    /// `handle` is a context of `driver` that outlives the result.
    pub(super) unsafe fn adopt(driver: Arc<Driver>, handle: Handle) -> Self {
        Self { driver, handle, is_owned: false }
    }
}

impl Drop for NativeContext {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: this was the last use of the context.
            let _ = unsafe { call!(self.driver.api, zeContextDestroy(self.handle)) };
        }
    }
}

/// An immediate command list, which has to be idle when it is dropped.
pub(super) struct CommandList {
    context: Arc<NativeContext>,
    pub(super) handle: Handle,
}

impl CommandList {
    pub(super) fn create(
        context: &Arc<NativeContext>,
        device: &Device,
        mode: u32,
        flags: u32,
    ) -> Result<Self> {
        let desc = api::ze_command_queue_desc_t {
            stype: api::ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: device.queue_group,
            mode,
            flags,
            ..Default::default()
        };
        let mut handle = Handle::NULL;
        // SAFETY: the device belongs to the live context.
        unsafe {
            call!(
                context.driver.api,
                zeCommandListCreateImmediate?(
                    context.handle,
                    device.handle,
                    &desc,
                    &raw mut handle
                )
            )
        }?;
        Ok(Self { context: Arc::clone(context), handle })
    }
}

impl Drop for CommandList {
    fn drop(&mut self) {
        // SAFETY: this was the last use of the list.
        let _ = unsafe { call!(self.context.driver.api, zeCommandListDestroy?(self.handle)) };
    }
}

/// What the providers, streams and events of one context share.
pub(super) struct Resources {
    pub(super) native: Arc<NativeContext>,
    pub(super) events: EventPool,
    /// Lists for blocking calls, each with its device. A list takes one thread at a time.
    idle_lists: Mutex<Vec<(Handle, CommandList)>>,
    /// The length and the device of each, by address.
    pub(super) reservations: Mutex<BTreeMap<usize, (usize, Handle)>>,
}

impl Resources {
    pub(super) fn api(&self) -> &api::Api {
        &self.native.driver.api
    }

    /// Fails for another device's virtual memory. Intel's driver would see only its first granule,
    /// and would keep seeing that one after it has gone.
    pub(super) fn check_reach(&self, device: &Device, addresses: [usize; 2]) -> Result<()> {
        FORK.check()?;
        let reservations = self.reservations.lock();
        let is_foreign = |address: usize| {
            let below = reservations.range(..=address).next_back();
            below.is_some_and(|(start, &(len, owner))| {
                address - start < len && owner != device.handle
            })
        };
        if addresses.into_iter().any(is_foreign) {
            let why = "a device cannot copy the virtual memory of another";
            return Err(ProviderError::new(ErrorKind::Unsupported, why));
        }
        Ok(())
    }

    /// Runs one command to its end. `append` is given a list and the event to signal.
    pub(super) fn run_blocking(
        &self,
        device: &Device,
        append: impl FnOnce(Handle, Handle) -> Result<()>,
    ) -> Result<()> {
        enter()?;
        let list = self.take_list(device)?;
        // The list is synchronous, so no failure leaves a command behind that uses the caller's
        // memory. The event is what makes the results visible to the host.
        let signal = self.events.signal(None, |event| append(list.handle, event));
        let outcome = signal.and_then(|signal: Arc<Signal>| signal.wait(&self.native));
        self.idle_lists.lock().push((device.handle, list));
        outcome
    }

    /// Fails unless the driver has the lists and events that blocking calls need.
    pub(super) fn prepare_blocking(&self, device: &Device) -> Result<()> {
        let list = self.take_list(device)?;
        self.idle_lists.lock().push((device.handle, list));
        self.events.prepare()
    }

    fn take_list(&self, device: &Device) -> Result<CommandList> {
        let mut idle = self.idle_lists.lock();
        if let Some(index) = idle.iter().rposition(|(owner, _)| *owner == device.handle) {
            return Ok(idle.swap_remove(index).1);
        }
        drop(idle);
        CommandList::create(&self.native, device, api::ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS, 0)
    }

    /// Destroys everything, or tries again at later calls while work is still queued.
    fn retire(self, grace: Duration) {
        if !self.events.drain(grace) {
            DEFERRED.push(move || self.retire(Duration::ZERO));
        }
    }
}

/// [`Resources`] that may be dropped anywhere: in a callback, a forked child, or ahead of its work.
pub(super) struct Context(ManuallyDrop<Resources>);

impl Context {
    pub(super) fn new(native: NativeContext) -> Arc<Self> {
        let native = Arc::new(native);
        let events = EventPool::new(Arc::clone(&native));
        Arc::new(Self(ManuallyDrop::new(Resources {
            native,
            events,
            idle_lists: Mutex::default(),
            reservations: Mutex::default(),
        })))
    }
}

impl Deref for Context {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        &self.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        /// Long enough for an idle stream to pass the barrier that marks its end.
        const GRACE: Duration = Duration::from_millis(10);
        if FORK.check().is_ok() {
            // SAFETY: `self.0` is not used again.
            let resources = unsafe { ManuallyDrop::take(&mut self.0) };
            DEFERRED.run(move || resources.retire(GRACE));
        }
    }
}
