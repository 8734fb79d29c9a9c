//! What a test asks the simulator.

use std::collections::BTreeMap;

use streampool_pool::{Advice, DevicePtr, MemoryKind};

use crate::world::{HOST_WAITS, World};
use crate::{Call, Sim, Violation, ViolationKind};

/// What the driver has given out and what was needed, over all devices and kinds of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes in slabs and pages.
    pub held: usize,
    /// The most that `held` has been, however briefly.
    pub peak_held: usize,
    /// Physical bytes of declared blocks that are live, or freed with a use that has yet to run.
    pub needed: usize,
    /// The most that `needed` has been.
    pub peak_needed: usize,
    /// Bytes of reserved addresses.
    pub addresses: usize,
    /// Pages.
    pub pages: usize,
    /// Mappings of pages.
    pub mappings: usize,
    /// Slabs.
    pub slabs: usize,
    /// Queues, other than default ones.
    pub queues: usize,
    /// Events.
    pub events: usize,
    /// Graphs. A destroyed one counts until its callbacks have run.
    pub graphs: usize,
}

/// The checker's verdict.
impl Sim {
    /// Gives the first violation so far, if there was one.
    pub fn check(&self) -> Result<(), Violation> {
        self.shared.lock().violations.first().cloned().map_or(Ok(()), Err)
    }

    /// As [`check`](Self::check), and fails too if anything is left on a device that still works.
    pub fn finish(&self) -> Result<(), Violation> {
        self.check()?;
        let left = leaks(&self.shared.lock());
        if left.is_empty() {
            return Ok(());
        }
        Err(Violation { kind: ViolationKind::Leak, message: left.join(", ") })
    }

    /// Removes and returns the violations so far, of which the first 64 are kept.
    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut self.shared.lock().violations)
    }
}

fn leaks(world: &World) -> Vec<String> {
    let working = |devices: &mut dyn Iterator<Item = usize>| {
        devices.filter(|&device| world.broken[device].is_none()).count()
    };
    let World { memory, queues, events, .. } = world;
    let counts = [
        ("live blocks", world.checker.blocks.len()),
        ("slabs and mappings", working(&mut memory.regions.values().map(|it| it.device))),
        ("pages", working(&mut memory.pages.values().map(|it| it.device))),
        ("reservations", working(&mut memory.reservations.values().map(|it| it.1))),
        ("queues", working(&mut queues.handles.values().map(|id| queues.all[id].device))),
        ("events", working(&mut events.all.values().map(|it| it.device))),
        ("imported events", events.imports.len()),
        ("open captures", world.captures.len()),
    ];
    let left = counts.into_iter().filter(|(_, count)| *count > 0);
    left.map(|(what, count)| format!("{what}: {count}")).collect()
}

/// Figures.
impl Sim {
    /// How often a driver call was made, failures included.
    pub fn calls(&self, call: Call) -> u64 {
        self.shared.lock().calls[call as usize]
    }

    /// How many driver calls were made in all.
    pub fn total_calls(&self) -> u64 {
        self.shared.lock().calls.iter().sum()
    }

    /// How often a driver call was failed by an injected fault, a lost device or a shutdown.
    pub fn failures(&self, call: Call) -> u64 {
        self.shared.lock().failures[call as usize]
    }

    /// How many driver calls were so failed in all.
    pub fn failed_calls(&self) -> u64 {
        self.shared.lock().failures.iter().sum()
    }

    /// How many blocking calls were made, whether or not their work had already finished.
    pub fn host_waits(&self) -> u64 {
        self.shared.lock().host_waits
    }

    /// As [`host_waits`](Self::host_waits), for the calling thread and over all simulators.
    #[doc(hidden)]
    pub fn host_waits_of_this_thread() -> u64 {
        HOST_WAITS.get()
    }

    /// What the driver has given out, and what was needed.
    pub fn usage(&self) -> Usage {
        let World { memory, queues, events, graphs, checker, .. } = &mut *self.shared.lock();
        checker.demand.settle(queues);
        let mappings = memory.regions.values().filter(|region| region.page.is_some()).count();
        Usage {
            held: memory.held.values().sum(),
            peak_held: memory.peak_held,
            needed: checker.demand.bytes,
            peak_needed: checker.demand.peak,
            addresses: memory.reservations.values().map(|reservation| reservation.0).sum(),
            pages: memory.pages.len(),
            mappings,
            slabs: memory.regions.len() - mappings,
            queues: queues.handles.len(),
            events: events.all.len(),
            graphs: graphs.live.len()
                + graphs.dying.iter().filter(|it| !it.on_gone.is_empty()).count(),
        }
    }

    /// Starts both peaks of [`Usage`] again from the present.
    pub fn reset_peaks(&self) {
        let World { memory, queues, checker, .. } = &mut *self.shared.lock();
        checker.demand.settle(queues);
        checker.demand.peak = checker.demand.bytes;
        memory.peak_held = memory.held.values().sum();
    }

    /// Bytes of one kind that a device has given out.
    pub fn held(&self, device: usize, kind: MemoryKind) -> usize {
        self.shared.lock().memory.held_of(self.ordinal(device), kind)
    }

    /// Bytes of the pages and slabs that hold any part of these ranges, each counted once.
    pub fn footprint(&self, ranges: impl IntoIterator<Item = (DevicePtr, usize)>) -> usize {
        let ranges: Vec<_> = ranges.into_iter().filter(|(_, len)| *len > 0).collect();
        let (world, mut sizes) = (self.shared.lock(), BTreeMap::new());
        for (ptr, len) in ranges {
            let below = world.memory.regions.range(..ptr.addr() + len).rev();
            let holding = below.take_while(|(base, region)| *base + region.size > ptr.addr());
            sizes.extend(holding.map(|(_, region)| (region.physical, region.size)));
        }
        sizes.values().sum()
    }

    /// The physical address behind `ptr`, if it is mapped. No two pages or slabs ever share one.
    pub fn physical(&self, ptr: DevicePtr) -> Option<usize> {
        let world = self.shared.lock();
        let (base, region) = world.memory.region_at(ptr.addr())?;
        Some(region.physical + (ptr.addr() - base))
    }

    /// The size of a page, if there is one with that handle.
    #[doc(hidden)]
    pub fn page_size(&self, page: streampool_pool::backend::RawPage) -> Option<usize> {
        self.shared.lock().memory.pages.get(&page.0).map(|page| page.size)
    }

    /// The `SET_` flags in force on one byte of shared memory.
    pub fn advice(&self, ptr: DevicePtr) -> Advice {
        let advice = |physical| self.shared.lock().memory.advice.get(&physical).copied();
        self.physical(ptr).and_then(advice).unwrap_or(Advice::empty())
    }
}
