//! Requests, and how they are rounded.

use crate::base::{Misuse, Result};
use crate::heap::Zone;

/// Blocks up to this size are rounded to a class, and have pages of their own.
pub(crate) const SMALL: usize = 1 << 20;

/// Each power of two has this many classes, so rounding costs at most an eighth.
const CLASS_BITS: u32 = 3;

pub(crate) const CLASSES: usize = 256;

/// The largest size that can have a class at the smallest alignment, 16 bytes.
pub(crate) const LARGEST_CLASS: usize = 64 << 30;

/// Stands for the class of a block that has none.
pub(crate) const LARGE: u8 = u8::MAX;

/// Sizes and alignments beyond this would overflow when added or rounded.
const LARGEST: usize = 1 << 61;

/// What to allocate. A plain size converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub(crate) size: usize,
    pub(crate) align: usize,
    pub(crate) zeroed: bool,
    /// Never without `zeroed`.
    pub(crate) isolated: bool,
}

impl Request {
    /// `size` bytes with the pool's alignment and any contents. Size 0 holds no memory.
    #[inline]
    pub const fn new(size: usize) -> Self {
        Self { size, align: 1, zeroed: false, isolated: false }
    }

    /// Aligns the block to at least `align`, a power of two.
    #[inline]
    #[must_use]
    pub const fn alignment(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// Fills the block with zeros in queue order, whether it is new or reused.
    #[inline]
    #[must_use]
    pub const fn zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }

    /// Gives the block a page or slab of its own, all zeroed, so that exporting it shows an
    /// importer nothing else. That comes from the driver, and goes back there after the free.
    #[must_use]
    pub const fn isolated(self) -> Self {
        Self { zeroed: true, isolated: true, ..self }
    }

    /// Whether it is valid, and any block of its rounded size will do as it is.
    #[inline]
    pub(crate) fn is_plain(self, unit: usize) -> bool {
        (1..=LARGEST).contains(&self.size)
            && self.align.is_power_of_two()
            && self.align <= unit
            && !self.zeroed
    }

    pub(crate) fn check(self) -> Result<()> {
        if !self.align.is_power_of_two() {
            Err(Misuse::BadAlignment(self.align).into())
        } else if self.size > LARGEST || self.align > LARGEST {
            Err(Misuse::SizeOverflow(self.size).into())
        } else {
            Ok(())
        }
    }
}

impl From<usize> for Request {
    #[inline]
    fn from(size: usize) -> Self {
        Self::new(size)
    }
}

/// A size as asked for, and as rounded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub requested: usize,
    pub size: usize,
    pub class: u8,
}

impl Shape {
    /// Rounds a checked size above 0 for a pool aligned to `1 << shift`.
    #[inline]
    pub fn of(requested: usize, shift: u32, largest_class: usize) -> Self {
        let last_unit = (requested - 1) >> shift;
        if requested > largest_class {
            return Self { requested, size: (last_unit + 1) << shift, class: LARGE };
        }
        let spacing = (last_unit | 1 << CLASS_BITS).ilog2() - CLASS_BITS;
        let step = last_unit >> spacing;
        let class = (((spacing as usize) << CLASS_BITS) + step) as u8;
        Self { requested, size: (step + 1) << (spacing + shift), class }
    }

    #[inline]
    pub fn zone(self) -> Zone {
        if self.requested > SMALL { Zone::Large } else { Zone::Small }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_size_and_wastes_at_most_an_eighth() {
        for shift in [4, 8, 12, 21] {
            let mut sizes = [0; CLASSES];
            for requested in (1..=SMALL).step_by(7).chain([SMALL, 3 * SMALL + 1, LARGEST_CLASS]) {
                let Shape { size, class, .. } = Shape::of(requested, shift, LARGEST_CLASS);
                assert_ne!(class, LARGE);
                assert!(size >= requested && size.is_multiple_of(1 << shift));
                assert!(size - requested < (1 << shift).max(requested / 8 + 1));
                let known = &mut sizes[class as usize];
                assert!(*known == 0 || *known == size);
                *known = size;
            }
        }
    }

    #[test]
    fn large_sizes_round_to_the_alignment() {
        let shape = Shape::of(SMALL + 1, 8, SMALL);
        assert_eq!((shape.size, shape.class), (SMALL + 256, LARGE));
    }
}
