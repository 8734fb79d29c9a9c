//! Memory that keeps its addresses, for frameworks whose graphs replay without telling the pool.

use std::collections::BTreeMap;
use std::ops::Range;

use hashbrown::HashMap;

use super::device::Device;
use super::on::On;
use crate::backend::RawQueue;
use crate::base::{DevicePtr, Misuse, Result};
use crate::heap::{NodeId, Ranges, SLAB_STEP, State, Zone};
use crate::order::{Fence, Fences, Slot};
use crate::pool::{ArenaBytes, Request, SMALL};
use crate::sync::{Arc, Ordering};

/// Blocks below this share a slab, so that a run of growing requests can reuse the earlier ones.
const LEAST_LARGE_SLAB: usize = 16 << 20;

/// Divides slabs that its owner supplies, as a private pool of PyTorch's does.
///
/// Each slab serves one stream, whose order alone decides reuse. So a capture looks like any other
/// work, captured and plain work share memory, and a block can be had again at its old address.
/// Sizes are not rounded: pass multiples of the alignment that is wanted.
pub struct Arena {
    device: Device,
    /// Each block is a whole slab.
    undivided: bool,
    bytes: Arc<ArenaBytes>,
    ranges: Ranges,
    /// Each stream's shelf. These slots are the arena's own, and name no timeline.
    shelves: HashMap<RawQueue, Slot>,
    /// By address: the shelf that each slab's free ranges go on.
    slabs: BTreeMap<usize, Slot>,
    /// By address: each block's range, and the fences of its declared uses.
    blocks: HashMap<usize, (NodeId, Fences)>,
}

fn zone_for(size: usize) -> Zone {
    if size <= SMALL { Zone::Small } else { Zone::Large }
}

fn on_shelf(slot: Slot) -> State {
    State::Shelved { slot, epoch: 1 }
}

impl Arena {
    /// An arena with no slabs. If `undivided`, each block is a whole slab.
    pub fn new(device: &Device, undivided: bool) -> Self {
        Self::counted(device, undivided, Arc::default())
    }

    pub(crate) fn counted(device: &Device, undivided: bool, bytes: Arc<ArenaBytes>) -> Self {
        let (ranges, shelves, slabs, blocks) = Default::default();
        Self { device: device.clone(), undivided, bytes, ranges, shelves, slabs, blocks }
    }

    fn enter(&mut self, first: NodeId, block: Range<usize>, uses: Fences) {
        self.bytes.used.fetch_add(block.len(), Ordering::Relaxed);
        self.blocks.insert(block.start, (self.ranges.carve(first, block).node, uses));
    }

    /// A block of at least `size` bytes for work on `stream`, if a slab has room.
    pub fn alloc(&mut self, stream: RawQueue, size: usize) -> Result<Option<Range<usize>>> {
        Request::new(size).check()?;
        self.settle();
        let Some(&shelf) = self.shelves.get(&stream) else { return Ok(None) };
        let (zone, size) = (zone_for(size), size.max(1));
        let fits = self
            .ranges
            .free_from(zone, size)
            .filter(|&id| self.ranges[id].size >= size && self.ranges[id].state == on_shelf(shelf));
        let best = fits.min_by_key(|&id| self.ranges[id].size);
        Ok(best.map(|id| {
            let (addr, end) = (self.ranges[id].addr, self.ranges[id].end());
            let block = addr..if self.undivided { end } else { addr + size };
            self.enter(id, block.clone(), Fences::default());
            block
        }))
    }

    /// The size of slab to [add](Self::add_slab) for a request that found no room.
    pub fn slab_size(&self, request: usize) -> usize {
        let shared = request > SMALL && !self.undivided;
        request.max(if shared { LEAST_LARGE_SLAB } else { 1 }).next_multiple_of(SLAB_STEP)
    }

    /// Adds idle memory for `stream`'s requests of about `request` bytes. It must overlap no slab.
    pub fn add_slab(&mut self, stream: RawQueue, request: usize, slab: Range<usize>) {
        let next = Slot(self.shelves.len() as u32);
        let slot = *self.shelves.entry(stream).or_insert(next);
        self.slabs.insert(slab.start, slot);
        self.bytes.held.fetch_add(slab.len(), Ordering::Relaxed);
        self.ranges.add_region(slab, zone_for(request), on_shelf(slot));
    }

    /// Takes out a slab that holds no block. Any work now on the device may still touch it.
    pub fn take_empty_slab(&mut self) -> Option<Range<usize>> {
        let ranges = &self.ranges;
        let is_empty = |first| ranges.onward(first).all(|id| ranges[id].is_free());
        let (&base, &(end, _)) = ranges.regions.iter().find(|(_, (_, first))| is_empty(*first))?;
        let whole = self.ranges.carve_at(base..end).node;
        self.ranges.put(whole, State::Clean);
        self.ranges.remove_region(base);
        self.slabs.remove(&base);
        self.bytes.held.fetch_sub(end - base, Ordering::Relaxed);
        Some(base..end)
    }

    /// Makes a block of exactly this free range, which a replayed graph has filled.
    pub fn alloc_at(&mut self, block: Range<usize>) -> Result<()> {
        let foreign = || Misuse::ForeignPointer(DevicePtr::new(block.start));
        let first = self.ranges.find(block.start).filter(|_| !block.is_empty());
        let first = first.ok_or_else(foreign)?;
        let nodes = self.ranges.onward(first).map(|id| &self.ranges[id]);
        let free_up_to = nodes.take_while(|node| node.is_free()).map(|node| node.end()).last();
        Misuse::check_range(0, block.len(), free_up_to.map_or(0, |end| end - block.start))?;
        // The uses of freed blocks that lay here pass to the new one.
        let mut uses = Fences::default();
        for id in self.ranges.onward(first).take_while(|&id| self.ranges[id].addr < block.end) {
            if matches!(self.ranges[id].state, State::Waiting(_)) {
                uses.extend(self.ranges.fences(id));
            }
        }
        self.enter(first, block, uses);
        Ok(())
    }

    /// Keeps the block at `ptr` out of use, once it is freed, until the work now on `on` is done.
    /// For captured work, that is when the capture's [`GraphMemory`](crate::GraphMemory) is released.
    pub fn record_use<'a>(&mut self, on: impl Into<On<'a>>, ptr: DevicePtr) -> Result<()> {
        let (_, uses) = self.blocks.get_mut(&ptr.addr()).ok_or(Misuse::DoubleFree(ptr))?;
        let (timelines, link) = (self.device.timelines(), self.device.link());
        link.enter(|| {
            let site = on.into().site(timelines, link)?;
            let fence = site.stamp()?;
            uses.extend(site.outside_capture(None).map(|outside| outside.fence));
            uses.add(fence);
            // A late event would also cover later work.
            timelines.poll(fence, true);
            Ok(())
        })
    }

    /// Frees a block, after the work already on its slab's stream and after its declared uses.
    pub fn free(&mut self, ptr: DevicePtr) -> Result<()> {
        let (node, uses) = self.blocks.remove(&ptr.addr()).ok_or(Misuse::DoubleFree(ptr))?;
        self.bytes.used.fetch_sub(self.ranges[node].size, Ordering::Relaxed);
        match uses.as_slice() {
            [] => self.shelve(node),
            _ => self.ranges.park(node, uses),
        }
        Ok(())
    }

    fn shelve(&mut self, node: NodeId) {
        let slab = self.slabs.range(..=self.ranges[node].addr).next_back();
        let (_, &slot) = slab.expect("a range is in a slab");
        self.ranges.shelve(node, Fence { slot, epoch: 1 }, 0, false);
    }

    /// Shelves the freed blocks whose uses are done.
    fn settle(&mut self) {
        let timelines = self.device.timelines();
        let done = |uses: &Fences| uses.iter().all(|fence| timelines.poll(fence, true));
        let waiting = self.ranges.waiting.iter().filter(|(_, (_, uses))| done(uses));
        for node in waiting.map(|(_, (node, _))| *node).collect::<Vec<_>>() {
            self.ranges.unfile(node);
            self.shelve(node);
        }
        self.device.link().reports.deliver();
    }
}

impl std::fmt::Debug for Arena {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Arena({} slabs on {:?})", self.slabs.len(), self.device)
    }
}
