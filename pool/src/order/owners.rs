//! Frees that may have undeclared uses, as PyTorch's and CuPy's do.
//!
//! Such a free is stamped on the timeline of its *owner*, which is one library on one stream. The
//! owner counts as ordered after its own frees, so it may have the memory at once. For everyone
//! else, an epoch completes with all the work that was on the device when it closed.
//!
//! An owner's timeline has no events of its own. Each closed epoch follows a fence of the whole
//! device, which gets its event only when somebody wants the memory.

use std::collections::VecDeque;

use super::fence::{Fence, Fences};
use super::marks::thin_out;
use super::timeline::{Source, Timeline};
use super::timelines::Timelines;
use crate::backend::{Link, RawQueue};
use crate::base::Order;
use crate::sync::Arc;

/// Past this many unfinished epochs, every second one is left to finish with the next.
const MOST_EPOCHS: usize = 256;

/// A library whose allocator we replace, and whose programs rely on that allocator's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "they are the libraries' names")]
pub enum Guest {
    PyTorch,
    CuPy,
    Rmm,
}

/// An owner's closed epochs that are not known to be complete, oldest first, each with the
/// device-wide fences that it follows.
#[derive(Default)]
pub(super) struct Leaders(VecDeque<(u64, Fences)>);

impl Leaders {
    /// The earliest entry that covers `epoch`.
    fn covering(&self, epoch: u64) -> Option<&(u64, Fences)> {
        self.0.get(self.0.partition_point(|&(closed, _)| closed < epoch))
    }

    fn push(&mut self, epoch: u64, fences: Fences) {
        self.0.pop_back_if(|(_, last)| last.as_slice() == fences.as_slice());
        if self.0.len() >= MOST_EPOCHS {
            thin_out(&mut self.0);
        }
        self.0.push_back((epoch, fences));
    }
}

impl Timelines {
    /// The timeline for a new owner's frees on a stream of this order.
    pub fn owner_for(&self, link: &Arc<Link>, order: Order) -> &Arc<Timeline> {
        match order {
            Order::InOrder => self.acquire(link, Source::Owner, order, false),
            Order::OutOfOrder => self.unowned(link),
        }
    }

    /// The owner of what `guest`, or anyone who is no guest, frees on an in-order stream that is
    /// known by its handle alone. It is never retired.
    pub fn owner_by_handle(
        &self,
        link: &Arc<Link>,
        raw: RawQueue,
        guest: Option<Guest>,
    ) -> &Arc<Timeline> {
        let mut owners = self.devices[link.ordinal].owners_by_handle.lock();
        let acquire = || self.owner_for(link, Order::InOrder).slot;
        self.get(*owners.entry((raw, guest)).or_insert_with(acquire))
    }

    /// Gives up what [`Self::owner_for`] gave. Its frees can still be fenced, as that needs no queue.
    pub fn retire_owner(&self, owner: &Timeline) {
        if owner.is_in_order() {
            self.leaders(owner, owner.open().epoch);
            self.recycle(owner);
        }
    }

    /// The timeline for frees that nobody may have at once: their stream is out of order, or
    /// cannot be told from others.
    pub fn unowned(&self, link: &Arc<Link>) -> &Arc<Timeline> {
        let mut slot = self.devices[link.ordinal].unowned.lock();
        let acquire = || self.acquire(link, Source::Owner, Order::OutOfOrder, false).slot;
        self.get(*slot.get_or_insert_with(acquire))
    }

    /// Notes that work on `peer` may touch `link`'s memory, so that owners' frees wait for it too.
    pub fn add_peer(&self, link: &Link, peer: &Link) {
        let (mut peers, whole) = (self.devices[link.ordinal].peers.lock(), self.whole(peer).slot);
        if !peers.contains(&whole) {
            peers.push(whole);
        }
    }

    /// Closes an owner's `epoch` if it is open, with no driver call. Returns the epoch that it then
    /// completes with and the fences that this follows, unless it is complete.
    pub fn leaders(&self, owner: &Timeline, epoch: u64) -> Option<(Fence, Fences)> {
        let mut state = owner.state.lock();
        if state.source != Source::Owner || epoch <= owner.completed() {
            return None;
        }
        if state.leaders.covering(epoch).is_none() {
            // The epoch ends first, so the fences cover all work from before each of its frees.
            let closed = owner.advance();
            let mut fences = Fences::from(self.whole(&owner.link).open());
            let peers = self.devices[owner.link.ordinal].peers.lock();
            fences.extend(peers.iter().map(|&peer| self.get(peer).open()));
            state.leaders.push(closed, fences);
        }
        state.leaders.covering(epoch).map(|(closed, fences)| (owner.fence(*closed), fences.clone()))
    }

    /// Closes the open epoch of each of a device's owners, and says whether it has any.
    pub(super) fn close_owners(&self, link: &Link) -> bool {
        let owners = self.on_device(link).filter(|timeline| timeline.is_owner());
        owners.filter_map(|owner| self.leaders(owner, owner.open().epoch)).count() > 0
    }

    /// Gives an owner's `epoch` its events, unless a capture forbids that.
    pub(super) fn fence_owner(&self, owner: &Timeline, epoch: u64) {
        if let Some((_, leaders)) = self.leaders(owner, epoch) {
            leaders.iter().for_each(|leader| self.fence_device_late(leader));
        }
    }

    /// Completes an owner's epochs for as long as their leaders are `done`.
    pub(super) fn settle_owner(&self, owner: &Timeline, done: impl Fn(Fence) -> bool) {
        let mut state = owner.state.lock();
        let is_done = |(_, leaders): &mut (u64, Fences)| leaders.iter().all(&done);
        while let Some((epoch, _)) = state.leaders.0.pop_front_if(is_done) {
            owner.complete(epoch);
        }
    }

    /// Whether a queue can be made to wait for `fence`.
    pub fn has_event(&self, fence: Fence) -> bool {
        let timeline = self.get(fence.slot);
        if !timeline.is_owner() {
            return fence.epoch <= timeline.recorded().max(timeline.completed());
        }
        let leaders = self.leaders(timeline, fence.epoch);
        leaders.is_none_or(|(_, leaders)| leaders.iter().all(|leader| self.has_event(leader)))
    }
}
