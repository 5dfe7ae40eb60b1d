//! Loading a driver at run time.

use std::error::Error;
use std::ffi::{OsStr, c_void};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::traits::{ErrorKind, NoCancel, ProviderError, Result};

/// Somewhere to look up the functions of a [table](super::c_functions).
pub(crate) trait Symbols {
    /// The address of a function.
    fn find(&self, name: &str) -> Option<NonNull<c_void>>;

    /// The error for a required function that is not there.
    fn missing(&self, name: &str) -> ProviderError;
}

/// A shared library that is never unloaded, since drivers leave threads and exit handlers behind.
pub(crate) struct Library {
    library: ManuallyDrop<libloading::Library>,
    name: String,
}

impl Library {
    /// Loads the first of `names` that loads. Each is a soname or a path.
    ///
    /// # Safety
    ///
    /// Loading runs the library's initialisers, so each name has to be a well-behaved library's.
    pub(crate) unsafe fn load<N: AsRef<OsStr>>(names: &[N]) -> Result<Self> {
        let _no_cancel = NoCancel::enter();
        let mut failures = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            // SAFETY: the caller vouches for the library.
            match unsafe { libloading::Library::new(name) } {
                Ok(library) => {
                    let name = name.display().to_string();
                    return Ok(Self { library: ManuallyDrop::new(library), name });
                }
                Err(error) => {
                    let reason = error.source().unwrap_or(&error).to_string();
                    let name = name.display().to_string();
                    let reason = reason.strip_prefix(&format!("{name}: ")).unwrap_or(&reason);
                    failures.push(format!("{name} ({reason})"));
                }
            }
        }
        let message = format!("could not load {}", failures.join(" or "));
        Err(ProviderError::new(ErrorKind::Unavailable, message))
    }

    /// The soname or path that loaded.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }
}

impl Symbols for Library {
    fn find(&self, name: &str) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is only read as an address.
        let symbol = unsafe { self.library.get::<*mut c_void>(name) }.ok()?;
        NonNull::new(*symbol)
    }

    fn missing(&self, name: &str) -> ProviderError {
        ProviderError::new(ErrorKind::Unavailable, format!("{} has no symbol {name}", self.name))
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    crate::backends::driver::c_functions! {
        struct Present {
            required { fn abs(value: i32) -> i32; }
            optional { fn no_such_function(); }
        }
    }

    crate::backends::driver::c_functions! {
        #[expect(dead_code, reason = "it never loads")]
        struct Absent {
            required { fn no_such_function(); }
            optional {}
        }
    }

    #[test]
    fn an_error_names_every_library_looked_for() {
        // SAFETY: neither exists.
        let error = unsafe { Library::load(&["libabsent.so.2", "libabsent.so.1"]) }.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().contains("libabsent.so.2 (cannot open"), "{error}");
        assert!(error.message().contains("libabsent.so.1 (cannot open"), "{error}");
    }

    #[test]
    fn only_required_symbols_have_to_exist() {
        // SAFETY: the C library is loaded already, and `abs` has that signature.
        unsafe {
            let library = Library::load(&["libabsent.so.1", "libc.so.6"]).unwrap();
            let table = Present::load(&library).unwrap();
            assert_eq!((table.abs)(-3), 3);
            assert!(table.no_such_function.is_none());
            let error = Absent::load(&library).err().unwrap();
            assert_eq!(error.message(), "libc.so.6 has no symbol no_such_function");
        }
    }
}
