//! Address spaces over one store: their regions, the pages mapped there, and their free ranges.
//!
//! Every pool has a main space. A *private* one, as for a graph, takes free pages from the main
//! space and keeps them at their addresses until it is closed. Nothing here knows why a block goes
//! where it does.

mod bins;
mod directory;
mod idle;
mod lists;
mod loans;
mod lone;
mod mappings;
mod moves;
mod nodes;
mod quarantine;
mod ranges;
mod regions;
mod release;
mod search;
mod settle;
mod validate;

use hashbrown::HashMap;

pub(crate) use directory::{Directory, Listing};
pub(crate) use loans::Loan;
pub(crate) use lone::SLAB_STEP;
pub(crate) use mappings::Mapping;
pub(crate) use moves::{Fill, Step};
pub(crate) use nodes::{Node, NodeId, RangeState};
pub(crate) use ranges::{Ranges, Taken};
pub(crate) use regions::Detached;
pub use regions::Segment;
pub(crate) use search::{LOOKS, Piece, Reach, Scope, Wanted, cheapest_window, span};
pub(crate) use settle::{MOST_TRANSFERRED, Pending};

use self::lists::Space;
use self::loans::Loans;
use self::mappings::Mappings;
use self::quarantine::Quarantine;
use crate::backend::Link;
use crate::base::{Error, Result, host_page};
use crate::order::Timelines;
use crate::store::Store;
use crate::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SpaceId(pub u16);

impl SpaceId {
    pub const MAIN: Self = Self(0);
}

/// Blocks of very different sizes have addresses of their own, so that a small one that lives long
/// holds no large range in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Zone {
    Tiny,
    Small,
    Medium,
    #[default]
    Large,
}

impl Zone {
    pub const ALL: [Self; 4] = [Self::Tiny, Self::Small, Self::Medium, Self::Large];

    #[inline]
    pub fn is_small(self) -> bool {
        matches!(self, Self::Tiny | Self::Small)
    }
}

/// One zone of one space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Area {
    pub space: SpaceId,
    pub zone: Zone,
}

/// All of a pool's memory below the buckets.
///
/// `reserved = handed out + free ranges`, except for the few bytes that aligning a slab can cost.
pub(crate) struct Spaces {
    pub store: Store,
    pub ranges: Ranges,
    pub mappings: Mappings,
    pub loans: Loans,
    quarantine: Quarantine,
    /// The pool's alignment, which every range has.
    pub unit: usize,
    /// The alignment that the provider's slabs have had so far.
    slab_alignment: usize,
    /// The bytes of memory in each private space, and in them all.
    backed: HashMap<SpaceId, usize>,
    pub private_bytes: usize,
    /// The size of all regions.
    pub addresses: usize,
    /// Whether the driver refused the last reservation.
    pub out_of_addresses: bool,
    listing: Listing,
    pub timelines: Arc<Timelines>,
    pub link: Arc<Link>,
}

impl Spaces {
    pub fn new(
        store: Store,
        unit: usize,
        listing: Listing,
        timelines: Arc<Timelines>,
        link: Arc<Link>,
    ) -> Self {
        let (ranges, mappings, loans, quarantine, backed) = Default::default();
        Self {
            store,
            ranges,
            mappings,
            loans,
            quarantine,
            unit,
            slab_alignment: host_page(),
            backed,
            private_bytes: 0,
            addresses: 0,
            out_of_addresses: false,
            listing,
            timelines,
            link,
        }
    }

    #[inline]
    pub fn reserved(&self) -> usize {
        self.store.budget.reserved()
    }

    /// The bytes of private spaces that are in no block.
    #[inline]
    pub fn private_free(&self) -> usize {
        self.private_bytes - self.ranges.spaces.private_handed_out
    }

    /// Makes a private space, which holds nothing yet.
    pub fn open(&mut self) -> Result<SpaceId> {
        let too_many =
            || Error::Unsupported(format!("a pool has at most {} private ones", u16::MAX));
        self.ranges.spaces.add().ok_or_else(too_many)
    }

    /// Makes all that a private space has part of the main one, where it is.
    pub fn close(&mut self, space: SpaceId) {
        self.ranges.clean_all_idle(space, None);
        let Space { regions, addresses, .. } = self.ranges.space(space);
        let (regions, addresses) = (regions.clone(), *addresses);
        for base in &regions {
            let nodes: Vec<_> = self.ranges.onward(self.ranges.regions[base].first).collect();
            for id in nodes {
                // The old lists go as a whole, so nothing needs to leave them.
                let fences = self.ranges.fences_of(id);
                self.ranges.nodes[id].area.space = SpaceId::MAIN;
                self.ranges.file(id, &fences);
            }
        }
        let main = self.ranges.spaces.get_mut(SpaceId::MAIN);
        main.regions.extend(regions);
        main.addresses.iter_mut().zip(addresses).for_each(|(all, more)| *all += more);
        self.ranges.spaces.remove(space);
        self.private_bytes -= self.backed.remove(&space).unwrap_or(0);
    }

    /// Notes that the space of `node` has gained or lost memory.
    fn count_backed(&mut self, node: NodeId, change: isize) {
        let space = self.ranges[node].area.space;
        if space != SpaceId::MAIN {
            let backed = self.backed.entry(space).or_default();
            *backed = backed.strict_add_signed(change);
            self.private_bytes = self.private_bytes.strict_add_signed(change);
        }
    }
}
