//! The values in a config string: sizes, counts, durations, limits and switches.

use std::time::Duration;

use super::error::{ConfigErrorKind as Kind, Mistake};
use super::limit::{LimitSize, Percent};
use super::setting::Value::Size;
use super::token::Token;

/// Keeps a period's nanoseconds within 64 bits.
const MAX_MILLISECONDS: u64 = u64::MAX / 1_000_000;

/// A decimal number and the unit that follows it.
struct Quantity<'a> {
    token: Token<'a>,
    whole: &'a str,
    fraction: Option<&'a str>,
    unit: Token<'a>,
}

impl<'a> Quantity<'a> {
    /// `examples` shows what the setting takes.
    fn read(token: Token<'a>, examples: &str) -> Result<Self, Mistake> {
        if token.text.starts_with(['-', '\u{2212}']) {
            let message = format!("`{}` is negative; write {examples}", token.text);
            return Err(token.mistake(Kind::Negative, message));
        }
        let end = token.text.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = token.split_at(end.unwrap_or(token.text.len()));
        let (whole, fraction) = match number.text.split_once('.') {
            Some((whole, fraction)) => (whole, Some(fraction)),
            None => (number.text, None),
        };
        if token.is_empty() {
            return Err(token.mistake(Kind::NotANumber, format!("no value; write {examples}")));
        }
        if number.is_empty() {
            let message = format!("`{}` has no number; write {examples}", token.text);
            return Err(token.mistake(Kind::NotANumber, message));
        }
        if fraction.is_some_and(|digits| digits.is_empty() || digits.contains('.'))
            || unit.text.contains(|c: char| c.is_ascii_digit())
        {
            let message = format!(
                "`{}` is not one number; write {examples}, with `;` between clauses",
                token.text
            );
            return Err(token.mistake(Kind::NotANumber, message));
        }
        Ok(Self { token, whole, fraction, unit })
    }

    /// The number times `scale`, rounded up, and whether that is exact.
    fn times(&self, scale: u64, max: u64) -> Result<(u64, bool), Mistake> {
        // Long multiplication from the last decimal place, so that no length of fraction overflows.
        let (mut carry, mut exact) = (0, true);
        for digit in self.fraction.unwrap_or_default().bytes().rev() {
            let product = u64::from(digit - b'0') * scale + carry;
            exact &= product.is_multiple_of(10);
            carry = product / 10;
        }
        let whole = if self.whole.is_empty() { Some(0) } else { self.whole.parse::<u64>().ok() };
        whole
            .and_then(|whole| whole.checked_mul(scale)?.checked_add(carry + u64::from(!exact)))
            .filter(|&value| value <= max)
            .map(|value| (value, exact))
            .ok_or_else(|| {
                let message = format!("`{}` is too large; write a smaller number", self.token.text);
                self.token.mistake(Kind::TooLarge, message)
            })
    }

    fn inexact(&self, steps: &str) -> Mistake {
        let message = format!("`{}` is not a whole number of {steps}", self.token.text);
        self.token.mistake(Kind::Inexact, message)
    }

    fn bad_unit(&self, units: &str) -> Mistake {
        let message = format!("`{}` is not a unit here; use {units}", self.unit.text);
        self.unit.mistake(Kind::BadUnit, message)
    }
}

/// The bytes in a unit such as `K`, `kB`, `Ki` or `KiB`.
fn bytes_in(unit: Token) -> Option<u64> {
    let unit = unit.text.to_ascii_lowercase().replace(char::is_whitespace, "");
    if matches!(&*unit, "" | "b" | "byte" | "bytes") {
        return Some(1);
    }
    let mut letters = unit.chars();
    let power = "kmgt".find(letters.next()?)? + 1;
    matches!(letters.as_str(), "" | "b" | "i" | "ib").then_some(1 << (10 * power))
}

/// A number of bytes, with `usize::MAX` for `unlimited`.
pub(super) fn size(token: Token) -> Result<usize, Mistake> {
    if token.is("unlimited") {
        return Ok(usize::MAX);
    }
    let quantity = Quantity::read(token, "a size such as 64K, 1.5G or unlimited")?;
    let scale = bytes_in(quantity.unit).ok_or_else(|| quantity.bad_unit("K, M, G or T"))?;
    if scale == 1 && quantity.fraction.is_some() {
        // 4.000 is four thousand in much of the world.
        let message = format!("`{}` has a point but no unit; add K, M, G or T", token.text);
        return Err(token.mistake(Kind::MissingUnit, message));
    }
    match quantity.times(scale, usize::MAX as u64)? {
        (bytes, true) => Ok(bytes as usize),
        (bytes, false) => {
            let rounded = bytes.checked_next_multiple_of(scale >> 10).unwrap_or(bytes);
            Err(quantity.inexact("bytes").suggest(Size(rounded as usize).to_string()))
        }
    }
}

/// A size that is taken from the provider, and so cannot be `unlimited`.
pub(super) fn finite_size(token: Token, setting: &str) -> Result<usize, Mistake> {
    match size(token)? {
        usize::MAX => {
            let message = format!("{setting} cannot be unlimited; write a size such as 2M");
            Err(token.mistake(Kind::OutOfRange, message))
        }
        bytes => Ok(bytes),
    }
}

pub(super) fn min_bucket(token: Token) -> Result<usize, Mistake> {
    let bytes = finite_size(token, "min_bucket")?;
    if bytes.is_power_of_two() {
        return Ok(bytes);
    }
    let mistake = token.mistake(Kind::NotPowerOfTwo, "min_bucket has to be a power of two");
    Err(match bytes.checked_next_power_of_two() {
        Some(next) => mistake.suggest(Size(next).to_string()),
        None => mistake,
    })
}

/// A count of slabs. Unified Runtime allows it a unit, but in a clause's last field that is more
/// likely a SlabMinSize out of place (`1M,64K`) or a decimal comma (`1,5G`).
pub(super) fn capacity(token: Token, ends_clause: bool) -> Result<usize, Mistake> {
    if token.is("unlimited") {
        return Ok(usize::MAX);
    }
    let quantity = Quantity::read(token, "a count of slabs such as 4")?;
    if quantity.fraction.is_some() {
        return Err(quantity.inexact("slabs"));
    }
    if ends_clause && !quantity.unit.is_empty() {
        let message = format!(
            "the second field, Capacity, counts slabs, but `{}` has a unit; \
             SlabMinSize is the third field, and a fraction takes a point",
            token.text
        );
        return Err(token.mistake(Kind::BadUnit, message).suggest(format!(",{}", token.text)));
    }
    size(token)
}

pub(super) fn limit(token: Token) -> Result<Option<LimitSize>, Mistake> {
    if token.text.ends_with('%') {
        return percent(token).map(|share| Some(LimitSize::Percent(share)));
    }
    match size(token)? {
        0 => Err(token
            .mistake(Kind::OutOfRange, "a limit of 0 would refuse every request")
            .suggest("unlimited")),
        usize::MAX => Ok(None),
        bytes => Ok(Some(LimitSize::Bytes(bytes))),
    }
}

fn percent(token: Token) -> Result<Percent, Mistake> {
    let quantity = Quantity::read(token, "a share such as 80%")?;
    if quantity.unit.text != "%" {
        return Err(quantity.bad_unit("% or a unit of size"));
    }
    let (hundredths, exact) = quantity.times(100, usize::MAX as u64)?;
    match Percent::from_hundredths(hundredths as usize) {
        Some(share) if exact => Ok(share),
        Some(share) => Err(quantity.inexact("hundredths of a percent").suggest(share.to_string())),
        None => Err(token.mistake(Kind::OutOfRange, "a share has to be from 0.01% to 100%")),
    }
}

pub(super) fn duration(token: Token) -> Result<Duration, Mistake> {
    let quantity = Quantity::read(token, "a duration such as 500ms, 10s or 2min")?;
    let scale = match &*quantity.unit.text.to_ascii_lowercase() {
        "ms" | "msec" => 1,
        "s" | "sec" | "secs" | "second" | "seconds" => 1000,
        "min" | "mins" | "minute" | "minutes" => 60_000,
        "" => {
            let message = format!("`{}` needs a unit: ms, s or min", token.text);
            let mistake = token.mistake(Kind::MissingUnit, message);
            return Err(mistake.suggest(format!("{}s", token.text)));
        }
        _ => return Err(quantity.bad_unit("ms, s or min")),
    };
    match quantity.times(scale, MAX_MILLISECONDS)? {
        (millis, true) => Ok(Duration::from_millis(millis)),
        (millis, false) => Err(quantity.inexact("milliseconds").suggest(format!("{millis}ms"))),
    }
}

pub(super) fn switch(token: Token) -> Result<bool, Mistake> {
    match &*token.text.to_ascii_lowercase() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => Err(token.mistake(Kind::BadSwitch, "expected `on` or `off`")),
    }
}

/// A value that `off` takes away again.
pub(super) fn unless_off<T>(
    token: Token,
    read: fn(Token) -> Result<T, Mistake>,
) -> Result<Option<T>, Mistake> {
    if token.is("off") { Ok(None) } else { read(token).map(Some) }
}

/// A size for which `on` is `usual`, and `off` is 0.
pub(super) fn switched_size(
    token: Token,
    usual: usize,
    read: fn(Token) -> Result<usize, Mistake>,
) -> Result<usize, Mistake> {
    if token.is("on") { Ok(usual) } else { unless_off(token, read).map(Option::unwrap_or_default) }
}
