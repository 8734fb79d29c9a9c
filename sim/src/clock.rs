//! Vector clocks.

use smallvec::SmallVec;

/// A queue's identity, which is never reused.
pub(crate) type QueueId = u64;

/// The first `seq` operations of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub queue: QueueId,
    pub seq: u64,
}

/// A set of operations, as at most one stamp for each queue.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(SmallVec<[Stamp; 2]>);

impl Clock {
    pub fn add(&mut self, stamp: Stamp) {
        match self.0.iter_mut().find(|own| own.queue == stamp.queue) {
            Some(own) => own.seq = own.seq.max(stamp.seq),
            None => self.0.push(stamp),
        }
    }

    pub fn join(&mut self, other: &Self) {
        other.stamps().for_each(|stamp| self.add(stamp));
    }

    pub fn covers(&self, stamp: Stamp) -> bool {
        self.stamps().any(|own| own.queue == stamp.queue && own.seq >= stamp.seq)
    }

    pub fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.0.iter().copied()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Stamp) -> bool) {
        self.0.retain(|stamp| keep(*stamp));
    }
}
