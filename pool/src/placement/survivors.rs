//! Keeping the blocks that will outlive their large neighbours off those neighbours' pages.
//!
//! A program that piles up large temporaries, each with a smaller result, would leave a result on
//! every page. So once many blocks have piled up, the smaller ones go to the medium zone. A forward
//! pass looks the same, but frees both sorts together; after that, it takes a higher pile.
//!
//! Where that misses them, the classes that are found holding pages alone are kept apart from then on.

use super::tuning::{LEAST_PILE, LEAST_STRANDED, Tuning};
use crate::space::{Area, LOOKS, Ranges, Reach, SpaceId, Zone};

#[derive(Default)]
pub(super) struct Survivors {
    /// How many blocks have each taken the bytes in blocks to a new `top`, on the way from `bottom`.
    pile: u32,
    bottom: usize,
    top: usize,
    /// The blocks since a high pile last rose.
    since_rise: u32,
    /// The size of the latest blocks of the large zone.
    recent_size: usize,
    /// How many piles in a row had no survivors.
    misjudged: u32,
    /// For the medium and the large zone: their bytes when the pile first used both, and their peak.
    watched: Option<[(usize, usize); 2]>,
    /// The classes of size that have been found stranded, a bit for each.
    long_lived: Option<u128>,
}

/// Eight classes to each power of two, from 1 KiB to 64 MiB.
fn class_bit(size: usize) -> u128 {
    let last = size.max(1025) - 1;
    let class = 8 * (last.ilog2() - 10) + (last >> (last.ilog2() - 3) & 7) as u32;
    1u128.checked_shl(class).unwrap_or(0)
}

impl Survivors {
    /// The zone for a block that would be in `usual` by its size.
    #[inline(always)]
    pub fn zone_for(&self, usual: Zone, size: usize) -> Zone {
        let is_long_lived = self.long_lived.is_some_and(|classes| classes & class_bit(size) != 0);
        let on_pile = || Tuning::may_survive(size, self.recent_size, self.pile, self.misjudged);
        match usual {
            Zone::Large if is_long_lived || on_pile() => Zone::Medium,
            Zone::Small if is_long_lived => Zone::Tiny,
            _ => usual,
        }
    }

    /// Looks beside some free ranges for the blocks that keep their pages from moving.
    pub fn find_stranded(&mut self, ranges: &Ranges, space: SpaceId, reach: Reach) {
        let mut classes = Vec::new();
        for zone in [Zone::Small, Zone::Large] {
            let mut free = ranges.free_seeds(Area { space, zone }, 0, LOOKS, reach);
            free.sort_unstable_by_key(|&id| ranges[id].addr);
            free.dedup();
            classes.extend(free.into_iter().filter_map(|id| {
                let block = &ranges[ranges[id].next.get()?];
                let is_alone = block.is_block() && !ranges[block.next.get()?].is_block();
                (is_alone && Tuning::is_stranded(block.size, ranges[id].size))
                    .then(|| class_bit(block.size))
            }));
        }
        classes.sort_unstable();
        for alike in classes.chunk_by(|a, b| a == b).filter(|it| it.len() >= LEAST_STRANDED) {
            *self.long_lived.get_or_insert(0) |= alike[0];
        }
    }

    /// Notes a new block of `zone`, with which the medium and the large zone have `bytes`.
    #[inline(always)]
    pub fn note(&mut self, zone: Zone, size: usize, bytes: [usize; 2]) {
        let all = bytes[0] + bytes[1];
        if all > self.top {
            (self.pile, self.top) = (self.pile.saturating_add(1), all);
        } else if all < self.top.midpoint(self.bottom) {
            if !Tuning::was_scratch(
                self.pile,
                self.top - self.bottom,
                all.saturating_sub(self.bottom),
            ) {
                self.bottom = all;
            }
            (self.pile, self.top) = (0, all);
        }
        if self.pile >= LEAST_PILE / 2 || self.watched.is_some() {
            self.note_on_pile(zone, size, bytes);
        }
    }

    /// Follows the sizes of a high pile, and sees which zone gives up its part of it first.
    #[inline(never)]
    fn note_on_pile(&mut self, zone: Zone, size: usize, bytes: [usize; 2]) {
        self.since_rise = if bytes[0] + bytes[1] == self.top { 0 } else { self.since_rise + 1 };
        if self.since_rise == LEAST_PILE {
            // Blocks now come and go alike, so none is a survivor.
            (self.pile, self.bottom, self.since_rise) = (0, self.top, 0);
        }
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
            // The large zone has the rest of the pile too, so a scratch block's free is not its end.
            let gained = (*peak - *before).max([0, self.top - self.bottom][zone]);
            Tuning::has_gone(*peak - bytes[zone], gained)
        });
        if medium_went {
            (self.misjudged, self.watched) = (self.misjudged.saturating_add(1), None);
        } else if large_went {
            (self.misjudged, self.watched, self.pile) = (0, None, 0);
        }
    }
}
