//! Address spaces over one store: their regions, the pages mapped there, and their free ranges.
//!
//! Every pool has a main space, and others for tags, graphs and growable blocks. No page is in two
//! spaces at once. Nothing here knows why a block goes where it does.

mod bins;
mod directory;
mod growable;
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
mod sleep;
mod sleepers;
mod spill;
mod table;
mod validate;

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
pub(crate) use sleep::Transfer;
pub(crate) use table::{Label, Role, SpaceId};

use self::growable::Growables;
use self::loans::Loans;
use self::mappings::Mappings;
use self::quarantine::Quarantine;
use self::sleepers::Sleepers;
use crate::backend::Link;
use crate::base::host_page;
use crate::order::Timelines;
use crate::store::Store;
use crate::sync::Arc;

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
/// `reserved = handed out + free ranges`, except for what is asleep or spilled, and for the few bytes
/// that aligning a slab can cost.
pub(crate) struct Spaces {
    pub store: Store,
    pub ranges: Ranges,
    pub mappings: Mappings,
    pub loans: Loans,
    quarantine: Quarantine,
    growables: Growables,
    pub sleepers: Sleepers,
    /// The pool's alignment, which every range has.
    pub unit: usize,
    /// The alignment that the provider's slabs have had so far.
    slab_alignment: usize,
    /// The bytes of memory in all spaces but the main one, and in the private ones.
    pub beside_main: usize,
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
        let (ranges, mappings, loans, quarantine, growables, sleepers) = Default::default();
        Self {
            store,
            ranges,
            mappings,
            loans,
            quarantine,
            growables,
            sleepers,
            unit,
            slab_alignment: host_page(),
            beside_main: 0,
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

    /// The bytes of live blocks that take no room on the device, or somewhat more.
    #[inline]
    pub fn off_device(&self) -> usize {
        self.sleepers.live + self.store.spilled.bytes
    }
}
