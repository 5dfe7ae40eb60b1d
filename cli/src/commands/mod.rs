//! The subcommands, one to a module.

mod config;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check a config string and show the settings that it gives
    Config(config::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Config(args) => config::run(&args),
        }
    }
}
