//! One space's free ranges and gaps, filed by what they wait for.

use std::collections::{BTreeSet, VecDeque};

use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::Zone;
use super::bins::Bins;
use super::idle::IdleParts;
use super::nodes::{NodeId, Nodes, RangeState};
use super::search::Scope;
use super::table::Label;
use crate::order::{Fence, Fences, Slot};

/// How many shelves one miss looks at, and as many timelines that ranges wait for. The rest have
/// their turn at later ones.
pub(super) const SHELVES_PER_MISS: usize = 16;

/// One space's lists of one sort, by zone.
pub(super) type ZoneBins = [Bins; Zone::ALL.len()];

#[derive(Default)]
pub(crate) struct Space {
    pub(super) label: Label,
    /// Whether it lies on slabs although the store is of pages.
    pub(super) on_slabs: bool,
    pub(super) clean: ZoneBins,
    pub(super) gaps: ZoneBins,
    pub(super) shelves: Shelves,
    /// The slots whose shelves may have idle parts.
    pub(super) with_idle: BTreeSet<Slot>,
    pub(super) waiting: Waiting,
    /// The first address of each of its regions.
    pub(super) regions: BTreeSet<usize>,
    /// For each zone, the bytes in blocks, live or cached.
    pub handed_out: [usize; Zone::ALL.len()],
    /// For each zone, the size of all its regions.
    pub addresses: [usize; Zone::ALL.len()],
    /// Its bytes that are in no gap, and those in live blocks. The main space counts neither.
    pub backed: usize,
    pub(super) live: usize,
    /// The last count of the bytes behind waits, and how many more misses go by it.
    pub(super) counted: (usize, usize),
    /// What a framework calls it, if it is private.
    pub(super) name: (u64, u64),
}

/// One timeline's own free ranges.
#[derive(Default)]
pub(crate) struct Shelf {
    pub(super) bins: ZoneBins,
    pub bytes: usize,
    pub idle: IdleParts,
    /// No range here has an earlier epoch, and none has a later one.
    pub(super) oldest: u64,
    pub newest: u64,
    /// Ranges up to this epoch stay apart from later ones, so that they can finish sooner.
    pub sealed: u64,
    pub unsealed_bytes: usize,
    /// Epochs closed early since another queue last asked how far this one has got.
    pub unasked: u32,
    /// Looks to skip, to make up for a walk that found mostly pending ranges.
    pub(super) skips: usize,
    /// At most this many of its bytes came from other shelves, the last of them in this epoch.
    pub(super) transferred: (usize, u64),
}

impl Shelf {
    #[inline(always)]
    pub(super) fn add(&mut self, bytes: usize, epoch: u64) {
        self.oldest = if self.bytes == 0 { epoch } else { self.oldest.min(epoch) };
        self.newest = self.newest.max(epoch);
        self.bytes += bytes;
    }

    /// Its bytes, less those that were idle when they came.
    pub fn pending_bytes(&self) -> usize {
        self.bytes - self.idle.bytes
    }

    /// The same, less those that another queue freed. That queue must not come to wait for them.
    pub(super) fn own_pending_bytes(&self, completed: u64) -> usize {
        let (bytes, epoch) = self.transferred;
        self.pending_bytes().saturating_sub(if epoch > completed { bytes } else { 0 })
    }

    pub(super) fn ranges<'a>(&'a self, nodes: &'a Nodes) -> impl Iterator<Item = NodeId> {
        self.bins.iter().flat_map(|bins| bins.from(nodes, 0))
    }
}

#[derive(Default)]
pub(super) struct Shelves {
    by_slot: Vec<Option<Box<Shelf>>>,
    /// The slots that have one. Misses look at those in front, and then put them behind.
    turns: VecDeque<Slot>,
    /// An empty one, since making one takes long.
    spare: Option<Box<Shelf>>,
}

impl Shelves {
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&Shelf> {
        self.by_slot.get(slot.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Shelf> {
        self.by_slot.get_mut(slot.index())?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get_or_add(&mut self, slot: Slot) -> &mut Shelf {
        if self.get(slot).is_none() {
            self.add(slot);
        }
        self.get_mut(slot).expect("it was just added")
    }

    #[cold]
    fn add(&mut self, slot: Slot) {
        self.by_slot.resize_with(self.by_slot.len().max(slot.index() + 1), || None);
        let mut shelf = self.spare.take().unwrap_or_default();
        (shelf.newest, shelf.sealed, shelf.unsealed_bytes, shelf.unasked, shelf.skips) =
            Default::default();
        (shelf.idle, shelf.transferred) = Default::default();
        self.by_slot[slot.index()] = Some(shelf);
        self.turns.push_back(slot);
    }

    pub fn len(&self) -> usize {
        self.turns.len()
    }

    /// The shelves that hold anything: all of them, or those whose turn it is.
    pub fn stocked(&self, scope: Scope) -> impl Iterator<Item = (Slot, &Shelf)> {
        let slots = self.turns.iter().take(scope.up_to(SHELVES_PER_MISS));
        slots.filter_map(|&slot| Some((slot, self.get(slot).filter(|shelf| shelf.bytes > 0)?)))
    }

    /// Gives the next shelves their turn, and drops those of the last that are empty.
    pub fn pass_turn(&mut self, scope: Scope) {
        for _ in 0..scope.up_to(SHELVES_PER_MISS).min(self.turns.len()) {
            if self.turns.len() <= SHELVES_PER_MISS {
                break;
            }
            let slot = self.turns.pop_front().expect("there are many");
            match self.by_slot[slot.index()].take_if(|shelf| shelf.bytes == 0) {
                None => self.turns.push_back(slot),
                empty => self.spare = empty,
            }
        }
    }
}

/// Free ranges that have several fences, or one of a queue that is out of order.
#[derive(Default)]
pub(super) struct Waiting {
    pub bins: ZoneBins,
    pub bytes: usize,
    entries: Slab<(NodeId, Fences)>,
    /// Every fence of every entry, so that those of one timeline are found oldest first.
    by_fence: BTreeSet<(Fence, u32)>,
    /// For each set of timelines, the bytes that wait for just those, and their latest fences.
    totals: HashMap<SmallVec<[Slot; 2]>, (usize, Fences)>,
    /// Where there are many timelines: those below this one are in turn, and so are these few.
    turn: Option<Slot>,
    favoured: SmallVec<[Slot; 2]>,
}

fn slots_of(fences: &Fences) -> SmallVec<[Slot; 2]> {
    let mut slots: SmallVec<_> = fences.iter().map(|fence| fence.slot).collect();
    slots.sort_unstable();
    slots
}

impl Waiting {
    pub fn insert(&mut self, nodes: &mut Nodes, id: NodeId, fences: Fences) {
        let entry = self.entries.vacant_key() as u32;
        self.by_fence.extend(fences.iter().map(|fence| (fence, entry)));
        let (bytes, latest) = self.totals.entry(slots_of(&fences)).or_default();
        *bytes += nodes[id].size;
        latest.extend(fences.iter());
        self.bytes += nodes[id].size;
        self.entries.insert((id, fences));
        nodes[id].state = RangeState::Waiting(entry);
        self.bins[nodes[id].area.zone as usize].insert(nodes, id);
    }

    pub fn remove(&mut self, nodes: &mut Nodes, entry: u32) {
        let (id, fences) = self.entries.remove(entry as usize);
        self.bins[nodes[id].area.zone as usize].remove(nodes, id);
        fences.iter().for_each(|fence| _ = self.by_fence.remove(&(fence, entry)));
        self.bytes -= nodes[id].size;
        let slots = slots_of(&fences);
        let (bytes, _) = self.totals.get_mut(&slots).expect("it was counted");
        *bytes -= nodes[id].size;
        if *bytes == 0 {
            self.totals.remove(&slots);
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn fences(&self, entry: u32) -> &Fences {
        &self.entries[entry as usize].1
    }

    /// Bytes, and fences that cover all that they wait for.
    pub fn totals(&self) -> impl ExactSizeIterator<Item = &(usize, Fences)> {
        self.totals.values()
    }

    /// The latest fence of each timeline that anything waits for, or of those whose turn it is.
    pub fn latest(&self, scope: Scope) -> impl Iterator<Item = Fence> {
        let favoured = self.favoured.iter().filter_map(|&slot| {
            let last = self.by_fence.range(..(Fence { slot, epoch: u64::MAX }, 0)).next_back();
            last.map(|&(fence, _)| fence).filter(|fence| fence.slot == slot)
        });
        self.round().take(scope.up_to(SHELVES_PER_MISS)).chain(favoured)
    }

    /// The latest fence of each timeline, starting with those whose turn it is.
    fn round(&self) -> impl Iterator<Item = Fence> {
        let before = |slot| self.by_fence.range(..(Fence { slot, epoch: 0 }, 0)).next_back();
        let downward =
            |first| std::iter::successors(first, move |it: &&(Fence, _)| before(it.0.slot));
        let wrapped = downward(self.by_fence.last()).take_while(|it| Some(it.0.slot) >= self.turn);
        downward(self.turn.and_then(before)).chain(wrapped).map(|&(fence, _)| fence)
    }

    /// Whether it has more timelines than one turn covers.
    pub fn is_crowded(&self) -> bool {
        self.by_fence.len() > SHELVES_PER_MISS && self.round().nth(SHELVES_PER_MISS).is_some()
    }

    /// Gives the next timelines their turn, and those that the `asker`'s oldest range waits for.
    pub fn pass_turn(&mut self, asker: Slot) {
        let is_crowded = self.is_crowded();
        self.turn =
            is_crowded.then(|| self.round().nth(SHELVES_PER_MISS - 1)).flatten().map(|it| it.slot);
        let oldest = self.by_fence.range((Fence { slot: asker, epoch: 0 }, 0)..).next();
        let oldest = oldest.filter(|(fence, _)| is_crowded && fence.slot == asker);
        self.favoured = oldest.map(|&(_, entry)| slots_of(self.fences(entry))).unwrap_or_default();
    }

    /// The ranges that wait for `slot`, oldest first, each with its fence there.
    pub fn on(&self, slot: Slot) -> impl Iterator<Item = (Fence, NodeId)> {
        let all = (Fence { slot, epoch: 0 }, 0)..(Fence { slot, epoch: u64::MAX }, 0);
        self.by_fence.range(all).map(|&(fence, entry)| (fence, self.entries[entry as usize].0))
    }
}
