//! A pool's spaces, and what each is for.

use std::collections::BTreeMap;

use slab::Slab;
use smallvec::SmallVec;

use super::lists::Space;
use super::nodes::NodeId;
use super::{Area, Spaces};
use crate::base::{Error, Result, Tag};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SpaceId(pub u16);

impl SpaceId {
    /// The ordinary space of blocks with no tag.
    pub const MAIN: Self = Self(0);
}

/// All but a private space are *public*: their free pages go wherever they are needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    #[default]
    Ordinary,
    /// Each of its regions is one growable block's.
    Growable,
    /// For requests that only host pages could serve.
    Spill,
    /// Keeps its pages at their addresses until it is closed, as a graph needs.
    Private,
    /// The slabs of closed private spaces in a store of pages. They serve no request, and are
    /// released once they are empty.
    Leftover,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Label {
    pub tag: Tag,
    pub role: Role,
}

#[derive(Default)]
pub(super) struct SpaceTable {
    main: Box<Space>,
    others: Slab<Box<Space>>,
    /// The public ones among the others. Each is made on first use, and stays.
    public: BTreeMap<Label, SpaceId>,
    /// The bytes that are handed out in all the private ones.
    pub private_handed_out: usize,
}

impl SpaceTable {
    #[inline(always)]
    pub fn get(&self, id: SpaceId) -> &Space {
        if id == SpaceId::MAIN { &self.main } else { &self.others[id.0 as usize - 1] }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: SpaceId) -> &mut Space {
        if id == SpaceId::MAIN { &mut self.main } else { &mut self.others[id.0 as usize - 1] }
    }

    /// Counts more or fewer bytes as handed out, and returns their space.
    #[inline(always)]
    pub fn hand_out(&mut self, area: Area, change: isize) -> &mut Space {
        if area.space != SpaceId::MAIN && self.get(area.space).label.role == Role::Private {
            self.private_handed_out = self.private_handed_out.wrapping_add_signed(change);
        }
        let space = self.get_mut(area.space);
        let bytes = &mut space.handed_out[area.zone as usize];
        *bytes = bytes.wrapping_add_signed(change);
        space
    }

    fn add(&mut self, label: Label, on_slabs: bool) -> Result<SpaceId> {
        let id = u16::try_from(self.others.vacant_key() + 1).map_err(|_| {
            Error::Unsupported(format!("a pool has at most {} tags and private pools", u16::MAX))
        })?;
        self.others.insert(Box::new(Space { label, on_slabs, ..Space::default() }));
        Ok(SpaceId(id))
    }

    pub fn ids(&self) -> impl Iterator<Item = SpaceId> {
        self.others.iter().map(|(index, _)| SpaceId(index as u16 + 1)).chain([SpaceId::MAIN])
    }

    pub fn public(&self) -> impl Iterator<Item = SpaceId> {
        [SpaceId::MAIN].into_iter().chain(self.public.values().copied())
    }
}

impl Spaces {
    #[inline]
    pub fn label(&self, space: SpaceId) -> Label {
        self.ranges.space(space).label
    }

    pub fn label_of(&self, node: NodeId) -> Label {
        self.label(self.ranges[node].area.space)
    }

    pub fn is_paged(&self, space: SpaceId) -> bool {
        self.store.is_paged() && !self.ranges.space(space).on_slabs
    }

    /// No page or slab of this space is smaller.
    pub(super) fn least_extent(&self, space: SpaceId) -> usize {
        if self.is_paged(space) { self.store.granularity } else { 0 }
    }

    /// The public space with this label.
    pub fn space_for(&mut self, label: Label) -> Result<SpaceId> {
        let table = &mut self.ranges.spaces;
        match table.public.get(&label) {
            _ if label == Label::default() => Ok(SpaceId::MAIN),
            Some(&id) => Ok(id),
            None => {
                let added = table.add(label, label.role == Role::Leftover);
                added.inspect(|&id| _ = table.public.insert(label, id))
            }
        }
    }

    pub fn public(&self) -> SmallVec<[SpaceId; 4]> {
        self.ranges.spaces.public().collect()
    }

    /// The public spaces that may have memory for a request in `own`: that one, and those with
    /// enough free for a page.
    pub fn sources(&self, own: SpaceId) -> SmallVec<[SpaceId; 4]> {
        let may_serve = |&id: &SpaceId| {
            let Space { label, backed, handed_out, .. } = self.ranges.space(id);
            let free = || backed - handed_out.iter().sum::<usize>();
            let lends = !matches!(label.role, Role::Spill | Role::Leftover);
            let has_page = || lends && free() >= self.store.granularity.max(1);
            id == SpaceId::MAIN || id == own || has_page()
        };
        self.ranges.spaces.public().filter(may_serve).collect()
    }

    /// Makes a private space, which holds nothing yet.
    pub fn open(&mut self, tag: Tag, name: (u64, u64), on_slabs: bool) -> Result<SpaceId> {
        let on_slabs = on_slabs && self.store.is_paged();
        // Made now, so that closing cannot fail.
        self.heir(tag, on_slabs)?;
        let (table, label) = (&mut self.ranges.spaces, Label { tag, role: Role::Private });
        table.add(label, on_slabs).inspect(|&id| table.get_mut(id).name = name)
    }

    /// For each private space: its framework's name for it, and all its bytes but gaps.
    pub fn private_pools(&self) -> impl Iterator<Item = ((u64, u64), usize)> {
        let spaces = self.ranges.spaces.others.iter().map(|(_, space)| space);
        spaces.filter(|it| it.label.role == Role::Private).map(|it| (it.name, it.backed))
    }

    /// The tag of the space that has this address.
    pub fn tag_at(&self, addr: usize) -> Tag {
        self.ranges.region_of(addr).map_or(Tag::NONE, |region| self.label_of(region.first).tag)
    }

    fn heir(&mut self, tag: Tag, on_slabs: bool) -> Result<SpaceId> {
        self.space_for(Label { tag, role: if on_slabs { Role::Leftover } else { Role::Ordinary } })
    }

    /// Makes all that a private space has part of a public one of its tag, where it is.
    pub fn close(&mut self, space: SpaceId) {
        let &Space { label, on_slabs, .. } = self.ranges.space(space);
        let heir = self.heir(label.tag, on_slabs).expect("it was made with the private one");
        self.ranges.clean_all_idle(space, None);
        let &Space { addresses, backed, live, .. } = self.ranges.space(space);
        let regions = self.ranges.space(space).regions.clone();
        for base in &regions {
            let nodes: Vec<_> = self.ranges.onward(self.ranges.regions[base].first).collect();
            for id in nodes {
                // The old lists go as a whole, so nothing needs to leave them.
                let fences = self.ranges.fences_of(id);
                self.ranges.nodes[id].area.space = heir;
                self.ranges.file(id, &fences);
            }
        }
        self.count_backed(space, -(backed as isize));
        self.count_backed(heir, backed as isize);
        self.count_live(heir, live as isize);
        let table = &mut self.ranges.spaces;
        let closed = table.others.remove(space.0 as usize - 1);
        table.private_handed_out -= closed.handed_out.iter().sum::<usize>();
        let heir = table.get_mut(heir);
        heir.regions.extend(regions);
        heir.addresses.iter_mut().zip(addresses).for_each(|(all, more)| *all += more);
    }

    /// Notes that a space has gained or lost memory.
    pub(super) fn count_backed(&mut self, id: SpaceId, change: isize) {
        if id != SpaceId::MAIN {
            let space = self.ranges.spaces.get_mut(id);
            space.backed = space.backed.strict_add_signed(change);
            self.beside_main = self.beside_main.strict_add_signed(change);
            if space.label.role == Role::Private {
                self.private_bytes = self.private_bytes.strict_add_signed(change);
            }
        }
    }

    /// Notes that a space has more or fewer bytes in live blocks.
    pub fn count_live(&mut self, id: SpaceId, change: isize) {
        if id != SpaceId::MAIN {
            let live = &mut self.ranges.spaces.get_mut(id).live;
            *live = live.strict_add_signed(change);
        }
    }

    /// For each space that has a tag: that tag, its live bytes, and all its bytes but gaps.
    pub fn tagged(&self) -> impl Iterator<Item = (Tag, usize, usize)> {
        let spaces = self.ranges.spaces.others.iter().map(|(_, space)| space);
        spaces.filter(|it| it.label.tag != Tag::NONE).map(|it| (it.label.tag, it.live, it.backed))
    }
}
