//! How much a store holds, and how much more it may take.

use crate::backend::{MemoryInfo, Provider, count_call};
use crate::base::DriverResult;

/// The driver's free figure is read again after growing by this part of the device.
const LOOKS_PER_DEVICE: usize = 32;

#[derive(Default)]
pub(crate) struct Budget {
    pub limit: Option<usize>,
    pub headroom: usize,
    reserved: usize,
    pub peak_reserved: usize,
    /// The driver's figures, and what we held when it gave them.
    seen: Option<(MemoryInfo, usize)>,
    /// So much is taken to be free, whatever those figures say.
    pub assumed_free: usize,
}

impl Budget {
    pub fn new(limit: Option<usize>, headroom: usize) -> Self {
        Self { limit, headroom, ..Self::default() }
    }

    #[inline]
    pub fn reserved(&self) -> usize {
        self.reserved
    }

    pub(super) fn remove(&mut self, bytes: usize) {
        self.reserved -= bytes;
    }

    pub(super) fn add(&mut self, bytes: usize) {
        self.reserved += bytes;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    pub fn look(&mut self, provider: &dyn Provider) -> DriverResult<MemoryInfo> {
        count_call();
        let info = provider.memory_info()?;
        self.seen = Some((info, self.reserved));
        Ok(info)
    }

    /// The driver's figures, as it last gave them.
    pub fn last_seen(&self) -> Option<MemoryInfo> {
        self.seen.map(|(info, _)| info)
    }

    /// Makes the next question about room go to the driver.
    pub fn look_again(&mut self) {
        self.seen = None;
    }

    /// The bytes that may be added, for a request that wants up to `wanted`.
    pub(super) fn room(&mut self, provider: &dyn Provider, wanted: usize) -> DriverResult<usize> {
        let must_look = self.headroom > 0 || provider.overcommits();
        let estimate = self.seen.filter(|_| !must_look).and_then(|(info, then)| {
            let free = (info.free.saturating_add(then)).saturating_sub(self.reserved);
            let fresh = self.reserved.abs_diff(then) < info.total / LOOKS_PER_DEVICE;
            (fresh && free / 2 > wanted).then_some(free)
        });
        let free = match estimate {
            Some(free) => free,
            None => self.look(provider)?.free,
        };
        Ok(self.below_limit().min(free.max(self.assumed_free).saturating_sub(self.headroom)))
    }

    fn below_limit(&self) -> usize {
        self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.reserved))
    }

    /// Whether only the driver's free figure speaks against `bytes` more, and the driver itself
    /// would refuse them if it were right.
    pub(super) fn rests_on_free_figure(&self, provider: &dyn Provider, bytes: usize) -> bool {
        let is_short = self.seen.is_some_and(|(info, _)| info.free < bytes && bytes <= info.total);
        is_short && bytes <= self.below_limit() && self.headroom == 0 && !provider.overcommits()
    }

    /// The most that could be held if everybody else let go.
    pub fn ceiling(&self) -> usize {
        let total = self.seen.map_or(usize::MAX, |(info, _)| info.total);
        total.saturating_sub(self.headroom).min(self.limit.unwrap_or(usize::MAX))
    }

    /// Whether the device, as last seen, has less to give than the limit allows.
    pub fn is_device_bound(&self) -> bool {
        let free = self.seen.map_or(0, |(info, _)| info.free.saturating_sub(self.headroom));
        self.limit.is_none_or(|limit| free < limit.saturating_sub(self.reserved))
    }
}
