//! How advice flags relate: what undoes each, what contradicts it, and in which order they apply.

use super::error::{Misuse, Result};
use super::types::Advice;

/// Each flag that leaves something in force, and the flag that undoes it.
const PAIRS: [(Advice, Advice); 8] = [
    (Advice::SET_READ_MOSTLY, Advice::CLEAR_READ_MOSTLY),
    (Advice::SET_PREFERRED_LOCATION, Advice::CLEAR_PREFERRED_LOCATION),
    (Advice::SET_PREFERRED_LOCATION_HOST, Advice::CLEAR_PREFERRED_LOCATION_HOST),
    (Advice::SET_NON_ATOMIC_MOSTLY, Advice::CLEAR_NON_ATOMIC_MOSTLY),
    // Memory is cached unless it is advised otherwise.
    (Advice::BIAS_UNCACHED, Advice::BIAS_CACHED),
    (Advice::SET_ACCESSED_BY_DEVICE, Advice::CLEAR_ACCESSED_BY_DEVICE),
    (Advice::SET_ACCESSED_BY_HOST, Advice::CLEAR_ACCESSED_BY_HOST),
    (Advice::SET_NON_COHERENT_MEMORY, Advice::CLEAR_NON_COHERENT_MEMORY),
];

impl Advice {
    pub(crate) fn check(self) -> Result<(), Misuse> {
        if !Self::all().contains(self) {
            return Err(Misuse::UnknownAdvice(self.bits() & !Self::all().bits()));
        }
        let two_homes = Self::SET_PREFERRED_LOCATION | Self::SET_PREFERRED_LOCATION_HOST;
        let mut clashes = PAIRS.iter().map(|&(set, clear)| set | clear).chain([two_homes]);
        clashes
            .find(|&both| self.contains(both))
            .map_or(Ok(()), |both| Err(Misuse::ContradictoryAdvice(both)))
    }

    /// The flags that undo these.
    pub(crate) fn undoing(self) -> Self {
        PAIRS.iter().filter(|(set, _)| self.contains(*set)).map(|&(_, clear)| clear).collect()
    }

    /// One flag at a time, those that clear first.
    pub(crate) fn steps(self) -> impl Iterator<Item = Self> {
        let clears = Self::all().undoing();
        (self & clears).iter().chain((self - clears).iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_but_the_default_is_in_one_pair() {
        let flags: Vec<_> = PAIRS.iter().flat_map(|&(set, clear)| [set, clear]).collect();
        assert_eq!(flags.len(), Advice::all().iter().count() - 1);
        assert_eq!(Advice::from_iter(flags), Advice::all() - Advice::DEFAULT);
    }
}
