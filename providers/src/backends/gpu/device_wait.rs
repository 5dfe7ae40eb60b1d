//! Waiting for every context whose kernels and copies may use the back end's memory.

use super::Driver;
use super::backend::{Gpu, device_count};
use super::capture::is_capturing;
use super::device::{handle_of, has_primary_context, in_context};
use crate::backends::driver::Handle;
use crate::traits::{DeviceWait, ErrorKind, NoCancel, ProviderError, Result, wait_for_all};

impl DeviceWait for Gpu {
    fn driver_id(&self) -> usize {
        std::ptr::from_ref(self.driver).addr()
    }

    /// Pinned and managed memory are portable, so devices that the back end leaves out count too.
    fn synchronize_devices(&self) -> Result<()> {
        let driver = self.driver;
        driver.admit()?;
        let own: Vec<_> = self.devices.iter().filter_map(|it| it.context_in_use()).collect();
        // SAFETY: the devices keep their contexts alive.
        let in_own = own.iter().map(|&context| unsafe { synchronize(driver, context) });
        let in_primary = (0..device_count(driver)?).map(|it| synchronize_primary(driver, it, &own));
        wait_for_all(in_own.chain(in_primary))
    }
}

/// Waits for a device's primary context, unless it does not exist or is among `done`.
fn synchronize_primary(driver: &Driver, ordinal: i32, done: &[Handle]) -> Result<()> {
    let device = handle_of(driver, ordinal)?;
    if has_primary_context(driver, device)? == Some(false) {
        return Ok(());
    }
    let _no_cancel = NoCancel::enter();
    let context = driver.vendor.retain_context(device)?;
    // SAFETY: it is retained.
    let outcome = (!done.contains(&context)).then(|| unsafe { synchronize(driver, context) });
    driver.vendor.release_context(device);
    outcome.unwrap_or(Ok(()))
}

/// # Safety
///
/// The context is live.
unsafe fn synchronize(driver: &Driver, context: Handle) -> Result<()> {
    // SAFETY: the caller's promise is the same, and every context has the default stream.
    unsafe {
        in_context(driver, context, |driver| {
            // This shows the capture of any blocking stream, also of one that was never adopted.
            if is_capturing(driver, Handle::NULL)? {
                let why = "waiting for a device is not possible during a graph capture";
                return Err(ProviderError::new(ErrorKind::Unsupported, why));
            }
            driver.synchronize_context()
        })
    }
}
