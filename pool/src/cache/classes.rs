//! How sizes are rounded.

/// Each power of two has this many classes, so rounding costs at most an eighth.
const CLASS_BITS: u32 = 3;

pub(crate) const CLASSES: usize = 256;

/// The largest size that can have a class at the smallest alignment, 16 bytes.
pub(crate) const LARGEST_CLASS: usize = 64 << 30;

/// Stands for the class of a block that has none.
pub(crate) const LARGE: u8 = u8::MAX;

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
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::SMALL;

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
