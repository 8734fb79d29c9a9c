//! The one ladder that every request climbs once the limit or the device's end is reached.

use super::core::Core;
use crate::base::{Error, Result};
use crate::cache::Lane;
use crate::order::Site;

/// How often a request waits and trims while other threads take the room that this makes.
const LAST_ATTEMPTS: usize = 8;

/// What an attempt to serve a request may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attempt {
    /// All that needs no host wait, and releases nothing.
    WithoutWait,
    /// Take a pending range and then wait for it, so that no busy queue reuses it meanwhile.
    WithWait,
}

impl Core {
    /// Makes room in ever dearer ways for a request that needs `size` bytes, with an `attempt`
    /// after each. Called with no lock held.
    pub fn under_pressure<T>(
        &self,
        site: &Site,
        requested: usize,
        size: usize,
        attempt: impl Fn(Attempt) -> Result<Option<T>>,
    ) -> Result<T> {
        let _bypass = self.bypass_buckets();
        let retry = || {
            self.flush();
            // Others may have given memory back since the driver was last asked.
            self.heap().spaces.store.budget.look_again();
            attempt(Attempt::WithoutWait)
        };
        // Where the live blocks alone leave no room, neither trimming nor waiting could help.
        let has_hope = || {
            let heap = self.heap();
            self.used().saturating_sub(heap.spaces.off_device()) + size
                <= heap.spaces.store.budget.ceiling()
        };
        let retry_or_reclaim = || match retry()? {
            None if has_hope() && self.reclaim(site, false)? => retry(),
            found => Ok(found),
        };
        if let Some(found) = retry_or_reclaim()? {
            return Ok(found);
        }
        let handlers = self.handlers.lock().clone();
        for handler in handlers {
            let mut used = usize::MAX;
            while std::mem::replace(&mut used, self.used()) > used
                && handler(&self.out_of_memory(requested))
            {
                if let Some(found) = retry_or_reclaim()? {
                    return Ok(found);
                }
            }
        }
        for _ in (0..LAST_ATTEMPTS).take_while(|_| has_hope()) {
            if let Some(found) = attempt(Attempt::WithWait)? {
                return Ok(found);
            }
            if !self.reclaim(site, true)? {
                break;
            }
            if let Some(found) = retry()? {
                return Ok(found);
            }
        }
        // Another thread's free or reclaim may have made room since the last look.
        let found = match retry()? {
            None => self.despite_free_figure(size, retry)?,
            found => found,
        };
        found.ok_or_else(|| self.refusal(requested))
    }

    /// Makes a last `attempt` if the driver may give more than it says is free. Some leave out
    /// what they would evict, such as the host's page cache.
    fn despite_free_figure<T>(
        &self,
        size: usize,
        attempt: impl Fn() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.heap().spaces.assume_room(size)? {
            return Ok(None);
        }
        let found = attempt();
        self.heap().spaces.store.budget.assumed_free = 0;
        found
    }

    /// Frees idle memory here and in the device's other pools, for a request on `site`. With
    /// `wait`, first waits for pending frees. Says whether that may have made room.
    fn reclaim(&self, site: &Site, wait: bool) -> Result<bool> {
        // Neither a device-wide event nor a release that waits may happen during a capture.
        let no_capture = !site.is_capturing() && !self.link.is_capturing();
        if no_capture && wait {
            self.timelines.resume_device_fence(&self.link);
        }
        let (mut progress, mut waited) = (false, false);
        let mut relieve = |pool: &Core| {
            if wait {
                pool.wait_for_frees(no_capture, &mut waited)?;
            }
            let held = || {
                let heap = pool.heap();
                (heap.reserved(), heap.spaces.addresses)
            };
            let (may_wait, before) = (wait && no_capture, held());
            let release_waits = pool.heap().spaces.store.release_waits();
            let trimmed = pool.trim(0, may_wait);
            // A trim that fails part of the way may have waited already.
            let after = held();
            waited |= may_wait && release_waits && after.0 < before.0;
            progress |= trimmed? > 0 || after.1 < before.1;
            Ok::<_, Error>(())
        };
        let relieved = relieve(self).and_then(|()| {
            let heap = self.heap();
            // Others' memory is no help where our own limit is what binds.
            if !heap.spaces.store.budget.is_device_bound() && !heap.spaces.out_of_addresses {
                return Ok(());
            }
            drop(heap);
            let pools = self.registry.upgrade().map(|registry| registry.all()).unwrap_or_default();
            let mut others =
                pools.iter().filter(|pool| pool.id != self.id && pool.broken.get().is_none());
            others.try_for_each(|pool| relieve(pool))
        });
        self.heap().counts.host_waits += u64::from(waited);
        relieved.map(|()| progress || waited)
    }

    fn bypass_buckets(&self) -> Bypass<'_> {
        let lanes = self.lanes.active();
        lanes.iter().for_each(|lane| lane.open().books.bypass += 1);
        Bypass(lanes.into_vec())
    }
}

/// While this lives, its lanes cache nothing.
struct Bypass<'a>(Vec<&'a Lane>);

impl Drop for Bypass<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|lane| lane.open().books.bypass -= 1);
    }
}
