//! Spells a config as a string that parses back to it.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::{Config, PoolKind, PoolParams};

impl Display for Config {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // The two sets of defaults differ in the positional fields and `large_blocks` alone.
        write!(f, "{};{}", u8::from(self.enabled), Size(self.max_pool_size))?;
        for kind in PoolKind::ALL {
            let pool = self.params(kind);
            write!(f, ";{kind}:{},", Size(pool.max_poolable_size))?;
            match pool.capacity {
                usize::MAX => f.write_str("unlimited")?,
                capacity => write!(f, "{capacity}")?,
            }
            write!(f, ",{}", Size(pool.slab_min_size))?;
        }
        let large_blocks = self.pools.map(|pool| switch(pool.large_blocks));
        write_key(f, "large_blocks", &large_blocks, |_| true)?;

        self.write_changes(f, "min_bucket", |pool| Size(pool.min_bucket_size).to_string())?;
        self.write_changes(f, "vmm", |pool| switch(pool.vmm))?;
        self.write_changes(f, "release_threshold", |pool| {
            or_off(pool.release_threshold.map(Size))
        })?;
        self.write_changes(f, "decay", |pool| match pool.decay {
            None if pool.decays_pageable => "auto".into(),
            period => or_off(period.map(Period)),
        })?;
        self.write_changes(f, "guard", |pool| Size(pool.guard).to_string())?;
        self.write_changes(f, "fill", |pool| switch(pool.fill))?;
        self.write_changes(f, "quarantine", |pool| Size(pool.quarantine).to_string())?;
        for kind in PoolKind::ALL {
            if let initial @ 1.. = self.params(kind).initial {
                write!(f, ";{kind}:initial={}", Size(initial))?;
            }
        }
        match (self.host_limit, self.device_limit) {
            (Some(host), Some(device)) if host == device => write!(f, ";limit={host}"),
            (host, device) => {
                host.map_or(Ok(()), |limit| write!(f, ";host:limit={limit}"))?;
                device.map_or(Ok(()), |limit| write!(f, ";device:limit={limit}"))
            }
        }
    }
}

impl Config {
    fn write_changes(
        &self,
        f: &mut Formatter<'_>,
        key: &str,
        spell: fn(PoolParams) -> String,
    ) -> fmt::Result {
        let (values, defaults) = (self.pools.map(spell), Self::default().pools.map(spell));
        write_key(f, key, &values, |kind| values[kind as usize] != defaults[kind as usize])
    }
}

/// Writes a clause for each kind that is `wanted`, or one for all where they agree.
fn write_key(
    f: &mut Formatter<'_>,
    key: &str,
    values: &[String; 4],
    wanted: impl Fn(PoolKind) -> bool,
) -> fmt::Result {
    let agree = values.iter().all(|value| *value == values[0]);
    for kind in PoolKind::ALL.into_iter().filter(|&kind| wanted(kind)) {
        let value = &values[kind as usize];
        if agree {
            return write!(f, ";{key}={value}");
        }
        write!(f, ";{kind}:{key}={value}")?;
    }
    Ok(())
}

fn switch(on: bool) -> String {
    if on { "on" } else { "off" }.into()
}

fn or_off(value: Option<impl Display>) -> String {
    value.map_or_else(|| switch(false), |value| value.to_string())
}

/// A size in the largest unit that divides it.
pub(super) struct Size(pub(super) usize);

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            usize::MAX => f.write_str("unlimited"),
            bytes => {
                let power = (bytes.trailing_zeros() as usize / 10).min(4);
                write!(f, "{}{}", bytes >> (10 * power), ["", "K", "M", "G", "T"][power])
            }
        }
    }
}

/// A duration in the largest unit that divides it.
struct Period(Duration);

impl Display for Period {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.0.as_millis(), self.0.subsec_nanos() % 1_000_000) {
            (millis @ 1.., 0) if millis.is_multiple_of(60_000) => {
                write!(f, "{}min", millis / 60_000)
            }
            (millis, 0) if millis.is_multiple_of(1000) => write!(f, "{}s", millis / 1000),
            (millis, 0) => write!(f, "{millis}ms"),
            (millis, nanos) => write!(f, "{millis}.{nanos:06}ms"),
        }
    }
}
