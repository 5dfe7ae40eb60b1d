//! Whole numbers as programs, data frames and spreadsheets write them.

use std::num::IntErrorKind;

const NOT_A_NUMBER: &str = "is not a whole number in decimal or 0x hexadecimal";
const NEGATIVE: &str = "is negative";
pub(super) const TOO_LARGE: &str = "is too large";
const AMBIGUOUS: &str = "may be a fraction or have a thousands separator; write digits only";
const ROUNDED: &str = "may have been rounded by a spreadsheet; save it with all its digits";

const ABSENT: [&str; 8] = ["", "-", "na", "n/a", "nan", "null", "none", "\\n"];
const GROUP_MARKS: [char; 8] = [',', '.', ' ', '_', '\'', '\u{2019}', '\u{a0}', '\u{202f}'];

/// `None` is an empty cell, and an error is the end of a sentence about the field.
pub(super) fn read(field: &[u8], separator: u8) -> Result<Option<u64>, &'static str> {
    if field.is_empty() {
        return Ok(None);
    }
    // Nineteen digits cannot overflow.
    let append = |sum: u64, &byte: &u8| {
        byte.is_ascii_digit().then(|| sum.wrapping_mul(10).wrapping_add(u64::from(byte - b'0')))
    };
    if field.len() <= 19
        && let Some(value) = field.iter().try_fold(0, append)
    {
        return Ok(Some(value));
    }
    let text = str::from_utf8(field).map_err(|_| NOT_A_NUMBER)?;
    if ABSENT.iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    if text.starts_with(['-', '\u{2212}']) {
        Err(NEGATIVE)
    } else if let Some(hex) = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        digits(hex, 16)
    } else if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        scientific(mantissa, exponent, text.contains('e'))
    } else {
        decimal(text, separator)
    }
    .map(Some)
}

/// `HH:MM:SS.ffffff` or plain seconds, in nanoseconds.
pub(super) fn clock_ns(field: &[u8]) -> Option<u64> {
    let text = str::from_utf8(field).ok()?;
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, "0"));
    let seconds = whole
        .split(':')
        .try_fold(0u64, |sum, part| sum.checked_mul(60)?.checked_add(part.parse().ok()?))?;
    let scale = 10u64.pow(9usize.checked_sub(fraction.len())? as u32);
    seconds.checked_mul(1_000_000_000)?.checked_add(fraction.parse::<u64>().ok()? * scale)
}

fn digits(text: &str, radix: u32) -> Result<u64, &'static str> {
    match u64::from_str_radix(text, radix) {
        Ok(value) if !text.starts_with('+') => Ok(value),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Err(TOO_LARGE),
        _ => Err(NOT_A_NUMBER),
    }
}

/// Digits, perhaps in groups of three, perhaps with a fraction of zero.
fn decimal(text: &str, separator: u8) -> Result<u64, &'static str> {
    let Some(point) = text.rfind(['.', ',']) else { return grouped(text) };
    let (whole, fraction) = (&text[..point], &text[point + 1..]);
    let mark = char::from(text.as_bytes()[point]);
    if !whole.contains(mark) {
        // Where a comma marks fractions, it does not separate fields.
        let may_be_fraction = mark == '.' || separator != b',';
        match grouped(text) {
            Ok(_) if may_be_fraction => return Err(AMBIGUOUS),
            Err(_) if fraction.bytes().all(|digit| digit == b'0') => return grouped(whole),
            _ => {}
        }
    }
    grouped(text)
}

fn grouped(text: &str) -> Result<u64, &'static str> {
    let Some(mark) = text.chars().find(|c| GROUP_MARKS.contains(c)) else {
        return digits(text, 10);
    };
    let mut groups = text.split(mark);
    let leads = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
    if groups.next().is_some_and(leads) && groups.all(|group| group.len() == 3) {
        digits(&text.replace(mark, ""), 10)
    } else {
        Err(NOT_A_NUMBER)
    }
}

/// NumPy writes every digit (`1.024000e+03`) and R shortens only round numbers (`1e+05`), but a
/// spreadsheet drops the digits that do not fit its column (`1.23E+08`).
fn scientific(mantissa: &str, exponent: &str, lower_case: bool) -> Result<u64, &'static str> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let exponent = usize::from(exponent.parse::<u8>().map_err(|_| NOT_A_NUMBER)?);
    digits(whole, 10)?;
    match fraction.split_at_checked(exponent) {
        Some((moved, rest)) if rest.bytes().all(|digit| digit == b'0') => {
            digits(&format!("{whole}{moved}"), 10)
        }
        Some(_) => Err(NOT_A_NUMBER),
        None if lower_case && fraction.is_empty() => {
            digits(&format!("{whole}{}", "0".repeat(exponent)), 10)
        }
        None => Err(ROUNDED),
    }
}
