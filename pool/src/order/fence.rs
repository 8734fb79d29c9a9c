//! Fences, and sets of them.

use smallvec::SmallVec;

/// The index of a timeline in its platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub u32);

impl Slot {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// All work on one timeline up to the end of one epoch. Epoch 0 is always complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Fence {
    pub slot: Slot,
    pub epoch: u64,
}

/// At most one fence for each timeline: the latest.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Fences(SmallVec<[Fence; 2]>);

impl Fences {
    pub fn add(&mut self, fence: Fence) {
        match self.0.iter_mut().find(|held| held.slot == fence.slot) {
            Some(held) => held.epoch = held.epoch.max(fence.epoch),
            None => self.0.push(fence),
        }
    }

    /// Whether being after all of these means being after `fence`.
    pub fn covers(&self, fence: Fence) -> bool {
        self.0.iter().any(|held| held.slot == fence.slot && held.epoch >= fence.epoch)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Fence) -> bool) {
        self.0.retain(|fence| keep(*fence));
    }

    pub fn iter(&self) -> impl Iterator<Item = Fence> {
        self.0.iter().copied()
    }

    pub fn as_slice(&self) -> &[Fence] {
        &self.0
    }
}

impl Extend<Fence> for Fences {
    fn extend<I: IntoIterator<Item = Fence>>(&mut self, fences: I) {
        fences.into_iter().for_each(|fence| self.add(fence));
    }
}

impl From<Fence> for Fences {
    fn from(fence: Fence) -> Self {
        Self(SmallVec::from_slice(&[fence]))
    }
}
