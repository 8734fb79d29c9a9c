//! Spilling: host pages for a request that nothing else can serve, and their return.
//!
//! No other request is given those pages, so they only have to go back to the driver. A free cannot
//! wait to see to that, so it shuts the fast paths, and later allocations do.

use bytesize::ByteSize;

use super::core::Core;
use crate::backend::{MemorySpec, count_call};
use crate::base::{Diversion, MemoryKind, Result, is_diverted, tell};
use crate::placement::Tuning;

#[derive(Default)]
pub(crate) struct Spilling {
    /// Held while host pages are free.
    due: Option<Diversion>,
    /// How many more allocations pass before those are released.
    countdown: usize,
    has_warned: bool,
}

impl Core {
    /// Runs an `attempt` to spill `size` bytes, and again after making room among the host pages. It
    /// is told what the host can spare.
    pub(super) fn spill_with<T>(
        &self,
        size: usize,
        attempt: impl Fn(usize) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        // Asking the host reads several files, and pages that the pool has need no answer.
        let attempt =
            || attempt(0)?.map_or_else(|| attempt(self.spare_on_host()), |it| Ok(Some(it)));
        let mut found = attempt()?;
        if found.is_none() && self.heap().spaces.store.spilled.bytes > 0 {
            let mut waited = false;
            let done = self.wait_for_frees(!self.link.is_capturing(), &mut waited);
            self.heap().counts.host_waits += u64::from(waited);
            done.and_then(|()| self.unspill())?;
            found = attempt()?;
        }
        let pages = self.heap().spaces.store.spilled.pages.len();
        if let Some(mut spilling) =
            self.spilling.as_ref().filter(|_| found.is_some()).map(|it| it.lock())
        {
            spilling.countdown = Tuning::allocs_until_unspill(pages);
            if !std::mem::replace(&mut spilling.has_warned, true) {
                tell(format_args!(
                    "device {} has no room for {}, so that block is on the host, where work on it \
                     is slow. Later ones will not be reported; see `spilled` in the statistics.",
                    self.link.ordinal,
                    ByteSize(size as u64),
                ));
            }
        }
        Ok(found)
    }

    /// Linux would grant more than it has, and kill the process as the pages are touched.
    fn spare_on_host(&self) -> usize {
        let info = self.link.call().provider(MemorySpec::new(MemoryKind::Host)).and_then(|host| {
            count_call();
            host.memory_info()
        });
        self.link.note(info).map_or(0, Tuning::spare_on_host)
    }

    /// Whether the host, and not the allowance, keeps `size` bytes from spilling.
    pub(super) fn is_host_short_of(&self, size: usize) -> bool {
        let allowed = self.heap().spaces.store.spilled.room();
        size <= allowed && self.spare_on_host() < size
    }

    /// Notes the free of a block that was on host pages.
    pub(super) fn note_spilled_free(&self) {
        self.spilling.iter().for_each(|it| _ = it.lock().due.get_or_insert_with(Diversion::new));
    }

    #[inline]
    pub(super) fn count_down_to_unspill(&self) {
        let Some(spilling) = self.spilling.as_ref().filter(|_| is_diverted()) else { return };
        let mut spilling = spilling.lock();
        spilling.countdown = spilling.countdown.saturating_sub(1);
        if spilling.due.is_some() && spilling.countdown == 0 {
            drop(spilling);
            self.link.reports.note(self.unspill());
        }
    }

    /// Releases the host pages that no block or work has any more. It waits for nothing.
    pub fn unspill(&self) -> Result<()> {
        let Some(spilling) = &self.spilling else { return Ok(()) };
        let spaces = &mut self.heap().spaces;
        let is_pending = spaces.release_spilled();
        let mut spilling = spilling.lock();
        spilling.countdown = Tuning::allocs_until_unspill(spaces.store.spilled.pages.len());
        spilling.due.take_if(|_| matches!(is_pending, Ok(false)));
        Ok(is_pending.map(drop)?)
    }
}
