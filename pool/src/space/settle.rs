//! Free ranges and their fences: filing them, and cleaning those whose fences are complete.

use smallvec::SmallVec;

use super::lists::SHELVES_PER_MISS;
use super::nodes::{NodeId, RangeState};
use super::ranges::Ranges;
use super::search::{LOOKS, Scope};
use super::{SpaceId, Spaces};
use crate::order::{Fence, Fences, Slot, View};

/// How many ranges of one list a transfer looks at.
pub(crate) const MOST_TRANSFERRED: usize = 2 * LOOKS;

/// Free bytes that work or a graph may still touch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pending {
    pub bytes: usize,
    pub graph_owned: usize,
}

impl Spaces {
    /// Frees a taken range with any number of fences. Makes no driver call.
    pub fn put_back(&mut self, node: NodeId, mut fences: Fences) {
        fences.retain(|fence| !self.timelines.is_complete(fence));
        match *fences.as_slice() {
            [] => self.ranges.put(node, RangeState::Clean),
            [only] if self.timelines.get(only.slot).is_in_order() => {
                self.ranges.shelve(node, only, self.timelines.get(only.slot).completed(), false);
            }
            _ => self.ranges.park(node, fences),
        }
    }

    /// Files a free range by those of its fences that are not complete.
    pub(super) fn refile(&mut self, id: NodeId) {
        let fences = self.ranges.fences_of(id);
        self.ranges.unfile(id);
        self.put_back(id, fences);
    }

    /// The latest fence of each timeline that free memory waits for.
    pub fn awaited(&self, space: SpaceId, scope: Scope) -> SmallVec<[Fence; 8]> {
        let space = self.ranges.space(space);
        let shelves = space.shelves.stocked(scope);
        let mut fences: SmallVec<[Fence; 8]> =
            shelves.map(|(slot, shelf)| Fence { slot, epoch: shelf.newest }).collect();
        if !space.waiting.is_empty() {
            fences.extend(space.waiting.latest(scope));
            fences.sort_unstable_by(|a, b| b.cmp(a));
            fences.dedup_by_key(|fence| fence.slot);
        }
        fences
    }

    /// How many ranges have several fences, or one of a queue that is out of order.
    pub fn waiting(&self, space: SpaceId) -> usize {
        self.ranges.space(space).waiting.len()
    }

    /// Makes the next bounded looks at a space see other timelines than the last, if it has many.
    pub fn pass_turn(&mut self, space: SpaceId, asker: Slot) {
        let space = self.ranges.spaces.get_mut(space);
        space.shelves.pass_turn(Scope::Bounded);
        space.waiting.pass_turn(asker);
    }

    /// How many more turns would show all the timelines of a space, up to `most`.
    pub fn turns_unseen(&self, space: SpaceId, most: usize) -> usize {
        let space = self.ranges.space(space);
        let waiting = space.waiting.latest(Scope::Exhaustive).take((most + 1) * SHELVES_PER_MISS);
        (space.shelves.len().max(waiting.count()).saturating_sub(1) / SHELVES_PER_MISS).min(most)
    }

    /// Cleans the ranges whose fences are known to be complete. Makes no driver call.
    pub fn settle(&mut self, space: SpaceId, scope: Scope) {
        let shelves = self.ranges.space(space).shelves.stocked(scope);
        let due: SmallVec<[Fence; 8]> = (shelves.map(|(slot, shelf)| (slot, shelf.oldest)))
            .map(|(slot, oldest)| {
                (Fence { slot, epoch: self.timelines.get(slot).completed() }, oldest)
            })
            .filter_map(|(completed, oldest)| (oldest <= completed.epoch).then_some(completed))
            .collect();
        due.into_iter().for_each(|completed| self.settle_shelf(space, completed, scope));
        if scope == Scope::Exhaustive {
            self.ranges.spaces.get_mut(space).shelves.pass_turn(scope);
        }

        let latest = self.ranges.space(space).waiting.latest(scope);
        for slot in latest.map(|fence| fence.slot).collect::<SmallVec<[Slot; 8]>>() {
            let oldest = |spaces: &Self| {
                let oldest = spaces.ranges.space(space).waiting.on(slot).next();
                oldest.filter(|&(fence, _)| spaces.timelines.is_complete(fence))
            };
            while let Some((_, id)) = oldest(self) {
                self.refile(id);
            }
        }
    }

    fn settle_shelf(&mut self, space: SpaceId, completed: Fence, scope: Scope) {
        let Ranges { nodes, spaces, .. } = &mut self.ranges;
        let shelf = spaces.get_mut(space).shelves.get_mut(completed.slot).expect("it is stocked");
        if shelf.skips > 0 && shelf.newest > completed.epoch && scope == Scope::Bounded {
            shelf.skips -= 1;
            return;
        }
        let (mut finished, mut pending) = (SmallVec::<[NodeId; 32]>::new(), 0);
        for id in shelf.ranges(nodes) {
            match nodes[id].state {
                RangeState::Shelved { epoch, .. } if epoch <= completed.epoch => finished.push(id),
                _ => pending += 1,
            }
        }
        (shelf.oldest, shelf.skips) = (completed.epoch + 1, pending / (4 * LOOKS));
        // Cleaning merges only with clean ranges, so it leaves the other ids in the list valid.
        for id in finished {
            self.ranges.unfile(id);
            self.ranges.put(id, RangeState::Clean);
        }
    }

    /// Moves some of the pending ranges that `from` covers to the shelf of `to`, which is after it.
    pub fn transfer(&mut self, space: SpaceId, from: Fence, to: Fence) {
        let ranges = &mut self.ranges;
        ranges.clean_idle(space, from.slot, 0..usize::MAX);
        let is_covered =
            |fence: Fence| fence.epoch <= from.epoch && !self.timelines.is_complete(fence);
        let shelf = ranges.shelf(space, from.slot).into_iter();
        let covered: SmallVec<[NodeId; 16]> = (shelf.flat_map(|shelf| shelf.ranges(&ranges.nodes)))
            .take(MOST_TRANSFERRED)
            .filter(|&id| ranges.fences(id).all(is_covered))
            .collect();
        for id in covered {
            let size = ranges[id].size;
            ranges.unfile(id);
            ranges.shelve(id, to, self.timelines.get(to.slot).completed(), false);
            let shelf = ranges.shelf_mut(space, to.slot).expect("it was just shelved");
            shelf.transferred = ((shelf.transferred.0 + size).min(shelf.bytes), to.epoch);
            // Merged with later frees, they would count as those of `to`, which others wait for.
            shelf.sealed = shelf.sealed.max(to.epoch);
        }
    }

    /// Moves the oldest waiting ranges to the shelf of `to`, as far as its `view` is after them.
    /// They merge there, and its next requests find them with no miss.
    pub fn transfer_waiting(&mut self, space: SpaceId, view: &View, to: Fence) {
        let completed = self.timelines.get(to.slot).completed();
        for slot in view.slots().filter(|&slot| slot != to.slot).take(SHELVES_PER_MISS) {
            let oldest = self.ranges.space(space).waiting.on(slot).map(|(_, id)| id);
            let is_after = |&id: &NodeId| self.ranges.fences(id).all(|fence| view.is_after(fence));
            for id in oldest.take(MOST_TRANSFERRED).take_while(is_after).collect::<Vec<_>>() {
                if self.ranges.fences(id).all(|fence| self.timelines.is_complete(fence)) {
                    self.refile(id);
                } else {
                    self.ranges.unfile(id);
                    self.ranges.shelve(id, to, completed, false);
                }
            }
        }
    }

    /// Free bytes of a space that `view` could have only by waiting for another queue. With
    /// very many queues, one count serves several misses.
    pub fn behind_waits(&mut self, space: SpaceId, view: &View) -> usize {
        let (timelines, space) = (&self.timelines, self.ranges.spaces.get_mut(space));
        if let (bytes, misses @ 1..) = &mut space.counted {
            *misses -= 1;
            return *bytes;
        }
        let needs_wait = |fence: Fence| !view.is_after(fence);
        let can_wait = |fence: Fence| {
            let timeline = timelines.get(fence.slot);
            !(timeline.is_graph() || timeline.is_owner() && needs_wait(fence))
        };
        let shelved = (space.shelves.stocked(Scope::Exhaustive))
            .map(|(slot, shelf)| (Fence { slot, epoch: shelf.newest }, shelf))
            .filter(|&(fence, _)| needs_wait(fence) && can_wait(fence))
            .map(|(fence, shelf)| shelf.own_pending_bytes(timelines.get(fence.slot).completed()));
        let waiting = (space.waiting.totals())
            .filter(|(_, fences)| fences.iter().any(needs_wait) && fences.iter().all(can_wait))
            .map(|&(bytes, _)| bytes);
        let visits = space.shelves.len() + space.waiting.totals().len();
        space.counted = (shelved.chain(waiting).sum(), visits / (4 * LOOKS));
        space.counted.0
    }

    /// The public spaces' free ranges that are not known to be complete.
    pub fn pending(&mut self) -> Pending {
        self.public().into_iter().fold(Pending::default(), |sum, it| self.add_pending(sum, it))
    }

    fn add_pending(&mut self, mut pending: Pending, space: SpaceId) -> Pending {
        let scope =
            if self.turns_unseen(space, 1) > 0 { Scope::Exhaustive } else { Scope::Bounded };
        self.settle(space, scope);
        let space = self.ranges.space(space);
        let mut count = |bytes: usize, fences: &[Fence]| {
            let is_held = fences.iter().any(|&fence| self.timelines.is_held_by_graph(fence));
            pending.bytes += bytes;
            pending.graph_owned += if is_held { bytes } else { 0 };
        };
        for (slot, shelf) in space.shelves.stocked(Scope::Exhaustive) {
            count(shelf.pending_bytes(), &[Fence { slot, epoch: shelf.newest }]);
        }
        // There may be a total for each pair of queues, and only graphs need them told apart.
        match space.waiting.latest(Scope::Exhaustive).any(|it| self.timelines.is_held_by_graph(it))
        {
            true => {
                space.waiting.totals().for_each(|(bytes, fences)| count(*bytes, fences.as_slice()))
            }
            false => count(space.waiting.bytes, &[]),
        }
        pending
    }
}
