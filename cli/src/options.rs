//! Arguments that subcommands share.

use usmpool::Defaults;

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
