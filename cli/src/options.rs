//! Arguments that subcommands share.

use std::fmt;
use std::sync::Arc;

use anyhow::Context;
use clap::builder::PossibleValuesParser;
use usmpool::providers::{BACKEND_NAMES, Backend, open_backend};
use usmpool::{Config, Defaults};

/// The values of `--defaults`.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum DefaultsName {
    /// Pool device and host memory of any size
    #[default]
    Tuned,
    /// Behave as Unified Runtime does
    Ur,
}

impl From<DefaultsName> for Defaults {
    fn from(name: DefaultsName) -> Self {
        match name {
            DefaultsName::Tuned => Self::Tuned,
            DefaultsName::Ur => Self::Ur,
        }
    }
}

/// The value parser of a config string. That may start with `-`, so that the config parser can
/// explain it, but a mistyped option is still bad usage.
pub(crate) fn config_string(text: &str) -> Result<String, &'static str> {
    match text.strip_prefix("--") {
        Some(name) if name.starts_with(char::is_alphabetic) => Err("there is no such option"),
        _ => Ok(text.into()),
    }
}

/// The value parser of `--backend`.
fn backend_name() -> PossibleValuesParser {
    PossibleValuesParser::new(BACKEND_NAMES)
}

/// Which device to work on.
#[derive(clap::Args)]
pub(crate) struct Target {
    /// The back end [default: the first that has an accelerator, else system]
    #[arg(long, value_name = "NAME", value_parser = backend_name())]
    backend: Option<String>,
    /// The device's number, as `usmpool devices` lists it [default: 0, or that first accelerator]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
}

/// A device that exists.
pub(crate) struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) number: usize,
}

impl Target {
    pub(crate) fn open(&self) -> anyhow::Result<Device> {
        let first = |name| {
            let backend = open_backend(name).with_context(|| format!("cannot open {name}"))?;
            anyhow::Ok(Device { backend, number: 0 })
        };
        let Device { backend, number } = match &self.backend {
            Some(name) => first(name.as_str())?,
            None => first_accelerator().map_or_else(|| first("system"), Ok)?,
        };
        let (number, count) = (self.device.unwrap_or(number), backend.devices().len());
        anyhow::ensure!(
            number < count,
            "{} has no device {number}: it has {count}",
            backend.name()
        );
        Ok(Device { backend, number })
    }
}

fn first_accelerator() -> Option<Device> {
    BACKEND_NAMES.iter().find_map(|name| {
        let backend = open_backend(name).ok()?;
        let number = backend.devices().iter().position(|device| device.is_accelerator)?;
        Some(Device { backend, number })
    })
}

impl Device {
    pub(crate) fn name(&self) -> &str {
        &self.backend.devices()[self.number].name
    }

    /// A context in which this is device 0.
    pub(crate) fn context(&self, config: Config) -> usmpool::Result<usmpool::Context> {
        usmpool::Context::with_devices(self.backend.clone(), &[self.number], config)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, device {} ({})", self.backend.name(), self.number, self.name())
    }
}
