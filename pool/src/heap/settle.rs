//! Ranges coming back: filing them by their fences, and cleaning those whose fences are complete.

use smallvec::SmallVec;

use super::nodes::{NodeId, State};
use super::tuning::Tuning;
use super::{Heap, Zone};
use crate::backend::counting_calls;
use crate::order::{Fence, Fences, Slot, Timeline, View};

/// Free bytes that work or a graph may still touch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pending {
    pub bytes: usize,
    pub graph_owned: usize,
}

impl Heap {
    /// Frees a range whose one fence is `epoch` of `timeline`.
    #[inline]
    pub fn give_back(&mut self, node: NodeId, timeline: &Timeline, epoch: u64) {
        let (fence, completed) = (timeline.fence(epoch), timeline.completed());
        if epoch <= completed {
            self.ranges.put(node, State::Clean);
        } else if !timeline.is_in_order() {
            self.ranges.park(node, fence.into());
        } else if timeline.is_contended() && !timeline.is_graph() {
            self.give_back_contended(node, timeline, fence, self.tuning.epoch_bytes());
        } else {
            // Clean memory that a quiet queue takes in is one event away for the others.
            let greedy = !timeline.is_graph() && !self.tuning.spares_clean(timeline);
            self.ranges.shelve(node, fence, completed, greedy);
        }
    }

    /// As [`Self::give_back`], for a block that `producer` allocated, on an in-order queue.
    pub fn give_back_consumed(&mut self, node: NodeId, timeline: &Timeline, producer: Slot) {
        let fence = timeline.open();
        if !timeline.is_contended() {
            let greedy = !self.tuning.spares_clean(timeline);
            return self.ranges.shelve(node, fence, timeline.completed(), greedy);
        }
        let held = |slot| self.ranges.shelf(slot).map_or(0, |shelf| shelf.bytes);
        let batch =
            self.tuning.batch_bytes(self.ranges[node].size, held(fence.slot) + held(producer));
        self.give_back_contended(node, timeline, fence, batch);
    }

    /// Others want this queue's memory while it is busy, so an epoch closes every `bytes`.
    fn give_back_contended(
        &mut self,
        node: NodeId,
        timeline: &Timeline,
        fence: Fence,
        bytes: usize,
    ) {
        let size = self.ranges[node].size;
        self.ranges.shelve(node, fence, timeline.completed(), false);
        let shelf = self.ranges.shelves[fence.slot.index()].as_mut().expect("it was just shelved");
        if timeline.is_owner() && self.tuning.has_no_rival(shelf.unasked) {
            timeline.note_contention(false);
        }
        shelf.unsealed_bytes += size;
        if shelf.unsealed_bytes >= Tuning::eased(bytes, shelf.unasked) {
            shelf.unasked = shelf.unasked.saturating_add(1);
            (shelf.unsealed_bytes, shelf.sealed) = (0, shelf.newest);
            let newest = timeline.fence(shelf.newest);
            // Counted here, so that the far more common frees need not be metered.
            self.counts.driver_calls += counting_calls(|| self.timelines.fence_early(newest)).1;
        }
    }

    /// Frees a range with any number of fences.
    pub fn give_back_after(&mut self, node: NodeId, mut fences: Fences) {
        fences.retain(|fence| !self.timelines.is_complete(fence));
        match *fences.as_slice() {
            [] => self.ranges.put(node, State::Clean),
            [only] => {
                let timeline = self.timelines.get(only.slot).clone();
                self.give_back(node, &timeline, only.epoch);
            }
            _ => self.ranges.park(node, fences),
        }
    }

    /// The latest fence of each timeline that free memory or an old address waits for.
    pub fn awaited(&self) -> Fences {
        let mut fences = Fences::default();
        let shelves = self.ranges.stocked();
        fences.extend(shelves.map(|(slot, shelf)| Fence { slot, epoch: shelf.newest }));
        fences.extend(self.ranges.waiting.iter().flat_map(|(_, (_, fences))| fences.iter()));
        fences
    }

    /// Asks how far queues have got, and cleans what they have finished with. An `asker` is a queue
    /// that is short of memory, for which even a queue whose events hold up others is fenced.
    pub fn poll(&mut self, asker: Option<&Timeline>) {
        let own = asker.filter(|timeline| timeline.is_in_order()).map(|timeline| timeline.slot);
        for fence in self.awaited().iter().filter(|fence| Some(fence.slot) != own) {
            let timeline = self.timelines.get(fence.slot);
            if fence.epoch > timeline.completed() {
                let complete = self.timelines.poll(fence, asker.is_some());
                if asker.is_some() {
                    timeline.note_contention(!complete);
                }
            }
        }
        self.settle();
    }

    /// As [`Self::poll`], with the fewest driver calls, for a request of `size` that could grow.
    pub fn poll_lightly(&mut self, view: &View, size: usize) {
        for fence in self.awaited().iter().filter(|&fence| !view.is_after(fence)) {
            let timeline = self.timelines.get(fence.slot);
            let shelf = self.ranges.shelves.get_mut(fence.slot.index()).and_then(Option::as_mut);
            let held = shelf.map_or(0, |shelf| {
                shelf.unasked = 0;
                shelf.bytes
            });
            let trifling = timeline.is_contended()
                && self.ranges.waiting.is_empty()
                && held < Tuning::worth_asking(size);
            if trifling {
                continue;
            }
            let stalled = timeline.is_contended() && view.next_is_pending(timeline);
            let complete = !stalled && self.timelines.poll(fence, false);
            timeline.note_contention(!complete);
        }
        self.settle();
    }

    /// Cleans the ranges whose fences are known to be complete. Makes no driver call.
    pub fn settle(&mut self) {
        let Self { ranges, timelines, .. } = self;
        let mut finished = SmallVec::<[NodeId; 32]>::new();
        let mut oldest = SmallVec::<[(Slot, u64); 8]>::new();
        for (slot, shelf) in ranges.stocked() {
            let completed = timelines.get(slot).completed();
            if shelf.oldest <= completed {
                let all = shelf.bins.iter().flat_map(|bins| bins.from(&ranges.nodes, 0));
                finished.extend(all.filter(|&id| ranges.fences(id).all(|f| f.epoch <= completed)));
                oldest.push((slot, completed + 1));
            }
        }
        for (slot, epoch) in oldest {
            ranges.shelves[slot.index()].as_mut().expect("it is stocked").oldest = epoch;
        }
        let mut simplified = Vec::new();
        for (_, (id, fences)) in &mut ranges.waiting {
            fences.retain(|fence| !timelines.is_complete(fence));
            match *fences.as_slice() {
                [] => finished.push(*id),
                [only] if timelines.get(only.slot).is_in_order() => simplified.push((*id, only)),
                _ => {}
            }
        }
        // Cleaning merges only with clean ranges, so it leaves the other ids in these lists valid.
        for id in finished {
            if let State::Shelved { slot, .. } = ranges[id].state {
                let size = ranges[id].size;
                let shelf = ranges.shelves[slot.index()].as_mut().expect("it is on this shelf");
                shelf.absorbed = shelf.absorbed.saturating_sub(size);
            }
            ranges.unfile(id);
            ranges.put(id, State::Clean);
        }
        for (id, fence) in simplified {
            ranges.unfile(id);
            ranges.shelve(id, fence, 0, false);
        }
    }

    /// Lets a quiet queue's ranges take in the clean ones beside them, so that its next requests
    /// find whole runs without a search.
    pub fn gather(&mut self, timeline: &Timeline, zone: Zone) {
        let ranges = &mut self.ranges;
        if !ranges.seams[zone as usize] || timeline.is_graph() {
            return;
        }
        let mut own = SmallVec::<[NodeId; 32]>::new();
        let mut seams = false;
        for id in ranges.free_from(zone, 0) {
            let beside = [ranges[id].prev, ranges[id].next];
            if beside.into_iter().filter_map(NodeId::get).any(|other| ranges[other].is_free()) {
                seams = true;
                if matches!(ranges[id].state, State::Shelved { slot, .. } if slot == timeline.slot)
                {
                    own.push(id);
                }
            }
        }
        ranges.seams[zone as usize] = seams;
        if timeline.is_contended() || self.tuning.spares_clean(timeline) {
            return;
        }
        for id in own {
            // An earlier one may have taken this one in.
            if let Some(&super::nodes::Node { state: State::Shelved { slot, epoch }, .. }) =
                ranges.nodes.get(id)
            {
                ranges.unfile(id);
                ranges.shelve(id, Fence { slot, epoch }, 0, true);
            }
        }
    }

    /// Free bytes that `view` could have only by waiting for another queue.
    pub fn behind_waits(&self, view: &View) -> usize {
        let needs_wait = |fence: Fence| !view.is_after(fence);
        let can_wait = |fence: Fence| {
            let timeline = self.timelines.get(fence.slot);
            !(timeline.is_graph() || timeline.is_owner() && needs_wait(fence))
        };
        let shelved = (self.ranges.stocked())
            .map(|(slot, shelf)| (Fence { slot, epoch: shelf.newest }, shelf))
            .filter(|&(fence, _)| needs_wait(fence) && can_wait(fence))
            .map(|(_, shelf)| shelf.bytes.saturating_sub(shelf.absorbed));
        let parked = (self.ranges.waiting.iter())
            .filter(|(_, (_, fences))| fences.iter().any(needs_wait) && fences.iter().all(can_wait))
            .map(|(_, (id, _))| self.ranges[*id].size);
        shelved.chain(parked).sum()
    }

    /// Free ranges that are not known to be complete.
    pub fn pending(&self) -> Pending {
        let Self { ranges, timelines, .. } = self;
        let mut pending = Pending::default();
        for id in Zone::ALL.into_iter().flat_map(|zone| ranges.free_from(zone, 0)) {
            if !ranges.fences(id).all(|fence| timelines.is_complete(fence)) {
                pending.bytes += ranges[id].size;
                if ranges.fences(id).any(|fence| timelines.is_held_by_graph(fence)) {
                    pending.graph_owned += ranges[id].size;
                }
            }
        }
        pending
    }
}
