//! Who holds a pool's memory. Lanes keep running totals, so an answer visits no block.

use std::collections::HashSet;

use super::core::Core;
use super::registry::Registry;
use crate::backend::MemoryInfo;
use crate::base::{Attribution, DevicePtr, Error, Holders, Library, MemoryKind, holder_rows};
use crate::order::{Slot, Timeline};
use crate::sync::Ordering;

impl Core {
    /// Notes that `library` has just allocated the `size` bytes at `ptr` on this thread.
    #[inline]
    pub fn attribute_here(
        &self,
        ptr: DevicePtr,
        home: Option<&Timeline>,
        size: usize,
        library: Library,
    ) {
        if self.stacks != Some(false) {
            self.attribute(ptr, home, Attribution::here(library, size));
        }
    }

    /// Says who allocated the block at `ptr`, if it is live. `home` is its lane's, if that is known.
    #[inline]
    pub fn attribute(&self, ptr: DevicePtr, home: Option<&Timeline>, to: Attribution) {
        let hint = self.last_attributed.get_or_init(Default::default);
        let last = || Slot(hint.load(Ordering::Relaxed) as u32);
        let likely = self.lanes.get(home.map_or_else(last, |home| home.slot));
        if !likely.is_some_and(|lane| lane.open().attribute(ptr.addr(), to))
            && let Ok((mut lane, ..)) = self.locate_start(ptr, None)
        {
            lane.attribute(ptr.addr(), to);
            hint.store(lane.lane.timeline.slot.index(), Ordering::Relaxed);
        }
    }

    /// Takes the attribution from a block that is being freed on `queue`, so that the fast paths
    /// will have it. Says whether it had one.
    pub fn drop_attribution(&self, queue: &Timeline, ptr: DevicePtr) -> bool {
        let home = self.last_attributed.get().and_then(|_| self.lanes.get(queue.slot));
        let Some(home) = home else { return false };
        let supplier = || self.lanes.get(Slot(home.supplier.load(Ordering::Relaxed) as u32));
        // A statement of its own, so that the two lanes are never locked together.
        let at_home = home.open().drop_attribution(ptr.addr());
        at_home || supplier().is_some_and(|lane| lane.open().drop_attribution(ptr.addr()))
    }

    /// The error for a request of `size` bytes that nothing could serve.
    #[cold]
    pub fn refusal(&self, size: usize) -> Error {
        let mut figures = self.out_of_memory(size);
        let seen = self.heap().spaces.store.budget.last_seen();
        figures.holders = self.holders_with(seen);
        Error::OutOfMemory(Box::new(figures))
    }

    pub fn holders(&self) -> Holders {
        self.holders_with(self.ask_about_device())
    }

    /// Not for a pool that has never held memory, since asking may give the device a context.
    fn ask_about_device(&self) -> Option<MemoryInfo> {
        let heap = self.heap();
        let store = &heap.spaces.store;
        let provider = store.provider().filter(|_| store.budget.peak_reserved > 0).cloned();
        drop(heap);
        self.link.note(provider?.memory_info())
    }

    fn holders_with(&self, device: Option<MemoryInfo>) -> Holders {
        let mut holders = self.holders_inside();
        if self.kind != MemoryKind::Device {
            return holders;
        }
        let pools = self.registry.upgrade().map(|registry| registry.all()).unwrap_or_default();
        let others = pools.iter().filter(|it| it.id != self.id && it.takes_from_device());
        holders.other_pools = others.map(|it| it.heap().reserved()).sum();
        let heap = self.heap();
        let (pooled, provider) =
            (heap.reserved() + holders.other_pools, heap.spaces.store.provider().cloned());
        drop(heap);
        let Some((device, provider)) = device.zip(provider) else { return holders };
        let elsewhere = device.total.saturating_sub(device.free).saturating_sub(pooled);
        // Less than the pools hold would be the figure of another process, in another PID namespace.
        let outside = provider.used_by_process().and_then(|own| own.checked_sub(pooled));
        holders.elsewhere = Some(elsewhere);
        holders.outside_pools = outside.map(|bytes| bytes.min(elsewhere));
        holders.other_processes = outside.map(|bytes| elsewhere.saturating_sub(bytes));
        holders
    }

    fn takes_from_device(&self) -> bool {
        self.has_tags && self.broken.get().is_none()
    }

    fn holders_inside(&self) -> Holders {
        let graphs = self.stats().graph_owned;
        let (mut rows, mut used, native) = (Vec::new(), 0, Attribution::new(Library::Native, None));
        for lane in self.lanes.all().filter(|lane| lane.used() > 0) {
            let open = lane.open();
            let rest = lane.used() - open.attributed().map(|(_, size)| size).sum::<usize>();
            used += lane.used();
            for (to, size) in open.attributed().chain([(native, rest)]) {
                rows.extend((self.stacks != Some(false)).then_some((
                    "library",
                    to.library(),
                    size,
                )));
                rows.push(
                    to.line().map_or(("unattributed", "", size), |it| ("line", it.text(), size)),
                );
            }
        }
        rows.push(("used", "", used));
        let heap = self.heap();
        rows.extend(heap.spaces.tagged().map(|(tag, live, _)| ("tag", tag.name(), live)));
        let private: Vec<_> =
            heap.spaces.private_pools().map(|(id, size)| (format!("{id:?}"), size)).collect();
        rows.push(("graph_pool", "other graphs", graphs.saturating_sub(heap.spaces.private_bytes)));
        drop(heap);
        let private = private.iter().map(|(name, size)| ("graph_pool", name.as_str(), *size));
        Holders::from_rows(rows.into_iter().chain(private))
    }
}

/// Who holds the memory of all this process's pools, on all devices. Host memory is left out.
pub fn holders() -> Holders {
    let (mut answers, mut devices) = (Vec::new(), HashSet::new());
    for core in Registry::everywhere() {
        if core.kind == MemoryKind::Host || core.broken.get().is_some() {
            continue;
        }
        // What lies beyond the pools is counted once for each device.
        let device = std::sync::Arc::as_ptr(&core.link);
        let is_first = core.takes_from_device() && !devices.contains(&device);
        let answer = if is_first { core.holders() } else { core.holders_inside() };
        devices.extend(answer.elsewhere.map(|_| device));
        answers.push(Holders { other_pools: 0, ..answer });
    }
    let is_split = answers.iter().all(|it| it.elsewhere.is_some() == it.outside_pools.is_some());
    let all = Holders::from_rows(answers.iter().flat_map(holder_rows));
    if is_split { all } else { Holders { outside_pools: None, other_processes: None, ..all } }
}
