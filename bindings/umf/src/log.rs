//! The logger. It is silent until `UMF_LOG` or `umf.logger.output` gives it somewhere to write.

use std::fmt::{Display, Write};
use std::fs::{File, OpenOptions};
use std::os::fd::AsFd;
use std::sync::Arc;

use usmpool::ffi::NoCancel;
use usmpool_pools::ForkSafeLock;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Level {
    Debug,
    Info,
    Warning,
    Error,
    Fatal,
}

/// Each level, in `UMF_LOG` and in a line of the log.
const LEVELS: [(Level, &str, &str); 5] = [
    (Level::Debug, "debug", "DEBUG"),
    (Level::Info, "info", "INFO"),
    (Level::Warning, "warning", "WARN"),
    (Level::Error, "error", "ERROR"),
    (Level::Fatal, "fatal", "FATAL"),
];

impl Level {
    pub(crate) fn numbered(number: usize) -> Option<Self> {
        LEVELS.get(number).map(|it| it.0)
    }

    fn named(name: &str) -> Option<Self> {
        LEVELS.iter().find(|it| it.1 == name).map(|it| it.0)
    }
}

#[derive(Clone)]
pub(crate) enum Output {
    Disabled,
    Stdout,
    Stderr,
    File(Arc<(String, File)>),
}

impl Output {
    /// A file is appended to.
    pub(crate) fn open(name: &str) -> std::io::Result<Self> {
        Ok(match name {
            "stdout" => Self::Stdout,
            "stderr" => Self::Stderr,
            path => {
                let file = OpenOptions::new().append(true).create(true).open(path)?;
                Self::File(Arc::new((path.into(), file)))
            }
        })
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Disabled => "disabled",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
            Self::File(file) => &file.0,
        }
    }

    /// One call for a line, so that those of several threads stay whole. It takes none of the
    /// standard library's locks, which a fork would not respect.
    fn write(&self, line: &str) {
        let descriptor = match self {
            Self::Disabled => return,
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
            Self::File(file) => file.1.as_fd(),
        };
        let _ = rustix::io::retry_on_intr(|| rustix::io::write(descriptor, line.as_bytes()));
    }
}

#[derive(Clone)]
pub(crate) struct Logger {
    pub(crate) output: Output,
    pub(crate) level: Level,
    /// Only reported, since no line is ever held back.
    pub(crate) flush_level: Level,
    pub(crate) has_timestamp: bool,
    pub(crate) has_pid: bool,
}

impl Logger {
    fn from_environment() -> Self {
        let text = std::env::var("UMF_LOG").unwrap_or_default();
        let option =
            |name: &str| text.split(';').find_map(|it| it.strip_prefix(name)?.strip_prefix(':'));
        let level = |name| option(name).and_then(Level::named).unwrap_or(Level::Error);
        let output = match option("output").map(|it| (it, it.strip_prefix("file,"))) {
            _ if text.is_empty() => Output::Disabled,
            Some((_, Some(path))) => Output::open(path).unwrap_or_else(|error| {
                Output::Stderr.write(&format!("[ERROR UMF] cannot log to {path}: {error}\n"));
                Output::Disabled
            }),
            Some(("stdout", _)) => Output::Stdout,
            _ => Output::Stderr,
        };
        Self {
            output,
            level: level("level"),
            flush_level: level("flush"),
            has_timestamp: option("timestamp") == Some("yes"),
            has_pid: option("pid") == Some("yes"),
        }
    }

    /// Reads or changes the settings.
    pub(crate) fn with<T>(access: impl FnOnce(&mut Self) -> T) -> T {
        static LOGGER: ForkSafeLock<Option<Logger>> = ForkSafeLock::new(None);
        access(LOGGER.write().get_or_insert_with(Self::from_environment))
    }
}

/// Writes a line, if its level is wanted.
#[cold]
pub(crate) fn log(level: Level, message: &dyn Display) {
    let _no_cancel = NoCancel::enter();
    let is_wanted = |it: &Logger| level >= it.level && !matches!(it.output, Output::Disabled);
    // The lock is not held for long: finding the time zone calls the program's `malloc`.
    let Some(logger) = Logger::with(|it| is_wanted(it).then(|| it.clone())) else { return };
    let mut header = if logger.has_timestamp { local_time() } else { String::new() };
    if logger.has_pid {
        // SAFETY: it has no conditions.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        let _ = write!(header, "PID:{:<6} TID:{thread:<6} ", std::process::id());
    }
    logger.output.write(&format!("[{header}{:<5} UMF] {message}\n", LEVELS[level as usize].2));
}

fn local_time() -> String {
    let mut text = [0_u8; 32];
    // SAFETY: zeros are a valid time, and each call writes only to what it is given.
    let len = unsafe {
        let mut local = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &raw mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), c"%FT%T ".as_ptr(), &raw const local)
    };
    String::from_utf8_lossy(&text[..len]).into_owned()
}
