//! Blocks coming back: when their queues record events, and when others ask about those.

use super::Heap;
use super::tuning::Tuning;
use crate::backend::counting_calls;
use crate::order::{Fence, Fences, Slot, Timeline, View};
use crate::space::{Node, NodeId, RangeState, Role, Scope, SpaceId, Spaces};

impl Heap {
    /// Frees a range whose one fence is `epoch` of `timeline`.
    #[inline]
    pub fn give_back(&mut self, node: NodeId, timeline: &Timeline, epoch: u64) {
        let (fence, completed) = (timeline.fence(epoch), timeline.completed());
        if epoch <= completed {
            self.spaces.ranges.put(node, RangeState::Clean);
        } else if !timeline.is_in_order() {
            self.spaces.ranges.park(node, fence.into());
        } else if timeline.is_contended() && !timeline.is_graph() {
            self.give_back_contended(node, timeline, fence, self.tuning.epoch_bytes());
        } else {
            // A graph holds what it frees for long, but a private space is its own anyway.
            let greedy = match timeline.is_graph() {
                true => self.spaces.label_of(node).role == Role::Private,
                false => !self.tuning.spares_clean(timeline),
            };
            self.spaces.ranges.shelve(node, fence, completed, greedy);
        }
    }

    /// As [`Self::give_back`], for a block that `producer` allocated, on an in-order queue.
    pub fn give_back_consumed(&mut self, node: NodeId, timeline: &Timeline, producer: Slot) {
        let (fence, ranges) = (timeline.open(), &mut self.spaces.ranges);
        if !timeline.is_contended() {
            return ranges.shelve(
                node,
                fence,
                timeline.completed(),
                !self.tuning.spares_clean(timeline),
            );
        }
        let held = |slot| ranges.shelf(SpaceId::MAIN, slot).map_or(0, |shelf| shelf.bytes);
        let batch = self.tuning.batch_bytes(ranges[node].size, held(fence.slot) + held(producer));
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
        let Spaces { ranges, timelines, .. } = &mut self.spaces;
        let Node { size, area, .. } = ranges[node];
        ranges.shelve(node, fence, timeline.completed(), false);
        let shelf = ranges.shelf_mut(area.space, fence.slot).expect("it was just shelved");
        if timeline.is_owner() && self.tuning.has_no_rival(shelf.unasked) {
            timeline.note_contention(false);
        }
        shelf.unsealed_bytes += size;
        if shelf.unsealed_bytes >= Tuning::backed_off(bytes, shelf.unasked) {
            shelf.unasked = shelf.unasked.saturating_add(1);
            (shelf.unsealed_bytes, shelf.sealed) = (0, shelf.newest);
            let newest = timeline.fence(shelf.newest);
            // Counted here, so that the far more common frees need not pass the entry guard.
            self.counts.driver_calls += counting_calls(|| timelines.fence_early(newest)).1;
        }
    }

    /// Whether giving back `bytes` of the main space could record an event on `timeline`.
    #[inline]
    pub fn would_record(&self, timeline: &Timeline, bytes: usize) -> bool {
        timeline.is_contended() && bytes > 0 && {
            let shelf = self.spaces.ranges.shelf(SpaceId::MAIN, timeline.slot);
            let (unsealed, unasked) = shelf.map_or((0, 0), |it| (it.unsealed_bytes, it.unasked));
            unsealed + bytes >= Tuning::backed_off(self.tuning.epoch_bytes(), unasked)
        }
    }

    /// Frees a block with any number of fences, which may be asleep or have a loan.
    pub fn give_back_block(&mut self, node: NodeId, fences: Fences) {
        let (Node { area, size, .. }, spaces) = (self.spaces.ranges[node], &mut self.spaces);
        spaces.count_live(area.space, -(size as isize));
        let fences = spaces.free_sleeper(node, fences);
        let Some(mut fences) = fences.and_then(|it| spaces.free_loan(node, it)) else { return };
        fences.retain(|fence| !self.spaces.timelines.is_complete(fence));
        match *fences.as_slice() {
            [only] => {
                self.give_back(node, &self.spaces.timelines.get(only.slot).clone(), only.epoch)
            }
            _ => self.spaces.put_back(node, fences),
        }
    }

    /// Asks how far queues have got, and cleans what they have finished with. An `asker` is a queue
    /// that is short of memory, for which even a queue whose events hold up others is fenced.
    pub fn poll(&mut self, space: SpaceId, asker: Option<&Timeline>, scope: Scope) {
        let own = asker.filter(|timeline| timeline.is_in_order()).map(|timeline| timeline.slot);
        self.spaces.ranges.clean_all_idle(space, own);
        let timelines = &self.spaces.timelines;
        for fence in self.spaces.awaited(space, scope) {
            if Some(fence.slot) != own && !timelines.is_complete(fence) {
                let complete = timelines.poll(fence, asker.is_some());
                if asker.is_some() {
                    timelines.get(fence.slot).note_contention(!complete);
                }
            }
        }
        self.spaces.settle(space, scope);
    }

    /// The same for all public spaces, and for no queue in particular.
    pub fn poll_all(&mut self) {
        self.spaces.public().into_iter().for_each(|it| self.poll(it, None, Scope::Exhaustive));
    }

    /// As [`Self::poll`], with the fewest driver calls, for a request of `size` that could grow.
    /// `live` gives the bytes in the blocks of one queue, and in those of all others.
    pub fn poll_lightly(
        &mut self,
        space: SpaceId,
        view: &View,
        size: usize,
        live: impl Fn(Slot) -> (usize, usize),
    ) {
        let (spaces, timelines) = (&mut self.spaces, view.timelines);
        let has_waiting = spaces.waiting(space) > 0;
        // What a growable block gives up can move only when it is idle, even for its own queue.
        let must_be_idle = spaces.label(space).role == Role::Growable;
        for fence in spaces.awaited(space, Scope::Bounded) {
            if view.is_after(fence) && !must_be_idle {
                continue;
            }
            let timeline = timelines.get(fence.slot);
            let held = spaces.ranges.shelf_mut(space, fence.slot).map_or(0, |shelf| {
                shelf.unasked = 0;
                shelf.bytes
            });
            if timeline.is_contended() && !has_waiting && held < Tuning::worth_asking(size) {
                continue;
            }
            let stalled = timeline.is_contended() && view.next_is_pending(timeline);
            let complete = !stalled && timelines.poll(fence, false);
            let is_rivalled = || {
                let (own, others) = live(fence.slot);
                Tuning::is_rivalled(own + held, others + size)
            };
            timeline.note_contention(!complete && is_rivalled());
        }
        spaces.settle(space, Scope::Bounded);
    }
}
