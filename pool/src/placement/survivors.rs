//! Keeping the blocks that will outlive their large neighbours off those neighbours' pages.
//!
//! A program that piles up large temporaries, each with a smaller result, would leave a result on
//! every page. So once many blocks have piled up, the smaller ones go to the medium zone. A forward
//! pass looks the same, but frees both sorts together; after that, it takes a higher pile.

use super::tuning::{LEAST_PILE, Tuning};
use crate::space::Zone;

#[derive(Default)]
pub(super) struct Survivors {
    /// How many blocks have each taken the bytes in blocks to a new `top`, on the way from `bottom`.
    pile: u32,
    bottom: usize,
    top: usize,
    /// The size of the latest blocks of the large zone.
    recent_size: usize,
    /// How many piles in a row had no survivors.
    misjudged: u32,
    /// For the medium and the large zone: their bytes when the pile first used both, and their peak.
    watched: Option<[(usize, usize); 2]>,
}

impl Survivors {
    /// The zone for a block that is not small.
    #[inline(always)]
    pub fn zone_for(&self, size: usize) -> Zone {
        let apart = Tuning::may_survive(size, self.recent_size, self.pile, self.misjudged);
        if apart { Zone::Medium } else { Zone::Large }
    }

    /// Notes a new block of `zone`, with which the medium and the large zone have `bytes`.
    #[inline(always)]
    pub fn note(&mut self, zone: Zone, size: usize, bytes: [usize; 2]) {
        let all = bytes[0] + bytes[1];
        if all > self.top {
            (self.pile, self.top) = (self.pile.saturating_add(1), all);
        } else if all < self.top.midpoint(self.bottom) {
            (self.pile, self.bottom, self.top) = (0, all, all);
        }
        if self.pile >= LEAST_PILE / 2 || self.watched.is_some() {
            self.note_on_pile(zone, size, bytes);
        }
    }

    /// Follows the sizes of a high pile, and sees which zone gives up its part of it first.
    #[inline(never)]
    fn note_on_pile(&mut self, zone: Zone, size: usize, bytes: [usize; 2]) {
        if zone == Zone::Large {
            self.recent_size = size.max(self.recent_size - self.recent_size / 8);
            if self.watched.is_none() {
                return;
            }
        }
        let watched = self.watched.get_or_insert(bytes.map(|now| (now, now)));
        let [medium_went, large_went] = [0, 1].map(|zone| {
            let (before, peak) = &mut watched[zone];
            *peak = bytes[zone].max(*peak);
            Tuning::has_gone(*peak - bytes[zone], *peak - *before)
        });
        if medium_went {
            (self.misjudged, self.watched) = (self.misjudged.saturating_add(1), None);
        } else if large_went {
            (self.misjudged, self.watched, self.pile) = (0, None, 0);
        }
    }
}
