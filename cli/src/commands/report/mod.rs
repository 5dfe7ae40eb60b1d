//! `usmpool report`: writes a page about a trace under one or several configs.

mod data;
mod destination;
mod map;
mod profile;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use usmpool::Config;

use crate::options::{self, DefaultsName, TestbedArgs, TraceArgs};
use crate::{output, progress};
use data::{ConfigData, PageData};
use profile::Profile;

/// The page has a colour for each.
const MAX_CONFIGS: usize = 6;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    trace: TraceArgs,
    /// The page to write, or - for standard output. Only an earlier report is replaced
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// The defaults that the config strings are applied on top of; `tuned,ur` shows both
    /// [default: tuned]
    #[arg(long, value_enum, value_delimiter = ',')]
    defaults: Vec<DefaultsName>,
    /// A config string; repeat the option to compare several [default: from the environment]
    #[arg(long, value_name = "STRING", allow_hyphen_values = true)]
    #[arg(value_parser = options::config_string)]
    config: Vec<String>,
    #[command(flatten)]
    testbed: TestbedArgs,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let configs = named_configs(args)?;
    let count = configs.len();
    ensure!(count <= MAX_CONFIGS, "a page shows up to {MAX_CONFIGS} configs, and not {count}");
    let path = &args.output;
    let is_stdout = path.as_os_str() == "-";
    let cannot_write = || format!("cannot write {}", path.display());
    if !is_stdout {
        destination::check(path).with_context(cannot_write)?;
    }
    let testbed = args.testbed.open()?;
    let (trace, skipped) = args.trace.load()?;

    let bar = progress::percent(2 * trace.len() * count as u64, "replaying");
    let mut page = PageData::new(args.trace.name(), testbed.name.clone(), &trace, skipped);
    for (done, (name, config)) in (1..).zip(configs) {
        let profile = Profile::new(&trace, &testbed, &config, |events| bar.inc(events))
            .with_context(|| format!("replaying {} with {name}", args.trace.name()))?;
        page.configs.push(ConfigData::new(name, &config, &profile));
        bar.set_position(2 * trace.len() * done);
    }
    drop(bar);

    let html = html(&page)?;
    if is_stdout {
        return output::line(html.trim_end());
    }
    destination::write(path, &html).with_context(cannot_write)?;
    page.configs.iter().try_for_each(|config| output::line(config.summary()))?;
    output::line(format_args!("wrote {}", path.display()))
}

/// Each string on each set of defaults.
fn named_configs(args: &Args) -> anyhow::Result<Vec<(String, Config)>> {
    let strings = each_or_none(args.config.iter().map(String::as_str));
    let mut configs = Vec::new();
    for defaults in each_or_none(args.defaults.iter().copied()) {
        for &string in &strings {
            let config = options::config(string, defaults)?;
            let base = defaults.unwrap_or_default();
            let name = match string {
                _ if config == Config::new(base.into()) => format!("{base} defaults"),
                Some(string) if args.defaults.len() > 1 => format!("{string} on {base}"),
                Some(string) => string.into(),
                None if defaults.is_some() => format!("USMPOOL_CONFIG on {base}"),
                None => "the environment's config".into(),
            };
            configs.push((name, config));
        }
    }
    Ok(configs)
}

fn each_or_none<T>(values: impl Iterator<Item = T>) -> Vec<Option<T>> {
    let values: Vec<_> = values.map(Some).collect();
    if values.is_empty() { vec![None] } else { values }
}

fn html(page: &PageData) -> anyhow::Result<String> {
    // With no `<`, no text can end the script element or open a comment in it.
    let data = serde_json::to_string(page)?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        data = data,
        script = concat!(include_str!("drawing.js"), include_str!("page.js")),
    ))
}
