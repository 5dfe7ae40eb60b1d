//! Steps that widen geometrically: size classes, free-list bins and granules are all ladders.

/// Cuts the integers into rungs. The first `2 << bits` are one unit wide. After those, each
/// doubling of the value has `1 << bits` rungs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ladder {
    unit_shift: u32,
    bits: u32,
    max_exponent: u32,
}

impl Ladder {
    /// `unit` is a power of two.
    pub(crate) const fn new(unit: usize, bits: u32) -> Self {
        Self { unit_shift: unit.ilog2(), bits, max_exponent: usize::BITS }
    }

    /// Stops the rungs from growing wider than `width`, or than one unit if that is more.
    pub(crate) fn no_wider_than(self, width: usize) -> Self {
        Self { max_exponent: (width >> self.unit_shift).max(1).ilog2(), ..self }
    }

    /// The rung that holds `value`.
    #[inline(always)]
    pub(crate) fn rung(self, value: usize) -> usize {
        self.locate(value).0
    }

    /// The rung that holds `value`, and its width. It starts at a multiple of that.
    #[inline(always)]
    pub(crate) fn locate(self, value: usize) -> (usize, usize) {
        let units = value >> self.unit_shift;
        let exponent = ((units | 1 << self.bits).ilog2() - self.bits).min(self.max_exponent);
        (
            ((exponent as usize) << self.bits) + (units >> exponent),
            1 << (exponent + self.unit_shift),
        )
    }

    /// The smallest value on `rung`.
    #[inline]
    pub(crate) fn start(self, rung: usize) -> usize {
        let exponent = self.exponent(rung);
        (rung - ((exponent as usize) << self.bits)) << exponent << self.unit_shift
    }

    /// How many values `rung` holds.
    #[inline]
    pub(crate) fn width(self, rung: usize) -> usize {
        1 << self.exponent(rung) << self.unit_shift
    }

    #[inline]
    fn exponent(self, rung: usize) -> u32 {
        ((rung >> self.bits).saturating_sub(1) as u32).min(self.max_exponent)
    }
}

#[cfg(test)]
mod tests {
    use super::Ladder;

    #[test]
    fn one_bit_gives_powers_of_two_and_midpoints() {
        let starts: Vec<_> = (1..9).map(|rung| Ladder::new(512, 1).start(rung)).collect();
        assert_eq!(starts, [512, 1024, 1536, 2048, 3072, 4096, 6144, 8192]);
    }

    #[test]
    fn rungs_tile_the_integers() {
        let capped = Ladder::new(64, 3).no_wider_than(1000);
        for ladder in [Ladder::new(1, 5), Ladder::new(512, 2), capped] {
            for rung in 0..200 {
                let (start, width) = (ladder.start(rung), ladder.width(rung));
                assert_eq!(ladder.start(rung + 1), start + width);
                assert_eq!((ladder.locate(start).1, start % width), (width, 0));
                assert_eq!((ladder.rung(start), ladder.rung(start + width - 1)), (rung, rung));
            }
        }
        assert_eq!(capped.width(199), 512);
    }
}
