//! One device with its context.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::api::{self, has, output};
use super::peers::Peers;
use super::vendor::is_status;
use super::{Driver, Feature};
use crate::backends::driver::{Handle, if_supported, wait_to_the_end};
use crate::traits::{DeviceInfo, ErrorKind, MemoryUsage, NoCancel, Result};

/// A context that belongs to someone else.
pub(crate) struct Adopted {
    pub(crate) context: Handle,
    /// Keeps the context alive, if the caller does not.
    pub(crate) owner: Option<Box<dyn Send + Sync>>,
}

/// Shared by everything made for the device. The last to go gives up the context.
pub(crate) struct Device {
    pub(crate) driver: &'static Driver,
    pub(crate) ordinal: i32,
    /// The `CUdevice` or `hipDevice_t`.
    pub(crate) handle: i32,
    context: OnceLock<Handle>,
    adopted: Option<Adopted>,
    /// Allocations, granules and reservations. They would die with the context.
    holdings: AtomicUsize,
    /// For blocking transfers. A thread takes one out, so that it never waits for another's.
    spare_streams: Mutex<Vec<Handle>>,
    spare_events: Mutex<Vec<Handle>>,
    pub(super) peers: Peers,
}

impl Device {
    pub(crate) fn new(
        driver: &'static Driver,
        ordinal: i32,
        adopted: Option<Adopted>,
    ) -> Result<Self> {
        Ok(Self {
            driver,
            ordinal,
            handle: handle_of(driver, ordinal)?,
            context: adopted.as_ref().map_or(OnceLock::new(), |it| it.context.into()),
            adopted,
            holdings: AtomicUsize::new(0),
            spare_streams: Mutex::default(),
            spare_events: Mutex::default(),
            peers: Peers::default(),
        })
    }

    pub(crate) fn info(&self) -> Result<DeviceInfo> {
        let mut buffer = [0u8; 256];
        // SAFETY: the buffer has room for that many bytes and a terminator.
        if_supported(unsafe {
            self.driver.device_name(buffer.as_mut_ptr().cast(), 255, self.handle)
        })?;
        let name = match CStr::from_bytes_until_nul(&buffer) {
            Ok(name) if !name.is_empty() => name.to_string_lossy().into_owned(),
            _ => format!("{} device {}", self.driver.dialect.name(), self.ordinal),
        };
        Ok(DeviceInfo::new(name, self.ordinal as usize, true))
    }

    /// Whether the device has a feature. `None` if the driver cannot be asked.
    pub(crate) fn supports(&self, feature: Feature) -> Result<Option<bool>> {
        self.driver.admit()?;
        let Some(attribute) = self.driver.vendor.attribute(feature) else {
            return Ok(Some(self.driver.vendor.takes_for_granted(feature)));
        };
        // SAFETY: it only writes the value.
        match output(|value| unsafe { self.driver.attribute(value, attribute, self.handle) }) {
            Ok(value) => Ok(Some(value != 0)),
            // The attribute is newer than the driver.
            Err(error) if is_status(&error, api::INVALID_VALUE) => Ok(Some(false)),
            Err(error) => if_supported(Err(error)),
        }
    }

    pub(crate) fn total_memory(&self) -> Result<Option<usize>> {
        self.driver.admit()?;
        // SAFETY: it only writes the value.
        if_supported(output(|bytes| unsafe { self.driver.total_memory(bytes, self.handle) }))
    }

    pub(crate) fn memory_usage(&self) -> Result<MemoryUsage> {
        if !has!(self.driver, memory_info) {
            return Ok(MemoryUsage { total: self.total_memory()?, free: None });
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: it only writes the values.
        self.run(|driver| unsafe { driver.memory_info(&raw mut free, &raw mut total) })?;
        Ok(MemoryUsage { total: Some(total), free: Some(free) })
    }

    /// The context. It is retained on first use, since that may create it, which is slow and takes
    /// device memory.
    pub(crate) fn context(&self) -> Result<Handle> {
        self.driver.admit()?;
        if let Some(&context) = self.context.get() {
            return Ok(context);
        }
        let _no_cancel = NoCancel::enter();
        let context = self.driver.vendor.retain_context(self.handle)?;
        // First, so that no thread uses the context before it has access.
        self.join_peers(context);
        if self.context.set(context).is_err() {
            self.driver.vendor.release_context(self.handle);
        }
        Ok(context)
    }

    /// The context, if it is adopted or has been needed.
    pub(crate) fn context_in_use(&self) -> Option<Handle> {
        self.context.get().copied()
    }

    /// Whether the process is known to have a context on the device. Asking makes none.
    pub(crate) fn is_in_use(&self) -> bool {
        self.context.get().is_some()
            || self.driver.admit().and_then(|()| has_primary_context(self.driver, self.handle))
                == Ok(Some(true))
    }

    /// Makes driver calls in the device's context.
    pub(crate) fn run<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the device keeps its context alive.
        unsafe { in_context(self.driver, self.context()?, calls) }
    }

    /// Like [`run`](Self::run), for a call that takes something which lives in the context.
    pub(crate) fn take<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        self.run(call).inspect(|_| _ = self.holdings.fetch_add(1, Ordering::Relaxed))
    }

    /// Undoes [`take`](Self::take).
    pub(crate) fn give_back(&self, call: impl FnOnce(&Driver) -> Result<()>) -> Result<()> {
        unless_gone(self.run(call)).inspect(|()| _ = self.holdings.fetch_sub(1, Ordering::Relaxed))
    }

    /// Queues work on a private stream and waits for it. That stream does not synchronise with the
    /// default one.
    pub(crate) fn run_blocking(
        &self,
        enqueue: impl FnOnce(&Driver, Handle) -> Result<()>,
    ) -> Result<()> {
        self.run(|driver| {
            let spare = lock(&self.spare_streams).pop();
            let stream = spare.map_or_else(|| create_stream(driver), Ok)?;
            let queued = enqueue(driver, stream);
            // SAFETY: the stream is live.
            let synchronize = || unsafe { driver.synchronize_stream(stream) };
            // SAFETY: likewise.
            let has_ended = || match unless_gone(unsafe { driver.query_stream(stream) }) {
                // Nothing runs on a stream that the driver no longer knows.
                Err(error) => {
                    matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::InvalidArgument)
                }
                Ok(()) => true,
            };
            let finished = wait_to_the_end(synchronize, has_ended);
            lock(&self.spare_streams).push(stream);
            queued.and(finished)
        })
    }

    /// An event to record. Call this inside [`run`](Self::run).
    pub(crate) fn spare_event(&self) -> Result<Handle> {
        let spare = lock(&self.spare_events).pop();
        // SAFETY: it only writes the handle.
        let create = |event| unsafe { self.driver.create_event(event, api::DISABLE_TIMING) };
        spare.map_or_else(|| output(create), Ok)
    }

    /// Keeps an event for reuse. It may be pending: recording it again changes no earlier wait.
    pub(crate) fn recycle_event(&self, event: Handle) {
        if self.driver.fork.check().is_ok() {
            lock(&self.spare_events).push(event);
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let Some(&context) = self.context.get() else { return };
        let drain = |spares: &mut Mutex<Vec<Handle>>| {
            std::mem::take(spares.get_mut().unwrap_or_else(PoisonError::into_inner))
        };
        let (streams, events) = (drain(&mut self.spare_streams), drain(&mut self.spare_events));
        let (driver, device) = (self.driver, self.handle);
        let mut retained = self.adopted.is_none();
        let mut owner = self.adopted.take().and_then(|adopted| adopted.owner);
        if *self.holdings.get_mut() != 0 {
            // Leaked memory stays valid, and so its context has to.
            std::mem::forget(owner.take());
            retained = false;
        }
        driver.clean_up(move || {
            // SAFETY: the context is still held, and nothing else has these streams and events.
            let _ = unsafe {
                in_context(driver, context, |driver| {
                    streams.into_iter().for_each(|stream| _ = driver.destroy_stream(stream));
                    events.into_iter().for_each(|event| _ = driver.destroy_event(event));
                    // Its destructor may make the context current, which is undone on leaving.
                    drop(owner);
                    Ok(())
                })
            };
            if retained {
                driver.vendor.release_context(device);
            }
        });
    }
}

/// Makes calls with `context` current and in relaxed capture mode, then restores the caller's.
/// Without that mode, allocating or polling would ruin a graph capture anywhere in the process.
///
/// # Safety
///
/// The context is live.
pub(crate) unsafe fn in_context<T>(
    driver: &Driver,
    context: Handle,
    calls: impl FnOnce(&Driver) -> Result<T>,
) -> Result<T> {
    let _no_cancel = NoCancel::enter();
    // SAFETY: the caller's promise is the same.
    let token = unsafe { driver.vendor.enter(context) }?;
    let mut mode = api::RELAXED;
    // SAFETY: it swaps the thread's mode with a valid one.
    let mut exchange = || unsafe { driver.exchange_capture_mode(&raw mut mode) };
    let result = if_supported(exchange()).and_then(|exchanged| {
        let result = calls(driver);
        let _ = exchanged.map(|()| exchange());
        result
    });
    if let Some(token) = token {
        driver.vendor.leave(token);
    }
    result
}

/// The driver's handle of a device.
pub(crate) fn handle_of(driver: &Driver, ordinal: i32) -> Result<i32> {
    // SAFETY: it only writes the handle.
    let handle = output(|handle| unsafe { driver.device_handle(handle, ordinal) });
    Ok(if_supported(handle)?.unwrap_or(ordinal))
}

/// Whether a device's primary context exists. `None` if the driver cannot tell.
pub(crate) fn has_primary_context(driver: &Driver, device: i32) -> Result<Option<bool>> {
    if !driver.vendor.reports_unused_devices() {
        return Ok(None);
    }
    let mut flags = 0;
    // SAFETY: it only writes the values.
    let state = |is_active| unsafe { driver.primary_context_state(device, &mut flags, is_active) };
    Ok(if_supported(output(state))?.map(|is_active| is_active != 0))
}

/// Creates a stream in the current context.
pub(crate) fn create_stream(driver: &Driver) -> Result<Handle> {
    // SAFETY: it only writes the handle.
    output(|stream| unsafe { driver.create_stream(stream, api::NON_BLOCKING) })
}

/// Giving something back has succeeded if it went with its context, or with the driver at exit.
pub(crate) fn unless_gone(result: Result<()>) -> Result<()> {
    match result {
        Err(it) if is_status(&it, api::SHUT_DOWN) || is_status(&it, api::CONTEXT_GONE) => Ok(()),
        other => other,
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
