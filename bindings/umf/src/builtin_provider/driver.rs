//! Loading a vendor's library.

use crate::abi;
use crate::boundary::Result;

/// A driver's library, which stays loaded.
pub(super) struct Driver(std::mem::ManuallyDrop<libloading::Library>);

impl Driver {
    pub(super) fn load(soname: impl AsRef<std::ffi::OsStr>) -> Result<Self> {
        // SAFETY: the names are those of vendors' drivers, which the caller already uses.
        let library = unsafe { libloading::Library::new(soname.as_ref()) };
        Ok(Self(std::mem::ManuallyDrop::new(library.map_err(|_| abi::DEPENDENCY_UNAVAILABLE)?)))
    }

    /// # Safety
    ///
    /// `F` is the function's type.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise, and the library is never unloaded.
        unsafe { self.0.get(name) }.map(|it| *it).map_err(|_| abi::DEPENDENCY_UNAVAILABLE)
    }
}
