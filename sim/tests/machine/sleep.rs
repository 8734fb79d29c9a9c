//! Tags, and sleeps with other operations going on meanwhile.

use std::collections::BTreeMap;

use streampool_pool::internal::DeviceInternals;
use streampool_pool::{
    Backing, DevicePtr, Error, MemoryKind, Misuse, On, SleepOptions, Stats, WakeOptions,
};

use crate::blocks::{Block, Home};
use crate::machine::{Machine, wrap};
use crate::program::{End, MIB, Op};

/// A backup is real memory, and copying more would take most of a run's time.
const MOST_SAVED: usize = 24 * MIB;

impl Machine<'_> {
    fn is_asleep(&self, pool: usize, ptr: DevicePtr) -> bool {
        match self.pools[pool].device.check_awake(ptr) {
            Err(Error::Misuse(Misuse::Asleep(_))) => true,
            awake => awake.map(|()| false).unwrap(),
        }
    }

    /// Each block of a pool as the checker knows it, with the start of the pool's own block.
    fn declared(&self, pool: usize) -> Vec<(DevicePtr, DevicePtr)> {
        let growables = self.growables.iter().filter(|it| it.pool == pool);
        let pages = growables.flat_map(|it| it.pages().map(|page| (page, it.ptr)));
        self.pools[pool].live.keys().map(|&ptr| (ptr, ptr)).chain(pages).collect()
    }

    /// Tells the checker which blocks have memory, and puts those that have none out of reach.
    fn sort_by_sleep(&mut self, pool: usize) {
        for (ptr, block) in self.declared(pool) {
            if !self.is_asleep(pool, block) {
                self.sim.restore(ptr);
            }
        }
        let all: Vec<_> = self.blocks.drain(..).chain(self.asleep.drain(..)).collect();
        (self.asleep, self.blocks) =
            all.into_iter().partition(|it| self.is_asleep(it.pool, it.ptr));
    }

    pub fn sleep(&mut self, index: usize, tags: &[&str], backup: bool, keep: bool, body: &[Op]) {
        let (id, pool) = (self.member(index), self.pool(index));
        let is_small = pool.stats().reserved + pool.stats().spilled <= MOST_SAVED;
        // What graphs have written is checked after later replays, so it cannot be let go.
        if !(is_small || self.families.is_empty()) {
            return;
        }
        // Other pools may have filled this one's headroom, and then it could not wake.
        if self.program.memory_mib.is_some() && self.pools[id].spec.headroom_mib > 0 {
            return;
        }
        let backup = is_small && (backup || !self.families.is_empty());
        let live: Vec<_> = self.pools[id].live.keys().copied().collect();
        let asleep = |machine: &Self| -> Vec<_> {
            live.iter().copied().filter(|&ptr| machine.is_asleep(id, ptr)).collect()
        };
        let before = asleep(self);
        // A destroyed graph counts until the driver has told the pool.
        let has_graphs = !self.families.is_empty() || self.sim.usage().graphs > 0;
        self.declared(id).into_iter().for_each(|(ptr, _)| self.sim.set_aside(ptr));
        self.used_host |= backup;
        // SAFETY: the machine launches nothing on a block that is asleep.
        let slept =
            self.faults.attempt(|| unsafe { pool.sleep(tags, SleepOptions::new().backup(backup)) });
        self.sort_by_sleep(id);
        self.end_exports_after_sleep(id);
        let Ok(Some(slept)) = slept else {
            assert_eq!(asleep(self), before, "a sleep that failed has changed something");
            let cannot = pool.backing() == Backing::Slabs || pool.kind() != MemoryKind::Device;
            return match slept {
                Err(Error::Unsupported(_)) if cannot => {}
                Err(Error::OutOfMemory(it))
                    if it.for_backup && self.program.memory_mib.is_some() => {}
                other => _ = other.unwrap(),
            };
        };
        self.check_sleep(id, tags, &before, slept.awake, has_graphs);
        let lost: Vec<_> =
            asleep(self).into_iter().filter(|it| !backup && !before.contains(it)).collect();
        self.pools[id].lost.extend(lost);

        self.sleeps += 1;
        self.audit();
        for op in body {
            self.apply(op);
            self.audit();
        }
        self.sleeps -= 1;
        self.wake(id, tags, keep);
    }

    /// Just the chosen tags are asleep, but for what cannot be.
    fn check_sleep(
        &self,
        id: usize,
        tags: &[&str],
        before: &[DevicePtr],
        awake: usize,
        has_graphs: bool,
    ) {
        let (member, mut stayed) = (&self.pools[id], 0);
        for (&ptr, &(_, size)) in &member.live {
            let is_chosen = tags.is_empty() || tags.contains(&member.tags[&ptr]);
            match self.is_asleep(id, ptr) {
                true => assert!(is_chosen || before.contains(&ptr), "{ptr} has another tag"),
                false => stayed += if is_chosen { size } else { 0 },
            }
        }
        let stats = member.view().unwrap().stats();
        let is_plain = stats.spilled == 0 && !member.spec.check && !member.spec.passthrough;
        assert!(awake == stayed || !is_plain, "{stayed} bytes are awake, and it says {awake}");
        let has_reason = stats.pinned + stats.exported + stats.spilled > 0
            || member.has_isolated
            || member.spec.private_slabs && member.framework.is_some()
            || has_graphs
            || self.sim.failed_calls() > 0;
        assert!(awake == 0 || has_reason, "{awake} bytes are awake for no reason: {stats:?}");
    }

    /// Wakes the tags, making room until that works.
    fn wake(&mut self, id: usize, tags: &[&str], keep: bool) {
        let pool = self.pools[id].pool.clone().unwrap();
        loop {
            let asleep = self.asleep.len();
            let woken =
                self.faults.attempt(|| pool.wake(tags, WakeOptions::new().keep_backup(keep)));
            self.hear_of_freed_spares(id);
            self.sort_by_sleep(id);
            let is_same = self.asleep.len() == asleep;
            assert!(
                is_same || matches!(woken, Ok(Some(()))),
                "a wake that failed has changed something"
            );
            match woken {
                Ok(Some(())) => break,
                Ok(None) => self.faults.plan().percent /= 2,
                Err(Error::OutOfMemory(_)) if self.pools[id].limit.take().is_some() => {
                    self.faults.insist(|| pool.set_limit(None));
                }
                Err(Error::OutOfMemory(_)) if !self.blocks.is_empty() => self.free(0, End::Home),
                Err(Error::OutOfMemory(_)) if !self.pins.is_empty() => {
                    self.faults.dispose(std::mem::take(&mut self.pins))
                }
                Err(Error::OutOfMemory(_)) if !self.asleep.is_empty() => self.free_asleep(0),
                Err(error) => panic!("{error}"),
            }
        }
        for ptr in self.pools[id].lost.clone() {
            if !self.is_asleep(id, ptr) {
                self.rewrite(id, ptr);
            }
        }
        let is_awake = self.sleeps == 0;
        assert!(!is_awake || pool.stats().asleep == 0, "{:?}", pool.stats());
        self.pools[id].framework.iter_mut().for_each(|it| it.note_new_pages(&self.sim, is_awake));
    }

    /// Gives a block that has woken with no backup its bytes again.
    fn rewrite(&mut self, id: usize, ptr: DevicePtr) {
        self.pools[id].lost.remove(&ptr);
        self.growables.iter_mut().filter(|it| it.ptr == ptr).for_each(|it| it.byte = None);
        let Some(&Block { len, tag, .. }) = self.blocks.iter().find(|it| it.ptr == ptr) else {
            return;
        };
        let lane = self.lane_on(0, &self.pools[id].device.clone(), false);
        lane.tag(ptr, len, tag);
        let written = lane.record();
        self.faults.insist(|| written.synchronize());
    }

    pub fn free_asleep(&mut self, index: usize) {
        let Some(block) = wrap(&self.asleep, index).map(|it| self.asleep.remove(it)) else {
            return;
        };
        let Block { pool: id, ptr, buffer, home, .. } = block;
        let pool = self.pools[id].view().unwrap().clone();
        assert!(matches!(pool.pin(ptr), Err(Error::Misuse(Misuse::Asleep(_)))));
        self.sim.freed(ptr);
        self.pools[id].dismiss(ptr, None, false);
        buffer.into_iter().for_each(|buffer| assert_eq!(buffer.into_raw(), ptr));
        let on = if let Home::Lane(lane) = &home { lane.on() } else { On::no_queue() };
        // SAFETY: all its work finished before the sleep.
        self.faults.insist(|| unsafe { pool.free_raw(on, ptr) });
    }

    /// No page has blocks of two tags, and each tag's figures are its blocks'.
    pub fn audit_tags(&self, id: usize, stats: Stats) {
        let (member, mut by_tag) = (&self.pools[id], BTreeMap::<_, Vec<_>>::new());
        for (&ptr, &(_, size)) in &member.live {
            by_tag.entry(member.tags[&ptr]).or_default().push((ptr, size));
        }
        let apart: usize = by_tag.values().map(|it| self.sim.footprint(it.iter().copied())).sum();
        // After a failure, a page that has gone elsewhere may still be mapped under a sleeping block.
        if self.sleeps == 0 || self.sim.failed_calls() == 0 {
            assert_eq!(
                apart,
                self.sim.footprint(by_tag.values().flatten().copied()),
                "tags share a page"
            );
        }
        let tags = member.view().unwrap().tag_stats();
        let sum = |figure: fn(&_) -> usize| tags.iter().map(figure).sum::<usize>();
        let sums =
            [sum(|it| it.used), sum(|it| it.reserved), sum(|it| it.asleep), sum(|it| it.backup)];
        let totals = [stats.used, stats.reserved + stats.spilled, stats.asleep, stats.backup];
        assert_eq!(sums, totals, "the TagStats do not add up");
        for tag in tags.iter().filter(|_| !member.spec.check && !member.spec.passthrough) {
            let blocks = by_tag.get(tag.tag).into_iter().flatten();
            assert_eq!(tag.used, blocks.map(|&(_, size)| size).sum::<usize>(), "{tags:?}");
        }
    }
}
