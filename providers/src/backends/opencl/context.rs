//! A context, and releasing what is made in it.

use std::ptr::null_mut;
use std::sync::Arc;

use super::api;
use super::platform::{DEFERRED, FORK, Platform};
use crate::backends::driver::Handle;
use crate::traits::Result;

/// A reference to an OpenCL object, which may be dropped in a callback or a forked child.
pub(super) struct Object {
    pub(super) handle: Handle,
    /// `None` if it is only borrowed.
    release: Option<unsafe extern "C" fn(Handle) -> i32>,
}

impl Object {
    /// # Safety
    ///
    /// The caller gives up a reference to `handle`, which `release` releases.
    pub(super) unsafe fn owned(
        handle: Handle,
        release: Option<unsafe extern "C" fn(Handle) -> i32>,
    ) -> Self {
        Self { handle, release }
    }

    /// # Safety
    ///
    /// The object outlives the result.
    pub(super) unsafe fn borrowed(handle: usize) -> Result<Self> {
        Ok(Self { handle: Handle::non_null(handle)?, release: None })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let (Some(release), Ok(())) = (self.release, FORK.check()) {
            let handle = self.handle;
            // SAFETY: the reference is ours, and the driver keeps what queued work needs.
            DEFERRED.run(move || _ = unsafe { release(handle) });
        }
    }
}

pub(super) struct Context {
    pub(super) platform: Arc<Platform>,
    pub(super) object: Object,
}

impl Context {
    pub(super) fn create(platform: Arc<Platform>) -> Result<Self> {
        let properties = [api::CL_CONTEXT_PLATFORM, platform.handle.0 as isize, 0];
        let devices: Vec<_> = platform.devices.iter().map(|device| device.handle).collect();
        let (create, count) = (platform.api.clCreateContext, devices.len() as u32);
        // SAFETY: the devices are the platform's, and the new context is ours.
        let object = unsafe {
            let handle = api::create("clCreateContext", |status| {
                create(properties.as_ptr(), count, devices.as_ptr(), None, null_mut(), status)
            })?;
            Object::owned(handle, Some(platform.api.clReleaseContext))
        };
        Ok(Self { platform, object })
    }
}
