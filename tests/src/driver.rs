//! The simulated drivers, and how one is set up.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::{Control, Sandbox};

/// A vendor whose driver is simulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// NVIDIA's CUDA driver.
    Cuda,
    /// AMD's HIP runtime.
    Hip,
    /// Level Zero, in the place of its loader.
    LevelZero,
    /// The AWS Neuron runtime.
    Neuron,
}

impl Vendor {
    /// Every vendor.
    pub const ALL: [Self; 4] = [Self::Cuda, Self::Hip, Self::LevelZero, Self::Neuron];

    /// The name of its back end.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::LevelZero => "level-zero",
            Self::Neuron => "neuron",
        }
    }

    /// The names that its real library may have. The simulated one takes the first by default.
    pub(crate) fn sonames(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["libcuda.so.1", "libcuda.so"],
            Self::Hip => {
                &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"]
            }
            Self::LevelZero => &["libze_loader.so.1", "libze_loader.so"],
            Self::Neuron => &["libnrt.so.1", "libnrt.so"],
        }
    }

    /// The environment variable that holds the driver's first commands.
    pub(crate) fn variable(self) -> String {
        format!("SIMDRV_{}", self.name().to_uppercase().replace('-', "_"))
    }

    /// The shared library that cargo built beside the running test.
    pub fn library_path(self) -> PathBuf {
        let file = format!("libsimdrv_{}.so", self.name().replace('-', "_"));
        let path = env::current_exe().expect("the test has a path").with_file_name(file);
        assert!(path.exists(), "{} is missing: depend on its package", path.display());
        path
    }

    /// Its driver in the newest version, with one device of 16 GiB.
    pub fn driver(self) -> Driver {
        Driver { vendor: self, soname: self.sonames()[0].into(), setup: vec![], hidden: vec![] }
    }

    /// Its driver in every version that it can pose as.
    pub fn versions(self) -> Vec<Driver> {
        match self {
            Self::Cuda => [12, 13].map(|major| self.version(major)).into(),
            Self::Hip => [5, 6, 7].map(|major| self.version(major)).into(),
            Self::LevelZero | Self::Neuron => vec![self.driver()],
        }
    }

    /// Its driver posing as CUDA 12.0 or 13.0, or as ROCm 5.2, 6.0 or 7.0.
    pub fn version(self, major: usize) -> Driver {
        let driver = self.driver().set("version", major);
        match (self, major) {
            (Self::Cuda, 12) => driver.without(&["cuMemAdvise_v2", "cuMemPrefetchAsync_v2"]),
            (Self::Cuda, 13) | (Self::Hip, 7) => driver,
            (Self::Hip, 5) => driver.soname("libamdhip64.so.5").without(&["hipLaunchHostFunc"]),
            (Self::Hip, 6) => driver.soname("libamdhip64.so.6").set("granularity", 4096),
            _ => panic!("{self:?} cannot pose as version {major}"),
        }
    }

    /// Steers its driver. Call this inside [`Sandbox::run`].
    pub fn control(self) -> Control {
        let path = env::var_os(format!("{}_LIBRARY", self.variable()));
        Control::load(path.expect("this runs in a sandbox that has the driver"))
    }

    /// Runs `body` in a sandbox that has only the default [`driver`](Self::driver).
    pub fn run(self, body: impl FnOnce(&Control)) {
        self.driver().run(body);
    }
}

/// A simulated driver, as it will be installed in a [`Sandbox`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Driver {
    pub(crate) vendor: Vendor,
    pub(crate) soname: String,
    pub(crate) setup: Vec<String>,
    hidden: Vec<String>,
}

impl Driver {
    /// Whose it is.
    pub fn vendor(&self) -> Vendor {
        self.vendor
    }

    /// Has it start with a command of `simdrv_core::Driver::command`.
    pub fn command(mut self, line: impl Into<String>) -> Self {
        self.setup.push(line.into());
        self
    }

    /// Changes a setting of the core or of the vendor.
    pub fn set(self, key: &str, value: usize) -> Self {
        self.command(format!("set {key} {value}"))
    }

    /// Sets the number of devices.
    pub fn devices(self, count: usize) -> Self {
        self.set("devices", count)
    }

    /// Sets the bytes of memory on each device.
    pub fn capacity(self, bytes: usize) -> Self {
        self.set("capacity", bytes)
    }

    /// Lets work run only when the host waits for it, polls it or queues a callback behind it.
    pub fn lazy(self) -> Self {
        self.set("latency-ms", 3_600_000)
    }

    /// Installs it under another file name.
    pub fn soname(mut self, name: impl Into<String>) -> Self {
        self.soname = name.into();
        self
    }

    /// Takes exported functions away, as in an older version. The library must not call them or
    /// take their addresses itself.
    pub fn without(mut self, symbols: &[&str]) -> Self {
        self.hidden.extend(symbols.iter().map(|&symbol| symbol.to_owned()));
        self
    }

    /// Runs `body` in a sandbox that has only this driver.
    pub fn run(self, body: impl FnOnce(&Control)) {
        let vendor = self.vendor;
        Sandbox::new([self]).run(|| body(&vendor.control()));
    }

    pub(crate) fn install(&self, folder: &Path) {
        let (built, installed) = (self.vendor.library_path(), folder.join(&self.soname));
        if self.hidden.is_empty() {
            return std::os::unix::fs::symlink(built, installed).expect("the link is made");
        }
        // The dynamic symbols' names come first in the file. A misspelt one is never found.
        let mut bytes = fs::read(built).expect("the library is readable");
        for symbol in &self.hidden {
            let name = format!("\0{symbol}\0");
            let at = bytes.windows(name.len()).position(|window| window == name.as_bytes());
            bytes[at.unwrap_or_else(|| panic!("{symbol} is not exported")) + 1] = b'#';
        }
        fs::write(installed, bytes).expect("the copy is written");
    }
}
