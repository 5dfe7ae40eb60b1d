//! The size of a cap on reserved bytes.

use std::fmt;

use super::setting::Value::Size;

/// A cap on reserved bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LimitSize {
    /// A number of bytes.
    Bytes(usize),
    /// A share of the memory that the device or the host has.
    Percent(Percent),
}

impl LimitSize {
    /// The cap in bytes, given the `total` memory. `None` for a share of an unknown total.
    pub fn bytes(self, total: Option<usize>) -> Option<usize> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Percent(share) => total.map(|total| share.of(total)),
        }
    }
}

impl fmt::Display for LimitSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => Size(bytes).fmt(f),
            Self::Percent(share) => share.fmt(f),
        }
    }
}

/// A share from 0.01% to 100%, in steps of 0.01%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Percent {
    hundredths: u16,
}

impl Percent {
    const WHOLE: u16 = 10_000;

    /// The nearest share to `percent`, or `None` if that is out of range.
    pub fn new(percent: f64) -> Option<Self> {
        // The cast saturates, and takes NaN to 0.
        Self::from_hundredths((percent * 100.0).round() as usize)
    }

    /// The share as a number from 0.01 to 100.
    pub fn get(self) -> f64 {
        f64::from(self.hundredths) / 100.0
    }

    pub(super) fn from_hundredths(hundredths: usize) -> Option<Self> {
        let hundredths = u16::try_from(hundredths).ok()?;
        (1..=Self::WHOLE).contains(&hundredths).then_some(Self { hundredths })
    }

    fn of(self, total: usize) -> usize {
        (total as u128 * u128::from(self.hundredths) / u128::from(Self::WHOLE)) as usize
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.get())
    }
}
