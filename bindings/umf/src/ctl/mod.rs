//! `umfCtlGet`, `umfCtlSet` and `umfCtlExec`: a tree of settings and statistics.

pub(crate) mod defaults;
mod logger;
pub(crate) mod query;

use std::ffi::CStr;

use defaults::Family;
use query::{Query, split};

use crate::abi::{self, INVALID_ARGUMENT, INVALID_CTL_PATH};
use crate::boundary::{Argument, Result, exports, logged, require};
use crate::pool::UmfPool;
use crate::provider::Provider;

exports! {
    fn usmpool_umf_query(path: &CStr, query: &Query) {
        // SAFETY: the caller's promise.
        logged("umfCtl", || unsafe { dispatch(path, query) })
    }
}

/// # Safety
///
/// As for `umfCtlGet`.
unsafe fn dispatch(path: &CStr, query: &Query) -> Result {
    require(query.has_value() || query.kind() == abi::QUERY_RUN)?;
    let path = path.to_string_lossy();
    let (root, rest) = split(&path);
    let (family, rest) = split(rest);
    let (scheme, rest) = split(rest);
    let (subject, rest) = split(rest);
    if query.name(root)? != "umf" {
        return Err(INVALID_CTL_PATH);
    }
    let (family, scheme) = (&*query.name(family)?, &*query.name(scheme)?);
    // SAFETY: the caller passes a live handle of the family that the path names.
    unsafe {
        match (family, scheme) {
            ("logger", node) if subject.is_empty() => {
                defaults::load();
                logger::access(node, query)
            }
            (_, "default") if !subject.is_empty() => {
                let family = Family::named(family).ok_or(INVALID_CTL_PATH)?;
                defaults::access(family, &query.name(subject)?, rest, query)
            }
            _ if rest.is_empty() => Err(INVALID_CTL_PATH),
            ("provider", "by_handle") => {
                <&Provider>::from_c(query.handle(subject)?)?.ctl(rest, query)
            }
            ("pool", "by_handle") => <&UmfPool>::from_c(query.handle(subject)?)?.ctl(rest, query),
            ("pool", "by_name") => by_name(&query.name(subject)?, rest, query),
            _ => Err(INVALID_CTL_PATH),
        }
    }
}

/// Without an index, a read needs the name to be unique, and anything else goes to all its pools.
///
/// # Safety
///
/// No pool of that name is being destroyed.
unsafe fn by_name(name: &str, path: &str, query: &Query) -> Result {
    let pools = UmfPool::named(name);
    require(!pools.is_empty())?;
    // SAFETY: the caller's promise.
    let ask = |handle: &usize, path| unsafe { <&UmfPool>::from_c(*handle) }?.ctl(path, query);
    let (first, rest) = split(path);
    match query.index(first) {
        Some(index) => ask(pools.get(index).ok_or(INVALID_ARGUMENT)?, rest),
        None if path == "count" => query.answer(pools.len()),
        None if query.kind() == abi::QUERY_READ && pools.len() > 1 => Err(INVALID_ARGUMENT),
        None => pools.iter().try_for_each(|pool| ask(pool, path)),
    }
}
