//! What a caller asks for.

use crate::base::{Misuse, Result};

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
