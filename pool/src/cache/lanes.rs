//! A pool's lanes, and the sums of their figures.
//!
//! A lane that has gone idle is *parked*: its buckets are emptied, and its figures join one total.
//! So no call pays for queues that are not in use.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::lane::Lane;
use crate::order::{Fence, Slot, Timelines};
use crate::sync::{Arc, AtomicBool, Lock, Ordering, Table};

/// With no more lanes than this in use, none is parked.
const FEW: usize = 8;

/// A lane is idle if it has not changed while this many others woke, or sums were taken.
const TICKS_UNTIL_IDLE: u32 = 16;

/// Up to this many lanes that are used in turn all stay awake, since their bucket hits need no sums.
const MOST_IN_TURN: usize = 1024;

/// If this many are idle at once, keeping them awake has made sums long and saved nothing.
const TOO_MANY_IDLE: usize = 64;

/// The figures of a lane, or of several.
#[derive(Clone, Copy, Default)]
pub(crate) struct Figures {
    pub used: usize,
    pub requested: usize,
    pub peak_used: usize,
    pub allocs: u64,
    pub frees: u64,
    /// Allocations that no bucket served.
    pub misses: u64,
    pub driver_calls: u64,
}

impl Figures {
    pub fn add(&mut self, other: Self) {
        self.used += other.used;
        self.requested += other.requested;
        self.peak_used = self.peak_used.max(other.peak_used);
        self.allocs += other.allocs;
        self.frees += other.frees;
        self.misses += other.misses;
        self.driver_calls += other.driver_calls;
    }

    fn remove(&mut self, other: Self) {
        self.used -= other.used;
        self.requested -= other.requested;
        self.allocs -= other.allocs;
        self.frees -= other.frees;
        self.misses -= other.misses;
        self.driver_calls -= other.driver_calls;
    }
}

/// What a pool's lanes share. Its lock comes after a lane's and the heap's.
#[derive(Default)]
pub(crate) struct Roster {
    /// The lanes that are not parked, each with its allocations and live bytes when last compared.
    active: Vec<(Slot, (u64, usize))>,
    parked: Figures,
    ticks: u32,
    /// Whether [`TOO_MANY_IDLE`] have been.
    is_impatient: bool,
    /// The live bytes that were allocated at each point of a graph's capture.
    born: HashMap<Fence, usize>,
}

impl Roster {
    pub(super) fn park(&mut self, slot: Slot, figures: Figures) {
        self.parked.add(figures);
        self.active.retain(|&(active, _)| active != slot);
    }

    pub(super) fn note_birth(&mut self, born: Fence, bytes: usize) {
        *self.born.entry(born).or_default() += bytes;
    }

    pub(super) fn note_death(&mut self, born: Fence, bytes: usize) {
        self.born
            .entry(born)
            .and_replace_entry_with(|_, all| all.checked_sub(bytes).filter(|&left| left > 0));
    }
}

/// The roster, and whether some of its lanes may be idle, so that [`Lanes::take_idle`] is due.
#[derive(Default)]
pub(crate) struct Shared {
    pub(super) roster: Lock<Roster>,
    crowded: AtomicBool,
}

impl Shared {
    pub(super) fn wake(&self, slot: Slot, parked_with: Figures) {
        let mut roster = self.roster.lock();
        roster.parked.remove(parked_with);
        roster.active.push((slot, Default::default()));
        // One that comes back was parked too soon, so it must not drive the others out.
        match parked_with.allocs > 0 && !roster.is_impatient && roster.active.len() <= MOST_IN_TURN
        {
            true => roster.ticks = roster.ticks.saturating_sub(1),
            false => self.tick(&mut roster),
        }
    }

    #[inline]
    fn tick(&self, roster: &mut Roster) {
        if roster.active.len() > FEW {
            roster.ticks += 1;
            self.crowded.store(roster.ticks >= TICKS_UNTIL_IDLE, Ordering::Relaxed);
        }
    }
}

#[derive(Default)]
pub(crate) struct Lanes {
    /// By slot.
    table: Table<Lane>,
    shared: Arc<Shared>,
}

impl Lanes {
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&Lane> {
        self.table.get(slot.index()).map(|lane| &**lane)
    }

    #[inline(always)]
    pub fn get_or_add(&self, timelines: &Timelines, slot: Slot) -> &Lane {
        self.get(slot).unwrap_or_else(|| self.add(timelines, slot))
    }

    #[cold]
    fn add(&self, timelines: &Timelines, slot: Slot) -> &Lane {
        let lane = || Lane::new(timelines.get(slot).clone(), self.shared.clone());
        self.table.get_or_insert(slot.index(), lane)
    }

    /// Every lane, parked or not.
    pub fn all(&self) -> impl Iterator<Item = &Lane> {
        self.table.iter().map(|lane| &**lane)
    }

    /// The lanes that may have cached blocks, and the figures of the rest.
    pub fn split(&self) -> (SmallVec<[&Lane; FEW]>, Figures) {
        let roster = self.shared.roster.lock();
        (roster.active.iter().filter_map(|&(slot, _)| self.get(slot)).collect(), roster.parked)
    }

    pub fn active(&self) -> SmallVec<[&Lane; FEW]> {
        self.split().0
    }

    /// Live bytes and allocations so far, which are exact while no other thread is in the pool.
    #[inline]
    pub fn sum(&self) -> (usize, u64) {
        let mut roster = self.shared.roster.lock();
        self.shared.tick(&mut roster);
        let active = roster.active.iter().filter_map(|&(slot, _)| self.get(slot));
        let parked = (roster.parked.used, roster.parked.allocs);
        active.fold(parked, |(used, allocs), lane| (used + lane.used(), allocs + lane.allocs()))
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.shared.crowded.load(Ordering::Relaxed)
    }

    /// The lanes that have not changed since the last call.
    pub fn take_idle(&self) -> Vec<&Lane> {
        let mut roster = self.shared.roster.lock();
        roster.ticks = 0;
        self.shared.crowded.store(false, Ordering::Relaxed);
        let if_idle = |(slot, seen): &mut (Slot, _)| {
            let lane = self.get(*slot)?;
            let now = (lane.allocs(), lane.used());
            (std::mem::replace(seen, now) == now).then_some(lane)
        };
        let idle: Vec<_> = roster.active.iter_mut().filter_map(if_idle).collect();
        roster.is_impatient |= idle.len() >= TOO_MANY_IDLE;
        idle
    }

    pub fn reset_peaks(&self) {
        self.active().into_iter().for_each(|lane| lane.open().books.peak_used = lane.used());
        self.shared.roster.lock().parked.peak_used = 0;
    }

    /// The live bytes that were allocated in the graphs that are not yet released.
    pub fn in_graphs(&self, timelines: &Timelines) -> usize {
        let born = &mut self.shared.roster.lock().born;
        born.retain(|&fence, _| timelines.is_held_by_graph(fence));
        born.values().sum()
    }
}
