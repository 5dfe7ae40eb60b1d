//! The nodes under `umf.logger`.

#![forbid(unsafe_code)]

use super::query::Query;
use crate::abi::{self, INVALID_ARGUMENT, INVALID_CTL_PATH};
use crate::boundary::{Result, require};
use crate::log::{Level, Logger, Output};

const MAX_PATH: usize = 256;

pub(super) fn access(node: &str, query: &Query) -> Result {
    require(query.size() > 0 || query.kind() == abi::QUERY_RUN)?;
    let logger = Logger::with(|it| it.clone());
    // Programs pass a `bool` or an `int` for a switch.
    let (value, least_size) = match node {
        "level" => (logger.level as u8, size_of::<i32>()),
        "flush_level" => (logger.flush_level as u8, size_of::<i32>()),
        "timestamp" => (logger.has_timestamp.into(), 1),
        "pid" => (logger.has_pid.into(), 1),
        "output" if query.kind() == abi::QUERY_READ => {
            return query.answer_text(logger.output.name());
        }
        "output" => (0, 1),
        _ => return Err(INVALID_CTL_PATH),
    };
    require(query.size() >= least_size)?;
    let is_int = query.size() >= size_of::<i32>();
    match query.kind() {
        abi::QUERY_READ if is_int => query.answer_bytes(&i32::from(value).to_ne_bytes()),
        abi::QUERY_READ => query.answer_bytes(&[value]),
        abi::QUERY_WRITE if node == "output" => set(node, &query.text()?),
        abi::QUERY_WRITE if least_size == 1 => set(node, &query.bytes()?[0].to_string()),
        abi::QUERY_WRITE => set(node, &query.int()?.to_string()),
        _ => Err(INVALID_ARGUMENT),
    }
}

/// Takes a value as `UMF_CONF` has it.
pub(super) fn set(node: &str, value: &str) -> Result {
    let level = || value.parse().ok().and_then(Level::numbered).ok_or(INVALID_ARGUMENT);
    let is_on = value.starts_with(|first| matches!(first, '1'..='9' | 'y' | 'Y'));
    match node {
        "level" => level().map(|level| Logger::with(|it| it.level = level))?,
        "flush_level" => level().map(|level| Logger::with(|it| it.flush_level = level))?,
        "timestamp" => Logger::with(|it| it.has_timestamp = is_on),
        "pid" => Logger::with(|it| it.has_pid = is_on),
        "output" => {
            require(value.len() <= MAX_PATH)?;
            let output = Output::open(value).map_err(|_| INVALID_ARGUMENT)?;
            Logger::with(|it| it.output = output);
        }
        _ => return Err(INVALID_CTL_PATH),
    }
    Ok(())
}
