//! `usmpool kit`: all that one visit to a device can check and measure.
//!
//! Each step is a process of its own, so that a crash or a hang costs only that step, and no
//! allocator's cache counts against the next one.

mod costs;
mod step;
mod text;
mod trace;

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context as _;
use clap::ValueEnum as _;
use serde::Serialize;
use serde_json::Value;

use crate::options::{Device, DeviceArgs};
use crate::output;
use step::{Runner, Step};
use trace::Allocator;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The traces to replay
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    /// The folder for results.json and results.txt
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    output: PathBuf,
    /// Stop the steps that have not ended by then
    #[arg(long, value_name = "N", default_value_t = 570)]
    seconds: u32,
    /// The kit's script that trains a model in PyTorch and CuPy
    #[arg(long, value_name = "FILE")]
    frameworks: Option<PathBuf>,
    /// Be one step, and print its JSON
    #[arg(long, hide = true, value_enum)]
    step: Option<Part>,
    #[arg(long, hide = true, value_enum, default_value = "pool")]
    allocator: Allocator,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    Costs,
    Verify,
    Measure,
}

/// Scripts depend on these names.
#[derive(Serialize)]
struct Results {
    /// If so, no figure says anything about hardware.
    simulated: bool,
    usmpool: &'static str,
    backend: String,
    device: usize,
    device_name: String,
    driver_version: Option<String>,
    kernel_module: Option<String>,
    steps: Vec<Step>,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let device = args.device.open_accelerator()?;
    let trace = || args.traces.first().context("the step needs a trace");
    let data = match args.step {
        None => return run_all(args, &device),
        Some(Part::Costs) => costs::measure(&device),
        Some(Part::Verify) => trace::verify(&device, trace()?),
        Some(Part::Measure) => trace::measure(&device, trace()?, args.allocator),
    };
    output::json(&data.or_else(step::skipped_if_unsupported)?)
}

fn run_all(args: &Args, device: &Device) -> anyhow::Result<()> {
    let write = |name, text: &str| {
        let path = args.output.join(name);
        let written = fs::create_dir_all(&args.output).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))
    };
    let mut results = Results {
        simulated: is_simulated(device),
        usmpool: env!("CARGO_PKG_VERSION"),
        backend: device.backend.name().into(),
        device: device.number,
        device_name: device.name().into(),
        driver_version: device.backend.driver_version(),
        kernel_module: kernel_module(device.backend.name()),
        steps: Vec::new(),
    };
    let plan = plan(args, device)?;
    let mut runner = Runner::new(Duration::from_secs(args.seconds.into()), plan.len());
    for (kind, subject, variant, mut command) in plan {
        results.steps.push(runner.run(kind, subject, variant, &mut command));
        // After each step, in case the next takes the machine down.
        write("results.json", &serde_json::to_string_pretty(&results)?)?;
        write("results.txt", &format!("{results}\n"))?;
    }
    output::line(&results)?;
    output::line(format_args!(
        "\nwrote results.json and results.txt in {}",
        args.output.display()
    ))?;
    let failed = results.steps.iter().filter(|step| step.result == step::FAILED).count();
    anyhow::ensure!(failed == 0, "{failed} of {} steps failed", results.steps.len());
    Ok(())
}

/// A step's kind, subject and variant, and its program.
type Planned = (&'static str, String, String, Command);

/// The steps, those that find faults first.
fn plan(args: &Args, device: &Device) -> anyhow::Result<Vec<Planned>> {
    let (program, number) = (std::env::current_exe()?, device.number.to_string());
    let on_device = ["--backend", device.backend.name(), "--device", &number];
    let own = |arguments: &[&str], trace: Option<&PathBuf>| {
        let mut command = Command::new(&program);
        command
            .args(arguments)
            .args(on_device)
            .args(trace.iter().flat_map(|it| ["--".into(), OsString::from(it)]));
        command
    };
    let name_of = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.split('.').next().unwrap_or_default().to_owned()
    };
    let mut plan = vec![
        ("selftest", String::new(), String::new(), own(&["selftest", "--json"], None)),
        ("costs", String::new(), String::new(), own(&["kit", "--step", "costs"], None)),
    ];
    for path in &args.traces {
        plan.push((
            "verify",
            name_of(path),
            String::new(),
            own(&["kit", "--step", "verify"], Some(path)),
        ));
    }
    for path in &args.traces {
        for allocator in Allocator::value_variants().iter().map(|it| it.name()) {
            let command = own(&["kit", "--step", "measure", "--allocator", allocator], Some(path));
            plan.push(("trace", name_of(path), allocator.into(), command));
        }
    }
    if let Some(script) = &args.frameworks {
        for framework in ["torch", "cupy"] {
            for allocator in ["own", "usmpool"] {
                let mut command =
                    Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
                command.arg(script).args([framework, allocator, device.backend.name(), &number]);
                plan.push(("training", framework.into(), allocator.into(), command));
            }
        }
    }
    Ok(plan)
}

fn is_simulated(device: &Device) -> bool {
    let has_library =
        fs::read_to_string("/proc/self/maps").is_ok_and(|it| it.contains("libsimdrv"));
    has_library || device.name().to_lowercase().starts_with("simulated")
}

/// The driver's part in the kernel, with its version where it has one of its own.
fn kernel_module(backend: &str) -> Option<String> {
    let names: &[&str] = match backend {
        "cuda" => &["nvidia"],
        "hip" => &["amdgpu"],
        "level-zero" => &["xe", "i915"],
        "neuron" => &["neuron"],
        _ => &[],
    };
    let name =
        names.iter().find(|name| fs::exists(format!("/sys/module/{name}")).unwrap_or(false))?;
    let version = fs::read_to_string(format!("/sys/module/{name}/version"))
        .or_else(|_| fs::read_to_string("/proc/sys/kernel/osrelease"));
    Some(format!("{name} {}", version.ok()?.trim()))
}

impl Results {
    /// What a step printed, or null.
    fn data(&self, kind: &str, subject: &str, variant: &str) -> &Value {
        let is_it = |it: &&Step| (it.kind, &*it.subject, &*it.variant) == (kind, subject, variant);
        self.steps.iter().find(is_it).map_or(&Value::Null, |step| &step.data)
    }
}
