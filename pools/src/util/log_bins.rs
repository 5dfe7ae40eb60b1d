//! Log-linear bins, which widen geometrically: size classes, free lists and granules all use them.

/// Cuts the integers into bins. The first `2 << bits` are one unit wide. After those, each
/// doubling of the value has `1 << bits` bins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogBins {
    unit_shift: u32,
    bits: u32,
    max_exponent: u32,
}

impl LogBins {
    /// `unit` is a power of two.
    pub(crate) const fn new(unit: usize, bits: u32) -> Self {
        Self { unit_shift: unit.ilog2(), bits, max_exponent: usize::BITS }
    }

    /// Stops the bins from growing wider than `width`, or than one unit if that is more.
    pub(crate) fn no_wider_than(self, width: usize) -> Self {
        Self { max_exponent: (width >> self.unit_shift).max(1).ilog2(), ..self }
    }

    /// The bin that holds `value`.
    #[inline(always)]
    pub(crate) fn bin(self, value: usize) -> usize {
        self.locate(value).0
    }

    /// The bin that holds `value`, and its width. It starts at a multiple of that.
    #[inline(always)]
    pub(crate) fn locate(self, value: usize) -> (usize, usize) {
        let units = value >> self.unit_shift;
        let exponent = ((units | 1 << self.bits).ilog2() - self.bits).min(self.max_exponent);
        (
            ((exponent as usize) << self.bits) + (units >> exponent),
            1 << (exponent + self.unit_shift),
        )
    }

    /// The smallest value on `bin`.
    #[inline]
    pub(crate) fn start(self, bin: usize) -> usize {
        let exponent = self.exponent(bin);
        (bin - ((exponent as usize) << self.bits)) << exponent << self.unit_shift
    }

    /// How many values `bin` holds.
    #[inline]
    pub(crate) fn width(self, bin: usize) -> usize {
        1 << self.exponent(bin) << self.unit_shift
    }

    #[inline]
    fn exponent(self, bin: usize) -> u32 {
        ((bin >> self.bits).saturating_sub(1) as u32).min(self.max_exponent)
    }
}

#[cfg(test)]
mod tests {
    use super::LogBins;

    #[test]
    fn one_bit_gives_powers_of_two_and_midpoints() {
        let starts: Vec<_> = (1..9).map(|bin| LogBins::new(512, 1).start(bin)).collect();
        assert_eq!(starts, [512, 1024, 1536, 2048, 3072, 4096, 6144, 8192]);
    }

    #[test]
    fn bins_tile_the_integers() {
        let capped = LogBins::new(64, 3).no_wider_than(1000);
        for bins in [LogBins::new(1, 5), LogBins::new(512, 2), capped] {
            for bin in 0..200 {
                let (start, width) = (bins.start(bin), bins.width(bin));
                assert_eq!(bins.start(bin + 1), start + width);
                assert_eq!((bins.locate(start).1, start % width), (width, 0));
                assert_eq!((bins.bin(start), bins.bin(start + width - 1)), (bin, bin));
            }
        }
        assert_eq!(capped.width(199), 512);
    }
}
