//! Settings for pools and providers that are yet to be created, by their names.

use usmpool_pools::ForkSafeLock;

use super::logger;
use super::query::{Query, WILDCARD, split};
use crate::abi::{self, CtlEntry, INVALID_CTL_PATH, NOT_SUPPORTED};
use crate::boundary::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Pool,
    Provider,
}

impl Family {
    pub(super) fn named(node: &str) -> Option<Self> {
        match node {
            "pool" => Some(Self::Pool),
            "provider" => Some(Self::Provider),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Entry {
    family: Family,
    name: String,
    pub(crate) path: String,
    /// Says whether the value is binary, or a C string.
    source: i32,
    value: Vec<u8>,
}

/// Oldest first, so that the last one wins.
static SETTINGS: ForkSafeLock<Option<Vec<Entry>>> = ForkSafeLock::new(None);

fn from_environment() -> Vec<Entry> {
    let given = std::env::var("UMF_CONF").unwrap_or_default();
    let file = std::env::var_os("UMF_CONF_FILE").and_then(|it| std::fs::read_to_string(it).ok());
    let lines = file.iter().flat_map(|text| text.lines());
    let file: String = lines.flat_map(|line| line.split('#').next()).collect();
    let entries = given.split(';').chain(file.split(';'));
    let of_logger = entries.clone().filter_map(|it| it.trim().strip_prefix("umf.logger."));
    for (node, value) in of_logger.filter_map(|it| it.split_once('=')) {
        let _ = logger::set(node.trim(), value.trim());
    }
    entries.filter_map(Entry::parse).collect()
}

/// Reads `UMF_CONF` and `UMF_CONF_FILE`, unless that has been done.
pub(crate) fn load() {
    SETTINGS.write().get_or_insert_with(from_environment);
}

impl Entry {
    /// Reads `umf.FAMILY.default.NAME.PATH=VALUE`.
    fn parse(entry: &str) -> Option<Self> {
        let (path, value) = entry.split_once('=').filter(|(path, _)| !path.contains(WILDCARD))?;
        let (family, rest) = split(path.trim().strip_prefix("umf.")?);
        let (name, path) = split(rest.strip_prefix("default.")?);
        let (family, value) = (Family::named(family)?, format!("{}\0", value.trim()).into_bytes());
        Some(Self { family, name: name.into(), path: path.into(), source: abi::FROM_TEXT, value })
    }

    /// The value as an `int` or a `size_t`.
    pub(crate) fn number(&self) -> Option<usize> {
        let bytes = self.value.as_slice();
        if self.source == abi::FROM_PROGRAM {
            let int = || usize::try_from(i32::from_ne_bytes(bytes.try_into().ok()?)).ok();
            return bytes.try_into().ok().map(usize::from_ne_bytes).or_else(int);
        }
        let text = str::from_utf8(bytes).ok()?.trim_end_matches('\0');
        match text.strip_prefix("0x") {
            Some(digits) => usize::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        }
    }
}

pub(crate) fn settings_for(family: Family, name: &str) -> Vec<Entry> {
    let mut settings = SETTINGS.write();
    settings
        .get_or_insert_with(from_environment)
        .iter()
        .filter(|it| it.family == family && it.name == name)
        .cloned()
        .collect()
}

/// Reads or writes a default.
pub(super) fn access(family: Family, name: &str, path: &str, query: &Query) -> Result {
    let is_same = |it: &Entry| it.family == family && it.name == name && it.path == path;
    let mut settings = SETTINGS.write();
    let settings = settings.get_or_insert_with(from_environment);
    match query.kind() {
        _ if path.contains(WILDCARD) => Err(NOT_SUPPORTED),
        abi::QUERY_READ => query
            .answer_bytes(&settings.iter().rfind(|it| is_same(it)).ok_or(INVALID_CTL_PATH)?.value),
        abi::QUERY_WRITE => {
            let (source, value) = (abi::FROM_PROGRAM, query.bytes()?.to_vec());
            settings.retain(|it| !is_same(it));
            settings.push(Entry { family, name: name.into(), path: path.into(), source, value });
            Ok(())
        }
        _ => Err(NOT_SUPPORTED),
    }
}

/// Gives a new pool or provider its defaults. As in UMF, one that it refuses is passed over.
///
/// # Safety
///
/// The entry takes that state.
pub(crate) unsafe fn apply_defaults(
    family: Family,
    name: &str,
    entry: Option<CtlEntry>,
    state: usize,
) {
    for mut setting in settings_for(family, name) {
        // SAFETY: the caller's promise, and the value outlives its query.
        unsafe {
            let query = Query::new(setting.source, abi::QUERY_WRITE, Some(&mut setting.value));
            let _ = query.forward(entry, state, &setting.path);
        }
    }
}

/// Tells a new pool or provider that it has had all its defaults.
///
/// # Safety
///
/// The entry takes that state.
pub(crate) unsafe fn post_initialize(entry: Option<CtlEntry>, state: usize) -> Result {
    // SAFETY: the caller's promise, and there is no value.
    let outcome = unsafe {
        Query::new(abi::FROM_PROGRAM, abi::QUERY_RUN, None).forward(entry, state, "post_initialize")
    };
    if outcome == Err(INVALID_CTL_PATH) { Ok(()) } else { outcome }
}
