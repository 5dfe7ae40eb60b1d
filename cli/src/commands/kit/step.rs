//! Running one step in a process of its own, within the time that is left.

use std::fs::File;
use std::io::{self, Seek};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};
use usmpool::ProviderError;
use usmpool::providers::ErrorKind;

use crate::progress;

pub(super) const FAILED: &str = "failed";
/// A step that hangs leaves this long for each later one, or at least half of what it was offered.
const KEPT_FOR_EACH: Duration = Duration::from_secs(15);

/// Scripts depend on these names.
#[derive(Serialize)]
pub(super) struct Step {
    pub(super) kind: &'static str,
    /// The trace or the framework.
    pub(super) subject: String,
    /// The allocator.
    pub(super) variant: String,
    pub(super) result: &'static str,
    pub(super) detail: String,
    pub(super) data: Value,
}

/// What a step prints for what the driver lacks.
pub(super) fn skipped_if_unsupported(error: anyhow::Error) -> anyhow::Result<Value> {
    let cause = error.downcast_ref().and_then(usmpool::Error::provider_error);
    match cause.or(error.downcast_ref::<ProviderError>()) {
        Some(cause) if cause.kind() == ErrorKind::Unsupported => {
            Ok(json!({ "skipped": cause.message() }))
        }
        _ => Err(error),
    }
}

pub(super) struct Runner {
    deadline: Instant,
    steps_left: u32,
}

impl Runner {
    pub(super) fn new(time: Duration, steps: usize) -> Self {
        Self { deadline: Instant::now() + time, steps_left: steps as u32 }
    }

    pub(super) fn run(
        &mut self,
        kind: &'static str,
        subject: String,
        variant: String,
        command: &mut Command,
    ) -> Step {
        let spinner = progress::spinner("");
        spinner.set_message(format!("{kind} {subject} {variant}"));
        self.steps_left -= 1;
        let left = self.deadline.saturating_duration_since(Instant::now());
        let time = left - (KEPT_FOR_EACH * self.steps_left).min(left / 2);
        let (result, detail, data) = match run_for(command, time) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                ("skipped", format!("there is no {}", command.get_program().display()), Value::Null)
            }
            Err(error) => (FAILED, error.to_string(), Value::Null),
            Ok((status, stdout, stderr)) => {
                let data: Value = serde_json::from_str(&stdout).unwrap_or_default();
                let last_words = stderr.trim().lines().last().unwrap_or_default();
                match (status, data["skipped"].as_str()) {
                    (None, _) => (FAILED, format!("it was stopped after {time:.0?}"), data),
                    (Some(it), _) if !it.success() => (FAILED, format!("{it}: {last_words}"), data),
                    (_, Some(why)) => ("skipped", why.to_owned(), Value::Null),
                    _ if data.is_null() => (FAILED, "it printed no JSON".into(), data),
                    _ => match data["failed"].as_str() {
                        Some(why) => (FAILED, why.to_owned(), data),
                        None => ("passed", String::new(), data),
                    },
                }
            }
        };
        Step { kind, subject, variant, result, detail, data }
    }
}

/// The status, unless the time ran out, and the standard output and error.
fn run_for(
    command: &mut Command,
    time: Duration,
) -> io::Result<(Option<ExitStatus>, String, String)> {
    // Files, since nothing has to read them meanwhile, and a grandchild cannot keep them from ending.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let (mut child, start) = (command.spawn()?, Instant::now());
    let status = loop {
        match child.try_wait()? {
            None if start.elapsed() < time => std::thread::sleep(Duration::from_millis(10)),
            // It is not waited for: one that is stuck in a driver may never end.
            None => break child.kill().map(|()| None)?,
            status => break status,
        }
    };
    let text = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| io::copy(&mut file, &mut bytes))?;
        io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok((status, text(stdout)?, text(stderr)?))
}
