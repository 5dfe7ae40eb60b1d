//! Graph captures: whether a stream is in one, which one, and when its graph has gone.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Driver;
use super::api::{self, output};
use super::stream::Stream;
use super::vendor::is_status;
use crate::backends::driver::{Handle, if_supported};
use crate::traits::{Callback, ErrorKind, GraphCapture, ProviderError, Result, run_callback};

/// The number of a capture that the driver does not describe.
const UNKNOWN_CAPTURE: u64 = u64::MAX;

/// # Safety
///
/// The stream is live, and its context is current.
pub(super) unsafe fn is_capturing(driver: &Driver, stream: Handle) -> Result<bool> {
    // SAFETY: the caller's promise is the same.
    Ok(unsafe { capture_status(driver, stream) }? != Some(api::NOT_CAPTURING))
}

/// `None` for the default stream while one that synchronises with it is being captured.
///
/// # Safety
///
/// As for [`is_capturing`].
unsafe fn capture_status(driver: &Driver, stream: Handle) -> Result<Option<i32>> {
    // SAFETY: the caller's promise, and it only writes the status.
    match if_supported(output(|status| unsafe { driver.capture_status(stream, status) })) {
        Err(error) if is_status(&error, api::CAPTURE_IMPLICIT) => Ok(None),
        other => Ok(other?.or(Some(api::NOT_CAPTURING))),
    }
}

impl Stream {
    /// The number and the graph of the stream's own capture, if that is still valid.
    fn describe_capture(&self, driver: &Driver) -> Option<(u64, Handle)> {
        let (mut status, mut id, mut graph) = (api::NOT_CAPTURING, 0, Handle::NULL);
        // SAFETY: the stream is live, and it only writes the outputs that are given.
        let asked = unsafe {
            driver.capture_info(
                self.handle,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        };
        (asked.is_ok() && status == api::CAPTURING).then_some((id, graph))
    }
}

impl GraphCapture for Stream {
    fn current(&self) -> Result<Option<u64>> {
        self.device.run(|driver| {
            let number = || self.describe_capture(driver).map_or(UNKNOWN_CAPTURE, |(id, _)| id);
            // SAFETY: the stream is live.
            let status = unsafe { capture_status(driver, self.handle) }?;
            Ok(status.is_some_and(|it| it != api::NOT_CAPTURING).then(number))
        })
    }

    fn on_graph_end(&self, capture: u64, callback: Callback) -> Result<()> {
        self.device.run(|driver| {
            let is_usable = |&(id, _): &_| id == capture && driver.vendor.keeps_user_objects();
            let Some((_, graph)) = self.describe_capture(driver).filter(is_usable) else {
                let why = "the driver cannot tell when this graph ends";
                return Err(ProviderError::new(ErrorKind::Unsupported, why));
            };
            let data = Box::into_raw(Box::new(callback));
            // SAFETY: the object passes `data` on once, with its last reference. If the graph
            // refuses the only one, it is never given up.
            unsafe {
                let create = |object| {
                    driver.create_user_object(object, data.cast(), end, 1, api::NO_DESTRUCTOR_SYNC)
                };
                let object = output(create).inspect_err(|_| drop(Box::from_raw(data)))?;
                driver.retain_user_object(graph, object, 1, api::MOVE_TO_GRAPH)
            }
        })
    }
}

/// # Safety
///
/// `data` is a boxed [`Callback`], passed once.
unsafe extern "C" fn end(data: *mut c_void) {
    // SAFETY: the caller's promise is the same.
    run_callback(*unsafe { Box::from_raw(data.cast::<Callback>()) }, Ok(()));
}
