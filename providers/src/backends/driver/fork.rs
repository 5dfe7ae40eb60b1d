//! Refusing to use a driver in a forked child.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::traits::{ErrorKind, ProviderError, Result};

/// The process that first used a driver. Each back end keeps one in a `static`, so that opening
/// the driver anew in a child is refused too.
pub(crate) struct ForkGuard {
    driver: &'static str,
    owner: AtomicU32,
}

impl ForkGuard {
    const UNCLAIMED: u32 = 0;

    pub(crate) const fn new(driver: &'static str) -> Self {
        Self { driver, owner: AtomicU32::new(Self::UNCLAIMED) }
    }

    /// Fails unless this is the process that first called it. Call it before taking any lock,
    /// since another thread may have held that lock at the fork.
    pub(crate) fn check(&self) -> Result<()> {
        let process = std::process::id();
        let mut owner = self.owner.load(Ordering::Relaxed);
        if owner == Self::UNCLAIMED {
            self.owner.store(process, Ordering::Relaxed);
            owner = process;
        }
        if owner == process {
            return Ok(());
        }
        let message = format!("{} was initialised by process {owner}", self.driver);
        Err(ProviderError::new(ErrorKind::Forked, message))
    }
}
