//! Promises 2 to 4, judged at each allocation and free.

use std::fmt::Display;

use streampool_pool::internal::DeviceInternals;
use streampool_pool::{Backing, Device, DevicePtr, Error, MemoryKind, Misuse, Result};
use streampool_sim::{Call, Sim};

use crate::machine::Machine;
use crate::pools::Member;
use crate::program::{MIB, Without};

/// The unit to which promise 4 rounds a request.
pub const PAGE: usize = 2 * MIB;

/// What an allocation asks for, beyond memory.
#[derive(Clone, Copy, Default)]
pub struct Asked {
    pub len: usize,
    pub align: usize,
    /// Its lane, if that is known to be in order.
    pub lane: Option<usize>,
    /// It has a wait list, or must be ordered after its own zeroing.
    pub may_order: bool,
    /// It waits for its own zeroing.
    pub may_block: bool,
    /// It grows a block over addresses that may still be pending.
    pub over_own_end: bool,
}

/// Whether a device is known to have no work, by a question behind the library's back.
fn is_idle(device: &Device) -> bool {
    let driver = device.dyn_driver();
    let Ok(event) = driver.create_event() else { return false };
    // SAFETY: the event is ours, and the caller has no capture open.
    unsafe {
        let idle = driver.record_device(event) == Ok(true) && driver.is_complete(event) == Ok(true);
        driver.destroy_event(event).is_ok() && idle
    }
}

impl Machine<'_> {
    /// Runs an allocation, and enters its block.
    pub fn allocating<T>(
        &mut self,
        pool: usize,
        asked: Asked,
        alloc: impl FnOnce() -> Result<(DevicePtr, T)>,
    ) -> Option<(DevicePtr, T)> {
        let made = self.taking_memory(pool, asked, alloc)?;
        self.pools[pool].admit(made.0, asked.len, self.tag);
        Some(made)
    }

    /// Holds a call that takes memory to promises 2 to 4.
    pub fn taking_memory<T>(
        &mut self,
        pool: usize,
        asked: Asked,
        alloc: impl FnOnce() -> Result<(DevicePtr, T)>,
    ) -> Option<(DevicePtr, T)> {
        let (sim, member) = (&self.sim, &self.pools[pool]);
        let (handle, spec) = (member.pool.as_ref().unwrap(), member.spec);
        let unit = spec.alignment.unwrap_or(256);
        // With ample slack, large blocks are rounded to classes too.
        let len = asked.len + if spec.slack >= Some(2.0) { asked.len / 8 + unit } else { 0 };
        let needed = (len.max(unit) + asked.align.max(unit) - 1).next_multiple_of(PAGE);
        let device = self.program.memory_mib.map(|mib| (mib - spec.headroom_mib) * MIB);
        let bound = member.limit.into_iter().chain(device).min();
        let held = sim.held(member.device.ordinal(), spec.kind);
        // Releasing a slab waits for the device's work, so on an idle device it waits for nothing.
        let has_slabs = handle.backing() == Backing::Slabs || spec.private_slabs;
        let idle = u64::from(has_slabs && !self.capturing && is_idle(&member.device));
        let waiting_frees = u64::from(!self.lacks(Without::WaitingFrees));
        let figures = || {
            let for_nothing =
                idle * waiting_frees * (sim.calls(Call::Free) - sim.failures(Call::Free));
            let host_waits = Sim::host_waits_of_this_thread() as i64 - for_nothing as i64;
            (host_waits, sim.calls(Call::Wait), sim.failed_calls())
        };
        let (before, on_host) = (figures(), sim.held(member.device.ordinal(), MemoryKind::Host));
        // Asked first, as the driver may report a graph gone before the call is judged.
        let may_be_capturing = self.may_be_capturing(&member.device);
        let result = self.faults.attempt(alloc);
        let after = figures();

        let excused = after.2 > before.2 || spec.check || spec.passthrough;
        let scarce = bound.is_some_and(|bound| held + needed > bound) || excused;
        let (blocked, ordered) = (after.0 > before.0, after.1 > before.1);
        assert!(!blocked || scarce || asked.may_block, "promise 2: the host waited needlessly");
        if ordered && !scarce && !asked.may_order {
            // A failed free waits for the whole device.
            let pending =
                if after.2 > 0 { usize::MAX } else { member.pending.elsewhere(asked.lane) };
            let pending = if self.sleeps > 0 || spec.spill_mib > 0 {
                pending
            } else {
                pending.min(held - member.used)
            };
            let over_budget = member.budget().is_some_and(|budget| pending > budget);
            assert!(over_budget, "promise 3: a needless wait, with {pending} bytes pending");
        }
        if (blocked || ordered) && !excused {
            let (stats, (host_waits, inserted)) = (handle.stats(), member.counted);
            assert!(!blocked || stats.host_waits > host_waits, "promise 2: a wait was not counted");
            let counted = stats.inserted_waits - inserted == after.1 - before.1;
            assert!(counted || asked.may_order, "promise 3: a wait was not counted");
        }
        if blocked || ordered {
            let stats = handle.stats();
            self.pools[pool].counted = (stats.host_waits, stats.inserted_waits);
        }
        self.hear_of_freed_spares(pool);
        let ordinal = self.pools[pool].device.ordinal();
        if spec.spill_mib > 0
            && spec.kind == MemoryKind::Device
            && !excused
            && !may_be_capturing
            && self.sim.held(ordinal, MemoryKind::Host) > on_host
        {
            self.check_exhausted(pool, needed, device, &"it spilled");
        }
        let made = result.unwrap_or_else(|error| {
            if asked.over_own_end && matches!(error, Error::Misuse(Misuse::Capturing(_))) {
                assert!(may_be_capturing, "{error}");
                return None;
            }
            assert!(scarce && matches!(error, Error::OutOfMemory(_)), "{error}");
            assert!(!self.pools[pool].handler.has_spares(), "the handler could have freed more");
            if !may_be_capturing {
                self.check_exhausted(pool, needed, device, &error);
            }
            None
        })?;
        assert!(made.0.addr().is_multiple_of(asked.align.max(unit)), "{} is misaligned", made.0);
        Some(made)
    }

    /// The bytes of the pages or slabs that a pool cannot give up, graphs aside.
    pub fn held_down(&self, pool: usize) -> usize {
        let blocks = self.pools[pool].live.iter().map(|(&ptr, &(_, size))| (ptr, size));
        let pins = self.pins.iter().filter(|it| it.pool == pool).map(|it| (it.ptr, it.len));
        let open = self.openings.iter().filter(|it| it.pool == pool).map(|it| (it.ptr, it.size));
        self.sim.footprint(blocks.chain(pins).chain(open))
    }

    /// Promise 4. Which pages a graph holds down cannot be seen from here.
    fn check_exhausted(
        &self,
        pool: usize,
        needed: usize,
        device: Option<usize>,
        error: &dyn Display,
    ) {
        let member = &self.pools[pool];
        let is_rival = |it: &Member| it.device == member.device && it.spec.kind == member.spec.kind;
        let rivals = || (0..self.pools.len()).filter(|&id| is_rival(&self.pools[id]));
        let in_graphs =
            |id: usize| self.pools[id].view().is_some_and(|it| it.stats().graph_owned > 0);
        if self.program.diverted || self.faults.is_lost() || rivals().any(in_graphs) {
            return;
        }
        let exceeds =
            |held: usize, bound: Option<usize>| bound.is_some_and(|it| held + needed > it);
        let (own, all) =
            (self.held_down(pool), rivals().map(|id| self.held_down(id)).sum::<usize>());
        let views =
            self.pools.iter().filter(|it| it.device == member.device).filter_map(Member::view);
        let lent: usize = views.map(|it| it.stats()).map(|it| it.spilled + it.backup).sum();
        let all: usize = all + if member.spec.kind == MemoryKind::Host { lent } else { 0 };
        assert!(
            exceeds(own, member.limit) || exceeds(all, device),
            "promise 4: {own} bytes are held down, {all} on the device, yet: {error}"
        );
    }

    /// Runs a free, which may not wait, and says whether it succeeded.
    pub fn freeing(&self, may_order: bool, free: impl FnOnce() -> Result<()>) -> bool {
        let figures = || (Sim::host_waits_of_this_thread(), self.sim.calls(Call::Wait));
        let before = figures();
        let freed = self.faults.attempt(free).unwrap().is_some();
        let after = figures();
        let diverted = self.program.diverted;
        assert!(after.0 == before.0 || diverted, "promise 2: a free waited");
        assert!(
            after.1 == before.1 || may_order || diverted,
            "promise 3: a free made a queue wait"
        );
        freed
    }
}
