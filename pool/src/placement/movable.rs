//! Finding wholly free pages, and choosing which of them move first.

use crate::space::{Area, LOOKS, Mapping, Reach, Role, SpaceId, Spaces, Wanted, Zone, span};
use crate::store::ExtentId;

/// A wholly free page that could move.
#[derive(Clone, Copy)]
pub(super) struct FreePage {
    pub page: ExtentId,
    pub at: usize,
    pub size: usize,
    pub rank: Rank,
}

/// The lowest moves first. Taking pages from beside a gap, and from short runs, keeps what is
/// mapped in few long stretches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    wait: u64,
    pub for_small_blocks: bool,
    /// How many ends of its run are not at a gap.
    closed_ends: u8,
    run: usize,
    /// Counts from the run's open end.
    place: usize,
}

impl Spaces {
    /// Free pages for `wanted` that are in reach and loose, best first. A bounded search finds ample,
    /// if there are that many, but not all.
    pub(super) fn free_pages(&self, wanted: Wanted, reach: Reach) -> Vec<FreePage> {
        let (mut pages, idle) = (Vec::new(), self.timelines.completed_view());
        for space in self.sources(wanted.area.space) {
            let from = pages.len();
            self.add_free_pages(&mut pages, space, wanted.size, reach);
            if self.label(space).role == Role::Growable {
                // A block could not grow over an address that work still uses for another page.
                let found = pages.split_off(from).into_iter();
                pages.extend(found.filter(|page| self.is_of_freed_growable(page.at)));
                let idle = Reach { view: &idle, waits: false, ..reach };
                self.add_free_pages(&mut pages, space, wanted.size, idle);
            }
        }
        pages.sort_unstable_by_key(|page| page.rank);
        // Runs that were cut short may overlap.
        let mut seen = hashbrown::HashSet::with_capacity(pages.len());
        pages.retain(|page| seen.insert(page.page));
        pages
    }

    fn add_free_pages(&self, pages: &mut Vec<FreePage>, space: SpaceId, size: usize, reach: Reach) {
        let (ranges, granularity, mut pieces) = (&self.ranges, self.store.granularity, Vec::new());
        let looks = LOOKS + size / granularity;
        for zone in Zone::ALL {
            let seeds = ranges.free_seeds(Area { space, zone }, granularity, looks, reach);
            let member = |id| ranges.price(id, reach).is_some();
            let enough = pages.len().saturating_add(reach.scope.up_to(3 * looks));
            ranges.for_each_run(
                seeds,
                size.max(LOOKS * granularity),
                reach.scope,
                member,
                |nodes| {
                    let (first, last) = (&ranges[nodes[0]], &ranges[nodes[nodes.len() - 1]]);
                    if last.end() - first.addr < granularity || pages.len() > enough {
                        return;
                    }
                    ranges.price_run(nodes, reach, &mut pieces);
                    let run = span(&pieces);
                    let [closed_below, closed_above] = [first.prev, last.next]
                        .map(|it| it.get().is_some_and(|id| !ranges[id].is_gap()));
                    let upward = closed_above && !closed_below;
                    let mut inside = self.mappings.within(run.clone());
                    let from_open_end =
                        std::iter::from_fn(
                            || if upward { inside.next() } else { inside.next_back() },
                        );
                    let loose = from_open_end.filter(|(at, it)| {
                        at + it.size <= run.end && self.store[it.page].is_loose()
                    });
                    for (at, &Mapping { page, size, .. }) in
                        loose.take(reach.scope.up_to(2 * looks))
                    {
                        let from = pieces.partition_point(|piece| piece.end <= at);
                        let under =
                            pieces[from..].iter().take_while(|piece| piece.start < at + size);
                        let rank = Rank {
                            wait: under.map(|piece| piece.price).max().unwrap_or(0),
                            for_small_blocks: zone.is_small(),
                            closed_ends: u8::from(closed_below) + u8::from(closed_above),
                            run: run.len(),
                            place: if upward { at } else { !at },
                        };
                        pages.push(FreePage { page, at, size, rank });
                    }
                },
            );
        }
    }
}
